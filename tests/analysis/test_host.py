import dataclasses

import numpy as np
import pytest

from profile_generation.analysis import host
from profile_generation.analysis.point_data import Measured, PointData
from profile_generation.store.samples import load_samples
from profile_generation.store.schema.inputs import Inputs
from profile_generation.store.schema.run import Point, Repeat
from tests.support.command import ROOT
from tests.support.recordings import recording, request
from tests.support.samples import TIMES_MS, samples, warnings


def waits(**shares):
    """Samples in which each series grows by its share of the time, or by a function of the time in ms."""
    totals = {
        f"{name}_ms": np.cumsum([100.0 * (share(ms) if callable(share) else share) for ms in TIMES_MS])
        for name, share in ({"cpu_steal": 0} | shares).items()
    }
    return dataclasses.replace(samples(), **totals)


def warning(*repeats, spans_ms=((1000, 9000),)):
    recorded, point = recording(*(request(begin, [end]) for begin, end in spans_ms)), Point(id="p")
    host.annotate(point, PointData(Inputs(), [Measured(Repeat(index=0), recorded, each) for each in repeats]))
    return warnings(point).get("host_busy")


@pytest.mark.parametrize(
    ("shares", "words"),
    [
        (
            {"engine_held": 0.1, "cpu_pressure": 0.3},
            "the engine from a CPU for 10% of the measured time (CPU pressure 30%)",
        ),
        ({"engine_held": 0.01, "client_held": 0.2}, "the client from a CPU for 20% of the measured time, so"),
        ({"client_held": 0.2}, "the client from a CPU for 20%"),
        ({"engine_held": 0.01, "cpu_steal": 0.12}, "hypervisor gave 12%"),
        ({"engine_held": 0.02, "engine_wait": 1, "cpu_pressure": 1}, None),
        ({"engine_held": lambda ms: ms <= 1000}, None),
    ],
)
def test_the_warning_says_who_was_held_up_while_it_was_measured(shares, words):
    found = warning(waits(engine_held=0), waits(**shares))
    assert words in found if words else found is None


def test_idle_time_does_not_thin_a_delay_out_and_overlapping_requests_count_once():
    busy = waits(engine_held=lambda ms: 0.2 * (1000 < ms <= 2000))
    assert "for 10%" in warning(busy, spans_ms=((1000, 2000), (1200, 1500), (8000, 9000)))


def test_a_point_too_short_to_tell_is_silent():
    assert warning(waits(engine_held=0.2), spans_ms=((1000, 1100),)) is None


def test_stalls_get_the_delays_of_others_of_steal_and_of_a_quota():
    found = waits(engine_held=0.1, client_held=0.3, cpu_steal=0.02, cpu_throttled=0.05)
    assert host.held_up(found)[1][1:] == pytest.approx(37) and host.why_unseen(found) is None


def test_a_run_of_the_first_release_has_unknown_waits():
    old = load_samples(next((ROOT / "tests/e2e/format-1/points").glob("*/0")))
    assert host.held_up(old) is None and "did not record" in host.why_unseen(old) and warning(old) is None
