"""Events that are taken as a run leave a reply exactly as if each had been taken by itself."""

import json
from array import array
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from profile_generation.client.body import Body
from profile_generation.client.reply import Reply
from profile_generation.protocol.failures import RequestError
from profile_generation.protocol.recorder import RequestRecord

ODD_CHOICES = [
    *({"text": text} for text in ("", " ", None, "<think>", "</think>", "</", "think>", 5)),
    *({"delta": delta} for delta in ({}, {"content": ""}, {"content": [{}]}, {"reasoning_content": "hm"})),
    {"delta": {"content": "b", "tool_calls": [{}]}},
    {"message": {"content": ""}},
    {"finish_reason": "length"},
    {"finish_reason": "abort"},
    {"token_ids": [1, 2]},
    {"output_ids": [1, 2]},
]
ODD_CHUNKS = [
    {"choices": []},
    {"choices": [{"text": "a"}, {"text": "b"}]},
    {"error": "null"},
    {"timings": {"predicted_n": 30}},
    {"metrics": {"queue_time_ms": 2}},
    *({"usage": each} for each in (None, {}, {"completion_tokens": 3}, {"completion_tokens": "4"})),
]


def rarely(choices):
    return st.sampled_from([{}] * 12 * len(choices) + choices)


def event(number, chat, totals, odd_choice=(), odd_chunk=()):
    choice = {"delta": {"content": f" {number}"}} if chat else {"text": f" {number}"}
    usage = {"usage": {"prompt_tokens": 1, "completion_tokens": number}} if totals else {}
    return json.dumps({"choices": [choice | dict(odd_choice)], **usage, **dict(odd_chunk)}).encode()


def outcome(batches, asked, name):
    """A reply's whole state. An event that is named `message` means the same as a bare one, and is never in a run."""
    reply = Reply(RequestRecord(0, 0, 1, asked, cancel_after_tokens=asked - 1), keep_text=True)
    body = Body(reply, 200, True)
    try:
        for batch in filter(None, batches):
            stamps = array(
                "q", [each for time_ns, _ in batch for each in (time_ns, 7 + time_ns, 90 + time_ns)]
            )
            events = [name] * len(batch), [data for _, data in batch], stamps
            if end := body.feed([SimpleNamespace(events=lambda events=events: events)]):
                break
    except RequestError as error:
        end = str(error)
    answer = [getattr(reply._answer, each) for each in reply._answer.__slots__]
    ignored = {"lag_ns": 0, "recent_lag_ns": 0}
    return end, vars(reply) | ignored | {
        "record": vars(reply.record),
        "text": "".join(reply.text),
        "_answer": answer,
    }


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(st.sampled_from([1] * 5 + [0]), rarely(ODD_CHOICES), rarely(ODD_CHUNKS)),
        min_size=3,
        max_size=9,
    ),
    st.booleans(),
    st.booleans(),
    st.integers(0, 8),
    st.sampled_from([50, 50, 6]),
)
def test_a_run_is_read_as_its_events_would_be(steps, chat, totals, cut, asked):
    events, time_ns = [], 1
    for number, (gap_ns, *odd) in enumerate(steps, 1):
        events.append((time_ns := time_ns + gap_ns, event(number, chat, totals, *odd)))
    batches = [events[:cut], events[cut:]]
    assert outcome(batches, asked, b"") == outcome(batches, asked, b"message")


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("totals", [False, True])
def test_of_an_ordinary_stream_only_the_first_event_is_taken_by_itself(chat, totals, monkeypatch):
    alone, take_event = [], Reply.take_event
    monkeypatch.setattr(Reply, "take_event", lambda *given: alone.append(given[3]) or take_event(*given))
    _, state = outcome([[(n, event(n, chat, totals)) for n in range(1, 21)]], 50, b"")
    assert alone == [1]
    assert list(state["record"]["times_ns"]) == list(range(1, 21))
