"""The time to the first token of a reasoning model's answer, from the stream to the tables."""

import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from profile_generation.analysis.latency import metrics
from tests.support.command import measure
from tests.support.recordings import recording
from tests.support.scripted_server import DONE, MODEL, ScriptedServer, delta, text, usage
from tests.support.streams import FINISH, figures, read


def read_all(*events):
    """The events come every 10 ms from 100 ms on. A string is a completion's text."""
    pieces = [text(each) if isinstance(each, str) else each for each in events]
    pieces.append(FINISH + usage(len(events)))
    return read(len(events), *((100 + 10 * n, piece) for n, piece in enumerate(pieces)))


THOUGHT = delta(reasoning_content="hm")


@pytest.mark.parametrize(
    ("events", "answer_ms"),
    [
        ([THOUGHT, delta(reasoning="hm"), delta(content="a"), delta(content="b")], 120),
        ([THOUGHT, delta(content="\n\n"), delta(content="a")], 120),
        ([THOUGHT, delta(tool_calls=[{"index": 0}]), delta(content="a")], 110),
        ([THOUGHT, delta(reasoning="hm", content="a")], 110),
        ([THOUGHT, delta(content="a"), delta(content="</think>"), THOUGHT, delta(content="b")], 110),
        ([delta(content=[{"type": "thinking"}]), delta(content=[{"type": "text"}])], 110),
        (["<think>", "hm", "</think>", "\n\n", "a"], 140),
        (["hm", "hm", "</think>", "a", "</think>", "b"], 130),
        (["<think>", "hm", delta(tool_calls=[{"index": 0}])], 120),
        ([THOUGHT, THOUGHT], None),
        (["<think>", "hm", "</think>", "\n"], None),
    ],
)
def test_the_answer_begins_after_the_reasoning(events, answer_ms):
    found = figures(read_all(*events))
    assert (found.ttft_ms.mean, found.first_answer_ms.mean, found.requests_reasoned) == (100, answer_ms, 1)


@given(st.sampled_from(["", "\n"]), st.text("a </", max_size=6), st.sets(st.integers(1, 30)))
def test_tags_may_be_cut_anywhere(blank, thought, cuts):
    before = f"{blank}<think>{thought}</think>{blank}"
    whole = before + "A b"
    starts = [0, *sorted(cut for cut in cuts if cut < len(whole))]
    record = read_all(*(whole[a:b] for a, b in zip(starts, [*starts[1:], None])))
    assert record.facts["first_answer_ms"] == 90 + 10 * sum(start <= len(before) for start in starts)


def test_a_reply_without_reasoning_has_no_figure_alone_and_answers_at_once_among_others():
    plain = read_all("<", "b>", " <think>")
    assert (figures(plain).first_answer_ms.count, figures(plain).requests_reasoned) == (0, None)
    found = metrics([recording(plain, read_all(THOUGHT, "a"))]).first_answer_ms
    assert (found.min, found.max) == (100, 110)


def test_where_the_prompt_opens_the_reasoning_a_reply_that_never_closes_it_has_no_answer():
    found = metrics([recording(read_all("hm", "hm"), read_all("hm", "</think>", "a"))]).first_answer_ms
    assert (found.count, found.mean) == (1, 120)


@pytest.mark.slow
def test_the_figure_or_its_reason_reaches_every_output(tmp_path):
    """Replies think for 3 tokens, and every other one of 5 tokens thinks to its end."""

    def script(seen):
        thoughts = 5 if seen.asked == 5 and len(server.measured) % 2 else 3
        events = [THOUGHT if n < thoughts else delta(content=" a") for n in range(seen.asked)]
        paced = [step for each in events for step in (0.03, each)]
        return [*paced, FINISH + usage(seen.asked, seen.prompt_tokens) + DONE]

    with ScriptedServer(script) as server:
        flags = (
            "--api",
            "chat",
            "-c",
            1,
            "-pt",
            20,
            20,
            20,
            "-ct",
            3,
            5,
            6,
            "-tr",
            2,
            "-w",
            0,
            "--reuse-engine",
        )
        done = measure(tmp_path, MODEL, "--url", server.url, *flags)
    assert done.status == 0, done.output
    none, some, every = (point["sources"].get("metrics.first_answer_ms", "") for point in done.points)
    assert none.startswith("absent: every reply ended before its answer")
    assert some.startswith("estimated: too low, since it leaves out the 1 of 2 replies")
    assert "too low" not in every
    found = [point["metrics"]["first_answer_ms"] for point in done.points]
    assert [each["count"] for each in found] == [0, 1, 2]
    with open(done.folder / "results.csv", newline="") as file:
        cells = [row["first_answer_p50_ms"] for row in csv.DictReader(file)]
    assert (cells[0], float(cells[2])) == ("", pytest.approx(found[2]["p50"], abs=0.01))
    assert "~ answer: too low, since it leaves out the 1 of 2 replies" in done.stdout
