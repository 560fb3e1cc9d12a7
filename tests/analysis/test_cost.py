import pytest

from profile_generation.analysis.cost import price, replicas
from profile_generation.errors import UsageError
from profile_generation.report.sections.cost import tables
from profile_generation.settings.checks import check_variants
from profile_generation.settings.settings import make_settings
from profile_generation.store.schema.inputs import inputs_of
from profile_generation.store.schema.latency import Metrics
from profile_generation.store.schema.run import Point, Run

URL = {"url": "localhost:1"}


def priced(status="ok", **flags):
    metrics = Metrics(output_tok_per_s=1000, output_tokens=10, input_tokens=30)
    inputs = inputs_of(make_settings("sweep", {"gpu_hour_price": 3.6, **flags}))
    price(point := Point(id="p", status=status, metrics=metrics, _inputs=inputs), inputs)
    return point, tables(Run(points=[point]))[0]


@pytest.mark.parametrize(
    ("flags", "gpus", "shown"),
    [(URL | {"server_gpus": 8}, 8, "8"), (URL, 1, "?"), ({"backend": "vllm", "tp": 2, "dp": 2}, 4, "~4")],
)
def test_the_cost_counts_the_gpus_and_says_how_they_are_known(flags, gpus, shown):
    point, table = priced(**flags)
    assert point.cost.cost_per_million_output_tokens == pytest.approx(gpus)
    assert point.cost.cost_per_million_tokens == pytest.approx(gpus / 4)
    assert table.rows[0][1] == shown


def test_a_point_with_failures_has_no_cost():
    point, table = priced("partial")
    assert point.cost is None and "the point is partial" in table.notes[-1]


def test_a_whole_multiple_needs_no_further_replica():
    assert [replicas(rate, 0.7) for rate in (0.1, 2.1, 2.11)] == [1, 3, 4]


@pytest.mark.parametrize(("flags", "told"), [({}, "is for a server"), (URL, "Add --gpu-hour-price")])
def test_a_count_of_gpus_that_nothing_uses_is_refused(flags, told):
    settings = make_settings("sweep", {"model": "m", "server_gpus": 2, **flags})
    with pytest.raises(UsageError, match=told):
        check_variants(settings, [settings])
