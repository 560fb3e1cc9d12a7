"""The flags of `--client-nodes`. test_ray.py runs it on a cluster."""

import pytest

from profile_generation.errors import UsageError
from profile_generation.settings.checks import check_variants
from profile_generation.settings.settings import make_settings
from profile_generation.settings.variants import expand

NODES = {"url": "http://127.0.0.1:1", "ray": "auto", "client_nodes": 2}


def check(given, command="sweep"):
    settings = make_settings(command, {"model": "m", **{k: v for k, v in given.items() if v is not None}})
    check_variants(settings, [each for each, _ in expand(settings)])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"ray": None}, "Add --ray"),
        ({"ray": "ray://a:1"}, "HOST:PORT"),
        ({"url": None}, "is for a server"),
        ({"url": None, "server_cmd": "serve {port}"}, "give its --url"),
        ({"parallel": 2}, "Leave --parallel out"),
        ({"client_nodes": None}, "--ray with --client-nodes"),
        ({"concurrency": 2 * 65_536 + 1}, "at most 65,536 sessions.* --client-nodes 3 or more"),
    ],
)
def test_what_cannot_work_is_refused(given, message):
    with pytest.raises(UsageError, match=message):
        check(NODES | given)


def test_the_limit_on_sessions_is_each_nodes():
    check(NODES | {"concurrency": 2 * 65_536, "reuse_engine": True})
    check(NODES | {"max_concurrency": 2 * 65_536, "slo": "ttft.p99<=1s"}, "capacity")
    with pytest.raises(UsageError, match="--max-concurrency 65537"):
        check({"max_concurrency": 65_537, "slo": "ttft.p99<=1s"}, "capacity")
