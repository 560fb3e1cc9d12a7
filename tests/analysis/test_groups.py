"""Figures for parts of a point's requests, from recordings with chosen times."""

import dataclasses
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from profile_generation.analysis import latency
from profile_generation.analysis.groups import MOST_GROUPS
from profile_generation.analysis.point import load_point_data
from profile_generation.cli.main import main
from profile_generation.report.html.length_chart import dots_of
from profile_generation.store.folder import save_run
from profile_generation.store.recording import selected
from profile_generation.store.schema.run import Point
from tests.support.recordings import recording, request
from tests.support.saved_runs import add_point, new_run


def labelled(*requests):
    """Each request is a group's name, its first-token time and further fields. They start 100 ms apart."""
    made = [
        request(100 * at, [100 * at + ttft_ms, 100 * at + ttft_ms + 5], **dict(*more))
        for at, (_, ttft_ms, *more) in enumerate(requests)
    ]
    labels = {"row": np.arange(1, len(made) + 1), "group": np.array([each[0] for each in requests])}
    return dataclasses.replace(recording(*made), labels=labels)


def measured(folder, *recordings, **flags):
    run = new_run(folder, **flags)
    point = add_point(run, [(each, None) for each in recordings])
    point._inputs = load_point_data(run, point)[0].inputs
    save_run(run)
    return point


def test_each_value_gets_its_own_latencies_and_verdict_over_all_repeats(tmp_path):
    first = labelled(("b", 80), ("a", 10), ("", 30), ("c", 1, {"cause": "http_500"}))
    point = measured(tmp_path, first, labelled(("a", 20), ("b", 90)), group_by="tenant", slo="ttft.max<=50ms")
    found = {g.name: (g.metrics.ttft_ms.mean, g.metrics.requests_failed, g.slo.met) for g in point.groups}
    assert list(found.items()) == [
        ("a", (15, 0, True)),
        ("b", (85, 0, False)),
        ("c", (None, 1, False)),
        ("(none)", (30, 0, True)),
    ]
    for rate in ("output_tok_per_s", "total_tok_per_s", "requests_per_s"):
        total = sum(getattr(group.metrics, rate) or 0 for group in point.groups)
        assert total == pytest.approx(getattr(point.metrics, rate))
    goodput = sum(group.slo.goodput_tok_per_s or 0 for group in point.groups)
    assert goodput == pytest.approx(point.slo.goodput_tok_per_s)


def test_lengths_fall_in_fixed_ranges(tmp_path):
    lengths = (1, 16, 17, 128, 129, 256)
    requests = labelled(*(("", 10, {"prompt_tokens": each}) for each in lengths))
    point = measured(tmp_path, requests, group_by="Prompt Tokens")
    found = [(group.name, group.metrics.input_tokens) for group in point.groups]
    assert found == [("1-16", 17), ("17-32", 17), ("65-128", 128), ("129-256", 385)]


def test_rare_values_share_one_group_and_numbers_come_by_size(tmp_path):
    point = measured(tmp_path, labelled(*((str(n), 10) for n in [*range(200), 99, 99])), group_by="user")
    counts = {group.name: group.metrics.requests_ok for group in point.groups}
    assert (len(counts), sum(counts.values()), counts["99"]) == (MOST_GROUPS, 202, 3)
    assert list(counts) == [*sorted(list(counts)[:-1], key=int), "(other values)"]
    assert "groups_merged" in {warning.code for warning in point.warnings}


def test_a_recording_without_the_field_says_so(tmp_path):
    point = measured(tmp_path, recording(request(0, [5, 6])), group_by="tenant")
    assert point.groups == []
    assert point.sources["groups"].startswith("absent")


CHUNKS = st.lists(st.tuples(st.integers(1, 50), st.integers(1, 3)), min_size=1, max_size=4)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(CHUNKS, st.booleans(), st.booleans()), min_size=1, max_size=6))
def test_a_selection_has_the_metrics_of_those_requests_recorded_alone(drawn):
    made = [
        request(at, [(at + ms, n) for ms, n in sorted(chunks)], cause="lost" if failed else None)
        for at, (chunks, failed, _) in enumerate(drawn)
    ]
    chosen = np.flatnonzero([each[2] for each in drawn])
    alone = recording(*(made[at] for at in chosen))
    assert latency.metrics([selected(recording(*made), chosen)]) == latency.metrics([alone])


def test_a_value_stays_text_in_every_report(tmp_path, capsys):
    value = "</script><b>[red]|%{x}"
    requests = labelled((value, 10, {"prompt_tokens": 500}), ("b", 20))
    measured(tmp_path, requests, group_by="tenant", slo="ttft.p99<=15ms")
    assert main(["report", str(tmp_path)]) == 0
    printed, page = capsys.readouterr().out, (tmp_path / "report.html").read_text()
    assert re.search(
        rf"Latency by tenant.*{re.escape(value)}.*Objectives by tenant.*pass.*fail", printed, re.S
    )
    assert "<b>[red]" not in page
    assert "&lt;/script&gt;&lt;b&gt;[red]" in page
    assert 'id="chart-ttft-by-length"' in page
    assert r"\</script\>\<b\>\[red\]\|" in (tmp_path / "report.md").read_text()


def test_a_run_of_the_first_release_is_grouped_afterwards(tmp_path, capsys):
    folder = shutil.copytree(Path(__file__).parents[1] / "e2e" / "format-1", tmp_path / "run")
    before = (folder / "run.json").read_bytes()
    main(["report", str(folder), "--group-by", "prompt_tokens"])
    assert "Latency by prompt_tokens" in capsys.readouterr().out
    grouped = json.loads((folder / "groups.json").read_text())["points"]
    counts = [sum(group["metrics"]["requests_ok"] for group in point["groups"]) for point in grouped]
    assert counts == [point["metrics"]["requests_ok"] or 0 for point in json.loads(before)["points"]]
    assert (folder / "run.json").read_bytes() == before
    assert main(["report", str(folder), "--group-by", "tenant"]) == 2
    assert "was not recorded" in capsys.readouterr().err


def test_thinned_dots_keep_the_slowest_with_its_row_and_equal_lengths_give_none():
    times_ms = [90 if at == 123 else 10 for at in range(300)]
    requests = labelled(*(("", ms, {"prompt_tokens": 10 + at}) for at, ms in enumerate(times_ms)))
    dots = dots_of(Point(id="0"), [labelled(("", 10)), requests], 30)
    slowest = dots.ttft_ms.argmax()
    assert len(dots.rows) == len(dots.ttft_ms) <= 30
    assert (dots.ttft_ms[slowest], dots.prompt_tokens[slowest], dots.rows[slowest]) == (90, 133, "row 124")
    assert dots_of(Point(id="0"), [labelled(("", 10), ("", 20))], 30) is None
