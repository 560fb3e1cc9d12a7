import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from profile_generation.report.sections.trace import tables
from profile_generation.store.schema.run import Point, Repeat, Run
from profile_generation.supervise.torch_trace import Event, operator_costs, summarize
from tests.support.command import measure
from tests.support.tiny_model import tiny_model


def event(name, ts, dur, cat="cpu_op", tid=1):
    return {
        "ph": "X",
        "cat": cat,
        "name": name,
        "pid": 1,
        "tid": tid,
        "ts": ts,
        "dur": dur,
        "args": {"n": [1]},
    }


def write(folder, rank, events, suffix=".json"):
    data = json.dumps({"traceEvents": events}).encode()
    (folder / f"torch_trace_rank{rank}{suffix}").write_bytes(gzip.compress(data) if "gz" in suffix else data)


def test_nested_operators_count_once_and_devices_apart(tmp_path):
    events = [
        event("aten::mm", 1000, 7000),
        event("aten::linear", 0, 10_000),
        event("aten::mm", 2000, 1000, tid=2),
        event("gemm", 0, 500, cat="kernel"),
        event("step", 0, 99_000, cat="user_annotation"),
        {"ph": "M", "name": "process_name", "pid": "Spans"},
    ]
    write(tmp_path, 0, events, ".json.gz")
    (trace,), notices = summarize(tmp_path)
    assert [(o.name, o.device, o.calls, o.self_ms) for o in trace.operators] == [
        ("gemm", "gpu", 1, 0.5),
        ("aten::mm", "cpu", 2, 8),
        ("aten::linear", "cpu", 1, 3),
    ]
    assert (trace.operator_calls, trace.total_ms, notices) == (4, {"gpu": 0.5, "cpu": 11}, [])


def test_each_rank_is_judged_alone(tmp_path):
    assert [notice.code for notice in summarize(tmp_path)[1]] == ["trace_missing"]
    for rank in (10, 2):
        write(tmp_path, rank, [event(f"op{n}", 100 * n, n) for n in range(1, 13)])
    write(tmp_path, 0, [event("step", 0, 5, cat="python_function")])
    (tmp_path / "torch_trace_rank1.json").write_text('{"traceEvents": [{"ph"')
    (tmp_path / "torch_trace_rank3.json.gz").write_bytes(gzip.compress(b"{}")[:-4])
    traces, notices = summarize(tmp_path)
    assert [notice.code for notice in notices] == ["trace_empty", "trace_damaged", "trace_damaged"]
    assert [trace.rank for trace in traces] == [2, 10]
    (table,) = tables(
        Run(path=str(tmp_path), points=[Point(id="p", repeats=[Repeat(index=0, traces=traces)])])
    )
    assert [row[0] for row in table.rows] == [f"op{n}" for n in range(12, 2, -1)]
    assert table.rows[0][-1] == f"{12 / 78:.1%}"
    assert "torch_trace_rank10.json" in table.notes[1]


calls = st.recursive(
    st.tuples(st.sampled_from("abc"), st.integers(1, 50), st.just([])),
    lambda inner: st.tuples(st.sampled_from("abc"), st.integers(1, 50), st.lists(inner, max_size=3)),
)


@pytest.mark.slow
@given(st.lists(calls, max_size=4), st.randoms())
def test_self_times_are_recovered_from_any_call_tree(roots, random):
    events, expected = [], {}

    def lay_out(call, begin):
        name, own, children = call
        end = begin
        for child in children:
            end = lay_out(child, end)
        events.append(Event(name, "cpu_op", "X", 0, 0, begin, end + own - begin))
        expected[name] = expected.get(name, 0) + own / 1e3
        return end + own

    now = 0
    for root in roots:
        now = lay_out(root, now)
    random.shuffle(events)
    assert {cost.name: cost.self_ms for cost in operator_costs(events)} == pytest.approx(expected)


@pytest.mark.extras
def test_a_sweep_of_transformers_saves_and_prints_its_trace(tmp_path):
    grid = "-c", 2, "-pt", 16, "-ct", 8, "-tr", 2
    done = measure(tmp_path, tiny_model(), "--backend", "transformers", "--torch-trace", "--verbose", *grid)
    assert done.status == 0, done.output
    (point,) = done.points
    (trace,) = point["repeats"][0]["traces"]
    (path,) = done.folder.glob("points/*/0/torch_trace_rank0.json.gz")
    assert str(path.relative_to(tmp_path)) in done.stdout
    assert len(trace["operators"]) >= 10
    assert all(operator["name"][:60] in done.stdout for operator in trace["operators"])
    assert (point["metrics"]["requests_ok"], point["metrics"]["output_tokens"]) == (4, 32)
    assert 0 < point["memory"]["kv_used_peak_bytes"] < point["memory"]["kv_pool_bytes"]
