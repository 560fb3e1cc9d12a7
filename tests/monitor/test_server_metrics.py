"""A server's Prometheus pages, from their text to a point's figures."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from profile_generation.analysis.scrapes import read_scrapes
from profile_generation.monitor import scraper
from profile_generation.monitor.messages import PageTrack, Scrapes
from profile_generation.monitor.scraper import Scraper, note_changes, parse_page
from profile_generation.settings.settings import make_settings
from profile_generation.supervise.server_metrics import metrics_pages
from tests.support.command import measure
from tests.support.scripted_server import MODEL, ScriptedServer, Whole, plain

KEY = "sk-made-up-for-this-test"


def read(*texts):
    """Each scrape is a page's text, or a list of them with None for one that was not read. All are in the window."""
    texts = [each if isinstance(each, list) else [each] for each in texts]
    scrapes = Scrapes([PageTrack(problem="HTTP 500") for _ in texts[0]], list(range(len(texts))))
    for index, pages in enumerate(texts):
        for track, page in zip(scrapes.pages, pages):
            track.answered.append(page is not None)
            if page is not None:
                note_changes(track, index, parse_page(page))
    series, pages = read_scrapes(scrapes, "m", 0, len(texts))
    return {name: [value for _, value in rows] for name, rows in series.items()}, pages


def lines(name, value, *label_sets):
    return "".join(f"{name}{{{labels}}} {value}\n" for labels in label_sets)


def test_replicas_add_up_and_other_models_do_not():
    page = """\ufeff# HELP vllm:kv_cache_usage_perc 1
vllm:kv_cache_usage_perc{engine="0",model_name="m"} 0.25
vllm:kv_cache_usage_perc{engine="1",model_name="m"} 7.5e-1 1700000000
vllm:kv_cache_usage_perc{engine="0",model_name="other } 9"} 1
vllm:num_requests_waiting_by_reason{reason="x"} 50
vllm:num_requests_waiting{engine="0"} 2
vllm:num_requests_waiting{engine="1"} 3\r
vllm:num_requests_running NaN
"""
    assert read(page)[0] == {"kv_used_fraction": [0.5], "waiting_requests": [5]}
    assert read([page, page])[0] == {"kv_used_fraction": [0.5], "waiting_requests": [10]}


@pytest.mark.parametrize(
    ("ranks", "replicas"),
    [
        ([f'tp_rank="{n}",pp_rank="0"' for n in range(4)], 1),
        ([f'tp_rank="{n}",dp_rank="{n}"' for n in range(4)], 4),  # data-parallel attention
        ([f'tp_rank="{n}",moe_ep_rank="{n}",dp_rank="{n // 8}"' for n in range(16)], 2),
        ([f'tp_rank="{n % 2}",dp_rank="{n // 2}"' for n in range(4)], 2),
    ],
)
def test_sglangs_ranks_repeat_their_replicas_counts_and_share_its_bytes(ranks, replicas):
    def page(retracted):
        return (
            lines("sglang:num_running_reqs", 7, *ranks)
            + lines("sglang:max_total_num_tokens", 1000, *ranks)
            + lines("sglang:weight_memory_usage_gb", 0.5, *ranks)
            + lines("sglang:num_retracted_requests_total", 3, *ranks[: 99 * retracted])
        )

    series, (account,) = read(page(False), page(True))
    assert series["running_requests"] == [7 * replicas] * 2
    assert series["kv_capacity_tokens"][0] == 1000 * replicas
    assert series["weights_bytes"][0] == len(ranks) * 2**29
    assert account.counters == {"preemptions_total": 3 * replicas, "cached_tokens_total": 0}


def test_sglangs_priorities_live_page_and_older_releases():
    old = lines("sglang:num_running_reqs", 4, 'priority=""') + lines(
        "sglang:num_running_reqs", 2, 'priority="1"', 'priority="2"'
    )
    series, (account,) = read(old, old)
    assert series["running_requests"] == [4, 4] and "--decode-log-interval" in account.stale
    assert account.counters == {}  # a release that may not count retractions does not report none
    series, (account,) = read(old + 'sglang_num_running_reqs{dp_rank="0"} 8')
    assert series["running_requests"] == [8] and account.stale is None


@pytest.mark.parametrize(
    ("labels", "engines", "tokens"),
    [
        ('num_gpu_blocks="129"', 1, 2048),
        ('num_gpu_blocks="129",kv_cache_size_tokens="2064"', 1, 2048),
        ('num_gpu_blocks="129",kv_cache_size_tokens="None"', 1, 2048),
        ('num_gpu_blocks="129",kv_cache_size_tokens="516"', 1, 512),  # four groups of layers
        ('num_gpu_blocks="258",kv_cache_size_tokens="2064"', 2, 4096),
        ('num_gpu_blocks="258"', 2, 4096),
        ('num_gpu_blocks="None"', 1, None),
        ('num_gpu_blocks="0"', 1, None),
    ],
)
def test_vllms_capacity(labels, engines, tokens):
    described = [f'block_size="16",engine="{n}",{labels}' for n in range(engines)]
    series, _ = read("vllm:num_requests_running 0\n" + lines("vllm:cache_config_info", 1, *described))
    assert series.get("kv_capacity_tokens", [None]) == [tokens]


@pytest.mark.parametrize(
    ("values", "rise", "problem"),
    [
        ([5, None, 9], 4, None),
        ([5, 1, 9], None, "a counter fell"),
        ([None, 5, 9], None, "not read before"),
        ([5, 9, None], None, "not read after"),
    ],
)
def test_a_counter_needs_both_ends_and_no_restart(values, rise, problem):
    pages = [value and f"vllm:num_preemptions_total {value}\nvllm:num_requests_running 2" for value in values]
    series, (account,) = read(*pages)
    assert account.counters.get("preemptions_total") == rise
    assert problem in account.problem if problem else account.problem is None
    assert series["running_requests"] == [2] * sum(map(bool, values))


def test_a_scrape_that_misses_a_replica_is_no_reading_and_a_routers_page_is_no_replica():
    one, router = "vllm:num_requests_running 3", "router_requests_total 9"
    assert read([one, one, router], [one, None, router])[0] == {"running_requests": [6]}
    assert read([one, None])[0] == {}


@given(st.text('tgi_queue_size{}"=\\, \n\t#1.e'))
def test_no_line_costs_another(junk):
    page = f"lmdeploy:num_requests_running{junk}\nvllm:num_requests_running 2"
    assert read(page)[0]["running_requests"] == [2]


@given(st.text(), st.floats(allow_nan=False, allow_infinity=False))
def test_what_the_real_exporter_writes_is_read_back(label, value):
    registry = CollectorRegistry()
    Gauge("a:b", "", ["name"], registry=registry).labels(label).set(value)
    assert parse_page(generate_latest(registry).decode()) == {("a:b", (("name", label),)): value}


def scraped(server, name=None, **flags):
    settings = make_settings("sweep", {"model": MODEL, "url": server.url, **flags})
    return read_scrapes(Scraper(metrics_pages(settings, server.url, name)).finish(), MODEL, 0, 2**62)


@pytest.mark.parametrize(
    ("route", "line", "name"),
    [
        ("/v1/metrics", 'num_requests_running{model_name="scripted"} 3', "NIM"),
        ("/prometheus/metrics", "trtllm_num_requests_running 3", "TensorRT-LLM"),
        ("/metrics", "tgi_batch_current_size 3", "TGI"),
    ],
)
def test_the_page_is_found_beside_the_api(route, line, name):
    with ScriptedServer(pages={"/metrics": Whole(200, [{"iter": 1}]), route: Whole(200, line)}) as server:
        series, (page,) = scraped(server)
    assert (series["running_requests"][0][1], page.server, page.url) == (3, name, server.url + route)


def test_a_slow_first_answer_costs_nothing(monkeypatch):
    monkeypatch.setattr(scraper, "TIMEOUT_S", 1.0)
    delays_s = iter([30])

    def page():
        server.stopping.wait(next(delays_s, 0))
        return Whole(200, "vllm:num_preemptions_total 1")

    with ScriptedServer(pages={"/metrics": page}) as server:
        assert scraped(server)[1][0].counters == {"preemptions_total": 0}


def test_the_key_goes_to_the_apis_address_alone_and_a_page_counts_once(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    pages = {"/metrics": Whole(200, "tgi_queue_size 2")}
    with ScriptedServer(pages=pages) as server, ScriptedServer(pages=pages) as other:
        named = [server.url, other.url, other.url + "/metrics"]
        series, _ = scraped(server, metrics_url=named, header="X-Team: blue")
    assert series["waiting_requests"][0][1] == 4
    assert {(s.headers.get("Authorization"), s.headers.get("X-Team")) for s in other.seen} == {(None, None)}
    assert {seen.headers["Authorization"] for seen in server.seen} == {f"Bearer {KEY}"}


class Replica:
    """Counts what it serves under vLLM's names, with the real exporter."""

    def __init__(self):
        self.registry = CollectorRegistry()
        on = {"documentation": "", "registry": self.registry}
        self._first = Histogram("vllm:time_to_first_token_seconds", buckets=[0.004, 60], **on)
        self._queue = Histogram("vllm:request_queue_time_seconds", **on)
        self._preemptions = Counter("vllm:num_preemptions", **on)
        self._cached = Counter("vllm:prompt_tokens_cached", **on)
        Gauge("vllm:cache_config_info", labelnames=["num_gpu_blocks", "block_size"], **on).labels(9, 16).set(
            1
        )
        Gauge("build", labelnames=["words"], **on).labels(f"--api-key {KEY}").set(1)

    def count(self):
        self._first.observe(0.003)
        self._queue.observe(0.001)
        self._preemptions.inc()
        self._cached.inc(4)

    def page(self):
        return Whole(200, generate_latest(self.registry).decode())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("named", "others", "reason"),
    [
        ("/a /b", 0, None),
        ("/a", 0, "each replica's page"),
        ("/a /b", 1, "disaggregated"),
        ("/a /b", 2, "other clients"),
        ("/a /b /c", 0, "404"),
    ],
)
def test_counters_are_used_only_if_they_count_our_requests(tmp_path, named, others, reason):
    replicas = [Replica(), Replica()]

    def script(seen):
        for _ in range(1 + others):
            replicas[len(server.measured) % 2].count()
        return plain(seen, 0.01)

    with ScriptedServer(script, pages={"/a": replicas[0].page, "/b": replicas[1].page}) as server:
        flags = [word for route in named.split() for word in ("--metrics-url", server.url + route)]
        flags += ["-c", 1, "-pt", 16, "-ct", 5, "-tr", 4]
        done = measure(tmp_path, MODEL, "--url", server.url, *flags, env={"OPENAI_API_KEY": KEY})
    (point,) = done.points
    facts, codes = point["engine_facts"] or {}, {warning["code"] for warning in point["warnings"]}
    assert point["status"] == "ok" and ("metrics_unread" in codes) == (reason == "404")
    if named == "/a /b":  # Two pools hold twice as much, unless every request passes through both.
        assert point["memory"].get("kv_capacity_tokens") == (None if others == 1 else 256)
        assert ("do not add up" in point["sources"]["memory.sessions_that_fit"]) == (others == 1)
    if reason:
        assert facts.get("cached_tokens") is None and facts.get("first_token") is None
        assert reason in point["sources"]["engine_facts.cached_tokens"]
        assert "--enable-prompt-tokens-details" in point["sources"]["engine_facts.cached_tokens"]
        return
    assert (facts["preemptions"], facts["cached_tokens"], facts["cached_fraction"]) == (4, 16, 0.25)
    assert "preempted" in codes and facts["queue_ms"]["mean"] == pytest.approx(1)
    assert "--enable-per-request-metrics" in point["sources"]["engine_facts.queue_ms.p50"]
    first = facts["first_token"]
    assert (first["engine"]["at_most"], first["client"]["at_most"]) == ([4, 4], [0, 4])
    assert first["outside_engine_ms"] == pytest.approx(point["metrics"]["ttft_ms"]["mean"] - 3)
    assert "engine&#39;s buckets" in (done.folder / "report.html").read_text()
    with np.load(done.folder / "points" / point["id"] / "0" / "metrics.npz") as saved:
        labels = dict(zip(saved["series_name"], map(json.loads, str(saved["series_labels"]).split("\n"))))
        which = saved["series_name"][saved["change_series"]] == "vllm:num_preemptions_total"
        assert saved["change_value"][which].max() == 3  # warm-up included
    assert labels["build"] == {"words": "--api-key REDACTED"}


@pytest.mark.slow
def test_a_variant_names_its_own_page_and_another_servers_gives_no_figure(tmp_path):
    own, other = Replica(), Replica()

    def script(seen):
        own.count()
        return plain(seen, 0.01)

    with ScriptedServer(script, pages={"/own": own.page, "/other": other.page}) as server:
        variants = {name: {"metrics-url": f"{server.url}/{name}"} for name in ("own", "other")}
        (tmp_path / "two.yaml").write_text(json.dumps({"variants": variants}))
        flags = ("--config", "two.yaml", "-c", 1, "-pt", 16, "-ct", 5, "-tr", 2)
        right, wrong = measure(tmp_path, MODEL, "--url", server.url, *flags).points
    assert (right["memory"]["kv_capacity_tokens"], wrong["memory"]["kv_capacity_tokens"]) == (128, None)
    (message,) = (each["message"] for each in wrong["warnings"] if each["code"] == "metrics_unread")
    assert "none of our requests; check --metrics-url" in message


@pytest.mark.slow
def test_a_server_without_its_page_gets_its_flag_named(tmp_path):
    models = Whole(200, {"data": [{"id": MODEL, "owned_by": "sglang"}]})
    with ScriptedServer(pages={"/v1/models": models}) as server:
        (point,) = measure(tmp_path, MODEL, "--url", server.url, "-c", 1, "-pt", 16, "-ct", 5).points
    for figure in ("engine_facts.preemptions", "memory.kv_capacity_tokens", "memory.weights_bytes"):
        assert "--enable-metrics" in point["sources"][figure]
    assert "metrics_unread" not in [warning["code"] for warning in point["warnings"]]


@pytest.mark.slow
def test_an_older_sglang_on_two_nodes(tmp_path):
    """Its gauge has not moved since the first prefill, and its page has half of the weights."""
    pages = {
        "/v1/models": Whole(200, {"data": [{"id": MODEL, "owned_by": "sglang"}]}),
        "/get_server_info": Whole(200, {"version": "0.5.1", "nnodes": 2}),
        "/metrics": Whole(200, "sglang:num_running_reqs 1\nsglang:weight_memory_usage_gb 9"),
    }
    with ScriptedServer(lambda seen: plain(seen, 0.4), pages=pages) as server:
        flags = ("-c", 4, "-pt", 16, "-ct", 5, "-tr", 1, "-w", 0)
        (point,) = measure(tmp_path, MODEL, "--url", server.url, *flags).points
    assert (point["engine_facts"]["peak_running_requests"], point["memory"]["weights_bytes"]) == (4, None)
    assert "--decode-log-interval" in point["sources"]["engine_facts.peak_running_requests"]
    assert "pages of all 2" in point["sources"]["memory.weights_bytes"]
    assert point["repeats"][0]["engine"]["version"] == "0.5.1"


def test_a_gateways_error_hides_no_other_route_and_a_rate_limit_is_left_alone():
    pages = {"/metrics": Whole(502), "/v1/metrics": Whole(200, "num_requests_waiting 1")}
    with ScriptedServer(pages=pages) as server:
        assert scraped(server)[1][0].server == "NIM"
    with ScriptedServer(gate=lambda _: Whole(429)) as server:
        assert scraped(server)[1][0].problem == "HTTP 429"
    assert len(server.seen) == len({seen.path for seen in server.seen})
