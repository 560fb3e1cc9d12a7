"""`throughput` and `capacity` on transformers, on lmdeploy under the CPU shim and on llama-server."""

import pytest

from profile_generation.checkpoint.tokenizer import load_tokenizer
from tests.support.command import ROOT, cli, measure
from tests.support.llama_server import MODEL, llama_server
from tests.support.lmdeploy_envs import SMALL_FLAGS, release
from tests.support.tiny_model import tiny_model
from tests.support.traffic import PAIRS, sharegpt

pytestmark = pytest.mark.extras


@pytest.fixture(params=["transformers", "lmdeploy", "llama-server"])
def engine(request):
    """MODEL with its flags, and the environment."""
    if request.param == "transformers":
        yield [tiny_model(), "--backend", "transformers"], {}
    elif request.param == "lmdeploy":
        python, env = release("0.18.0")
        yield [tiny_model(), "--backend", "pytorch", "--python", python, *SMALL_FLAGS], env
    else:
        with llama_server() as url:
            yield [MODEL, "--url", url, "--tokenizer", tiny_model()], {}


def test_throughput_runs_conversations_from_a_file(tmp_path, engine):
    path = sharegpt(tmp_path, [(*pair, "go on", "the end") for pair in PAIRS])
    flags = ["-c", "3", "-n", "12", "--turns", "2", "--sharegpt-output-len", "6"]
    done = measure(tmp_path, "throughput", path, *engine[0], *flags, env=engine[1])
    assert done.status == 0, done.output
    metrics, (first, second) = done.points[0]["metrics"], done.points[0]["traffic"]["turns"]
    assert metrics["requests_ok"] == 24 and metrics["output_tokens"] == 144
    encode = load_tokenizer(str(tiny_model())).encode
    # An engine may add a start token, and a server tokenizes the reply's text again.
    assert first["prompt_tokens"] == pytest.approx(sum(len(encode(p)) for p, _ in PAIRS) / 12, abs=1)
    assert second["prompt_tokens"] == pytest.approx(first["prompt_tokens"] + 6 + len(encode("go on")), abs=3)


def test_capacity_reuses_one_engine(tmp_path, engine):
    flags = ["--config", ROOT / "configs" / "capacity.yaml", "--slo", "e2e.p50<=300s", "-ct", 4, "-n", 6]
    done = measure(tmp_path, "capacity", *engine[0], *flags, "--max-concurrency", 3, env=engine[1])
    assert done.status == 0, done.output
    assert (done.run["capacity"]["concurrency"], done.run["capacity"]["outcome"]) == (3, "upper_bound")
    first, *later = (point["repeats"][0]["reused_engine"] for point in done.points)
    assert not first and later and all(later)
    resumed = cli(tmp_path, "capacity", "--resume", "--out", "run", env=engine[1])
    assert (resumed.status, len(resumed.points)) == (0, len(done.points)), resumed.output


def test_the_throughput_config_runs(tmp_path):
    config = ROOT / "configs" / "throughput.yaml"
    done = measure(tmp_path, "throughput", "m", "--backend", "simulated", "--config", config)
    assert (done.status, done.points[0]["metrics"]["requests_ok"]) == (0, 32)
