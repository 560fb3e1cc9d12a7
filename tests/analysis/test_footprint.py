"""Memory figures, their sources and their tables, from chosen samples."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from profile_generation.analysis.footprint import tokens_in_flight
from profile_generation.report.sections import memory as section
from profile_generation.store.files import DamagedFile, write_arrays
from profile_generation.store.samples import SAMPLES_FILE, load_samples
from profile_generation.store.schema.engine import EngineInfo
from profile_generation.store.schema.run import Environment, Gpu, Hardware, Run
from tests.support.nvml import GIB
from tests.support.recordings import recording, request
from tests.support.samples import analysed, samples, track

MIB = 2**20


def reporting(**values):
    """One request of 100 + 2 tokens, from an engine whose `memory()` gives these values at their peak."""
    series = {key: [(0, 0 if "used" in key else value), (1, value)] for key, value in values.items()}
    return recording(request(0, [1000, 5000], prompt_tokens=100), series=series)


def engine(gpu_uuids=None, **settings):
    return EngineInfo(name="e", settings=settings, gpu_uuids=gpu_uuids)


def shown(point, node_gpus=8):
    hardware = Hardware(gpus=[Gpu(index=index) for index in range(node_gpus)])
    tables = section.tables(Run(points=[point], environment=Environment(hardware=hardware)))
    return {table.title: table for table in tables}


def row(table, index=0):
    return dict(zip((header.replace("\n", " ") for header in table.headers), table.rows[index]))


@pytest.mark.parametrize(("weights_gib", "peak_gib"), [(14, 66.8), (4, 64.8)])
def test_a_preallocated_cache_is_shown_as_reserved_beside_its_setting_and_use(weights_gib, peak_gib):
    pool = (80 - weights_gib) * 0.8 * GIB
    said = reporting(weights_bytes=weights_gib * GIB, kv_pool_bytes=pool, kv_used_bytes=2 * GIB)
    card = track(used_bytes=math.ceil(weights_gib * GIB + pool))
    point = analysed((said, samples(card)), engine=engine(cache_max_entry_count=0.8))
    assert point.memory.gpu_peak_bytes / GIB == pytest.approx(peak_gib)
    assert point.memory.other_bytes == pytest.approx(0, abs=1)
    cells = row(shown(point)["Footprint"])
    assert cells["KV pool (reserved)"] == f"†{peak_gib - weights_gib:.1f} GiB"
    assert cells["cache setting"] == "0.8" and cells["KV in use at the peak"].startswith("†2.00 GiB")


def test_an_engine_that_gives_only_a_share_in_use_gets_estimates():
    described = {"weights_bytes": 14 * GIB, "kv_bytes_per_token": MIB}
    point = analysed(
        (reporting(kv_used_fraction=0.25), samples(track(used_bytes=68 * GIB))),
        engine=engine(cache_max_entry_count=0.8, model_footprint=described),
    )
    memory = point.memory
    found = [memory.kv_pool_bytes, memory.kv_used_peak_bytes, memory.other_bytes]
    assert [size / GIB for size in found] == pytest.approx([52.8, 13.2, 1.2])
    assert memory.sessions_that_fit == int(52.8 * 1024 / 102)
    for name in ("weights_bytes", "kv_pool_bytes", "kv_used_peak_bytes", "other_bytes", "sessions_that_fit"):
        assert point.sources[f"memory.{name}"].startswith("estimated: ")
    assert point.sources["memory.kv_used_peak_fraction"] == "engine"


def test_sessions_take_whole_blocks():
    said = reporting(kv_capacity_tokens=1024, kv_block_tokens=64, kv_pool_bytes=1024 * MIB)
    point = analysed((said, None))
    assert (point.memory.sessions_that_fit, point.memory.kv_bytes_per_token) == (8, MIB)
    assert point.sources["memory.sessions_that_fit"] == "engine"


def test_kv_in_use_is_estimated_from_the_tokens_in_flight():
    both = [request(0, [1, 2], prompt_tokens=100), request(0, [1, 2], prompt_tokens=50)]
    said = recording(*both, request(3, [4, 5], prompt_tokens=120))
    point = analysed((said, None), engine=engine(model_footprint={"kv_bytes_per_token": 10}))
    assert point.memory.kv_used_peak_bytes == 1540
    assert point.sources["memory.kv_pool_bytes"] == "absent: the engine does not report it"


@pytest.mark.parametrize(
    ("described", "sessions", "used_bytes"),
    [
        ({"state_bytes_per_request": 3980, "state_in_pool": True}, 2, 5000),
        ({"state_bytes_per_request": 3980, "state_in_pool": False}, 9, 1020),
        ({"windows": [[20, 0.5]], "frees_windows": True}, 16, 610),
        ({"windows": [[20, 0.5]], "frees_windows": False}, 9, 1020),
    ],
)
def test_states_and_windows_count_as_the_engine_holds_them(described, sessions, used_bytes):
    footprint = {"kv_bytes_per_token": 10, **described}
    point = analysed((reporting(kv_pool_bytes=10_000), None), engine=engine(model_footprint=footprint))
    assert (point.memory.sessions_that_fit, point.memory.kv_used_peak_bytes) == (sessions, used_bytes)
    assert point.memory.state_bytes_per_request == described.get("state_bytes_per_request")
    said = "state of ~3.89 KiB" in " ".join(shown(point)["Footprint"].notes)
    assert said == ("state_in_pool" in described)


def test_a_missing_kv_figure_has_the_config_s_reason():
    described = {"weights_bytes": GIB, "kv_absent": "its config.json declares x"}
    point = analysed((reporting(), None), engine=engine(model_footprint=described))
    assert point.sources["memory.kv_bytes_per_token"].endswith("and its config.json declares x")


def test_polls_that_missed_every_request_do_not_say_that_no_cache_was_used():
    point = analysed((reporting(kv_used_bytes=0, kv_used_fraction=0, kv_bytes_per_token=10), None))
    assert (point.memory.kv_used_peak_bytes, point.memory.kv_used_peak_fraction) == (1020, None)
    assert point.sources["memory.kv_used_peak_bytes"].startswith("estimated")


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(1, 20), st.integers(1, 500)), min_size=1))
def test_tokens_in_flight_is_within_a_token_a_request_of_a_plain_count(shapes):
    requests = [request(at, range(at + 1, at + 1 + n), prompt_tokens=prompt) for at, n, prompt in shapes]
    counted = max(sum(p + now - at for at, n, p in shapes if at < now <= at + n) for now in range(72))
    assert counted - len(shapes) <= tokens_in_flight(recording(*requests)) <= counted + 1e-6


def test_the_rest_of_a_cpu_engine_comes_from_host_memory_and_is_never_negative():
    said = reporting(weights_bytes=GIB, kv_pool_bytes=GIB)
    assert analysed((said, samples(host_bytes=3 * GIB)), engine=engine([])).memory.other_bytes == GIB
    point = analysed((said, samples(host_bytes=GIB)), engine=engine([]))
    assert point.memory.other_bytes is None and "more than the peak" in point.sources["memory.other_bytes"]


def test_peaks_are_shown_per_process_gpu_and_node_and_for_each_gpu():
    cards = track(2, 11 * GIB, baseline_bytes=GIB), track(3, 12 * GIB)
    point = analysed((reporting(weights_bytes=8 * GIB, kv_pool_bytes=10 * GIB), samples(*cards)))
    tables = shown(point)
    cells = row(tables["Memory"])
    peaks = [cells[f"peak per {each}"] for each in ("process", "GPU", "node (extrapolated)")]
    assert (cells["GPUs"], peaks) == ("2,3", ["22.0 GiB", "11.0 GiB", "88.0 GiB"])
    assert [row(tables["Footprint by GPU"], i)["other memory"] for i in (0, 1)] == ["~1.00 GiB", "~3.00 GiB"]
    csv = {column.name: column.value(point) for column in section.COLUMNS}
    assert (csv["gpu_indices"], csv["each_gpu_peak_gib"], csv["gpu_peak_gib"]) == ("2 3", "10.000 12.000", 22)
    assert (csv["memory_from_engine"], csv["memory_estimated"]) == ("weights kv_pool", "other")


def test_repeats_give_the_highest_peak_that_is_the_engines_own():
    spoiled = track(0, 70 * GIB, own_peak_bytes=None, shared="a job", disturbed=True)
    repeats = [(None, samples(card)) for card in (spoiled, track(1, 12 * GIB), track(2, 10 * GIB))]
    point = analysed(*repeats, (None, None))
    assert [(gpu.index, gpu.peak_bytes) for gpu in point.memory.gpus] == [(1, 12 * GIB)]
    assert [notice.code for notice in point.warnings] == ["gpu_shared"]


@pytest.mark.parametrize(("lost_ms", "peak_bytes"), [(5000, None), (9800, 20 * GIB)])
def test_a_sum_with_a_gpu_that_was_lost_for_long_is_unknown(lost_ms, peak_bytes):
    used = lambda ms: 10 * GIB if ms < lost_ms else math.nan  # noqa: E731
    lost = track(1, used, own_peak_bytes=None, memory_error="GPU is lost")
    point = analysed((None, samples(track(0), lost)))
    assert point.memory.gpu_peak_bytes == peak_bytes
    assert ("GPU is lost" in point.sources["memory.gpu_peak_bytes"]) == (peak_bytes is None)


@pytest.mark.parametrize(
    ("found", "settings", "reason"),
    [
        (None, {}, "the monitor left no samples"),
        (samples(), {}, "no NVIDIA driver"),
        (samples(), {"url": "http://127.0.0.1:1"}, "--gpus"),
    ],
)
def test_every_absent_figure_has_a_reason(found, settings, reason):
    point = analysed((reporting(), found), settings=settings)
    assert reason in point.sources["memory.gpu_peak_bytes"]
    for name in set(point.memory.__struct_fields__) - {"gpus", "cache_max_entry_count"}:
        assert (getattr(point.memory, name) is None) == point.sources[f"memory.{name}"].startswith("absent: ")


def test_a_damaged_file_of_samples_is_named(tmp_path):
    arrays = vars(samples(track()))
    for damaged in ({**arrays, "power_w": np.zeros(3)}, {"memory_ns": arrays["memory_ns"]}):
        write_arrays(tmp_path / SAMPLES_FILE, damaged)
        with pytest.raises(DamagedFile, match=SAMPLES_FILE):
            load_samples(tmp_path)


@pytest.mark.parametrize(
    ("cached", "prefixes", "fit", "used"),
    [(576, 1, 23, 576 + 8 * 26), (576, 2, 14, 2 * 576 + 8 * 26), (576, 8, 3, 2048), (0, 1, 3, 2048)],
)
def test_shared_blocks_count_once(cached, prefixes, fit, used):
    told = {
        "kv_capacity_tokens": 2048,
        "kv_block_tokens": 64,
        "kv_bytes_per_token": 1,
        "cached_tokens_total": cached,
    }
    requests = [request(0, [1000, 5000], prompt_tokens=600) for _ in range(8)]
    said = recording(*requests, series={name: [(0, value)] for name, value in told.items()})
    flags = {"prompt_tokens": 600, "shared_prefix": 576, "num_prefixes": prefixes}
    memory = analysed((said, None), settings=flags).memory
    assert (memory.sessions_that_fit, memory.kv_used_peak_bytes) == (fit, used)


def test_a_servers_shared_gpu_gets_advice_that_url_takes():
    watched = (reporting(), samples(track(shared="another job")))
    (notice,) = analysed(watched, settings={"url": "localhost:1"}).warnings
    assert notice.code == "gpu_shared" and "--wait-for-idle" not in notice.message
