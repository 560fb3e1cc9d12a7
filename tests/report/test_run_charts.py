"""Which charts a run gets."""

from profile_generation.report.html.run_charts import run_charts
from tests.support.recordings import recording, request
from tests.support.saved_runs import add_point, new_run


def chart_ids(charts):
    assert charts.failed == []
    return [chart.id for chapter in charts.chapters.values() for chart in chapter]


def test_a_run_in_which_nothing_worked_or_nothing_streamed(tmp_path):
    run = new_run(tmp_path)
    add_point(run, [(None, None)], status="crashed", error="SIGSEGV")
    assert chart_ids(run_charts(run, None, False)) == []
    add_point(run, [(recording(request(0, [(500, 20)]), streamed=False), None)], concurrency=None, rate=2.0)
    ids = chart_ids(run_charts(run, None, False))
    assert ids[:4] == ["trade-off", "throughput", "load-e2e_ms", "tail-e2e_ms"]


def test_the_speeds_of_a_replay_share_one_frontier(tmp_path):
    run = new_run(tmp_path)
    for speed, times_ms in ((1.0, [10, 20]), (2.0, [1, 2])):
        add_point(run, [(recording(request(0, times_ms)), None)], concurrency=None, replay_speed=speed)
    frontier = run_charts(run, None, False).chapters["Throughput"][0].traces[0]
    assert {y for y in frontier["y"] if y > 0} == {1000}


def test_chunks_get_their_gaps_charted_and_a_failed_point_keeps_its_timeline(tmp_path):
    run = new_run(tmp_path)
    add_point(run, [(recording(request(0, [100, (130, 3), (160, 3)])), None)])
    add_point(run, [(recording(request(0, [], cause="refused")), None)], status="failed", error="refused")
    charts = run_charts(run, None, False)
    assert "tail-chunk_gap_ms" in chart_ids(charts)
    assert charts.timelines[1].title == "c1 128→128 #2"
    assert [trace["name"] for trace in charts.timelines[1].traces] == ["failed"]
