"""`capacity` with several settings, shapes and repeats."""

import pytest

from profile_generation.report.rewrite import rewrite
from profile_generation.store.folder import load_run
from tests.support.command import cli, measure
from tests.support.engines import notes
from tests.support.nvml import Driver

pytestmark = pytest.mark.slow
SEARCH = "capacity m --backend tests.support.placed_engines:Slots --slo ttft.p50<=60s --max-concurrency 8"


def test_each_setting_is_a_row_best_first_and_a_resume_measures_only_what_is_left(tmp_path):
    (tmp_path / "stop").touch()
    flags = "-pt 4 -ct 2 --vary slots=none,6,8 --gpu-hour-price 3.6 --target-rate 1e6"
    first = measure(tmp_path, *SEARCH.split(), *flags.split())
    assert first.status == 130 and "No winner yet" in first.stdout

    done = cli(tmp_path, "capacity", "--resume", "--out", "run")
    assert done.status == 0, done.output
    best, second, broken = entries = done.run["capacities"]
    found = [(each["varied"]["slots"], each["concurrency"], each["winner"]) for each in entries]
    assert found == [(8, 8, True), (6, 6, False), ("none", None, False)]
    assert done.run["capacity"] == best and best["replicas"] > 1
    assert (second["binding"], second["ceiling"]) == ("failed_requests", 8)
    assert "no such number" in broken["load_error"] and len(broken["probes"]) == 1
    kept = [point for point in first.points if point["id"] in second["probes"]]
    assert kept and all(point in done.points for point in kept)

    table = done.stdout[done.stdout.index("Capacity, best first") :]
    assert table.index("slots=8") < table.index("slots=6") < table.index("cannot load")
    assert "Winner: slots=8." in table
    rewrite(load_run(done.folder))
    for name in ("report.md", "report.html"):
        table = (done.folder / name).read_text().partition("limited by")[2]
        assert table.index("slots=8") < table.index("slots=6") < table.index("cannot load")


def test_parallel_gives_each_search_a_gpu_and_one_engine(tmp_path):
    flags = "-pt 4 6 -ct 2 2 --repeat 2 --parallel 2 --engine-option slots=8 --engine-option meet=2"
    done = measure(tmp_path, *SEARCH.split(), *flags.split(), env=Driver.create(tmp_path, 2).env)
    assert done.status == 0, done.output
    entries, points = done.run["capacities"], {point["id"]: point for point in done.points}
    assert sorted(each["prompt_tokens"] for each in entries) == [4, 6]
    assert not any(each["winner"] for each in entries)
    for search in (search for each in entries for search in each["repeats"]):
        own = [points[name] for name in search["probes"]]
        assert {point["prompt_tokens"] for point in own} == {search["prompt_tokens"]}
        assert len({tuple(point["repeats"][0]["placement"]["gpus"]) for point in own}) == 1
    places = notes(tmp_path, "places")
    assert len(places) == 4 and places[0]["gpus"] != places[1]["gpus"]
