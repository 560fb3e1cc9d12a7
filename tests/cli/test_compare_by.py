"""`compare --by` between the variants of one run, and `compare` between capacity searches."""

import json
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from profile_generation.analysis.ranking import merged
from profile_generation.cli.main import main
from profile_generation.store.schema.traffic import Capacity, Objective, Slo
from tests.support.compared import point, run_of, saved, scaled, simulate, variants_of

DRIFTING = (100, 131, 88, 117, 95)


@pytest.fixture
def compare(tmp_path, capsys, monkeypatch):
    """Takes the words of the command, of which any may be a run."""
    monkeypatch.setenv("COLUMNS", "400")

    def run(*words):
        folders = (tmp_path / f"run-{len(list(tmp_path.iterdir()))}" for _ in words)
        words = [saved(next(folders), each) if hasattr(each, "points") else each for each in words]
        output = tmp_path / "out.json"
        output.write_text("{}")
        status = main(["compare", *map(str, words), "--json", str(output)])
        found = json.loads(output.read_text())
        return SimpleNamespace(status=status, text="".join(capsys.readouterr()), json=found)

    return run


def changes(found, position=0):
    return {each["metric"]: each for each in found.json["points"][position]["changes"]}


def by_speed(key, *values):
    return variants_of(key, {value: [point(rate=scaled(n + 1))] for n, value in enumerate(values)})


def test_pairs_find_what_a_gateway_costs_where_drift_hides_it_from_two_runs(compare):
    direct = point(ttft=DRIFTING)
    gateway = point(ttft=[base + cost for base, cost in zip(DRIFTING, (8, 8.2, 7.8, 8.1, 7.9))])
    run = variants_of("variant", {"direct": [direct], "gateway": [gateway]})
    found = compare(run, "--by", "variant", "--fail-if-worse", "5%")
    for name in ("ttft.p50", "e2e.p50"):
        cost = [changes(found)[name][key] for key in ("difference_low", "difference", "difference_high")]
        assert cost == pytest.approx([7.804, 8, 8.196], abs=1e-3)
    assert (found.status, "+8.00 ± 0.20 ms" in found.text, "drift steadily" in found.text) == (3, True, False)
    apart = changes(compare(run_of(direct), run_of(gateway)))["ttft.p50"]
    assert (apart["verdict"], apart["paired"], apart["difference"]) == ("no detectable change", False, 8)


def test_a_steady_drift_that_could_pass_for_the_change_is_named(compare):
    warming = [100 * 1.02**step for step in range(10)]
    run = variants_of("tp", {1: [point(ttft=warming[::2])], 2: [point(ttft=warming[1::2])]})
    assert (
        "drift steadily from pass to pass: ttft.p50 at c1 128→128 tp=2 (+4.0%)"
        in compare(run, "--by", "tp").text
    )


def test_repeats_of_different_passes_are_not_paired(compare):
    a, b = point(), point()
    a.repeats[0].metrics, b.repeats[1].metrics = (replace(a.metrics, output_tok_per_s=None),) * 2
    found = changes(compare(variants_of("tp", {1: [a], 2: [b]}), "--by", "tp"))
    assert (found["output_tok_per_s"]["paired"], found["ttft.p50"]["paired"]) == (False, True)


def test_each_point_meets_the_baseline_that_shares_its_other_keys(compare):
    def grid(factor):
        loads = [(c, policy) for c in (1, 2) for policy in (0, 8)]
        return [
            replace(point(c, rate=scaled(factor * (c + q))), varied={"quant_policy": q}) for c, q in loads
        ]

    run = variants_of("tp", {1: grid(1), 2: grid(2)[::-1], 4: grid(3)})
    found = compare(run, "--by", "tp", "--baseline", "2")
    ratios = [(each["varied"]["tp"], each["changes"][0]["ratio"]) for each in found.json["points"]]
    assert ratios == [(1, pytest.approx(0.5))] * 4 + [(4, pytest.approx(1.5))] * 4
    assert (found.json["by"], found.json["baseline"], "(tp=1, tp=4)" in found.text) == ("tp", 2, True)
    assert len(compare(run, "--by", "Quant-Policy").json["points"]) == 6


@pytest.mark.parametrize(
    ("key", "values", "typed_key", "typed"),
    [
        ("enable_prefix_caching", (False, True), "enable-prefix-caching", "true"),
        ("cache_max_entry_count", (0.2, 0.5), "cache_max_entry_count", ".50"),
        ("step_ms", (1, 10), "step-ms", "10.0"),
        ("mode", ("a", None), "mode", "null"),
        ("variant", ("old", "New"), "variants", "new"),
        ("variant", ("A", "a"), "variant", "a"),
    ],
)
def test_a_key_and_a_baseline_may_be_spelled_as_they_were_typed(compare, key, values, typed_key, typed):
    found = compare(by_speed(key, *values), "--by", typed_key, "--baseline", typed)
    assert changes(found)["output_tok_per_s"]["ratio"] == pytest.approx(0.5)


def test_a_failed_variant_fails_a_gate_and_a_failed_baseline_leaves_nothing_to_judge(compare):
    run = by_speed("tp", 1, 2, 4)
    run.points[2].status = "out_of_memory"
    assert compare(run, "--by", "tp").status == 0
    lost = compare(run, "--by", "tp", "--fail-if-worse", "5%")
    assert (lost.status, "tp=4 was ok in A and is out_of_memory in B" in lost.text) == (3, True)
    nothing = compare(run, "--by", "tp", "--baseline", "4")
    assert (nothing.status, "another --baseline" in nothing.text) == (2, True)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([by_speed("tp", 1, 2)], "compare this one's variants with --by tp"),
        ([by_speed("variant", "a", "b"), "--by", "url"], "did not vary that. Use --by variant"),
        ([by_speed("tp", 1, 2), "--by", "tp", "--baseline", "x"], "Choose one of 1, 2"),
        ([by_speed("tp", 1), "--by", "tp"], "its only value"),
        ([run_of(point()), "--by", "tp"], "has no variants"),
        (["a", "b", "--by", "tp"], "Name one run"),
        (["a", "b", "--baseline", "1"], "a value of --by KEY"),
    ],
)
def test_bad_input_is_named(compare, words, said):
    found = compare(*words)
    assert (found.status, said in found.text) == (2, True), found.text


def search(answer, outcome="found", limit_ms=100):
    """A search as release 0.1.0 saved it: its answer, and probes above it that missed."""
    loads = [answer] if outcome == "upper_bound" else [4 * answer + 4, answer + 2, answer + 1, answer]
    probes = [point(load, rate=[100]) for load in loads if load]
    for probe in probes:
        met = probe.concurrency <= answer
        objective = Objective(metric="ttft_ms", statistic="p99", limit_ms=limit_ms, met=met)
        probe.slo = Slo(objectives=[objective], met=met)
    capacity = Capacity(concurrency=answer or None, outcome=outcome)
    return replace(run_of(*probes), command="capacity", capacity=capacity)


@pytest.mark.parametrize(
    ("a", "b", "verdict", "status"),
    [
        (search(40), search(20), "worse", 3),
        (search(20), search(40), "better", 0),
        (search(40), search(39), "no detectable change", 0),
        (search(40), search(36), "too little data", 2),  # past the limit, but one search cannot show it
        (search(40), search(0, "none"), "worse", 3),
        (search(0, "none"), search(40), "better", 0),
        (search(64, "upper_bound"), search(20), "worse", 3),
        (search(40), search(16, "upper_bound"), "too little data", 2),
        (search(40), search(20, limit_ms=50), "too little data", 2),
        (search(40), search(0, "unfinished"), None, 3),
    ],
)
def test_two_searches_compare_their_answers_and_not_their_probes(compare, a, b, verdict, status):
    found = compare(a, b, "--fail-if-worse", "5%")
    (answers,) = found.json["capacities"]
    assert (answers["change"] and answers["change"]["verdict"], found.status) == (verdict, status), found.text
    assert "Capacity" in found.text and "Points not compared" not in found.text


def test_repeated_searches_of_one_run_give_an_interval(compare):
    def setting(tp, *rates):
        return merged([Capacity(varied={"tp": tp}, rate=rate, outcome="found") for rate in rates])

    broken = Capacity(varied={"tp": 4}, outcome="none", load_error="no such GPU")
    capacities = [setting(2, 11.9, 12, 12.1), setting(1, 9.9, 10, 10.1), broken]
    run = replace(by_speed("tp", 1, 2, 4), command="capacity", capacity=capacities[0], capacities=capacities)
    found = compare(run, "--by", "tp")
    assert [each["change"] and each["change"]["verdict"] for each in found.json["capacities"]] == [
        "better",
        None,
    ]
    assert "+2.00 ± 0.39 arrivals/s" in found.text and "not loaded" in found.text


def test_a_steady_slowdown_is_no_verdict_between_variants():
    assert simulate(25, by=True, trend=0.04).any_verdict <= 0.08


@pytest.mark.parametrize(("key", "listed"), [("max_batch_size", "other_differences"), ("tp", "unfair")])
def test_the_setting_that_is_compared_is_not_unfair(compare, key, listed):
    run = variants_of(key, {size: [replace(point(), max_batch_size=size)] for size in (2, 8)})
    found = compare(run, "--by", key).json
    assert [name for name in ("unfair", "other_differences") if "max_batch_size" in str(found[name])] == [
        listed
    ]
