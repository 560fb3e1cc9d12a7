"""Models fitted to saved runs of an engine whose costs and rules are known."""

import dataclasses
import math

import numpy as np
import pytest

from profile_generation.errors import UsageError
from profile_generation.predict.bands import predict
from profile_generation.predict.events import events_of
from profile_generation.predict.fit import fit, misfits
from profile_generation.predict.limits import most_sequences
from profile_generation.predict.load import Lengths, Load
from profile_generation.predict.outcome import FIGURES, measured_outcome
from profile_generation.protocol.recorder import FAILED
from tests.support.recordings import recording, request
from tests.support.saved_runs import add_point, new_run
from tests.support.stepped_engine import Truth, run_steps, varied_shapes

PLAIN = Truth(jitter=0.02)


def fitted(folder, recordings, settings=None, **flags):
    """`recordings` holds pairs of concurrency and recording. `settings` are those that the engine reports."""
    run = new_run(folder, **flags)
    for concurrency, each in recordings:
        add_point(run, [(each, None)], concurrency=concurrency)
        run.points[-1].engine.settings.update(settings or {})
    return fit(run, run.points)


def levels(truth, concurrencies=(1, 4, 16)):
    return [(each, run_steps(truth, varied_shapes(15 + 6 * each, each), each)) for each in concurrencies]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return fitted(tmp_path_factory.mktemp("plain"), levels(PLAIN))


def test_the_costs_are_found_and_no_limit_is_made_up(plain):
    costs = plain.engine.costs
    found = (costs.step, costs.sequence, costs.context_token, costs.prompt_token)
    assert found == pytest.approx((10, 0.3, 0.002, 0.06), rel=0.06)
    assert costs.request == pytest.approx(2, abs=0.5)
    assert (plain.engine.scheduler.mixed, plain.sources, misfits(plain)) == (True, {}, [])


@pytest.mark.parametrize(
    ("rules", "learned"),
    [
        ({"token_budget": 128}, {"mixed": True, "token_budget": 128}),
        ({"mixed": False, "token_budget": 256}, {"mixed": False, "token_budget": 256, "company_steps": 0}),
        ({"mixed": False, "company_steps": 7, "padded": True}, {"company_steps": 7, "token_budget": None}),
        ({"max_sequences": 6}, {"max_sequences": 6, "cache_size": None}),
        ({"cache_tokens": 2000}, {"cache_size": pytest.approx(2000, rel=0.05), "max_sequences": None}),
        ({"cache_tokens": 2000, "preempts": True}, {"cache_size": pytest.approx(2000, rel=0.05)}),
    ],
    ids=["chunked", "chunked apart", "company and padding", "sequences", "reserving", "preempting"],
)
def test_rules_are_learned_and_predict_another_load(tmp_path, rules, learned):
    truth = dataclasses.replace(PLAIN, **rules)
    model = fitted(tmp_path, levels(truth))
    assert {name: getattr(model.engine.scheduler, name) for name in learned} == learned
    shapes = varied_shapes(150, seed=99, longest=300)
    measured = measured_outcome([run_steps(truth, shapes, 12)])
    prediction = predict(model, Load(Lengths(*np.array(shapes).T), 12, in_order=True))
    for name in ("tpot.p50", "e2e.p50", "output_tok_per_s"):
        assert prediction.figures[name].value == pytest.approx(measured.figure(name), rel=0.06)


def test_the_band_holds_most_measurements_and_is_narrow(plain):
    prediction = predict(plain, Load(plain.lengths, 8, requests=100))
    measured = [measured_outcome([run_steps(PLAIN, varied_shapes(100, 50 + n), 8)]) for n in range(12)]
    held = [
        band.low <= each.figure(name) <= band.high
        for each in measured
        for name, band in prediction.figures.items()
    ]
    assert np.mean(held) >= 0.8
    assert np.median([band.high / band.value for band in prediction.figures.values()]) < 1.15
    assert not prediction.extrapolated
    assert not prediction.assumed_absent


def test_the_band_widens_beyond_the_run_and_says_what_it_assumes(plain):
    near, far = (predict(plain, Load(Lengths.fixed(200, 20), each, requests=4 * each)) for each in (32, 128))
    assert (near.beyond, far.beyond) == ({"in_flight": 2}, {"in_flight": 8})
    assert far.assumed_absent == ("max_sequences", "cache_size")
    for name in FIGURES:
        assert (
            far.figures[name].high / far.figures[name].low > near.figures[name].high / near.figures[name].low
        )


def test_a_traces_band_widens_near_saturation(plain):
    def width(gap_s):
        trace = Load(plain.lengths.take(np.zeros(200, int)), 1, starts_s=np.arange(200) * gap_s)
        band = predict(plain, trace).figures["e2e.p50"]
        return band.high / band.low

    service_s = predict(plain, Load(plain.lengths.take(np.zeros(1, int)), 1)).duration_s
    assert width(1.005 * service_s) > 2 * width(2 * service_s)


def test_a_reported_cache_binds_before_any_point_reached_it(tmp_path):
    series = {"kv_capacity_tokens": (np.array([0]), np.array([3000.0]))}
    model = fitted(tmp_path, [(c, dataclasses.replace(r, series=series)) for c, r in levels(PLAIN, (1, 4))])
    assert model.sources == {"cache_size": "engine"}
    assert {each.scheduler.cache_rule for each in (model.engine, *model.rivals)} == {
        "growing",
        "reserved",
        "peak",
    }
    assert predict(model, Load(model.lengths, 32, requests=100)).limits_reached == ("cache_size",)
    assert predict(model, Load(Lengths.fixed(3000, 8), 1)).absent == dict.fromkeys(FIGURES, "too_large")


@pytest.mark.parametrize(
    ("flags", "reported", "limit"),
    [
        ({}, 4, None),
        ({}, 40, None),  # as for an open loop or a search, whose sessions are not those of a point
        ({"max_batch_size": 4}, 4, 4),
        ({"engine_option": {"max_batch_size": 4}}, 4, 4),
        ({"backend": "pytorch"}, 4, None),
        ({"backend": "pytorch"}, 128, 128),
        ({"backend": "vllm"}, 4, 4),
    ],
)
def test_a_batch_size_that_was_sized_for_the_run_is_no_limit(tmp_path, flags, reported, limit):
    model = fitted(tmp_path, levels(PLAIN, (1, 4)), {"max_batch_size": reported}, **flags)
    assert model.engine.scheduler.max_sequences == limit


def test_no_figure_is_given_for_what_the_run_cannot_tell(tmp_path):
    model = fitted(tmp_path / "one length", [(c, run_steps(PLAIN, [(100, 12)] * 3 * c, c)) for c in (1, 4)])
    assert predict(model, Load(Lengths.fixed(400, 12), 2)).absent == dict.fromkeys(FIGURES, "prompt_length")
    assert predict(model, Load(Lengths.fixed(100, 1), 2, requests=4)).absent == {"tpot.p50": "no_sample"}
    alone = fitted(tmp_path / "alone", levels(PLAIN, (1,)))
    assert predict(alone, Load(alone.lengths, 2)).absent == dict.fromkeys(FIGURES, "batching")
    assert not predict(alone, Load(alone.lengths, 1)).absent
    short = fitted(tmp_path / "one token", [(1, run_steps(PLAIN, [(100, 1), (200, 1)] * 3, 1))])
    assert predict(short, Load(Lengths.fixed(100, 9), 1)).absent == dict.fromkeys(FIGURES, "output_length")


def test_one_load_of_one_shape_says_nothing_of_another_load(tmp_path):
    model = fitted(tmp_path, [(8, run_steps(PLAIN, [(100, 12)] * 24, 8))])
    for load in ({"concurrency": 1}, {"concurrency": 64}, {"rate": 5}):
        assert predict(model, Load(model.lengths, **load)).absent == dict.fromkeys(FIGURES, "batching")
    assert not predict(model, Load(model.lengths, 8)).absent


def test_a_burst_may_reach_the_first_step_whole(tmp_path):
    def rounds(sessions):
        starts = [(at, session) for at in (0, 51, 102) for session in range(sessions)]
        return recording(*(request(at, [at + 20, at + 30, at + 40, at + 50], session=n) for at, n in starts))

    model = fitted(tmp_path, [(each, rounds(each)) for each in (1, 4, 8)])
    assert misfits(model) == []
    figures = predict(model, Load(model.lengths, 6, requests=18)).figures
    assert figures["ttft.p95"].value == pytest.approx(20, rel=0.02)


def test_sessions_in_lockstep_do_not_show_prompts_that_arrive_during_replies(tmp_path, plain):
    def rounds(sessions):
        starts = [(at, session) for at in (0, 131, 262) for session in range(sessions)]
        return recording(*(request(at, range(at + 20, at + 131, 10), session=n) for at, n in starts))

    model = fitted(tmp_path, [(each, rounds(each)) for each in (1, 4, 8)])
    assert not predict(model, Load(model.lengths, 6, requests=18)).extrapolated
    for load in ({"concurrency": 6, "stagger_s": 0.13}, {"rate": 20}):
        found = predict(model, Load(model.lengths, requests=36, **load))
        assert found.overlap_unseen and found.extrapolated
        assert not predict(plain, Load(plain.lengths, requests=36, **load), most_runs=1).overlap_unseen


def test_steps_that_scatter_widen_the_band(plain):
    def width(step_error):
        model = dataclasses.replace(plain, step_error=step_error)
        band = predict(model, Load(Lengths.fixed(200, 20), 4, requests=8)).figures["tpot.p50"]
        return band.high / band.value

    assert width(0.01) == width(0.04) < 1.1 < 1.3 < width(0.15)


def test_a_point_of_another_engine_is_not_reproduced(tmp_path):
    slow = dataclasses.replace(PLAIN, step_ms=30)
    model = fitted(tmp_path, [*levels(PLAIN, (1, 2)), *levels(slow, (3,)), *levels(PLAIN, (4, 8))])
    assert misfits(model)[0][0] == "002"
    doubted = predict(model, Load(model.lengths, 3)).figures["tpot.p50"]
    assert doubted.high / doubted.low > math.exp(0.5)


def test_a_correction_keeps_percentiles_in_order(plain):
    def with_low_tail(point):
        ttft_ms = point.measured.samples_ms["ttft"]
        samples_ms = point.measured.samples_ms | {"ttft": np.minimum(ttft_ms, np.median(ttft_ms))}
        return dataclasses.replace(point, measured=dataclasses.replace(point.measured, samples_ms=samples_ms))

    model = dataclasses.replace(plain, points=[with_low_tail(each) for each in plain.points])
    figures = predict(model, Load(Lengths.fixed(200, 20), 1, requests=5)).figures
    assert figures["ttft.p95"].value >= figures["ttft.p50"].value
    assert figures["ttft.p95"].low >= figures["ttft.p50"].low


def test_tokens_that_came_in_bunches_show_no_steps(tmp_path):
    bunched = recording(*(request(100 * n, [100 * n + 50] * 4, conversation=n) for n in range(5)))
    with pytest.raises(UsageError, match="steps cannot be told apart"):
        fitted(tmp_path, [(1, bunched)])


def test_several_tokens_a_step_are_learned(tmp_path):
    def reply(start_ms):
        return request(start_ms, [start_ms + 20, *((start_ms + 20 + 10 * n, 3) for n in range(1, 6))])

    model = fitted(tmp_path, [(1, recording(*(reply(80 * n) for n in range(5))))])
    figures = predict(model, Load(Lengths.fixed(10, 13), 1, requests=3)).figures
    assert [figures[name].value for name in ("tpot.p50", "e2e.p50")] == pytest.approx([10 / 3, 60], rel=0.01)


def test_the_largest_batch_counts_requests_whose_first_token_was_held():
    running, brief = request(0, [10, 20, 30, 50, 60]), request(25, [40])
    held = request(25, [(50, 2), 60])
    assert most_sequences([events_of(recording(running, brief, held))], mixed=False) == 3


def test_points_that_would_mislead_are_left_out(tmp_path):
    (_, good), (_, other) = levels(PLAIN, (2, 4))
    failing = dataclasses.replace(other, request_outcome=np.where(np.arange(len(other.ok)) % 4, 0, FAILED))
    whole = dataclasses.replace(other, streamed=False)
    model = fitted(tmp_path / "some", [(2, good), (4, failing), (4, whole)])
    assert model.left_out == {"001": "26% of its requests failed", "002": "its tokens were not streamed"}
    with pytest.raises(UsageError, match="000: its tokens were not streamed"):
        fitted(tmp_path / "none", [(4, whole)])


def test_a_repeat_that_was_cut_short_is_left_out(tmp_path):
    run = new_run(tmp_path)
    for concurrency, each in levels(PLAIN, (1, 2)):
        add_point(run, [(each, None)], concurrency=concurrency)
    run.points[1].repeats[0].incomplete = True
    assert fit(run, run.points).left_out == {"001": "it was cut short"}
