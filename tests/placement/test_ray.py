"""A head with one stand-in GPU, and a node with two of another kind. Each has a clock of its own."""

import contextlib
import json
import os
import signal
import sys

import numpy as np
import psutil
import pytest

from profile_generation.store.recording import load_recording
from tests.support.chaos import LONG_POINT, check_incomplete, journal_has_requests
from tests.support.command import cli
from tests.support.engines import STEADY, faulty, grid, notes
from tests.support.namespace import why_no_namespace
from tests.support.nvml import GIB, Driver, uuid
from tests.support.placed_engines import placed, statuses
from tests.support.processes import wait_until
from tests.support.ray_cluster import RayCluster, finished

pytestmark = pytest.mark.extras

THREADS = {"head": "1"}
#: How far each node's monotonic clock is ahead of the machine's.
LEADS_S = {"head": 1_000, "second": 500_000, "spare": 7}


class TwoNodes(RayCluster):
    def add(self, name, gpus, gpu_name):
        (self.folder / name).mkdir(exist_ok=True)
        driver = Driver.create(self.folder / name, gpus)
        for index in range(gpus):
            driver.set(index, name=gpu_name)
        own = {"TEST_NODE": name, "TMPDIR": str(self.folder / name), "OMP_NUM_THREADS": THREADS.get(name)}
        return self.add_node(gpus, driver.env | own, LEADS_S[name])

    def replace_second(self):
        self.second = self.add("second", 2, "Other Card")

    def scratch_folders(self):
        return list(self.folder.glob("*/profile-generation-*"))


@pytest.fixture(scope="module")
def cluster():
    if reason := why_no_namespace():
        pytest.skip(reason)
    with contextlib.closing(TwoNodes()) as nodes:
        nodes.head = nodes.add("head", 1, "One Card")
        nodes.replace_second()
        yield nodes


def codes(point):
    return [warning["code"] for warning in point["warnings"]]


def ended(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_points_run_on_every_gpu_and_their_files_come_back(cluster, tmp_path):
    words = placed("OnGpu", meet=3, weights_gib=4)
    done = cluster.measure(tmp_path, *words, *grid(concurrency=(1, 2, 3, 4)), "--log-level", "INFO")

    assert done.status == 0, done.output
    assert [row["batch"] for row in done.rows] == ["1", "2", "3", "4"]
    first = {(place["node"], place["gpus"]) for place in notes(tmp_path, "places")[:3]}
    assert first == {("head", uuid(0)), ("second", uuid(0)), ("second", uuid(1))}
    for place in notes(tmp_path, "places"):  # the node's own, and not what Ray gives its tasks
        assert (place["niceness"], place["threads"]) == (os.nice(0), THREADS.get(place["node"]))
    for point, row in zip(done.points, done.rows):
        [repeat] = point["repeats"]
        node = repeat["placement"]["node"]
        names = [gpu["name"] for gpu in repeat["hardware"]["gpus"]]
        assert names == {cluster.head: ["One Card"], cluster.second: ["Other Card"] * 2}[node]
        assert row["node"].endswith(node[:8])
        assert [gpu["uuid"] for gpu in point["memory"]["gpus"]] == repeat["placement"]["gpus"]
        assert point["memory"]["gpu_peak_bytes"] == pytest.approx((4 + 76 * 0.8) * GIB)
        assert point["metrics"]["output_tokens"] == 8 * point["concurrency"]
        files = done.folder / "points" / point["id"] / "0"
        assert {path.name for path in files.iterdir()} == {"tokens.npz", "monitor.npz", "engine.log"}
    assert sum(row["host_shared"] == "true" for row in done.rows) >= 3
    assert done.stderr.count("engine noise") == 4
    assert any("nodes_differ" in codes(point) for point in done.points)
    assert "the nodes differ" in done.stdout
    assert "the nodes differ" in (done.folder / "report.html").read_text()
    assert cli(tmp_path, "report", "run").stdout.count("the nodes differ") == 1
    wait_until(lambda: not cluster.scratch_folders())


def test_each_search_keeps_one_gpu_and_its_engine(cluster, tmp_path):
    search = ["--slo", "ttft.p50<=60s", "--max-concurrency", 2, "-pt", 4, "-ct", 2]
    done = cluster.measure(
        tmp_path, "capacity", *placed("Slots", meet=3), "--vary", "slots=none,3,4", *search
    )

    assert done.status == 0, done.output
    assert [each["concurrency"] for each in done.run["capacities"]] == [2, 2, None]
    places = notes(tmp_path, "places")
    assert len(places) == len({(place["node"], place["gpus"]) for place in places}) == 3
    assert sum(point["metrics"]["requests_ok"] is not None for point in done.points) >= 4
    wait_until(lambda: not cluster.scratch_folders())


def test_an_engines_crash_is_a_result_and_no_retry(cluster, tmp_path):
    words = placed(fault="segfault", prompt=5)
    done = cluster.measure(tmp_path, *words, *grid((1,), (4, 5, 6)), "--tp", 2, address="auto")

    assert done.status == 1, done.output
    assert statuses(tmp_path) == ["ok", "crashed", "ok"]
    assert [row["host_shared"] for row in done.rows] == ["false"] * 3  # one after another
    assert "SIGSEGV" in done.points[1]["error"]
    assert len(notes(tmp_path, "places")) == 3
    assert "engine noise" in (done.folder / "points" / done.points[1]["id"] / "0" / "engine.log").read_text()
    assert "engine noise" not in done.stderr


def test_a_point_that_no_node_can_hold_is_refused(cluster, tmp_path):
    done = cluster.measure(tmp_path, *placed(), *grid(), "--vary", "tp=1,3")  # the cluster has three in all

    assert done.status == 2
    assert "needs 3 GPUs on one node, and no node has more than 2" in done.stderr
    assert not done.folder.exists() and not notes(tmp_path, "places")


def test_an_address_without_a_cluster_is_refused(cluster, tmp_path):
    for address, cause in [("127.0.0.1:1", "nothing answers"), (cluster.web_server(), "not Ray's head")]:
        done = cluster.measure(tmp_path, *placed(), *grid(), "--resume", address=address)

        assert done.status == 2 and "--parallel 1" in done.stderr
        assert cause in done.stderr and "Traceback" not in done.output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_cancels_the_tasks_and_resume_goes_on(cluster, tmp_path, number):
    words = [*placed(fault="wait", prompt=5, children=True), *grid((1, 2), (4, 5))]
    sweep = cluster.start(tmp_path, *words)
    wait_until(lambda: statuses(tmp_path).count("ok") == 2 and len(notes(tmp_path, "faults")) == 3)
    # A node does not wait for the driver, which knows that a point runs once its journal arrives.
    wait_until(lambda: len(list(tmp_path.glob("run/points/*-p5-*/0/journal.bin"))) == 2)
    sweep.send_signal(number)
    stopped = finished(sweep, tmp_path)

    assert stopped.status == 130, stopped.output
    assert "Traceback" not in stopped.output
    assert statuses(tmp_path) == ["ok", "interrupted", "ok", "interrupted"]
    assert not cluster.processes("boot.py") and not cluster.scratch_folders()
    assert all(ended(pid) for pair in notes(tmp_path, "children") for pid in pair)

    (tmp_path / "go").touch()
    assert cluster.measure(tmp_path, "--resume").status == 0
    assert statuses(tmp_path) == ["ok"] * 4
    assert len(notes(tmp_path, "places")) == 6


def test_a_killed_driver_leaves_no_engine_behind(cluster, tmp_path):
    sweep = cluster.start(tmp_path, *placed(fault="wait", children=True), *grid((1,)))
    wait_until(lambda: notes(tmp_path, "faults"))
    sweep.kill()
    sweep.communicate()

    pids = [notes(tmp_path, "places")[0]["pid"], *notes(tmp_path, "children")[0]]
    wait_until(lambda: all(map(ended, pids)), 60)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_point_that_is_cut_short_has_sent_its_ended_requests_home(cluster, tmp_path, number):
    sweep = cluster.start(tmp_path, *faulty(STEADY), *LONG_POINT, "--duration", 3600)
    wait_until(lambda: journal_has_requests(tmp_path))
    sweep.send_signal(number)
    finished(sweep, tmp_path)
    wait_until(lambda: not cluster.processes("boot.py"))

    if number == signal.SIGKILL:
        assert cli(tmp_path, "report", "run").status == 1
    assert len(check_incomplete(tmp_path, "interrupted").ok) <= len(notes(tmp_path, "ends"))


def test_an_engine_that_uses_ray_gets_its_own(cluster, tmp_path):
    done = cluster.measure(tmp_path, *placed("UsesRay"), *grid(), "--tp", 2, "--load-timeout", 300)

    assert done.status == 0, done.output
    [rank] = notes(tmp_path, "ranks")
    assert rank["gpus"] in (uuid(0), uuid(1))
    assert rank["ray"] != cluster.address


def test_a_trace_comes_back_from_an_engine_on_the_cpu(cluster, tmp_path):
    done = cluster.measure(tmp_path, *placed(), *grid(), "--device", "cpu", "--torch-trace")

    assert done.status == 0, done.output
    assert [place["gpus"] for place in notes(tmp_path, "places")] == ["", ""]
    [trace] = (done.folder / "points").glob("*/0/torch_trace*")
    [warning] = [each for each in done.points[0]["warnings"] if each["code"] == "trace_empty"]
    assert warning["message"].startswith(f"{trace} holds no operators")  # this engine runs none


def test_a_task_lost_while_tracing_keeps_its_measurement(cluster, tmp_path):
    done = cluster.measure(tmp_path, *placed("LosesItsTask"), *grid(), "--torch-trace")

    assert (done.status, len(notes(tmp_path, "places"))) == (0, 2), done.output
    assert "trace_failed" in codes(done.points[0]) and done.points[0]["metrics"]["requests_ok"]


def finished_without_second_node(cluster, sweep, tmp_path):
    """Kill that node once three engines wait, and let the run end."""
    wait_until(lambda: len(notes(tmp_path, "faults")) == 3)
    lost = [place["pid"] for place in notes(tmp_path, "places") if place["node"] == "second"]
    cluster.kill_node(cluster.second)
    try:
        wait_until(lambda: all(map(ended, lost)))
        (tmp_path / "go").touch()
        return finished(sweep, tmp_path)
    finally:
        cluster.replace_second()


def test_a_lost_nodes_points_run_again_elsewhere(cluster, tmp_path):
    sweep = cluster.start(tmp_path, *placed(fault="wait", children=True), *grid((1,), (4, 5, 6)))
    done = finished_without_second_node(cluster, sweep, tmp_path)

    assert done.status == 0, done.output
    assert [place["node"] for place in notes(tmp_path, "places")[3:]] == ["head", "head"]
    assert {point["repeats"][0]["placement"]["node"] for point in done.points} == {cluster.head}
    assert sum("node_lost" in codes(point) for point in done.points) == 2
    assert not any("nodes_differ" in codes(point) for point in done.points)
    assert all(ended(pid) for pair in notes(tmp_path, "children") for pid in pair)


def test_a_search_goes_on_elsewhere_when_its_node_is_lost(cluster, tmp_path):
    search = ["--vary", "flavour=a,b,c", "--slo", "ttft.p50<=60s", "--max-concurrency", 2, "-pt", 4, "-ct", 2]
    sweep = cluster.start(tmp_path, "capacity", *placed("PausesItsSearch", meet=3, slots=1), *search)
    done = finished_without_second_node(cluster, sweep, tmp_path)

    assert done.status == 0, done.output
    answers = [(each["concurrency"], each["binding"]) for each in done.run["capacities"]]
    assert answers == [(1, "failed_requests")] * 3
    assert {place["node"] for place in notes(tmp_path, "places")[6:]} == {"head"}
    assert sum("node_lost" in codes(point) for point in done.points) == 2


def test_a_point_is_given_up_at_its_second_loss_and_none_waits_for_a_node_that_is_gone(cluster, tmp_path):
    sweep = cluster.start(tmp_path, *placed(fault="wait"), *grid((1,)), "--tp", 2)
    wait_until(lambda: notes(tmp_path, "faults"))
    spare = cluster.add("spare", 2, "Other Card")
    cluster.kill_node(cluster.second)
    wait_until(lambda: len(notes(tmp_path, "faults")) == 2)
    cluster.replace_second()
    cluster.kill_node(spare)
    done = finished(sweep, tmp_path)

    assert (done.status, statuses(tmp_path)) == (1, ["crashed"]), done.output
    assert "lost again" in done.points[0]["error"] and "node_lost" in codes(done.points[0])
    assert [place["node"] for place in notes(tmp_path, "places")] == ["second", "spare"]

    sweep = cluster.start(tmp_path, "--resume")
    wait_until(lambda: len(notes(tmp_path, "faults")) == 3)
    cluster.kill_node(cluster.second)
    done = finished(sweep, tmp_path)
    cluster.replace_second()

    assert (done.status, statuses(tmp_path)) == (1, ["failed"]), done.output
    assert "none that is left can hold this point" in done.points[0]["error"]


_UNDER_UV = """
import json, pathlib, sys, time
import ray
from profile_generation.placement.ray.connection import connected
from profile_generation.placement.ray.driver import TASK_OPTIONS

made = pathlib.Path("made").absolute()

def pieces():
    try:
        for _ in range(1000):
            with open(made, "a") as file:
                file.write("x")
            yield bytes(200_000)
    finally:
        made.with_name("ended").touch()

with connected(sys.argv[1]):
    stream = ray.remote(**TASK_OPTIONS)(pieces).remote()
    ray.wait([stream])
    time.sleep(1)
    ray.cancel(stream)
    ray.wait([stream.completed()], timeout=60)
    uploaded = "working_dir" in ray.get_runtime_context().runtime_env
    print(json.dumps([len(made.read_text()), made.with_name("ended").exists(), uploaded]))
"""


def test_under_uv_nothing_is_uploaded_and_a_task_waits_for_a_driver_that_does_not_read(cluster, tmp_path):
    # Ray knows `uv run` by an ancestor's command line. Here that is a shell named uv, with a script named run.
    (tmp_path / "run").write_text('"$@"; exit $?')
    (tmp_path / "driver.py").write_text(_UNDER_UV)
    words = ["bash", "-c", 'exec -a uv bash run "$@"', "bash", sys.executable, "driver.py", cluster.address]
    done = finished(cluster.popen(tmp_path, words), tmp_path)

    assert done.status == 0, done.output
    made, cancelled, uploaded = json.loads(done.stdout)
    assert made <= 5 and cancelled and not uploaded


@pytest.mark.parametrize("count", [1, 2])
def test_client_nodes_agree_with_the_server_and_leave_no_key_with_ray(cluster, tmp_path, count):
    keys = ("sk-from-the-environment", "sk-from-the-command-line")
    # Each request has a length of its own, by which it is found in the server's record.
    rows = [{"timestamp": 20 * n, "input_length": 10 + n, "output_length": 8} for n in range(40)]
    (tmp_path / "trace.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = ["--client-nodes", count, "--client-processes", 2, "--header", f"X-Api-Key: {keys[1]}"]
    with cluster.reference_server() as url:
        words = ["throughput", "trace.jsonl", "oracle", "--url", url, "--verbose", *flags]
        done = cluster.measure(tmp_path, *words, env={"OPENAI_API_KEY": keys[0]})
        truth = cluster.served(url)

    assert done.status == 0, done.output
    [point] = done.points
    client, recording = point["client"], load_recording(done.folder / "points" / point["id"] / "0")
    assert point["metrics"]["requests_ok"] == 40
    assert (recording.request_start_ns - recording.start_ns).tolist() == [20_000_000 * n for n in range(40)]
    during = {
        each["prompt_tokens"]: each
        for each in truth
        if recording.start_ns - 10**7 < each["arrived_ns"] < recording.request_end_ns.max()
    }
    own = [during[tokens] for tokens in recording.request_prompt_tokens]
    sent_late_ms = (np.array([each["arrived_ns"] for each in own]) - recording.request_sent_ns) / 1e6
    token_ns = np.repeat(recording.chunk_ns, recording.chunk_tokens)  # on a busy machine, some share a read
    read_late_ms = (token_ns.reshape(40, 8) - np.array([each["chunk_ns"] for each in own])) / 1e6
    assert len(client["nodes"]) == count
    for number, node in enumerate(client["nodes"]):
        [lead_s] = [s for s in LEADS_S.values() if abs(node["offset_before_ms"] - 1e3 * s) < 100]
        for offset_ms in (node["offset_before_ms"], node["offset_after_ms"]):
            assert abs(offset_ms - 1e3 * lead_s) <= node["uncertainty_ms"]
        mine = recording.fact("client_node") == number
        assert mine.sum() == node["requests"] == 40 // count
        # A busy machine only adds delay, so the least each way shows how the node's timeline lies.
        assert abs(sent_late_ms[mine].min()) < 0.5 and abs(read_late_ms[mine].min()) < 0.5
    assert len({round(node["offset_before_ms"] / 1e3) for node in client["nodes"]}) == count
    assert "Client nodes" in done.stdout
    for path in filter(
        os.path.isfile, [*cluster.folder.glob("ray/session_2*/**/*"), *done.folder.rglob("*")]
    ):
        assert not any(key.encode() in path.read_bytes() for key in keys), path
    assert list(cluster.folder.glob("ray/session_2*/logs/gcs_server.*"))
    wait_until(lambda: not cluster.processes("client.child"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--client-nodes", 3], "and the cluster has 2. Add nodes"),
        (
            ["--client-nodes", 2, "-c", 100_000, "-tr", 1, "-pt", 1, "-ct", 1],
            "100,000 streams need as many local ports",
        ),
    ],
)
def test_client_nodes_that_cannot_hold_a_point_are_refused(cluster, tmp_path, flags, message):
    done = cluster.measure(tmp_path, "oracle", "--url", "http://127.0.0.1:1", *flags)

    assert done.status == 2 and message in done.stderr, done.output
    assert not done.folder.exists()


def test_client_nodes_send_whole_requests(cluster, tmp_path):
    rows = [{"messages": [{"role": "user", "content": "a b c"}], "max_tokens": 3 + n} for n in range(6)]
    (tmp_path / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with cluster.reference_server() as url:
        done = cluster.measure(
            tmp_path, "throughput", "log.jsonl", "oracle", "--url", url, "--client-nodes", 2
        )

    assert done.status == 0, done.output
    assert done.points[0]["metrics"]["output_tokens"] == sum(row["max_tokens"] for row in rows)


def test_localhost_is_refused_for_a_client_node_with_another_address(cluster, tmp_path):
    other = cluster.add_node(0, node_ip_address="127.0.0.2")
    try:
        done = cluster.measure(tmp_path, "oracle", "--url", "http://LocalHost:1", "--client-nodes", 1)
    finally:
        cluster.kill_node(other, until_noticed=True)

    assert done.status == 2 and f"{other[:8]}, localhost is that node itself" in done.stderr, done.output
    assert not done.folder.exists()


_REPLACING = """
import contextlib, json, sys
import ray
from profile_generation.placement.ray.clients import ClientNodes
from profile_generation.placement.ray.connection import connected
from profile_generation.settings.settings import make_settings
from profile_generation.settings.variants import Variant
from profile_generation.workload.points import plan_points

given = {"model": "m", "url": "http://127.0.0.1:1", "ray": sys.argv[1], "client_nodes": 2}
specs = plan_points([Variant(make_settings("sweep", given))])
with connected(sys.argv[1]), contextlib.closing(ClientNodes(specs)) as nodes:
    nodes.open()
    before = nodes.for_next_point()
    for actor in nodes._actors.values():
        ray.kill(actor)
        with contextlib.suppress(ray.exceptions.RayError):
            while ray.get(actor.offer.remote()):
                pass
    # One node is gone, and the spare has died so lately that Ray still lists it.
    _, left = nodes._candidates()
    ray.nodes = lambda: [left | {"NodeID": ray.NodeID.from_random().hex()}, left]
    after = {node.name: node for node in nodes.for_next_point()}
    print(json.dumps([len(after), *(after[node.name] == node for node in before)]))
"""


def test_a_dead_spare_neither_ends_the_run_nor_leaves_a_point_with_fewer_client_nodes(cluster, tmp_path):
    done = finished(cluster.popen(tmp_path, [sys.executable, "-c", _REPLACING, cluster.address]), tmp_path)

    assert done.status == 0, done.output
    assert json.loads(done.stdout) == [2, True, False]  # the worker will name the first; the second is new


def test_a_lost_client_node_fails_its_requests_and_the_rest_are_kept(cluster, tmp_path):
    with cluster.reference_server() as url:
        shapes = ["-pt", 8, 8, "-ct", 4, 3, "--rate", 20, "--duration", 8, "-w", 0]
        sweep = cluster.start(tmp_path, "oracle", "--url", url, "--client-nodes", 2, *shapes)
        wait_until(lambda: any(each["output_tokens"] == 4 for each in cluster.served(url)))
        cluster.kill_node(cluster.second)
        done = finished(sweep, tmp_path)
    lost = cluster.second[:8]
    cluster.replace_second()

    assert (done.status, statuses(tmp_path)) == (1, ["partial", "failed"]), done.output
    point, later = done.points
    metrics, nodes = point["metrics"], {node["name"][-8:]: node for node in point["client"]["nodes"]}
    assert metrics["failures"] == {"node_lost": nodes[lost]["lost_requests"]}
    assert metrics["requests_ok"] == 160 - metrics["requests_failed"] >= 80
    assert point["traffic"]["offered_rate"] == pytest.approx(20, rel=1e-9)
    assert nodes[lost]["offset_after_ms"] is None and nodes[cluster.head[:8]]["lost_requests"] == 0
    assert lost in point["error"] and lost in later["error"]
    wait_until(lambda: not cluster.processes("client.child"))
