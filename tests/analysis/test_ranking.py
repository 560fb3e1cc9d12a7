import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from profile_generation.analysis.ranking import merged, ranked
from profile_generation.report.sections.capacities import tables
from profile_generation.report.terminal import print_tables
from profile_generation.settings.settings import make_settings
from profile_generation.settings.variants import Variant
from profile_generation.store.schema.run import Run
from profile_generation.store.schema.traffic import Capacity, answered_load
from profile_generation.sweep.capacity import find_answer
from profile_generation.sweep.searches import plan_searches
from profile_generation.workload.spec import rows_of
from tests.support.simulated_queue import Queue, probes_for
from tests.support.traffic import settings_for, sharegpt

SLO = "ttft.p90<=60ms"


def setting(name, *loads, **fields):
    searches = [Capacity(concurrency=load, outcome="found", binding=SLO, **fields) for load in loads]
    for each in searches:
        each.varied = {"variant": name}
    return merged(searches)


def searched(name, queue, **flags):
    capacity = find_answer(*probes_for(slo=SLO, **flags), queue.measure, checks_above=True)
    capacity.varied = {"variant": name}
    return capacity


def verdict(*settings):
    (table,) = tables(Run(capacities=ranked(settings)))
    return " ".join(table.notes)


def test_equal_settings_seldom_get_a_winner_and_far_apart_ones_always():
    random = np.random.default_rng(0)

    def has_winner(means):
        loads = [random.normal(mean, 2, 3).round().tolist() for mean in means]
        return ranked([setting(str(at), *each) for at, each in enumerate(loads)])[0].winner

    assert sum(has_winner((40, 40, 40)) for _ in range(300)) <= 15
    assert all(has_winner((40, 60, 40)) for _ in range(30))


@given(st.lists(st.lists(st.integers(1, 99), min_size=2, max_size=4), min_size=2, max_size=4))
def test_only_the_first_can_win_and_never_over_its_own_copy(loads):
    settings = [setting(str(at), *each) for at, each in enumerate(loads)]
    order = ranked(settings)
    assert [answered_load(each) for each in order] == sorted(
        (answered_load(each) for each in settings), reverse=True
    )
    assert not any(each.winner for each in order[1:])
    assert not any(each.winner for each in ranked([*settings, order[0]]))


@pytest.mark.parametrize(("slots", "wins"), [(16, False), (18, False), (19, True)])
def test_single_searches_must_be_a_quarter_apart(slots, wins):
    # Only the probe at 16 misses a limit of 15, so the ceiling needs a probe of its own.
    low = searched("low", Queue(15))
    assert (low.concurrency, low.ceiling) == (15, 19)
    assert ("Winner: high." in verdict(low, searched("high", Queue(slots)))) == wins


def test_one_unlucky_probe_does_not_make_a_winner():
    class Unlucky(Queue):
        def measure(self, spec):
            self.prefill_s = 0.05 if self.specs else 0.5
            return super().measure(spec)

    unlucky = searched("unlucky", Unlucky(24))
    assert unlucky.concurrency == 24
    assert "No winner" in verdict(unlucky, searched("lucky", Queue(24)))


def test_no_winner_over_an_upper_bound_a_disturbed_search_or_another_shape():
    high = setting("high", 90, 90)
    assert "Winner: high" in verdict(
        setting("high", 90, 90, disturbed_by=["host_busy"]), setting("low", 8, 8)
    )
    assert "disturbed low" in verdict(high, setting("low", 8, 8, disturbed_by=["host_busy"]))
    assert "inner" not in verdict(high, setting("low", 8, 8, prompt_tokens=9, completion_tokens=9))
    bounded = [searched(name, Queue(24), max_concurrency=8) for name in "ab"]
    assert "No winner: b still passed at the upper bound" in verdict(*bounded)


def test_a_disturbed_leader_is_not_said_to_be_within_the_noise():
    notes = verdict(
        setting("two", 80, 84, gpus=2, disturbed_by=["host_busy"]), setting("one", 79, 82, gpus=1)
    )
    assert "No winner: other programs disturbed two, so two cannot be told from one." in notes
    notes = verdict(
        setting("two", 80, 84, gpus=2, disturbed_by=["host_busy"]), setting("one", 39, 42, gpus=1)
    )
    assert "For each GPU, no winner: other programs disturbed two" in notes
    assert "No winner: a is within the noise of b" in verdict(setting("a", 80, 84), setting("b", 79, 82))


def test_the_most_for_each_gpu_is_named_too():
    notes = verdict(setting("two", 60, 61, gpus=2), setting("one", 40, 41, gpus=1))
    assert "Winner: two." in notes and "For each GPU, one serves the most, by more than the noise." in notes


def test_long_names_fold_and_no_figure_does(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    costly = {"gpus": 8, "cost_per_million_output_tokens": 1234.5, "replicas": 12_345}
    names = [f"max_num_batched_tokens={n} kv_cache_dtype=fp8_e5m2 {'x' * 60}" for n in (1, 2)]
    settings = [setting(name, 1000, 1024, 2048, **costly) for name in names]
    print_tables(tables(Run(capacities=ranked(settings), settings={"target_rate": 1e5})))
    shown = capsys.readouterr().out
    assert max(map(len, shown.splitlines())) <= 80
    assert shown.count("1024 (1000–2048)") == shown.count("~12,345") == shown.count(SLO) == 2


@pytest.mark.parametrize("load", ["concurrency", "rate"])
def test_replicas_round_up(load):
    # Four slots serve 12.1 requests a second.
    flags = {"search": load, "arrival": "constant"} if load == "rate" else {}
    assert searched("a", Queue(4), target_rate=55, **flags).replicas == 5


def test_searches_on_one_server_send_no_prompt_twice(tmp_path):
    flags = {"slo": SLO, "url": "localhost:1", "repeat": 2, "num_prompts": 6, "max_concurrency": 2}
    path = sharegpt(tmp_path, [(f"{n:04}", "7777") for n in range(40)])
    searches = plan_searches([Variant(settings_for("capacity", dataset=path, **flags))])
    specs = [search.own(search.probes.at_concurrency(2), at) for search in searches for at in range(2)]
    texts = [row[0].text for spec in specs for row in rows_of(spec, 0)]
    assert len(set(texts)) == len(texts) == 24
    assert len({spec.id for spec in specs}) == len({spec.prompt_range.first_serial for spec in specs}) == 4


def test_a_search_without_a_warm_up_starts_its_sessions_together():
    assert make_settings("capacity", {"warmup_round": 0}).stagger == 0
    assert make_settings("capacity", {}).stagger == "auto"
