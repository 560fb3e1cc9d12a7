"""`--url` and `--server-cmd` from the command line, end to end."""

import itertools
import json
import shlex
import sys

import psutil
import pytest

from tests.support.command import cli, measure
from tests.support.scripted_server import DONE, MODEL, ScriptedServer, Whole, plain, usage

KEY = "sk-made-up-for-this-test"
SMALL = ("-c", 2, "-pt", 32, "-ct", 5)
SERVE = shlex.join([sys.executable, "-m", "tests.support.scripted_server", "{port}"])


def everything_written(done):
    files = [path for path in done.folder.parent.rglob("*") if path.is_file()]
    return done.output + "".join(path.read_bytes().decode(errors="replace") for path in files)


@pytest.mark.slow
def test_failures_are_counted_and_no_secret_is_written(tmp_path):
    turns = itertools.count()

    def script(seen):
        echo = f"{seen.path} {seen.headers} {seen.body['api_key']}"
        return Whole(503, {"error": {"message": echo}}) if next(turns) % 3 == 0 else plain(seen, 0.005)

    secrets = ("--header", f"X-Key: {KEY}-1", "--extra-body", json.dumps({"api_key": f"{KEY}-2"}))
    with ScriptedServer(script) as server:
        url = server.url.replace("//", f"//me:{KEY}-3@") + f"?key={KEY}-4"
        done = measure(
            tmp_path, MODEL, "--url", url, *SMALL, "-w", 0, *secrets, "--verbose", env={"OPENAI_API_KEY": KEY}
        )
    assert (done.status, done.points[0]["status"]) == (1, "partial"), done.output
    assert done.points[0]["metrics"]["failures"] == {"http_503": 2}
    assert len(server.measured) == 6
    assert "HTTP client" in done.stdout
    assert KEY not in everything_written(done)
    assert cli(tmp_path, "report", "run").status != 2
    again = cli(tmp_path, "--config", "run/config.yaml")
    assert (again.status, "Give it again" in again.stderr) == (2, True)


@pytest.mark.slow
def test_no_two_requests_begin_alike_across_points_and_runs(tmp_path):
    with ScriptedServer() as server:
        for name in "ab":
            assert (
                cli(tmp_path, MODEL, "--url", server.url, *SMALL[2:], "-c", 1, 2, "--out", name).status == 0
            )
    beginnings = [tuple(seen.body["prompt"][:16]) for seen in server.measured]
    assert len(set(beginnings)) == len(beginnings) == 2 * 3 * 4


@pytest.mark.slow
def test_a_managed_server_is_started_for_each_point_watched_and_stopped(tmp_path):
    command = f"{SERVE} --size={{size}} '{{\"a\": 1}}' --api-key {KEY}"
    done = measure(tmp_path, MODEL, "--server-cmd", command, "--vary", "size=1,a b", *SMALL)
    assert done.status == 0, done.output
    logs = [path.read_text() for path in sorted(done.folder.rglob("server.log"))]
    assert logs == [f'arguments: --size={size} {{"a": 1}} --api-key REDACTED\n' for size in (1, "a b")]
    assert KEY not in everything_written(done)
    assert all(point["memory"]["host_peak_bytes"] > 0 for point in done.points)
    assert not [p for p in psutil.process_iter(["cmdline"]) if "--size=a b" in (p.info["cmdline"] or ())]


@pytest.mark.slow
def test_a_managed_server_that_dies_is_named_with_its_last_words(tmp_path):
    command = shlex.join([sys.executable, "-c", "exit('no such weights')", "{port}"])
    done = measure(tmp_path, MODEL, "--server-cmd", command, *SMALL)
    assert done.status != 0
    assert "no such weights" in done.output


@pytest.mark.slow
def test_a_varied_temperature_reaches_the_server_and_compare(tmp_path):
    with ScriptedServer() as server:
        for name in ("0", "0.7"):
            assert (
                cli(tmp_path, MODEL, "--url", server.url, *SMALL, "--temperature", name, "--out", name).status
                == 0
            )
        server.seen.clear()
        assert (
            measure(tmp_path, MODEL, "--url", server.url, *SMALL, "--vary", "temperature=0.3,1").status == 0
        )
    assert {(seen.body["temperature"], seen.body.get("top_k")) for seen in server.measured} == {
        (0.3, None),
        (1, None),
    }
    assert "temperature 0.7" in cli(tmp_path, "compare", "0", "0.7").stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "flags", "words"),
    [
        ("", ("--top-k", 1, "--vary", "temperature=0.3,1"), "--top-k 1 is greedy"),
        ("", ("--temperature", 0, "--vary", "top_p=0.3,0.9"), "--temperature 0 is greedy"),
        ("", ("--metrics-url", "localhost:{port}"), "only --server-cmd fills"),
        (
            "/v1/chat/completions",
            (
                "--dataset-name",
                "random",
                "--random-input-len",
                8,
                "--random-output-len",
                8,
                "--skip-tokenize",
            ),
            "token ids",
        ),
    ],
)
def test_what_could_not_take_effect_is_refused(tmp_path, route, flags, words):
    with ScriptedServer() as server:
        done = measure(
            tmp_path, *(["throughput"] if route else []), MODEL, "--url", server.url + route, *flags
        )
    assert (done.status, server.seen) == (2, []) and words in done.stderr


@pytest.mark.slow
def test_retry_after_in_warm_up_delays_the_measurement_and_conflicting_counts_are_warned_of(tmp_path):
    def script(seen):
        if len(server.measured) == 1:
            return Whole(429, headers=[("Retry-After", "1.5")])
        return [*plain(seen)[:-2], usage(5, 32, total_tokens=20), DONE]

    with ScriptedServer(script) as server:
        (point,) = measure(tmp_path, MODEL, "--url", server.url, *SMALL[2:], "-c", 1).points
    assert server.measured[1].time_s - server.measured[0].time_s >= 1.5
    assert {"warmup_failed", "usage_conflict"} <= {warning["code"] for warning in point["warnings"]}


@pytest.mark.slow
def test_a_shared_prefix_is_primed_on_a_model_that_refuses_short_outputs(tmp_path):
    with ScriptedServer(gate=lambda seen: Whole(400) if seen.body and seen.asked < 16 else None) as server:
        flags = ("-c", 1, "-pt", 32, "-ct", 20, "-w", 0, "--shared-prefix", 16)
        (point,) = measure(tmp_path, MODEL, "--url", server.url, *flags).points
    assert point["status"] == "ok" and "warmup_failed" not in [
        warning["code"] for warning in point["warnings"]
    ]
