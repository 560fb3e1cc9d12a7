"""The command line on stand-in GPUs."""

import os
import shlex
import subprocess
import sys

import pytest

from profile_generation.errors import UsageError
from profile_generation.placement.gpus import chosen_gpus
from profile_generation.settings.settings import make_settings
from profile_generation.supervise import idle_gpus as gpus
from profile_generation.system import gpus as system_gpus
from profile_generation.system.gpus import GpuInventory, GpuState
from tests.support import nvml
from tests.support.command import cli, command_line, environment, measure
from tests.support.nvml import GIB, GPU_ENGINE, uuid

POINT = ["model", "--backend", GPU_ENGINE, "-c", 2, "-pt", 8, "-ct", 120]


@pytest.mark.slow
def test_a_sweep_on_chosen_gpus_reports_their_footprint(driver, tmp_path):
    driver.add(0, 10 * GIB, os.getpid())
    driver.set(5, used=GIB // 2)
    done = measure(
        tmp_path,
        *POINT,
        "--gpus",
        f"5,{uuid(2)}",
        "--tp",
        2,
        "--engine-option",
        "weights_gib=14",
        "--verbose",
    )
    assert done.status == 0, done.output
    (point,), (row,) = done.points, done.rows
    assert float(row["mem(GB)"]) == pytest.approx(66.8)
    assert (row["gpu_indices"], row["each_gpu_before_load_gib"]) == ("5 2", "0.500 0.000")
    assert [float(row[name]) for name in ("weights_gib", "kv_pool_gib")] == pytest.approx([28, 105.6])
    assert "gpu_shared" not in {warning["code"] for warning in point["warnings"]}
    assert point["energy"]["mean_power_w"] == pytest.approx(140)
    assert "534 GiB" in done.output and "(extrapolated)" in done.output
    assert "Footprint (simulated)" in done.output
    hardware = done.run["environment"]["hardware"]
    assert (hardware["driver"], len(hardware["gpus"])) == ("550.54", 8)
    assert hardware["gpus"][0]["peak_bandwidth_bytes_per_s"] == pytest.approx(3.35e12, rel=0.01)
    assert cli(tmp_path, "report", "run").status == 0
    assert done.rows == [row], "monitor.npz alone gives the same figures"


@pytest.mark.slow
def test_without_a_driver_the_run_goes_on_and_says_why(driver, tmp_path):
    driver.fail("nvmlInitWithFlags", nvml.DRIVER_NOT_LOADED)
    done = measure(tmp_path, *POINT)
    assert done.status == 0 and "no NVIDIA driver" in done.output
    assert done.rows[0]["mem(GB)"] == "" and float(done.rows[0]["host_peak_gib"]) > 0


@pytest.mark.slow
def test_a_shared_point_is_measured_again_once_the_gpu_is_idle(driver, tmp_path):
    driver.add(1, 10 * GIB, os.getpid())
    done = measure(tmp_path, *POINT, "--gpus", 1)
    assert done.status == 0 and "gpu_shared" in {warning["code"] for warning in done.points[0]["warnings"]}
    assert (float(done.rows[0]["mem(GB)"]), done.rows[0]["gpu_memory_scope"]) == (64.8, "process")
    again = command_line(
        *POINT, "--gpus", 1, "--out", "run", "--resume", "--redo", "gpu_shared", "--wait-for-idle"
    )
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(again, cwd=tmp_path, env=environment(), **output) as process:
        waiting = next((line for line in process.stdout if "Waiting for" in line), "")
        driver.add(1, -10 * GIB, os.getpid())
        process.communicate()
    assert f"GPU 1 (pid {os.getpid()} with 10.00 GiB)" in waiting and process.returncode == 0
    assert "gpu_shared" not in {warning["code"] for warning in done.points[0]["warnings"]}


def showing(monkeypatch, *inventories):
    queue = list(inventories)
    monkeypatch.setattr(gpus, "gpu_inventory", lambda also=(): queue.pop(0) if len(queue) > 1 else queue[0])
    monkeypatch.setattr(gpus, "POLL_S", 0)
    return queue


def node(*gpus):
    states = [GpuState(index=index, uuid=uuid(index), **gpu) for index, gpu in enumerate(gpus)]
    return GpuInventory("550", states, states)


@pytest.mark.parametrize(
    ("flag", "message"),
    [("2", "Choose from 0 "), ("GPU-fa4e", "not the index or UUID of one GPU"), (f"0,{uuid(0)}", "twice")],
)
def test_an_unknown_or_repeated_gpu_is_refused(monkeypatch, flag, message):
    showing(monkeypatch, node({}, {}))
    with pytest.raises(UsageError, match=message):
        chosen_gpus(make_settings("sweep", {"gpus": flag}))


def test_flags_that_need_a_driver_are_refused_without_one(monkeypatch):
    showing(monkeypatch, GpuInventory(absent="no NVIDIA driver"))
    with pytest.raises(UsageError, match=r"--gpus .* no NVIDIA driver"):
        chosen_gpus(make_settings("sweep", {"gpus": "0"}))
    with pytest.raises(UsageError, match=r"--wait-for-idle .* no NVIDIA driver"):
        gpus.wait_for_idle(None, print)


def test_idle_means_no_other_process_and_little_memory(monkeypatch):
    ours = {"used_bytes": 5 * GIB, "processes": {os.getpid(): 5 * GIB}}
    showing(
        monkeypatch, node({"used_bytes": GIB // 2}, {"used_bytes": 2 * GIB}, {"processes": {7: None}}, ours)
    )
    assert gpus.idle_gpus(None) == [uuid(0), uuid(3)]
    assert gpus.idle_gpus([uuid(1), uuid(3)]) == [uuid(3)]


def test_waiting_is_said_once_and_ends_when_our_gpus_are_free(monkeypatch):
    busy, said = {"used_bytes": 2 * GIB}, []
    left = showing(monkeypatch, node(busy, busy), node(busy, busy), node(busy, {}), node({}, {}))
    gpus.wait_for_idle([uuid(1)], said.append)
    assert (said, len(left)) == (["Waiting for GPU 1 (2.00 GiB in use) to become idle."], 1)


def test_an_inventory_returns_from_a_driver_that_hangs(monkeypatch):
    reader, writer = os.pipe()
    monkeypatch.setattr(system_gpus, "_look", lambda also: os.read(reader, 1))
    assert "does not answer" in system_gpus.gpu_inventory(deadline_s=0.05).absent
    os.close(writer)


@pytest.mark.slow
def test_a_server_gets_its_gpus_as_indices_in_pci_order(driver, tmp_path):
    driver.set(5, pci_bus=0)
    said = (
        "import os, sys; sys.exit(os.environ['CUDA_VISIBLE_DEVICES'] + ' ' + os.environ['CUDA_DEVICE_ORDER'])"
    )
    server = shlex.join([sys.executable, "-c", said, "{port}"])
    done = measure(tmp_path, "m", "--server-cmd", server, "--gpus", "2,5", "-c", 1, "-pt", 4, "-ct", 4)
    assert "| 3,0 PCI_BUS_ID" in done.points[0]["error"]
