"""Whatever an engine gives, the sweep ends, its files open, and no figure is impossible."""

import csv
import json
import math
import re
from decimal import Decimal
from fractions import Fraction

import msgspec
import numpy as np
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from profile_generation import load_run, profile
from profile_generation.analysis import engine_facts
from profile_generation.protocol.names import ENGINE_FACTS, ENGINE_SERIES
from profile_generation.report import csv_file, findings
from profile_generation.report.html import bar_charts, token_charts
from profile_generation.report.rewrite import rewrite
from profile_generation.report.sections import energy
from profile_generation.report.table import Column
from profile_generation.store.files import read_arrays
from profile_generation.supervise import point_runner
from profile_generation.worker.info import KEYS, read_info
from tests.support.arbitrary import ENGINE, Unprintable, circular, script
from tests.support.command import ROOT

EDGES = [0, -5, 1, 0.5, 1e-300, 2**31, 2**32, 2**53, 2**63, 10**12, 10**400, math.nan, math.inf, -math.inf]
NUMBERS = st.sampled_from([*EDGES, True, np.float32(3), np.int64(-1), Fraction(1, 3)]) | st.integers(0, 500)
TEXTS = st.text(max_size=8) | st.sampled_from(["\x1b[2J", "a\0b", "\ud800", "../x", "=1+1", "x" * 70_000])
ODD = st.sampled_from([None, b"\xff", 1j, Decimal("NaN"), {1}, np.zeros((2, 2)), circular()])
VALUES = st.recursive(
    NUMBERS | st.floats() | TEXTS | ODD | st.builds(Unprintable),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS | st.integers(), inner, max_size=3),
    max_leaves=5,
)
SETTINGS = ["max_batch_size", "tp", "dp", "gpu_count", "cache_max_entry_count", "dtype", "model_footprint"]


def some_of(names, values):
    return st.dictionaries(st.sampled_from(list(names)) | TEXTS, values, min_size=3, max_size=12)


INFO = VALUES | st.fixed_dictionaries(
    {}, optional=dict.fromkeys(KEYS, VALUES) | {"settings": some_of(SETTINGS, NUMBERS | VALUES)}
)


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def sweep(folder, said, prompts=(2,), **flags):
    options = script(folder, **said) | flags.pop("engine_option", {})
    lengths = {"prompt_tokens": list(prompts), "completion_tokens": [4] * len(prompts)}
    grid = {"concurrency": 2, "test_round": 2, "warmup_round": 0, **lengths, **flags}
    return profile(
        "m", backend=ENGINE, engine_option=options, out=folder / "run", csv=folder / "a.csv", **grid
    )


def codes(point):
    return {warning.code for warning in point.warnings}


def numbers(part):
    if isinstance(part, dict | list):
        for item in part.values() if isinstance(part, dict) else part:
            yield from numbers(item)
    elif isinstance(part, int | float):
        yield part


READINGS = st.fixed_dictionaries(
    {
        "memory": some_of(ENGINE_SERIES, NUMBERS) | some_of(ENGINE_SERIES, VALUES) | VALUES,
        "report": some_of(ENGINE_FACTS, NUMBERS) | some_of(ENGINE_FACTS, VALUES),
    }
)
#: The point that gets the items comes last, since a failed request costs a new worker.
PROMPTS = (5, 4, 3, 2)


@pytest.mark.slow
@settings(max_examples=6, phases=[Phase.explicit, Phase.generate])  # shrinking would take minutes
@given(
    st.fixed_dictionaries(
        {
            "info": INFO,
            "vocab_size": VALUES,
            "by_prompt": st.fixed_dictionaries(dict.fromkeys(PROMPTS, READINGS)),
            "items": st.lists(NUMBERS | VALUES, min_size=3, max_size=3),
        }
    )
)
@example(
    {
        "vocab_size": 10**12,
        "by_prompt": {
            3: {"memory": {"waiting_requests": math.nan}},
            2: {"memory": {"kv_pool_bytes": 2**53, "kv_bytes_per_token": 1e-300}},
        },
        "items": [2**63, 2**31],
    }
)
def test_arbitrary_values_cost_at_most_their_figures_or_their_request(tmp_path_factory, capsys, said):
    folder = tmp_path_factory.mktemp("arbitrary")
    sweep(folder, said, PROMPTS, reuse_engine=True, test_round=4)
    saved = load_run(folder / "run")
    assert rewrite(saved) == [] and len(saved.points) == len(PROMPTS)
    assert "Left out" not in "".join(capsys.readouterr()) + (folder / "run/report.html").read_text()
    for point in saved.points:
        check_possible(point)


def check_possible(point):
    assert point.status in ("ok", "partial") and "analysis_failed" not in codes(point)
    assert point.metrics.requests_ok >= 5 and point.metrics.ttft_ms.count >= 5
    figures = msgspec.to_builtins([point.metrics, point.memory, point.engine_facts])
    assert all(0 <= number <= 2**63 for number in numbers(figures))
    facts = point.engine_facts
    shares = [
        point.memory.kv_used_peak_fraction,
        facts and facts.cached_fraction,
        facts and facts.draft_acceptance,
    ]
    assert all((share or 0) <= 1 for share in shares)


@given(INFO, VALUES)
def test_any_info_becomes_plain_and_usable(said, vocab_size):
    ready = read_info(said, type("Engine", (), {"vocab_size": vocab_size})())
    assert json.dumps(vars(ready), allow_nan=False) and ready.name
    assert 1 <= (ready.vocab_size or 1) <= 2**24 and (ready.context_limit or 1) >= 1
    assert all(type(ready.settings.get(name) or 1) is int for name in ("tp", "dp", "gpu_count"))


def test_a_bad_key_of_info_is_named_and_the_others_stand():
    said = {"name": "mine", "context_limit": -1, "vocab_size": 500, "settings": {"tp": "two", "dp": 2}}
    ready = read_info(said, type("Engine", (), {"vocab_size": 10**12})())
    assert (ready.name, ready.context_limit, ready.vocab_size, ready.settings) == (
        "mine",
        None,
        500,
        {"dp": 2},
    )
    named = [re.match(r"the engine gave (\w+ as [^,]+),", message)[1] for _, message in ready.warnings]
    assert named == ["vocab_size as 1000000000000", "context_limit as -1", "tp as 'two'"]


@pytest.mark.slow
def test_impossible_values_are_absent_with_the_reason_in_every_output(tmp_path):
    report = {"queue_ms": -5, "preemptions": -5, "cached_tokens": -5, "draft_tokens": 3}
    memory = {"kv_pool_bytes": 100, "kv_used_bytes": 500, "weights_bytes": 4096}
    run = sweep(tmp_path, {"report": report, "memory": memory})
    (point,) = run.points
    assert point.status == "ok" and codes(point) & {"invalid_value", "preempted", "kv_cache_full"} == {
        "invalid_value"
    }
    assert (point.engine_facts.draft_tokens, point.memory.weights_bytes) == (12, 4096)
    assert (
        point.sources["engine_facts.queue_ms"] == "absent: the engine gave queue_ms as -5, which is below 0"
    )
    assert "more than its kv_pool_bytes" in point.sources["memory.kv_used_peak_fraction"]
    (row,) = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    assert row["queue_p50_ms"] == row["cached_tokens"] == ""
    rewrite(run)
    assert "KV in use" not in (tmp_path / "run/perfetto.json").read_text()


@pytest.mark.slow
def test_a_failing_topic_costs_its_figures_and_any_other_fault_its_row(tmp_path, monkeypatch):
    real = point_runner.phases
    monkeypatch.setattr(
        point_runner, "phases", lambda spec, *rest: real(spec, *rest) if spec.prompt_tokens > 3 else {}[0]
    )
    monkeypatch.setattr(engine_facts, "annotate", lambda *_: 1 / 0)
    broken, point = sweep(tmp_path, {}, prompts=(3, 4)).points
    assert broken.status == "failed" and "KeyError" in broken.error
    assert "Traceback" in (tmp_path / "run/points" / broken.id / "0/engine.log").read_text()
    assert point.status == "ok" and point.explanation and "analysis_failed" in codes(point)
    assert "ZeroDivisionError" in point.sources["engine_facts"]


@pytest.mark.slow
def test_a_part_of_a_report_that_fails_is_named_and_the_rest_is_written(tmp_path, monkeypatch, capsys):
    def failing(*_):
        return 1 / 0

    monkeypatch.setattr(energy, "tables", failing)
    monkeypatch.setattr(findings, "_stalls", failing)
    monkeypatch.setattr(bar_charts, "memory_charts", failing)
    monkeypatch.setattr(token_charts, "lines_of", failing)
    monkeypatch.setattr(csv_file, "COLUMNS", [*csv_file.COLUMNS, Column("broken", failing)])
    monkeypatch.setattr("profile_generation.sweep.sweep.print_point", failing)
    run = sweep(tmp_path, {}, prompts=(3, 4), verbose=True)
    rewrite(run)
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert [(row["status"], row["broken"]) for row in rows] == [("ok", "")] * 2
    page, document = ((tmp_path / "run" / name).read_text() for name in ("report.html", "report.md"))
    for text, parts in [
        ("".join(capsys.readouterr()), ["the tables on energy", "the CSV's broken", "the summary of"]),
        (page, ["the tables on energy", "a finding", "the charts under Memory", "the charts of c2"]),
        (document, ["the tables on energy", "a finding"]),
    ]:
        assert "TTFT" in text and all(f"Left out {part}" in text for part in parts)


@pytest.mark.slow
def test_no_secret_or_control_character_of_an_engine_reaches_a_file_or_the_terminal(tmp_path, capfd):
    key = "hf_Sec'ret\\0123456789"
    words = f"\x1b[31m{key}\x07 {key!r} {key[:5]}\x1b[0m{key[5:]} \x9b\ud800"
    info = dict.fromkeys(("name", "version", "backend"), words)
    info |= {"settings": {"all": [{words: words}]}, "gpu_uuids": [words], "warnings": [(words, words)]}
    said = {"info": info | {"context_limit": key}, "items": [key * 10]}
    said |= {"report": {f"a_{key}": 1}, "memory": {f"b_{key}": 2}}
    rewrite(sweep(tmp_path, said, engine_option={"hf_token": key}))
    files = [path for path in tmp_path.rglob("*") if path.is_file() and path.name not in ("said", ".lock")]
    assert not [path.name for path in files if b"0123456789" in path.read_bytes() and path.suffix != ".html"]
    texts = [path.read_text() for path in files if path.suffix in (".json", ".csv", ".md", ".log")]
    page = (tmp_path / "run/report.html").read_text()
    for text in (*texts, *capfd.readouterr(), page[: page.index("<script>", page.index('id="data"'))]):
        assert not re.search(r"[\x07\x1b\x9b]|\\u001b|0123456789|hf_Sec", text)
    assert "REDACTED" in (tmp_path / "a.csv").read_text()
    (recording,) = tmp_path.rglob("tokens.npz")
    assert {"fact_a_REDACTED", "series_b_REDACTED"} <= set(read_arrays(recording))
