"""The `predict` command, on points that were recorded on vLLM's scheduler."""

import dataclasses
import json
import math
import re
import shlex

import pytest

from profile_generation.cli.main import main
from profile_generation.cli.measure import given_on
from profile_generation.predict import capacity, variants
from profile_generation.predict.model import KNEES, Costs
from profile_generation.predict.outcome import FIGURES
from profile_generation.report.model_words import model_sentences
from profile_generation.settings.checks import check_settings
from profile_generation.settings.settings import make_settings
from profile_generation.store.folder import load_run
from tests.support.vllm_points import FITTED, entry, measured, vllm_run

pytestmark = pytest.mark.slow
SHAPE = ("-pt", 160, "-ct", 32)
ONE_SHAPE = [name for name in FITTED if "p64-" in name]
_MODELS = {}


@pytest.fixture(autouse=True)
def _quick(monkeypatch, tmp_path):
    """Each set of recordings is fitted once, and a search's probes are short."""
    fit = variants.fit

    def fit_once(run, points):
        key = tuple((point.id, point.status) for point in points)
        return _MODELS.get(key) or _MODELS.setdefault(key, fit(run, points))

    monkeypatch.setattr(variants, "fit", fit_once)
    monkeypatch.setattr(capacity, "_FEWEST_ARRIVALS", 200)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(tmp_path):
    return vllm_run(tmp_path / "run")


@pytest.fixture
def predict(tmp_path, capsys, monkeypatch):
    """Gives the JSON, and the text with its lines joined."""
    monkeypatch.setenv("COLUMNS", "80")

    def predict(*words):
        assert main(["predict", *map(str, words), "--json", "p.json"]) == 0
        lines = capsys.readouterr().out.splitlines()
        assert [line for line in lines if len(line) > 80] == []
        words = "\n".join(lines).replace("\\\n", "").split()
        return json.loads((tmp_path / "p.json").read_text()), " ".join(words)

    return predict


def codes(point):
    return {warning["code"] for warning in point["warnings"]}


def advised(found):
    """The settings of the command that it names, once they have passed a measuring command's checks."""
    words = shlex.split(found["model"]["measure_next"][0])[1:]
    command = words.pop(0) if words[0] == "throughput" else "sweep"
    settings = make_settings(command, given_on(command, words)[0])
    check_settings(settings)
    return settings


def trace(path, count=60, **fields):
    rows = [
        {"timestamp_ms": 500 * n, "input_length": 100 + n, "output_length": 20, **fields}
        for n in range(count)
    ]
    path.write_text("\ufeff" + "".join(json.dumps(row) + "\r\n" for row in rows))
    return path


@pytest.mark.parametrize(
    ("name", "load"), [("c8-p160-o32", ("-c", 8)), ("r6-p160-o32", ("--rate", 6, "--duration", 15))]
)
def test_it_predicts_a_point_that_was_held_out(run, predict, tmp_path, name, load):
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    found, text = predict(run, *load, *SHAPE)
    truth, (point,) = measured(tmp_path / "held", name), found["points"]
    assert list(found) == ["points", "model"] and list(point["metrics"]) == list(FIGURES)
    assert list(point) == [
        *("concurrency", "rate", "prompt_tokens", "completion_tokens"),
        *("varied", "extrapolated", "warnings", "metrics"),
    ]
    assert (point["prompt_tokens"], point["extrapolated"], point["warnings"]) == (160, False, [])
    assert all(each["low"] < each["value"] < each["high"] for each in point["metrics"].values())
    assert point["metrics"]["tpot.p50"]["value"] == pytest.approx(truth.tpot_ms.p50, rel=0.08)
    assert point["metrics"]["output_tok_per_s"]["value"] == pytest.approx(truth.output_tok_per_s, rel=0.08)
    assert text.startswith("Predicted, not measured") and "The cache holds 4,096 tokens" in text
    assert float(re.search(r"A step takes ([\d.]+) ms", text)[1]) == pytest.approx(20, abs=1.5)
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def test_the_words_name_every_cost(run):
    model = variants.fit_variants(load_run(run))[0].model

    def words(**costs):
        return model_sentences(
            dataclasses.replace(model, engine=dataclasses.replace(model.engine, costs=Costs(**costs)))
        )

    for field in dataclasses.fields(Costs):
        assert words(**{field.name: (1.0,) * len(KNEES) if field.name == "past_knees" else 1.0}) != words()


def test_beyond_the_run_it_says_so_and_names_what_to_measure(run, predict):
    found, text = predict(run, "-c", 48, "-pt", 16, 1500, 5000, "-ct", 8, 8, 8)
    short, long, too_long = found["points"]
    assert short["extrapolated"] and {"extrapolated", "no_limit_assumed"} <= codes(short)
    assert long["extrapolated"] and "assumes that no limit lies ahead" in text
    assert text.count("warning (extrapolated)") == 1
    assert all(each["message"] in text for point in found["points"] for each in point["warnings"])
    assert set(too_long["metrics"].values()) == {None} and codes(too_long) == {"not_predictable"}
    settings = advised(found)
    assert settings.concurrency == (1, 4, 16, 48) and settings.prompt_tokens == (16, 64, 640, 1500)
    assert settings.url == "http://127.0.0.1:8000" and settings.seed is None
    assert found["model"]["measure_next"][0] in text


def test_one_prompt_length_says_nothing_of_another(tmp_path, predict):
    run = vllm_run(tmp_path / "run", ONE_SHAPE)
    found, text = predict(run, "-c", 2, "-pt", 600, "-ct", 24, "--slo", "ttft.p95<=1s", "--target-rate", 9)
    assert set(found["points"][0]["metrics"].values()) == {None}
    answer = found["capacity"]
    assert (answer["outcome"], answer["rate"], answer["replicas"]) == ("unknown", None, None)
    assert "≈" not in text and advised(found).prompt_tokens == (64, 600)
    own = predict(run)[0]["points"]
    assert [(each["concurrency"], each["prompt_tokens"]) for each in own] == [(2**n, 64) for n in range(6)]


def test_one_session_says_nothing_of_a_batch(tmp_path, predict):
    found, text = predict(vllm_run(tmp_path / "run", FITTED[:1]), "--slo", "ttft.p50<=1s")
    assert (found["capacity"]["outcome"], found["capacity"]["binding"]) == ("upper_bound", "not_predictable")
    assert "at least ≈1 session," in text and advised(found).concurrency == (1, 8)


def test_a_data_set_is_advised_with_its_own_requests(tmp_path, predict):
    points = [entry(name, prompt_tokens=None, completion_tokens=None) for name in FITTED]
    data = {"dataset_name": "random", "random_input_len": 640, "random_output_len": 48, "num_prompts": 50}
    found, text = predict(vllm_run(tmp_path / "run", points, "throughput", **data), "-c", 40)
    assert found["points"][0]["prompt_tokens"] is None and "Lengths are drawn" in text
    settings = advised(found)
    assert (settings.command, settings.random_input_len, settings.concurrency[-1]) == ("throughput", 640, 40)


def test_the_capacity_is_the_highest_load_that_meets_the_objective(run, predict):
    answer = predict(run, *SHAPE, "--slo", "tpot.p50<=26ms")[0]["capacity"]
    best = answer["concurrency"]
    assert (answer["outcome"], answer["binding"]) == ("found", "tpot.p50<=26ms")
    assert answer["low"] <= best <= answer["high"] and answer["low"] < answer["high"]
    at, above = predict(run, *SHAPE, "-c", best, best + 1, "-n", 200, "--stagger")[0]["points"]
    assert at["metrics"]["tpot.p50"]["value"] <= 26 < above["metrics"]["tpot.p50"]["value"]


def test_an_objective_that_no_load_meets_gives_no_fleet(run, predict):
    found, text = predict(
        run, *SHAPE, "--slo", "ttft.p50<=5ms", "--search", "concurrency", "--target-rate", 9
    )
    assert (found["capacity"]["outcome"], found["capacity"]["replicas"]) == ("none", None)
    assert "None: even at c1" in text


def test_a_target_rate_gives_replicas_and_their_cost(run, predict):
    fleet = ("--target-rate", 100, "--gpu-hour-price", 3, "--server-gpus", 2)
    found, text = predict(run, "-pt", 160, "-ct", 8, "--slo", "ttft.p95<=300ms", *fleet)
    answer = found["capacity"]
    assert answer["replicas"] == math.ceil(100 / answer["rate"]) > 1
    assert answer["replicas_low"] <= answer["replicas"] <= answer["replicas_high"]
    assert answer["cost_per_hour"] == answer["replicas"] * 2 * 3
    assert answer["cost_per_million_output_tokens"] == pytest.approx(6 / 3600 / (answer["rate"] * 8) * 1e6)
    assert f"100 requests/s need ≈{answer['replicas']} replicas" in text


def test_a_trace_is_sped_up_and_sizes_a_fleet_for_that_speed(run, predict, tmp_path):
    path = trace(tmp_path / "t.jsonl")
    slow, fast = predict(run, path, "--replay-speed", "1,2", "--window", "0:20")[0]["points"]
    tok_per_s = [each["metrics"]["output_tok_per_s"]["value"] for each in (slow, fast)]
    assert tok_per_s == pytest.approx([40, 80], rel=0.05) and fast["replay_speed"] == 2
    answer = predict(run, path, "--replay-speed", 30, "--slo", "ttft.p95<=200ms")[0]["capacity"]
    assert answer["target_rate"] == 60 and answer["rate"] == pytest.approx(2 * answer["replay_speed"])
    assert answer["replicas"] == math.ceil(30 / answer["replay_speed"]) > 1


def test_a_traces_prefix_reuse_is_said_to_be_left_out(run, predict, tmp_path):
    (point,) = predict(run, trace(tmp_path / "t.jsonl", 8, hash_ids=[1]))[0]["points"]
    assert "workload_simplified" in codes(point)


def test_nothing_is_promised_past_a_point_that_failed(tmp_path, predict):
    run = vllm_run(tmp_path / "run", [*ONE_SHAPE, entry("c20-p64-o48", status="out_of_memory")])
    found, _ = predict(run, "-c", 19, 20, "--slo", "e2e.p50<=100s")
    assert ["failed_when_measured" in codes(point) for point in found["points"]] == [False, True]
    assert (found["capacity"]["concurrency"], found["capacity"]["binding"]) == (19, "failed_requests")


def test_a_run_that_the_model_cannot_reproduce_is_warned_of(tmp_path, predict):
    run = vllm_run(tmp_path / "run", [*ONE_SHAPE[:2], entry(ONE_SHAPE[2], id="c16-p64-o48.x", concurrency=2)])
    assert "model_misfit" in codes(predict(run, "-c", 3)[0]["points"][0])
    answer = predict(run, "--slo", "ttft.p50<=5ms", "--search", "concurrency")[1].partition("None: even at")[
        2
    ]
    assert "Mind the warnings" in answer


def test_each_variant_has_its_own_model(tmp_path, predict):
    points = [entry(name, varied={"variant": "a"}) for name in ONE_SHAPE]
    points.append(entry("c1-p64-o8", varied={"variant": "b"}, status="crashed"))
    named = {"a": {"url": "http://127.0.0.1:8001"}, "b": {}}
    found, _ = predict(vllm_run(tmp_path / "run", points, variants=named), "-c", 32)
    a, b = found["points"]
    assert a["varied"] == {"variant": "a"} and a["metrics"]["ttft.p50"]
    assert (
        b["varied"] == {"variant": "b"} and not b["metrics"]["ttft.p50"] and codes(b) == {"not_predictable"}
    )
    assert [each["varied"] for each in found["model"]["variants"]] == [a["varied"], b["varied"]]
    assert advised(found).url == "http://127.0.0.1:8001"


def test_a_prediction_passes_no_gate(run, predict, capsys):
    predict(run, "-c", 2, *SHAPE)
    assert main(["compare", str(run), "p.json", "--fail-if-worse", "5%"]) == 2
    assert "p.json is a prediction" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("missing", "Name a run folder"),
        ("empty", "can be fitted"),
        ("run -c 0", "--concurrency: expected"),
        ("run -pt 8", "pair by position"),
        ("run --target-rate 5", "needs an objective"),
        ("run --replay-speed 2", "needs a TRACE"),
        ("run --arrival constant", "needs --rate"),
        ("run --rate 1000 --duration 9999", "at most 200,000"),
        ("run --slo fast", "--slo: expected"),
        ("run t.jsonl --rate 2", "gives the times"),
        ("run t.jsonl -pt 8 -ct 8", "TRACE gives the lengths"),
        ("run run", "is not a trace"),
        ("run none.jsonl", "none.jsonl"),
        ("run --json run/run.json", "Name a new file"),
        ("run t.jsonl --json t.jsonl", "Name a new file"),
    ],
)
def test_bad_input_names_its_remedy(run, tmp_path, capsys, words, said):
    trace(tmp_path / "t.jsonl")
    vllm_run(tmp_path / "empty", [entry("c1-p8-o8", status="crashed")])
    assert main(["predict", *words.split()]) == 2
    assert said in capsys.readouterr().err


def test_the_report_command_draws_predicted_curves(tmp_path):
    run = vllm_run(tmp_path / "run", ONE_SHAPE)
    assert main(["report", str(run)]) == 0
    data = re.search(r'(\{"charts":.*?)</script>', (run / "report.html").read_text(), re.S)[1]
    chart = next(each for each in json.loads(data)["charts"] if each["id"] == "throughput")
    band, line, points = chart["traces"]
    assert (band["fill"], line["name"]) == ("toself", "predicted") and "not measured" in chart["caption"]
    assert line["x"][-1] == chart["layout"]["xaxis"]["tickvals"][-1] > 16
    assert line["y"][0] == pytest.approx(points["y"][0], rel=0.05)
    assert "predict" not in (run / "results.csv").read_text()
