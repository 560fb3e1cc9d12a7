"""Addresses, keys, certificates, proxies, and what the trial makes of a server."""

import os
import socket
import ssl

import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st

from profile_generation.checkpoint.tokenizer import load_tokenizer
from profile_generation.client.transport import loop
from profile_generation.client.vocabulary import Vocabulary, word_ids
from profile_generation.protocol.endpoint import endpoint_of
from profile_generation.protocol.failures import InputError
from profile_generation.protocol.plan import Conversation, Prompt, Turn
from profile_generation.protocol.recorder import OK
from tests.support.scripted_server import (
    MODEL,
    ScriptedServer,
    Whole,
    driver_for,
    event,
    plain,
    prompt,
    proxy_to,
    run,
)
from tests.support.tiny_model import tiny_model

KEY = "sk-made-up-for-this-test"


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy") or name == "OPENAI_API_KEY"]:
        monkeypatch.delenv(name)


@pytest.fixture
def tls(tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1", "llm.test").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return context, tmp_path / "ca.pem"


def failure(url, **flags):
    with pytest.raises(InputError) as caught, driver_for(url, **flags):
        pass
    return str(caught.value)


@pytest.mark.parametrize("prefix", ["", "/team/a"])
@pytest.mark.parametrize("tail", ["", "/", "/v1", "/v1/", "/v1/completions", "/v1/chat/completions/"])
def test_url_forms(prefix, tail):
    endpoint = endpoint_of(f"HTTP://[::1]:8000{prefix}{tail}")
    assert (endpoint.origin, endpoint.api_path) == ("http://[::1]:8000", f"{prefix}/v1")
    assert endpoint.root_path == prefix


def test_a_path_with_its_own_version_gets_no_second_one():
    assert endpoint_of("h/v1beta/openai").api_path == "/v1beta/openai"
    assert endpoint_of("h/deployments/m/chat/completions").api_path == "/deployments/m"


@pytest.mark.parametrize(
    ("url", "no_proxy", "is_proxied"),
    [
        ("llm.test", "", True),
        ("llm.test", "other, .test", False),
        ("llm.test", "m.test", True),
        ("llm.test:81", "llm.test:81", False),
        ("llm.test", "*", False),
        ("192.0.2.7", "192.0.2.0/24", False),
        ("https://llm.test", "", False),
        ("localhost", "", False),
        ("[::1]", "", False),
    ],
)
def test_the_proxy_rule(monkeypatch, url, no_proxy, is_proxied):
    monkeypatch.setenv("HTTP_PROXY", "proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert bool(endpoint_of(url).proxy) == is_proxied
    assert endpoint_of(url, proxy="none").proxy is None


def test_prefix_query_key_and_headers_go_on_every_call(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY + "\r\n")
    with (
        ScriptedServer(prefix="/gate") as server,
        driver_for(f"{server.url}/gate/v1/chat/completions?v=1", header="X-Team: blå") as driver,
    ):
        assert run(driver, 1).done[0].outcome == OK
    routes = {"/gate/v1/models?v=1", "/gate/v1/chat/completions?v=1"}
    assert {seen.path for seen in server.seen} == routes
    sent = {(s.headers["Authorization"], s.headers["X-Team"].encode("latin-1").decode()) for s in server.seen}
    assert sent == {(f"Bearer {KEY}", "blå")}


def test_no_key_means_no_header_and_a_refusal_says_which(monkeypatch):
    def gate(seen):
        return Whole(401, {"error": {"message": f"bad: {seen.headers.get('Authorization')}"}})

    with ScriptedServer(gate=gate) as server:
        assert "none was sent (HTTP 401: bad: None)" in failure(server.url)
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        assert "refused the key (HTTP 401: bad: Bearer REDACTED)" in failure(server.url)


def test_no_redirect_is_followed():
    with (
        ScriptedServer() as other,
        ScriptedServer(gate=lambda _: Whole(307, headers=[("Location", other.url)])) as server,
    ):
        assert "redirects" in failure(server.url, header=f"X-Key: {KEY}")
    assert other.seen == []


def test_a_wrong_port_path_or_model_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "Connection refused" in failure(f"127.0.0.1:{unused.getsockname()[1]}")
    with ScriptedServer(gate=lambda _: Whole(404, "nothing here")) as server:
        assert "/wrong/v1/completions refused" in failure(server.url + "/wrong")
    with ScriptedServer(gate=lambda seen: seen.body and Whole(404, {"detail": "no such model"})) as server:
        assert f"no such model). The server lists: {MODEL}." in failure(server.url, model="other")
    with ScriptedServer() as answers_to_any_name:
        assert f"no model 'other'. The server lists: {MODEL}." in failure(
            answers_to_any_name.url, model="other"
        )
        assert "plain HTTP" in failure(answers_to_any_name.url.replace("http", "https"))


@pytest.mark.parametrize("crowd", [1, 256], ids=["decrypted later", "decrypted at once"])
def test_tls_with_a_private_ca(tls, crowd, monkeypatch):
    monkeypatch.setattr(loop, "_CROWD", crowd)
    with ScriptedServer(lambda seen: plain(seen, 0.002), tls=tls[0]) as server:
        assert "--ca-file" in failure(server.url)
        with driver_for(server.url, ca_file=tls[1]) as driver:
            done = run(driver, 6, 2).done
            (large,) = run(driver, [Conversation([Turn(Prompt([1000] * 100_000), 300)])]).done
    assert [(record.outcome, record.tokens) for record in done] == [(OK, 5)] * 6
    assert (large.prompt_tokens, large.tokens, len({seen.port for seen in server.measured})) == (
        100_000,
        300,
        2,
    )


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_the_trial_and_requests_go_through_the_proxy(monkeypatch, tls, scheme):
    secure = scheme == "https"
    prefix = "" if secure else "http://llm.test:80"
    with ScriptedServer(tls=tls[0] if secure else None, prefix=prefix) as server, proxy_to(server) as proxy:
        monkeypatch.setenv(f"{scheme.upper()}_PROXY", proxy.url.replace("//", "//me:secret@"))
        with driver_for(f"{scheme}://llm.test", ca_file=tls[1]) as driver:
            assert [record.outcome for record in run(driver, 2).done] == [OK, OK]
            ready = driver.ready()
    assert {seen.headers["Proxy-Authorization"] for seen in proxy.seen} == {"Basic bWU6c2VjcmV0"}
    assert [code for code, _ in ready.warnings] == ["proxy"]
    assert "secret" not in repr(ready)
    assert not secure or not any("Proxy-Authorization" in seen.headers for seen in server.seen)


@pytest.mark.parametrize("rejection", [Whole(422, {"detail": "no"}), [event(error="no")]])
def test_rejected_fields_are_dropped_before_the_clock(rejection):
    def gate(seen):
        if "max_tokens" in seen.body:
            return Whole(400, {"error": {"message": "use max_completion_tokens"}})
        unknown = seen.body.keys() & {"ignore_eos", "generation_config", "odd"}
        return rejection if unknown or isinstance(seen.body.get("prompt"), list) else None

    extra = ['{"odd": 1, "seed": 3}', "temperature=null"]
    with ScriptedServer(gate=gate) as server, driver_for(server.url, extra_body=extra) as driver:
        (record,), ready = run(driver, 1).done, driver.ready()
    assert (record.outcome, record.prompt_tokens) == (OK, 10)
    (sent,) = [seen.body for seen in server.measured]
    assert sent.keys() == {"model", "prompt", "stream", "stream_options", "max_completion_tokens", "seed"}
    assert ready.settings["dropped_fields"] == ["ignore_eos", "odd"]
    assert [code for code, _ in ready.warnings] == ["field_dropped"] * 2


def test_a_server_that_refuses_everything_fails_the_requests_not_the_trial():
    with (
        ScriptedServer(gate=lambda seen: seen.body and Whole(503)) as server,
        driver_for(server.url) as driver,
    ):
        assert [record.cause for record in run(driver, 3).done] == ["http_503"] * 3


def test_a_chat_prompt_is_exact_with_its_template_and_no_tokenizer():
    with ScriptedServer() as server, driver_for(server.url, api="chat") as driver:
        assert (
            run(driver, [Conversation([Turn(Prompt(prompt(driver, 100)), 3)])]).done[0].prompt_tokens == 100
        )


@pytest.mark.slow
@given(st.lists(st.integers(0, 10**6), min_size=6, max_size=400))
def test_text_is_fitted_to_its_length(draws):
    tokenizer = load_tokenizer(str(tiny_model()))
    vocabulary = Vocabulary(word_ids(tokenizer), tokenizer, lambda text: len(tokenizer.encode(text)), 1, 5)
    ids = [vocabulary.ids[draw % len(vocabulary.ids)] for draw in draws]
    assert len(tokenizer.encode(vocabulary.text(ids, whole=True))) == len(ids) - 5
