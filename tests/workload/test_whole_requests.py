import base64
import contextlib
import csv
import gzip
import io
import json
import shutil
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from profile_generation.checkpoint.tokenizer import load_tokenizer
from profile_generation.client.driver import ServerDriver
from profile_generation.errors import UsageError
from profile_generation.protocol.messages import LoadEngine
from profile_generation.protocol.plan import FileSpan
from profile_generation.protocol.recorder import OK, Recorder
from profile_generation.settings.config import config_text
from profile_generation.supervise.server import client_options
from profile_generation.sweep.resume import gather_settings
from profile_generation.workload.datasets import for_server
from profile_generation.workload.datasets.bodies import beyond_text, body_of, is_whole_request
from profile_generation.workload.mode import with_mode
from profile_generation.workload.plans import phases
from profile_generation.workload.replay import summary
from tests.support.request_logs import (
    PNG,
    PROMPT_TOKENS,
    TOOL,
    answer,
    log,
    picture,
    row,
    server_with,
    settings_of,
    spec_of,
)
from tests.support.scripted_server import MODEL, Whole
from tests.support.tiny_model import tiny_model
from tests.support.traffic import READY
from tests.support.typed_streams import STREAMS, sse

OURS = {
    "model": MODEL,
    "stream": True,
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
}


def sent(path, *adapters, script=answer, gate=None, **flags):
    """What a server sees of the file, its records and the warnings."""
    with server_with(*adapters, script=script) as server:
        server.gate = gate or server.gate
        spec = spec_of(path, url=server.url, concurrency=1, **flags)
        load = LoadEngine("openai", MODEL, client_options(spec.settings, server.url))
        with contextlib.closing(ServerDriver(load)) as driver:
            planned, recorder = phases(spec, 0, driver.ready(), 0), Recorder()
            server.seen.clear()
            driver.run(planned.measured, recorder)
    return server.seen, recorder.done, dict((*spec.warnings, *planned.warnings))


def bodies_in(path, **flags):
    requests = [turns[0].request for turns in spec_of(path, **flags).dataset.rows]
    return [json.loads(b"{" + each.members) for each in requests]


def test_rows_are_sent_as_written_with_only_streaming_and_counting_added(tmp_path):
    bodies = [
        row(tools=[TOOL], tool_choice="auto", max_tokens=3, temperature=1.3, seed=7),
        row(response_format={"type": "json_object"}, max_completion_tokens=24, stop=["\n"]),
        row("half a pair \ud83d, and 東京"),
        {"prompt": "once upon a time", "max_tokens": 4},
    ]
    batch = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": row(our_own=[1])}
    seen, records, warnings = sent(log(tmp_path, [*bodies, batch]), num_prompts=5)
    assert [each.body for each in seen] == [OURS | body for body in (*bodies, batch["body"])]
    assert [each.path for each in seen][2:4] == ["/v1/chat/completions", "/v1/completions"]
    assert [(r.outcome, r.prompt_tokens) for r in records] == [(OK, PROMPT_TOKENS)] * 5
    assert [(r.tokens, r.asked_tokens) for r in records] == [(3, 3), (5, 24), (5, 5), (4, 4), (5, 5)]
    assert warnings == {}


@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("responses", {"input": "hi", "max_output_tokens": 7, "text": {"format": {"type": "json_object"}}}),
        ("messages", {"system": "brief", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 7}),
    ],
)
def test_the_rows_choose_the_api(tmp_path, api, body):
    def reply(seen):
        return [sse(step) for step in STREAMS[api]([("say", " a")] * 2)] if seen.body else None

    (seen,), (record,), _ = sent(log(tmp_path, [body]), gate=reply)
    assert (seen.path, seen.body) == (f"/v1/{api}", body | {"model": MODEL, "stream": True})
    assert (record.outcome, record.tokens) == (OK, 2)


def test_flags_fill_in_what_a_row_leaves_out(tmp_path):
    path = log(tmp_path, [row(max_tokens=3, temperature=1.5, stream=False), row(max_completion_tokens=3)])
    seen, _, _ = sent(path, temperature=0.2, extra_body=["ignore_eos=true"], sharegpt_output_len=9)
    assert [(each.body["temperature"], each.body["ignore_eos"], each.asked) for each in seen] == [
        (1.5, True, 9),
        (0.2, True, 9),
    ]
    assert seen[0].body["stream"] is True and "max_tokens" not in seen[1].body


def test_a_row_keeps_its_model_where_the_server_lists_it(tmp_path):
    path = log(tmp_path, [row(max_tokens=3, model=name) for name in ("sql", "gpt-4", MODEL, None)])
    seen, _, warnings = sent(path, "sql")
    assert [each.body["model"] for each in seen] == ["sql", MODEL, MODEL, MODEL]
    assert warnings["fields_dropped"].endswith("does not list theirs: gpt-4 (1 row).")


def test_a_bare_rows_notes_are_named_and_not_sent(tmp_path):
    seen, _, warnings = sent(log(tmp_path, [row(tools=[TOOL], id=4, answer="Dog")]))
    assert seen[0].body == OURS | row(tools=[TOOL])
    assert "not sent: answer (1 row)." in warnings["fields_dropped"]


def test_large_bodies_wait_in_a_file_and_cannot_go_to_a_cluster(tmp_path, monkeypatch):
    monkeypatch.setattr(for_server, "INLINE_BYTES", 1000)
    bodies = [row("a", max_tokens=3), row("b" * 700_000, max_tokens=3), row("c" * 70_000, max_tokens=3)]
    path = log(tmp_path, bodies)
    assert [type(each[0].request.members) for each in spec_of(path).dataset.rows] == [
        bytes,
        FileSpan,
        FileSpan,
    ]
    assert [each.body for each in sent(path)[0]] == [OURS | body for body in bodies]
    with pytest.raises(UsageError, match=r"travel to a cluster's nodes\. Send fewer with -n"):
        spec_of(path, ray="auto", client_nodes=2)


@pytest.mark.parametrize("words", ["cannot read 'my salary is 90,000 a year' here", "[{'input': 'salary'}]"])
def test_an_error_is_saved_without_the_prompt_that_it_repeats(tmp_path, words):
    path = log(tmp_path, [row("Note that my salary is 90,000 a year.", max_completion_tokens=3)])
    _, (record,), _ = sent(path, script=lambda _: Whole(400, {"error": f"max_completion_tokens: {words}"}))
    assert record.error.startswith("HTTP 400: max_completion_tokens: ") and "salary" not in record.error


def test_a_server_that_cuts_a_whole_request_fails_it(tmp_path):
    _, records, _ = sent(log(tmp_path, [row("word " * 400, max_tokens=3), row("-" * 4000, max_tokens=3)]))
    assert [each.cause for each in records] == ["short_prompt", ""]


@pytest.mark.parametrize(
    ("last", "mode"),
    [
        ({"body": row()}, "requests"),
        (row(tools=[TOOL]), "requests"),
        (picture("https://example.org/a.png"), "requests"),
        (row(Max_Tokens=4), "requests"),
        (row(timestamp=0), "requests"),
        (row(), "sharegpt"),
        (row(temperature=1, tools=[]), "sharegpt"),
        (row([{"type": "text", "text": "in parts"}]), "sharegpt"),
        ({"prompt": "answer this mail", "body": "Dear all"}, "sharegpt"),
        ({"conversations": [{"from": "human", "value": "hello"}], "timestamp": 4, "tools": "[]"}, "sharegpt"),
    ],
)
def test_the_mode_is_the_default_only_where_text_alone_would_lose_something(tmp_path, last, mode):
    assert settings_of(log(tmp_path, [row(), row(), last])).dataset_name == mode


def test_a_log_with_a_traces_lengths_beside_its_messages_is_no_trace(tmp_path):
    lengths = {"timestamp": 0, "input_length": 9, "output_length": 4}
    assert settings_of(log(tmp_path, [row(**lengths)])).dataset_name == "requests"
    assert settings_of(log(tmp_path, [lengths | {"prompt": "hidden"}])).dataset_name == "sharegpt"


def test_upstreams_sampling_says_what_it_drops(tmp_path):
    path = log(
        tmp_path, [picture("a.png") | {"tools": [TOOL], "max_tokens": 4, "timestamp": 1, "image": "a.png"}]
    )
    for flags in ({"dataset_name": "sharegpt"}, {"shared_prefix": 4}):
        said = dict(spec_of(path, tokenizer=tiny_model(), **flags).warnings)["fields_dropped"]
        names = ("image", "image_url parts", "max_tokens", "system prompts", "timestamp", "tools")
        assert f"without {', '.join(f'{name} (1 row)' for name in names)}. " in said
    with pytest.raises(UsageError, match="--shared-prefix does not apply to whole requests"):
        spec_of(path, dataset_name="requests", shared_prefix=4)


def test_a_saved_config_records_the_mode_and_one_without_it_keeps_sharegpt(tmp_path):
    settings, config = settings_of(log(tmp_path, [row(max_tokens=4)])), tmp_path / "config.yaml"
    text = config_text(settings)
    assert "dataset-name: requests\n" in text
    older = text.replace("dataset-name: requests\n", "")
    for saved, mode in ((text, "requests"), (older, "sharegpt"), (older.partition("\n")[2], "requests")):
        config.write_text(saved)
        assert with_mode(gather_settings("throughput", {}, str(config))).dataset_name == mode
    assert with_mode(settings, "sharegpt").dataset_name == "sharegpt"


def test_an_api_that_contradicts_the_rows_is_refused(tmp_path):
    with pytest.raises(UsageError, match="holds requests for --api chat"):
        settings_of(log(tmp_path, [row(max_tokens=4)]), api="completions")


@pytest.mark.parametrize(
    ("stamps", "field", "guessed"),
    [
        ([10.5, 10.0, 12.0], "timestamp", True),
        ([500, 0, 2000], "timestamp", True),
        ([500, 0, 2000], "timestamp_ms", False),
        ([1.7e9 + 0.5, 1.7e9, 1.7e9 + 2], "Timestamp", False),
        ([1700000000500, 1700000000000, 1700000002000], "timestamp", True),
        ([f"2025-01-01T10:00:0{s}Z" for s in ("0.5", "0", "2")], "timestamp", False),
    ],
)
def test_timestamps_make_a_replay(tmp_path, stamps, field, guessed):
    path = log(tmp_path, [row(max_tokens=3 + n, **{field: stamp}) for n, stamp in enumerate(stamps)])

    def played(**flags):
        conversations = phases(spec_of(path, **flags), 0, READY, 0).measured.conversations
        return [(round(each.start_s, 4), each.turns[0].max_new_tokens) for each in conversations]

    assert played() == [(0, 4), (0.5, 3), (2, 5)]
    assert played(replay_speed=2, num_prompts=2) == [(0, 4), (0.25, 3)]
    assert played(window="0.2:5") == [(0, 3), (1.5, 5)]
    assert played(duration=1) == [(0, 4), (0.5, 3)]
    assert ("time_unit_guessed" in dict(spec_of(path).warnings)) == guessed
    assert "timestamps of 3 rows are not used" in dict(spec_of(path, rate=5).warnings)["fields_dropped"]


@pytest.mark.parametrize("timed", [{}, {"timestamp": 1}])
@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"answer": "x"}, "no 'messages'"),
        ({"messages": [{"content": "x"}]}, "message 1 has no 'role'"),
        (row(7), "neither a text nor a list of parts"),
        (row(max_tokens=0), "max_tokens is 0"),
        (row(n=2), "asks for 2 replies"),
        ({"url": "/v1/embeddings", "body": {"input": "x"}}, "its url is '/v1/embeddings'"),
        (picture("missing.png"), "'missing.png' is not in"),
        (picture("../outside.png"), "outside the data set's folder"),
        (picture("link.png"), "outside the data set's folder"),
        (picture("log.jsonl"), "is no image"),
    ],
)
def test_a_row_that_cannot_be_sent_is_named_with_its_line(tmp_path, bad, cause, timed):
    (folder := tmp_path / "data").mkdir()
    (tmp_path / "outside.png").write_bytes(PNG)
    (folder / "link.png").symlink_to(tmp_path / "outside.png")
    good = row(max_tokens=3, **timed)
    with pytest.raises(UsageError, match=f"log.jsonl, line 2 .*{cause}"):
        spec_of(log(folder, [good, bad | timed, good]))


def test_image_paths_count_from_the_files_folder_and_urls_stay(tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "images" / "a b.jpg").write_bytes(PNG)
    embedded, url = "data:image/png;base64," + base64.b64encode(PNG).decode(), "https://example.org/a.png"
    places = ["images/a b.jpg", "images\\a b.jpg", (tmp_path / "images" / "a b.jpg").as_uri(), embedded, url]
    assert bodies_in(log(tmp_path, map(picture, places))) == [*[picture(embedded)] * 4, picture(url)]


ROWS = [row('wie spät, "du"; ja', max_tokens=4, tools=[TOOL]), row("12", max_tokens=9, temperature=0.5)]


def as_table(delimiter):
    text, names = io.StringIO(), ["messages", "max_tokens", "tools", "temperature"]
    cells = [[json.dumps(each[name]) if name in each else "" for name in names] for each in ROWS]
    csv.writer(text, delimiter=delimiter).writerows(
        [["Messages", "Max Tokens", "TOOLS", "Temperature"], *cells]
    )
    return text.getvalue()


@pytest.mark.parametrize("packing", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "\r\n\r\n".join(map(json.dumps, ROWS)),
        json.dumps([{"Custom_ID": "a", "Body": each} for each in ROWS], indent=1),
        json.dumps({"requests": ROWS}),
        as_table(","),
        as_table(";"),
    ],
    ids=["lines", "batch", "wrapped", "csv", "semicolons"],
)
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, text, encoding, packing):
    (path := tmp_path / "log").write_bytes(packing(text.encode(encoding)))
    assert bodies_in(path) == ROWS


@pytest.mark.extras
def test_parquet_reads_like_json_lines(tmp_path):
    import pyarrow
    import pyarrow.parquet

    path = tmp_path / "train.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(ROWS)), path, row_group_size=1)
    assert bodies_in(path) == ROWS
    sampled = spec_of(path, dataset_name="sharegpt", tokenizer=tiny_model()).dataset.rows
    assert [each[0].text for each in sampled] == [ROWS[0]["messages"][1]["content"]]
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UsageError, match="broken Parquet file"):
        spec_of(path, dataset_name="requests")


def test_parquet_without_its_extra_names_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    (path := tmp_path / "train.parquet").write_bytes(b"PAR1\0\0PAR1")
    with pytest.raises(UsageError, match=r"pip install 'pyarrow>=14'"):
        spec_of(path)


def in_process(path, **flags):
    spec = spec_of(path, **{"backend": "simulated", "tokenizer": tiny_model(), **flags})
    return phases(spec, 0, READY, 0).measured.turns, dict(spec.warnings)


def test_an_engine_gets_the_chat_template_with_tools_and_each_rows_sampling(tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    (model / "chat_template.jinja").write_text(
        "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}{{ '<bot>' * add_generation_prompt }}"
    )
    rows = [row("hi", tools=[TOOL], max_tokens=7, temperature=0.5), row("hi", temperature=0, seed=1)]
    turns, warnings = in_process(log(tmp_path, rows), tokenizer=model)
    chat, encode = "<system>Be brief.<user>hi<bot>", load_tokenizer(str(model)).encode
    assert [list(each.prompt.ids) for each in turns] == [encode(json.dumps(TOOL) + chat), encode(chat)]
    assert [(each.max_new_tokens, each.decoding) for each in turns] == [
        (7, {"temperature": 0.5, "top_p": 1.0, "top_k": 0, "stop_ids": (1,)}),
        (128, {"top_k": 1, "stop_ids": (1,)}),
    ]
    assert "does not get seed (1 row)" in warnings["fields_dropped"] and "default_output_length" in warnings


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (picture("a.png"), "image_url parts, which only a server takes"),
        (
            row(max_tokens=3, response_format={"type": "json_object"}),
            "'response_format', which only a server",
        ),
        (row(tools=[TOOL], tool_choice="required"), "forces a call"),
        (row(tools=[TOOL]), "has tools, and the chat template .* leaves them out"),
        (row(max_tokens=3, temperature="hot"), "its temperature is 'hot'"),
    ],
)
def test_an_engine_refuses_what_it_cannot_take(tmp_path, bad, cause):
    with pytest.raises(UsageError, match=f"line 1 .*{cause}"):
        in_process(log(tmp_path, [bad]))


NAMES = st.sampled_from(
    ["messages", "body", "url", "prompt", "input", "content", "role", "max_tokens", "type"]
)
VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(NAMES, VALUES, max_size=3) | VALUES)
def test_any_row_is_a_request_or_has_a_reason(anything):
    assert isinstance(is_whole_request(anything), bool) and isinstance(beyond_text(anything), set)
    try:
        body = body_of(anything)
    except ValueError as reason:
        assert str(reason).startswith(("it", "the content"))
    else:
        assert body.prompt and (body.limit_tokens is None or body.limit_tokens > 0)


_CHAT = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 3}


@pytest.mark.parametrize(
    "sign",
    [
        {"system": "Be brief."},
        {"tools": [{"name": "add", "input_schema": {"type": "object"}}]},
        {"messages": [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c"}]}]},
    ],
)
def test_a_later_row_shows_that_a_log_is_for_the_messages_api(tmp_path, sign):
    assert settings_of(log(tmp_path, [_CHAT, _CHAT | sign])).api == "messages"
    assert settings_of(log(tmp_path, [row(max_tokens=3), _CHAT | sign])).api == "chat"


@pytest.mark.parametrize(("short", "name"), [(_CHAT, "system"), ({"input": "hello"}, "instructions")])
def test_a_system_prompt_beside_the_turns_counts_in_the_estimate(tmp_path, short, name):
    path = log(tmp_path, [short | {name: "x" * 4000}, short])
    long, brief = (turn.prompt_tokens for (turn,) in spec_of(path, dataset_name="requests").dataset.rows)
    assert long - brief == 1000


def test_an_image_path_for_the_messages_api_is_embedded_and_kept_in_its_folder(tmp_path):
    def spec(place):
        part = {"type": "image", "source": {"type": "url", "url": place}}
        return spec_of(log(tmp_path, [_CHAT | {"messages": [{"role": "user", "content": [part]}]}]))

    (tmp_path / "a.png").write_bytes(PNG)
    body = json.loads(b"{" + spec("a.png").dataset.rows[0][0].request.members)
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(PNG).decode()}
    assert body["messages"][0]["content"] == [{"type": "image", "source": source}]
    with pytest.raises(UsageError, match=r"line 1.*lies outside"):
        spec("../a.png")


def test_a_replayed_log_says_why_it_gives_no_prefix_reuse(tmp_path):
    spec = spec_of(log(tmp_path, [row(timestamp_s=n) for n in (0, 2, 4)]))
    assert summary(spec.dataset, "log", 1) == (
        "log: whole requests, times in seconds. 3 requests over 4.0 s, 0.5 a second, each sent as written; "
        "no intended prefix reuse is given, since the rows state none."
    )
