import csv
import gzip
import io
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from profile_generation.checkpoint.tokenizer import load_tokenizer
from profile_generation.errors import UsageError
from profile_generation.workload.datasets import json_rows, source
from profile_generation.workload.datasets.fields import count_turns, peek_roles, texts_of
from profile_generation.workload.datasets.json_rows import JsonRows
from tests.support.tiny_model import tiny_model
from tests.support.traffic import PAIRS, chat, phases_for, sharegpt, specs_for


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(header, rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *rows])
    return text.getvalue()


def messages(prompt, reply):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


FORMATS = {
    "compact": json.dumps([chat(*pair) for pair in PAIRS], separators=",:"),
    "sharegpt lines": lines(chat(*pair) for pair in PAIRS),
    "wrapped": json.dumps({"version": 1, "data": [chat(*pair) for pair in PAIRS]}, indent=2),
    "messages": lines({"messages": messages(*pair), "score": float("nan")} for pair in PAIRS),
    "bare messages": lines(messages(*pair) for pair in PAIRS),
    "batch": lines({"custom_id": "a", "body": {"messages": messages(*pair)}} for pair in PAIRS),
    "system and parts": lines(
        {
            "messages": [
                {"role": "System", "content": "Be brief."},
                *messages([{"type": "text", "text": p}], r),
            ]
        }
        for p, r in PAIRS
    ),
    "other names": json.dumps(
        [{"Conversations": [{"From": "USER", "Value": p}, {"From": "Bard", "Value": r}]} for p, r in PAIRS]
    ),
    "alpaca": json.dumps([{"instruction": p, "input": "", "output": r} for p, r in PAIRS], indent=2),
    "csv": table(["id", "prompt", "response"], [(1, *pair) for pair in PAIRS]),
    "spreadsheet": "Export;;\n\n" + table(["Prompt", "Answer", ""], PAIRS, delimiter=";") + ";;\n",
    "messages in csv": table(["messages"], [[json.dumps(messages(*pair))] for pair in PAIRS]),
}
PACKINGS = {
    "plain": str.encode,
    "windows": lambda text: ("\n" + text + "\n\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "gzipped utf-16": lambda text: gzip.compress(text.encode("utf-16")),
}


def requests_of(path, **flags):
    turns = phases_for("throughput", dataset=path, **flags).measured.turns
    return [(turn.prompt.text, turn.max_new_tokens) for turn in turns]


def warnings_of(path, **flags):
    return dict(specs_for("throughput", dataset=path, **flags)[0].warnings)


def saved(folder, data, name="data"):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return folder / name


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("name", FORMATS)
def test_every_form_of_a_data_set_gives_the_clean_files_requests(tmp_path, name, packing):
    path = saved(tmp_path, PACKINGS[packing](FORMATS[name]))
    found, clean = (
        requests_of(each, num_prompts=7, sharegpt_output_len=9) for each in (path, sharegpt(tmp_path))
    )
    assert found == clean and len(found) == 7
    assert list(warnings_of(path, num_prompts=7)) == (["fields_dropped"] if "system" in name else [])


@pytest.mark.parametrize(
    "write",
    [
        lambda prompts: "\n\n".join(prompts),
        json.dumps,
        lines,
        lambda prompts: lines({"prompt": prompt} for prompt in prompts),
        lambda prompts: table(["text"], zip(prompts)),
        lambda prompts: table(["text"], zip(prompts), quoting=csv.QUOTE_ALL),
    ],
)
def test_plain_prompts_get_a_stated_output_length(tmp_path, write):
    prompts = [prompt for prompt, _ in PAIRS]
    path = saved(tmp_path, write(prompts))
    assert sorted(requests_of(path)) == sorted((prompt, 128) for prompt in prompts)
    assert "--output-len" in warnings_of(path)["default_output_length"]
    assert warnings_of(path, sharegpt_output_len=8, num_prompts=12) == {}


def test_prose_is_not_taken_for_json_or_csv(tmp_path):
    prompts = ["[INST] café au lait [/INST]", "Summarize, question, answer", '"Quoted" and unquoted']
    assert {text for text, _ in requests_of(saved(tmp_path, "\r".join(prompts).encode("cp1252")))} == set(
        prompts
    )


@pytest.mark.parametrize("name", ["input", "context"])
def test_alpacas_input_follows_its_instruction(name):
    assert texts_of({"instruction": "Add.", name: "1, 2", "output": "3"}) == ["Add.\n\n1, 2", "3"]


def test_the_sample_is_the_one_that_upstreams_rules_give(tmp_path):
    # Each digit is one token of the tiny tokenizer.
    sizes = [(3, 9), (9, 3), (4, 4), (1024, 1024), (1025, 4), (1024, 1025), (0, 9), (9,), ()]
    sizes += [(10 + n, 50 - n) for n in range(30)]
    path = sharegpt(tmp_path, [["7" * size for size in row] for row in sizes])
    pairs = [row for row in sizes if len(row) == 2]
    random.Random(3).shuffle(pairs)
    kept = [(p, r) for p, r in pairs if min(p, r) >= 4 and p <= 1024 and p + r <= 2048]
    assert [(len(text), out) for text, out in requests_of(path, seed=3, num_prompts=20)] == kept[:20]

    warnings = warnings_of(path, num_prompts=50)
    assert "32 usable rows" in warnings["dataset_short"] and "skipped 7 rows" in warnings["rows_skipped"]
    for reason in (
        "out a prompt",
        "out a reply",
        " an empty prompt",
        " a reply under 4",
        " a prompt over 1,024",
    ):
        assert f"1 with{reason}" in warnings["rows_skipped"]
    assert len(requests_of(path, sharegpt_output_len=4000)) == 34
    assert len(requests_of(path, max_prompt_tokens=2000)) == 34


def test_later_turns_come_from_the_conversation(tmp_path):
    path = sharegpt(tmp_path, [["11111", "2222", "3", "444", "5", "6"]])
    turns = phases_for("throughput", dataset=path, turns=2, think_time=1.5).measured.turns
    assert [(t.prompt.text, t.max_new_tokens, t.continues, t.think_s) for t in turns] == [
        ("11111", 4, False, 0),
        ("3", 3, True, 1.5),
    ]
    assert list(turns[1].prompt.ids) == load_tokenizer(str(tiny_model())).encode("3")


GOOD = '{"prompt": "a good prompt"}'


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a", f'{GOOD}\n\n{{"prompt": "cut\n{GOOD}\n', "line 3 "),
        ("a", f'{GOOD}\n{{"prompt": "no brace"\n{GOOD}\n', "line 2 "),
        ("a", f"[\n{GOOD},\n{GOOD}\n{GOOD}]", "line 4 .*expected ','"),
        ("a", f"[{GOOD},\n{GOOD}", r"line 2 \(offset 57\).*ends before"),
        ("a", f"// exported\n{GOOD}\n{GOOD}\n", "line 1 "),
        ("a", f"[{GOOD}] x", "more after"),
        ("a", "[" * 100_000, "nested too deeply"),
        ("a", 'prompt,response\ngood one,reply\n"never closed,reply\nmore,text\n', "line 3: broken CSV"),
        ("a.csv", "prompt,response\ntwo, parts,reply\n", "line 2: broken CSV: 3 cells"),
        ("a.csv", "id,words\n1,hello there\n", "no column holds prompts"),
        ("a", gzip.compress(FORMATS["csv"].encode(), mtime=0)[:-20], "broken gzip file, by offset"),
        ("a", b"PAR1\x15\x04", "Parquet"),
        ("a", b"\x7fELF\x02\x01\x01\x00", "binary"),
        ("a", "", "no usable row: it is empty"),
        ("a", "[]", "no usable row: it is empty"),
        ("a", lines([{"words": "hello"}] * 2), "no usable row: 2 without a prompt"),
        ("a", lines([{"prompt": "7" * 1025}]), "no usable row: .*--max-prompt-tokens"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_an_unusable_file_is_named_with_the_place(tmp_path, name, data, words):
    with pytest.raises(UsageError, match=words) as raised:
        requests_of(saved(tmp_path, data, name))
    assert str(tmp_path / name) in str(raised.value)


def test_a_missing_file_and_one_that_unpacks_past_the_limit_are_refused(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="No such file"):
        requests_of(tmp_path / "missing.json")
    monkeypatch.setattr(source, "MAX_BYTES", 5000)
    with pytest.raises(UsageError, match="more than the limit"):
        requests_of(saved(tmp_path, gzip.compress(b"a prompt\n" * 1000)))


TRICKY = st.text('{}[]",:\\ \nid\U0001f600\ud800é', max_size=12)
KEYS = st.sampled_from(["id", "conversations", "messages", "Messages", "from", "role", "value", "prompt"])
LEAVES = st.none() | st.integers() | TRICKY | st.sampled_from(["system", "human"])
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3)
)
ROWS = st.lists(st.dictionaries(KEYS, VALUES, max_size=3), max_size=8)


@given(ROWS, st.sampled_from([None, 0, 2]), st.booleans(), st.integers(1, 64))
def test_the_scanner_finds_the_rows_that_a_full_parse_does(rows, indent, as_array, block_bytes):
    text = (
        json.dumps(rows, indent=indent) if as_array else "\n".join(json.dumps(r, indent=indent) for r in rows)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "BLOCK_BYTES", block_bytes)
        patch.setattr(json_rows, "_GUESS_BYTES", 2 * block_bytes)
        reader = JsonRows("data", io.BytesIO(text.encode()))
        found = list(reader.scan(peek_roles))
    assert [reader.read(offset, length) for offset, length, _ in found] == rows
    assert [count_turns(row) for _, _, row in found] == [len(texts_of(row)) for row in rows]


@given(ROWS, st.data())
def test_an_array_cut_anywhere_is_reported(rows, data):
    text = json.dumps(rows)
    cut = text[: data.draw(st.integers(1, len(text) - 1))]
    with pytest.raises(UsageError, match="offset"):
        list(JsonRows("data", io.BytesIO(cut.encode())).scan())
