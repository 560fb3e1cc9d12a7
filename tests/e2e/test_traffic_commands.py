"""The commands as users run them, on engines that say what reached them."""

import csv
import json

import pytest

from profile_generation.analysis.capacity import TOO_SHORT
from profile_generation.store.recording import load_recording
from tests.support.command import cli, measure
from tests.support.tiny_model import tiny_model
from tests.support.traffic import PAIRS, phases_for, sharegpt

UPSTREAM_HEADER = (
    "backend,bs,dataset_name,sharegpt_output_len,random_input_len,random_output_len,random_range_ratio,"
    "num_prompts,completed,total_input_tokens,total_output_tokens,duration,request_throughput,"
    "input_throughput,output_throughput,mean_e2e_latency_ms,mean_ttft_ms,mean_tpot_ms,mean_itl_ms"
)
ENGINES = "tests.support.traffic_engines"
RANDOM = "throughput m --backend simulated --dataset-name random --random-input-len 9 --random-output-len 6"


def witnessed(folder, *arguments):
    done = measure(folder, *arguments, "--backend", f"{ENGINES}:Witness", "--engine-option", "log=seen")
    assert (folder / "seen").exists(), done.output
    return done, [json.loads(line) for line in (folder / "seen").read_text().splitlines()]


def recording_of(done):
    return load_recording(done.folder / "points" / done.points[0]["id"] / "0")


def appended(folder):
    return list(csv.DictReader((folder / "profile_throughput.csv").read_text().splitlines()))


@pytest.mark.slow
def test_throughput_tokenizes_inside_the_request_and_cancels_in_the_engine(tmp_path):
    flags = ["-c", "3", "-n", "10", "--sharegpt-output-len", "20", "--cancel-rate", "0.4"]
    done, seen = witnessed(tmp_path, "throughput", sharegpt(tmp_path), tiny_model(), *flags)
    (point,), stopped = done.points, sum(len(each["reply"]) < 20 for each in seen)
    metrics = point["metrics"]
    assert (done.status, len(seen), metrics["peak_concurrency"]) == (0, 10, 3)
    assert 0 < stopped == metrics["requests_cancelled"] == 10 - metrics["requests_ok"]
    assert metrics["requests_failed"] == 0 and metrics["output_tokens"] == 20 * metrics["requests_ok"]
    assert metrics["ttft_ms"]["min"] >= 20 and point["traffic"]["tokenized_in_request"]
    assert {len(each["prompt"]) for each in seen} <= {len(prompt) for prompt, _ in PAIRS}
    assert seen[-1]["decodes"] == sum(len(each["reply"]) for each in seen)

    (row,) = appended(tmp_path)
    assert ",".join(row).startswith(UPSTREAM_HEADER + ",")
    assert (row["bs"], row["num_prompts"], row["completed"]) == ("3", "10", str(10 - stopped))
    assert float(row["mean_itl_ms"]) == pytest.approx(metrics["chunk_gap_ms"]["mean"], abs=1e-3)


@pytest.mark.slow
def test_skipped_work_stays_out_and_a_shortfall_is_said_before_loading(tmp_path):
    flags = ["-n", "20", "--skip-tokenize", "--skip-detokenize"]
    done, seen = witnessed(tmp_path, "throughput", sharegpt(tmp_path), tiny_model(), *flags)
    assert (done.status, len(seen), seen[-1]["decodes"]) == (0, 12, 0)
    assert done.points[0]["traffic"]["tokenized_in_request"] is False
    assert done.stderr.index("12 usable rows") < done.stderr.index("loading")


@pytest.mark.slow
def test_a_file_that_upstream_began_keeps_its_columns_and_rows(tmp_path):
    (tmp_path / "profile_throughput.csv").write_text(UPSTREAM_HEADER + "\r\nold" + ",1" * 18)
    done = measure(tmp_path, *RANDOM.split(), "-n", 4, "--no-stream-output", "--use-uvloop")
    old, new = appended(tmp_path)
    assert (done.status, old["backend"], old["mean_itl_ms"], ",".join(new)) == (
        0,
        "old",
        "1",
        UPSTREAM_HEADER,
    )
    assert (new["completed"], new["mean_ttft_ms"], new["mean_itl_ms"]) == ("4", "", "")
    assert float(new["mean_e2e_latency_ms"]) >= 20


@pytest.mark.slow
def test_another_table_is_refused_before_loading_and_left_alone(tmp_path):
    (tmp_path / "profile_throughput.csv").write_text("name,age\n")
    done = measure(tmp_path, *RANDOM.split(), "-n", 4)
    assert done.status == 2 and "another table" in done.stderr and not done.folder.exists()
    assert (tmp_path / "profile_throughput.csv").read_text() == "name,age\n"


@pytest.mark.slow
def test_a_slot_refills_while_a_long_request_runs(tmp_path):
    order = [turn.prompt.text for turn in phases_for("throughput", dataset=sharegpt(tmp_path)).measured.turns]
    path = sharegpt(tmp_path, [(prompt, "7" * (9 if prompt == order[0] else 4)) for prompt, _ in PAIRS])
    done = measure(tmp_path, "throughput", path, tiny_model(), "-c", 2, "--backend", f"{ENGINES}:Gated")
    recording = recording_of(done)
    assert done.status == 0 and recording.request_asked_tokens[recording.request_conversation == 0] == 9
    assert (recording.request_session == 1).sum() >= 10


@pytest.mark.slow
def test_turns_carry_the_real_reply_and_a_failure_ends_only_its_conversation(tmp_path):
    flags = "m -c 1 -tr 3 -w 0 -pt 500 -ct 200 --turns 3 --turn-tokens 100 --think-time 0.05 --verbose"
    done, seen = witnessed(tmp_path, *flags.split(), "--engine-option", "fail_length=800")
    assert [len(each["prompt"]) for each in seen] == [500, 800] + [500, 800, 1100] * 2
    assert seen[3]["prompt"][:700] == seen[2]["prompt"] + seen[2]["reply"]
    traffic, recording = done.points[0]["traffic"], recording_of(done)
    figures = [
        (t["turn"], t["requests_ok"], t["requests_failed"], t["prompt_tokens"]) for t in traffic["turns"]
    ]
    assert (done.status, figures) == (1, [(1, 3, 0, 500), (2, 2, 1, 800), (3, 2, 0, 1100)])
    assert recording.request_start_ns[3] - recording.request_end_ns[2] >= 50e6
    assert traffic["intended_hit_rate"] == traffic["observed_hit_rate"] == 3400 / 5300
    assert "Turns" in done.output


@pytest.mark.slow
def test_a_primed_prefix_hits_from_the_first_request(tmp_path):
    done, _ = witnessed(
        tmp_path,
        *[
            "m",
            "-c",
            "4",
            "-w",
            "0",
            "-pt",
            "1000",
            "-ct",
            "2",
            "--shared-prefix",
            "750",
            "--num-prefixes",
            "2",
        ],
    )
    assert (done.rows[0]["intended_hit_rate"], done.rows[0]["observed_hit_rate"]) == ("0.7500", "0.7500")
    assert "unexpected" not in str(done.points[0]["warnings"])


@pytest.mark.slow
def test_a_capped_rate_counts_the_wait_and_misses_its_objective(tmp_path):
    flags = "m --backend simulated -pt 4 -ct 1 -c 1 --rate 100 --arrival constant -n 12 --slo ttft.p50<=100ms"
    done = measure(tmp_path, *flags.split(), "--engine-option", "prefill_ms=50", "--verbose")
    (point,), recording = done.points, recording_of(done)
    assert (recording.request_start_ns - recording.start_ns).tolist() == [n * 10**7 for n in range(12)]
    assert point["metrics"]["ttft_ms"]["max"] >= 490 and point["traffic"]["achieved_rate"] < 25
    assert (done.status, done.rows[0]["slo"], done.rows[0]["offered_rate"]) == (3, "fail", "100.000")
    assert all(f"{title} (simulated)" in done.stdout for title in ("Arrivals", "Steady state", "Objectives"))


@pytest.mark.slow
def test_a_trace_is_sent_on_time_while_earlier_requests_run(tmp_path):
    rows = [{"timestamp": ms, "input_length": 8, "output_length": 2} for ms in (0, 100, 150)]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = "throughput trace.jsonl m --backend simulated --replay-speed 2 --engine-option step_ms=1500"
    done = measure(tmp_path, *flags.split())
    recording = recording_of(done)
    assert (recording.request_start_ns - recording.start_ns).tolist() == [0, 50e6, 75e6]
    assert done.points[0]["metrics"]["peak_concurrency"] == 3
    assert done.points[0]["traffic"]["offered_rate"] == pytest.approx(2 / 0.075)


@pytest.mark.slow
def test_stagger_spreads_the_starts_and_duration_ends_the_point(tmp_path):
    flags = "m --backend simulated -c 4 -pt 4 -ct 3 --duration 2 --engine-option prefill_ms=200 --stagger"
    done = measure(tmp_path, *flags.split())
    recording = recording_of(done)
    starts_ms = (recording.request_start_ns - recording.start_ns) / 1e6
    assert all(starts_ms[recording.request_session == slot][0] >= 50 * slot for slot in range(4))
    assert 4 < len(starts_ms) <= 40 and done.points[0]["traffic"]["opening_burst"] is False


@pytest.mark.slow
def test_an_interrupted_search_resumes_and_out_of_memory_is_a_miss(tmp_path):
    (tmp_path / "stop").touch()
    flags = f"capacity m --backend {ENGINES}:Limited -pt 4 -ct 2 --slo e2e.p50<=60s --max-concurrency 32"
    first = measure(
        tmp_path, *flags.split(), "--engine-option", "limit=11", "--engine-option", "stop_file=stop"
    )
    assert (first.status, first.run["capacity"]["outcome"]) == (130, "unfinished")
    saved = first.points[0]

    done = cli(tmp_path, "capacity", "--resume", "--out", "run")
    capacity, points = done.run["capacity"], done.points
    assert (done.status, capacity["concurrency"], capacity["binding"]) == (0, 11, "out_of_memory")
    # On a busy machine a probe may need lengthening.
    decisive = [point for point in points if not {each["code"] for each in point["warnings"]} & {*TOO_SHORT}]
    assert [point["concurrency"] for point in decisive] == [8, 16, 12, 10, 11, 11] and points[0] == saved
    assert points[-1]["repeats"][0]["reused_engine"] and {p["max_batch_size"] for p in points} == {32}
    assert "c11 4→2 passes: " in done.stdout and "c16 4→2 misses: out of memory\n" in done.stdout
    assert (
        "Capacity: concurrency 11." in done.stdout and "Limited by out of memory at c12 4→2." in done.stdout
    )

    again = cli(tmp_path, "capacity", "--resume", "--out", "run")
    assert (again.status, again.points, again.run["capacity"]) == (0, points, capacity)
    assert "loading" not in again.stderr


@pytest.mark.slow
def test_a_resumed_search_measures_a_crashed_probe_again_and_goes_on_from_it(tmp_path):
    (tmp_path / "crash").touch()
    flags = f"capacity m --backend {ENGINES}:CrashesOnce -pt 4 -ct 2 --slo e2e.p50<=60s --max-concurrency 12"
    first = measure(tmp_path, *flags.split(), "--engine-option", "crash_file=crash")
    assert (first.run["capacity"]["concurrency"], first.run["capacity"]["binding"]) == (11, "crashed")

    done = cli(tmp_path, "capacity", "--resume", "--out", "run")
    assert (done.status, done.run["capacity"]["concurrency"]) == (0, 12)
    assert {point["status"] for point in done.points} == {"ok"} and done.points[0] == first.points[0]


@pytest.mark.slow
def test_a_search_whose_engine_no_longer_loads_has_no_answer(tmp_path):
    flags = f"capacity m --backend {ENGINES}:StaysDown -pt 4 -ct 2 --slo e2e.p50<=60s --max-concurrency 10"
    first = measure(tmp_path, *flags.split())
    assert (first.status, first.run["capacity"]["outcome"]) == (1, "unfinished")
    assert [point["concurrency"] for point in first.points[-3:]] == [10, 9, 9]
    assert "c9 4→2 failed, but not from its load" in " ".join(first.stdout.split())


@pytest.mark.slow
def test_a_search_without_an_answer_exits_3(tmp_path):
    done = measure(
        tmp_path,
        *["capacity", "m", "--backend", "simulated", "-ct", "1", "-n", "2", "--slo", "ttft.mean<=1ms"],
    )
    assert done.status == 3 and "even one session fails" in done.output


@pytest.mark.slow
@pytest.mark.parametrize(("warmup", "gaps"), [(1, 3 * 5), (0, 2 * 5)])
def test_the_first_request_of_a_shape_falls_in_the_warmup(tmp_path, warmup, gaps):
    flags = ("--backend", f"{ENGINES}:ColdStart", "--reuse-engine", "-c", 1, "-pt", 4, 9, "-ct", 6, 6)
    found = [point["metrics"] for point in measure(tmp_path, "m", *flags, "-w", warmup).points]
    assert [(each["output_tokens"], each["chunk_gap_ms"]["count"]) for each in found] == [(18, gaps)] * 2
