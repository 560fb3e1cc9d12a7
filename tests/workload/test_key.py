"""One key tells points apart in plans, saved runs, comparisons, curves and labels."""

import pickle

import pytest
from msgspec.structs import replace

from profile_generation.analysis.compare.comparison import match
from profile_generation.report.curves import curves
from profile_generation.settings.settings import make_settings
from profile_generation.settings.variants import Variant
from profile_generation.workload.key import PointKey, axes, describe, identity
from profile_generation.workload.points import plan_points
from tests.support.compared import compared, point, run_of

FIELDS = [name for name in PointKey.__struct_fields__ if name != "varied"]


@pytest.mark.parametrize("change", [*({name: 7} for name in FIELDS), {"varied": {"tp": 7}}], ids=str)
def test_every_axis_tells_points_apart(change):
    first, second = point(), replace(point(), **change)
    assert identity(first) != identity(second) and identity(first, *change) == identity(second, *change)
    assert describe(first) != describe(second)
    a, b = run_of(first, second), run_of(second, first)
    assert match(a.points, b.points) == [(first, first, first), (second, second, second)]
    assert [axes(pair) for pair in compared(a, b).points] == [axes(first), axes(second)]
    assert len(curves(a)) == (1 if "concurrency" in change else 2)


def test_variants_that_share_a_label_are_two_curves():
    points = [replace(point(), varied={"python": path}) for path in ("env", "env/bin/python")]
    assert [curve.name for curve in curves(run_of(*points))] == ["128→128 python=env"] * 2


def test_the_grid_is_planned_in_order_and_survives_pickling():
    flags = {"concurrency": [1, 2], "rate": [0.5], "prompt_tokens": [8, 16], "completion_tokens": [4, 2]}
    settings = make_settings("sweep", {"model": "m", "backend": "simulated", **flags})
    specs = plan_points([Variant(settings, {"tp": 2})])
    ids = ["000-c1-r0.5-p8-o4", "001-c1-r0.5-p16-o2", "002-c2-r0.5-p8-o4", "003-c2-r0.5-p16-o2"]
    assert [spec.id for spec in specs] == ids and describe(specs[1]) == "0.5/s c1 16→2 tp=2"
    assert pickle.loads(pickle.dumps(specs)) == specs
