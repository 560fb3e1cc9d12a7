"""Secrets are taken out of settings and messages."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from profile_generation.errors import UsageError
from profile_generation.settings.secrets import redact, scrub
from profile_generation.settings.server_setup import check_server
from profile_generation.settings.settings import make_settings

KEY = "sk-made-up-for-this-test"


@given(st.text("abcXYZ019_-", min_size=8).map("k{}".format))
def test_a_secret_is_taken_out_wherever_it_stands_and_the_rest_still_parses(key):
    places = [
        {"url": f"https://me:{key}@h/v1"},
        {"url": f"h?api-key={key}&a"},
        {"proxy": f"http://me:{key}@p:1"},
        {"header": {"Authorization": f"Bearer {key}"}},
        {"extra_body": {"outer": [{"accessToken": key}]}},
        {"engine_option": f"hf-token={key}"},
        {"server_cmd": f"env HF_TOKEN={key} serve {{port}}"},
        {"server_cmd": f"serve --api-keys other {key} --port {{port}}"},
        {"server_cmd": f"sh -c 'serve --api-key={key} --port {{port}}'"},
        {"server_cmd": f'serve --config \'{{"password": "{key}"}}\''},
        {"variants": {"a": {"server-cmd": f"serve --api-key {key}"}}},
    ]
    for place in places:
        (name,) = place
        settings = make_settings("sweep", place)
        saved = redact(name, getattr(settings, name))
        assert key not in str(saved) + scrub(f"it said {key}.", settings), name
        assert getattr(make_settings("sweep", {name: saved}), name) == saved


def test_what_only_speaks_of_tokens_is_kept():
    options = {"max_prefill_token_num": 8, "eos_token": "</s>", "tokenizer": "t", "kv_bytes_per_token": 2}
    command = 'serve  --max-num-batched-tokens 8 --tokenizer "t" --port {port}'
    assert (redact("engine_option", options), redact("server_cmd", command)) == (options, command)


@pytest.mark.parametrize(
    "header", ["X-N: 1", "X-N: 503", "X-N: 127", "X-N: true", "X-N: our test server", "X-Model: org/a-model"]
)
def test_a_common_header_value_garbles_no_message(header):
    raw = {"model": "org/a-model", "url": "localhost?v=503", "header": header}
    settings = make_settings("sweep", raw | {"variants": {"a": {"header": dict([header.split(": ")])}}})
    message = "http://127.0.0.1:1: HTTP 503, true for 1 of 2. The server lists: org/a-model."
    assert scrub(message, settings) == message


@pytest.mark.parametrize(
    ("header", "echo", "left"),
    [
        ("X-N: 1", '{"x-n": "1", "max-n": 1}', '{"x-n": "REDACTED", "max-n": 1}'),
        ("X-N: 503", "HTTP 503: HTTP_X_N=503", "HTTP 503: HTTP_X_N=REDACTED"),
        ("X-Key: 4711", "bad key 4711", "bad key REDACTED"),
        ("Authorization: Bearer abc", "bad key abc", "bad key REDACTED"),
        ("Cookie: id=made-up-1; b=2", "no session made-up-1", "no session REDACTED"),
        ('X-A: a"é/b', r'"a\"\u00e9\/b"', '"REDACTED"'),
        ("X-A: made/up+1=", "?a=made%2Fup%2B1%3D", "?a=REDACTED"),
        ("X-A: 1", "http://me:made-up-2@localhost:1", "http://REDACTED@localhost:1"),
    ],
)
def test_a_value_is_taken_out_however_it_comes_back(monkeypatch, header, echo, left):
    monkeypatch.setenv("https_proxy", "http://me:made-up-2@localhost:1")
    assert scrub(echo, make_settings("sweep", {"url": "localhost", "header": header})) == left


def test_a_secret_labels_no_row_and_its_stand_in_reaches_no_engine():
    with pytest.raises(UsageError, match="--vary api_key seems to hold a secret"):
        check_server(make_settings("sweep", {"vary": f"api_key={KEY},b"}))
    with pytest.raises(UsageError, match="--engine-option was saved without its secret"):
        check_server(make_settings("sweep", {"engine_option": "hf_token=REDACTED"}))
    assert redact("vary", {"key": [1, 2]}) == {"key": [1, 2]}


@pytest.mark.parametrize(
    "raw",
    [
        {"metrics_url": f"ftp://me:{KEY}@h/metrics"},
        {"variants": [{"header": f"Authorization: Bearer {KEY}"}]},
        {"worker_prefix": ["env", f"HF_TOKEN={KEY}"]},
    ],
    ids=lambda raw: next(iter(raw)),
)
def test_a_value_that_does_not_parse_is_not_quoted_if_it_may_hold_a_key(raw):
    with pytest.raises(UsageError, match="expected") as refusal:
        make_settings("sweep", raw)
    assert KEY not in str(refusal.value)
