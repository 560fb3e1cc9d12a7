import pytest
from hypothesis import given
from hypothesis import strategies as st

from profile_generation.cli.measure import given_on
from profile_generation.errors import UsageError
from profile_generation.settings.config import saved_form
from profile_generation.settings.objectives import Limit, parse_limit
from profile_generation.settings.settings import make_settings
from tests.support.traffic import settings_for

RANDOM = {"dataset_name": "random", "random_input_len": 8, "random_output_len": 8}
FILE = {"dataset": "data.json"}
SLO = {"slo": "ttft.p99<=1s"}


@pytest.mark.parametrize(
    ("command", "flags", "words"),
    [
        ("throughput", {}, "needs a DATASET"),
        ("throughput", {"dataset_name": "random", "random_input_len": 8}, "needs both"),
        ("throughput", FILE | {"random_input_len": 8}, "needs --dataset-name random"),
        ("throughput", FILE | {"sharegpt_output_len": 3}, "at least 4"),
        ("throughput", FILE | {"turns": 2, "turn_tokens": 5}, "--turn-tokens has no effect"),
        ("throughput", FILE | {"url": "http://127.0.0.1", "skip_detokenize": True}, "on a server"),
        (
            "throughput",
            FILE | {"url": "http://127.0.0.1", "api": "chat", "skip_tokenize": True},
            "--api chat",
        ),
        ("throughput", RANDOM | {"sharegpt_output_len": 8}, "only to prompts taken from"),
        ("throughput", RANDOM | {"replay_speed": 2}, "timed trace"),
        ("throughput", RANDOM | {"no_stream_output": True, "cancel_rate": 0.5}, "needs streaming"),
        ("throughput", RANDOM | SLO | {"no_stream_output": True}, "Only e2e"),
        ("sweep", {"rate": 5}, "needs an end"),
        ("sweep", {"rate": 5, "duration": 1, "stagger": "auto"}, "--stagger has no effect"),
        ("sweep", {"rate": 5, "duration": 1, "burstiness": 2}, "--arrival gamma"),
        ("sweep", {"arrival": "constant"}, "needs --rate"),
        ("sweep", {"num_prompts": 5, "test_round": 2}, "--test-round has no effect"),
        ("sweep", {"stagger": "auto", "warmup_round": 0}, "no request to time"),
        ("sweep", {"think_time": 1}, "needs --turns"),
        ("sweep", {"num_prefixes": 2}, "needs --shared-prefix"),
        ("sweep", {"prompt_tokens": 64, "shared_prefix": 64}, "leaves nothing"),
        ("sweep", {"completion_tokens": 1, "slo": "itl.p50<=1ms"}, "one output token"),
        ("capacity", {}, "needs an objective"),
        ("capacity", SLO | {"max_rate": 5}, "--search rate"),
        ("capacity", SLO | {"skip_tokenize": True}, "needs a data set"),
        ("capacity", SLO | FILE | {"prompt_tokens": 5}, "gives the lengths"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(command, flags, words):
    with pytest.raises(UsageError, match=words):
        settings_for(command, **flags)


def test_throughput_has_upstreams_defaults():
    s = settings_for("throughput", **FILE)
    assert (s.concurrency, s.num_prompts, s.seed, s.warmup_round) == ((256,), 5000, 0, 0)
    assert (s.dataset_name, s.random_range_ratio, s.cancel_rate) == ("sharegpt", 0, 0)


@pytest.mark.parametrize(
    "text",
    ["ttft", "ttft.p99", "ttft.p99<=500", "ttft.p100<=1s", "tfft.p99<=1s", "ttft.p99>=1s", "e2e.mean<=0s"],
)
def test_a_malformed_objective_gets_an_example(text):
    with pytest.raises(UsageError, match=r"ttft\.p99<=500ms"):
        settings_for(slo=text)


def test_objectives_are_read_as_people_type_them():
    slo = settings_for(slo=["TTFT.P99 <= 0.5 s, e2e_ms.mean≤1.1s chunk-gap.p99.9<=50ms"]).slo
    assert slo == ("ttft.p99<=500ms", "e2e.mean<=1100ms", "chunk_gap.p99.9<=50ms")
    assert [parse_limit(text).samples_needed for text in slo] == [100, 1, 1000]


@given(
    st.sampled_from(["ttft", "itl", "e2e"]),
    st.sampled_from(["mean", "max", "p5", "p99.99"]),
    st.integers(1, 10**11),
)
def test_an_objective_survives_being_saved(metric, statistic, microseconds):
    limit = Limit(metric, statistic, microseconds / 1000)
    assert parse_limit(str(limit)) == limit


@pytest.mark.parametrize("name", ["output-len", "sharegpt-output-len"])
def test_the_output_length_has_two_names_and_is_saved_under_the_released_one(name):
    on_the_line = given_on("throughput", ["data.json", "m", f"--{name}", "9"])[0]
    for raw in (on_the_line, {name: 9}):
        assert saved_form(make_settings("throughput", raw))["sharegpt_output_len"] == 9
    with pytest.raises(UsageError, match=r"^--output-len: expected"):
        make_settings("throughput", {name: 3})
