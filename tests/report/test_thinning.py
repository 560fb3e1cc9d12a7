import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from profile_generation.analysis.point_data import Measured
from profile_generation.report.curves import curves, frontier
from profile_generation.report.html.load_charts import throughput_charts
from profile_generation.report.html.thinning import envelope, tail_curve
from profile_generation.report.html.timeline import timelines
from profile_generation.report.html.token_charts import lines_of
from profile_generation.store.schema.run import Point, Repeat
from tests.support.recordings import recording, request
from tests.support.saved_runs import add_point, bulk, new_run

_VALUES = st.lists(st.integers(0, 10_000), min_size=1, max_size=300).map(lambda found: np.array(found, float))


@given(_VALUES, st.integers(4, 40))
def test_an_envelope_is_short_and_keeps_both_ends_and_both_extremes(values, most):
    kept = envelope(values, most)
    assert len(kept) <= most
    assert (kept[0], kept[-1]) == (0, len(values) - 1)
    assert (values[kept].min(), values[kept].max()) == (values.min(), values.max())


@given(_VALUES, st.integers(8, 40))
def test_a_tail_curve_crosses_each_named_percentile_where_the_tables_have_it(values, most):
    one_in, found = tail_curve(np.append(values, np.nan), most)
    assert len(found) <= most and (np.diff(one_in) > 0).all()
    assert (found[0], found[-1]) == (values.min(), values.max())
    assert found[:-1] == pytest.approx(np.percentile(values, 100 - 100 / one_in[:-1]))
    for odds in (2, 4, 10, 20, 100):
        if odds <= len(values):
            assert np.interp(odds, one_in, found) == pytest.approx(np.percentile(values, 100 - 100 / odds))
        elif odds > 2:
            assert one_in[-1] < odds


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), max_size=20))
def test_the_frontier_is_every_pair_that_none_beats(pairs):
    unbeaten = {a for a in pairs if not any(b != a and b[0] >= a[0] and b[1] >= a[1] for b in pairs)}
    assert frontier(pairs) == sorted(unbeaten, reverse=True)


def test_a_replay_without_a_cap_is_not_charted_as_zero_sessions(tmp_path):
    run = new_run(tmp_path)
    add_point(run, [(recording(request(0, [10, 20])), None)], concurrency=None)
    trade_off, throughput = throughput_charts(curves(run))
    assert (trade_off.traces[0]["text"], throughput.layout["xaxis"]["ticktext"]) == ([""], ["replay"])


def test_each_token_of_a_chunk_has_its_own_position():
    made = recording(request(0, [(100, 2), (130, 3), 170]), request(0, [5, 6], cause="boom"))
    positions, latency_ms = lines_of(Point(id="p"), [made], [], 100).median_by_position
    assert (positions.tolist(), latency_ms.tolist()) == ([3, 4, 5, 6], [10, 10, 10, 40])


def test_one_freeze_among_half_a_million_tokens_survives_in_every_view():
    made, samples = bulk(sessions=500, rounds=2, tokens=500)
    victim = 777
    made.chunk_ns[made.first_chunk[victim] + 333 : made.last_chunk[victim] + 1] += 3_000_000_000
    longest_ms = pytest.approx(3010, abs=50)

    lines = lines_of(Point(id="p"), [made], ["itl_ms"], 40)
    assert lines.tails["itl_ms"][1][-1] == longest_ms
    assert max(zip(*reversed(lines.slowest_by_position))) == (longest_ms, 334)

    (chart,) = timelines(Point(id="p"), "p", [Measured(Repeat(index=0), made, samples)], 150)
    bars = [trace for trace in chart.traces if trace.get("type") == "bar"]
    assert sum(len(trace["x"]) for trace in bars) <= 3 * 150
    assert max(max(trace["customdata"]) for trace in bars if "stall" in trace["name"]) == longest_ms
    assert "of 500 sessions are shown" in chart.caption
