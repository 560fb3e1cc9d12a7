"""`compare` as a user runs it, on runs with chosen figures."""

import json
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from profile_generation.analysis.point import summarize
from profile_generation.cli.main import main
from profile_generation.report.csv_file import write_results
from profile_generation.store.folder import repeat_folder, save_run
from profile_generation.store.recording import save_recording
from profile_generation.store.samples import save_samples
from profile_generation.store.schema.engine import EngineFacts, EngineInfo
from profile_generation.store.schema.latency import Distribution
from profile_generation.store.schema.memory import GpuMemory
from profile_generation.store.schema.run import Notice
from tests.support.command import cli
from tests.support.compared import compared, point, run_of, saved, scaled
from tests.support.recordings import recording, request
from tests.support.samples import samples, track

HEADER = (
    "batch,prompt_tokens,completion_tokens,throughput(total tok/s),throughput(out tok/s),mem(GB),"
    "FTL(ave)(s),FTL(min)(s),FTL(max)(s),50%(s),75%(s),95%(s),99%(s)\n"
)
UPSTREAM = HEADER + "1,128,128,160.00,80.00,10.00,0.025,0.020,0.030,0.005,0.006,0.008,0.010\n"


@pytest.fixture
def compare(tmp_path, capsys, monkeypatch):
    """Takes runs, the content of a CSV, or paths."""
    monkeypatch.setenv("COLUMNS", "400")

    def run(a, b, *arguments):
        paths = []
        for each in (a, b):
            path = tmp_path / f"side-{len(list(tmp_path.iterdir()))}"
            if isinstance(each, str | bytes):
                path.write_bytes(each.encode() if isinstance(each, str) else each)
            paths.append(saved(path, each) if hasattr(each, "points") else path if path.exists() else each)
        output = tmp_path / "out" / "comparison.json"
        output.unlink(missing_ok=True)
        status = main(["compare", *map(str, paths), "--json", str(output), *map(str, arguments)])
        found = json.loads(output.read_text()) if output.exists() else {"points": []}
        changes = {each["metric"]: each for pair in found["points"][:1] for each in pair["changes"]}
        return SimpleNamespace(status=status, text="".join(capsys.readouterr()), json=found, changes=changes)

    return run


@pytest.mark.parametrize(
    ("figures", "gate", "status"),
    [
        ({"rate": scaled(0.9)}, ["5%"], 3),
        ({"rate": scaled(0.97)}, ["5%"], 0),  # real, and within the limit
        ({"rate": scaled(1.5)}, ["5%"], 0),
        ({"rate": [70, 110, 95, 80, 100]}, ["5%"], 0),  # past the limit, and within the noise
        ({"rate": [20, 110]}, ["5%"], 2),  # so noisy that a third less proves nothing
        ({"rate": [76, 84]}, ["5%"], 2),  # a fifth less, which two samples cannot prove
        ({"rate": [97, 103]}, ["5%"], 0),
        ({"rate": [100]}, ["5%"], 2),
        ({"ttft": scaled(0.6)}, ["5%"], 3),
        ({"ttft": scaled(0.6)}, ["5%", "ttft.p50:25%"], 0),
        ({"tpot": scaled(0.11)}, ["5%"], 3),
        ({"tail": scaled(0.3)}, ["5%"], 0),
        ({"tail": scaled(0.3)}, ["5%", "itl.p99:10%"], 3),
        ({"rate": scaled(0.5)}, ["itl.p99:10%"], 0),
        ({"rate": scaled(1)}, ["mem:10%"], 2),  # absent without a GPU
    ],
)
def test_exit_status_of_a_gate(compare, figures, gate, status):
    found = compare(run_of(point()), run_of(point(**figures)), "--fail-if-worse", *gate)
    outcome = {0: "passed", 2: "undecided", 3: "failed"}[status]
    assert (found.status, found.json["gate"]) == (status, outcome)
    assert f"Gate: {outcome}" in found.text


def test_without_a_gate_it_only_reports(compare):
    found = compare(run_of(point()), run_of(point(rate=scaled(0.8), ttft=scaled(0.25))))
    assert (found.status, found.json["gate"], found.json["unfair"]) == (0, None, [])
    assert {name: (round(each["ratio"], 6), each["verdict"]) for name, each in found.changes.items()} == {
        "output_tok_per_s": (0.8, "worse"),
        "ttft.p50": (0.5, "better"),
        "tpot.p50": (1, "no detectable change"),
        "itl.p99": (1, "no detectable change"),
        "e2e.p50": (round(1295 / 1320, 6), "better"),
    }
    assert "-25.0 ± 0.0 ms" in found.text and "-20.0 ± 0.1 tok/s" in found.text
    assert "0.799 to 0.801" in found.text


def test_memory_is_gated_even_when_it_never_varies(compare):
    a, b = (run_of(point(peak_bytes=[size << 30] * 3)) for size in (10, 11))
    assert compare(a, b, "--fail-if-worse", "memory.gpu_peak_bytes:5%").status == 3
    assert compare(a, b, "--fail-if-worse", "mem:10%").status == 0


def test_energy_is_gated_on_each_repeats_own_counter(compare, tmp_path):
    def measured(name, powers_w):
        run = run_of(point(rate=[100] * 3), model="m")
        saved(tmp_path / name, run)
        for index, watts in enumerate(powers_w):
            folder = repeat_folder(run, run.points[0], index)
            folder.mkdir(parents=True)
            run.points[0].repeats[index].metrics.requests_ok = 1
            save_recording(folder, recording(request(2000, list(range(2040, 6001, 40)))))
            save_samples(folder, samples(track(energy_j=lambda ms, watts=watts: 1 + watts * ms / 1000)))
        summarize(run, run.points[0])
        save_run(run)
        return run.path

    a, b = (Path(measured(name, watts)) for name, watts in (("a", [299, 300, 301]), ("b", [359, 360, 361])))
    found = compare(a, b, "--fail-if-worse", "joules_per_output_token:10%")
    change = found.changes["energy.joules_per_output_token"]
    assert (found.status, change["a"]["value"], change["ratio"]) == pytest.approx((3, 12, 1.2))


def test_a_gate_corrects_over_all_points(compare):
    a, b = point(rate=[100, 101, 99, 102, 98]), point(rate=[96, 97, 95, 98, 94])
    others = [point(concurrency) for concurrency in range(2, 21)]
    assert compare(run_of(a), run_of(b), "--fail-if-worse", "2%").status == 3
    among_many = compare(run_of(a, *others), run_of(b, *others), "--fail-if-worse", "2%")
    assert among_many.status == 0
    assert "Past the limit, but within the noise: output_tok_per_s at c1" in among_many.text


def test_three_repeats_do_not_pass_a_plain_slowdown_among_many_points(compare):
    others = [point(concurrency) for concurrency in range(2, 21)]
    a, b = run_of(point(), *others), run_of(point(rate=[78, 80, 82]), *others)
    found = compare(a, b, "--fail-if-worse", "5%")
    assert found.changes["output_tok_per_s"]["high"] < 0.9
    assert (found.status, "Cannot judge output_tok_per_s at c1" in found.text) == (2, True)


@pytest.mark.parametrize("status", ["missing", "partial", "out_of_memory", "pending"])
def test_losing_a_point_fails_the_gate_and_gaining_one_does_not(compare, status):
    whole, broken = run_of(point(1), point(2)), run_of(point(1), point(2))
    if status == "missing":
        del broken.points[1]
    else:
        broken.points[1].status = status
    found = compare(whole, broken, "--fail-if-worse", "5%")
    assert found.status == 3
    assert f"c2 128→128 was ok in A and is {status} in B" in found.text
    assert compare(broken, whole, "--fail-if-worse", "5%").status == 0


def test_a_gate_with_nothing_to_judge_does_not_pass(compare):
    failed = point()
    failed.status = "crashed"
    assert compare(run_of(failed), run_of(point()), "--fail-if-worse", "5%").status == 2
    found = compare(run_of(point(1)), run_of(point(2)))
    assert (found.status, "no point is ok in both runs" in found.text) == (2, True)


@pytest.mark.parametrize(("completion_tokens", "status"), [(1, 0), (128, 2)])
def test_only_a_single_token_excuses_a_missing_token_latency(compare, completion_tokens, status):
    lone = point()
    lone.completion_tokens = completion_tokens
    for each in lone.repeats:
        each.metrics.tpot_ms = Distribution()
    assert compare(run_of(lone), run_of(lone), "--fail-if-worse", "5%").status == status


def test_unlike_runs_are_listed_first_and_never_pass_a_gate(compare):
    a, b = point(), point(rate=scaled(0.5))
    a.max_batch_size, a.memory.kv_capacity_tokens = 64, 1000
    b.max_batch_size, b.memory.kv_capacity_tokens = 8, 500
    a.memory.gpus, b.memory.gpus = ([GpuMemory(uuid="u", name=name)] for name in ("A100", "H100"))
    b.backend, b.metrics.input_tokens, b.engine_facts = "openai", 640, EngineFacts(cached_tokens=320)
    b.warnings = [Notice("gpu_shared", "")]
    sampled = run_of(b, top_k=40, top_p=0.9, temperature=1.0, seed=7, out="elsewhere")
    found = compare(run_of(a, seed=0, out="here"), sampled, "--fail-if-worse", "5%")
    assert [(each["what"], each["a"], each["b"]) for each in found.json["unfair"]] == [
        ("real token counts", "128 in, 128 out", "64 in, 128 out"),
        ("max_batch_size", "64", "8"),
        ("KV capacity", "1,000 tokens", "500 tokens"),
        ("sampling", "greedy", "top_k 40, top_p 0.9, temperature 1.0"),
        ("prefix caching", "off", "on, 50% of prompt tokens cached"),
        ("hardware", "1 × A100", "1 × H100"),
        ("in-process or HTTP", "in process", "HTTP"),
        ("disturbances", "none", "gpu_shared"),
    ]
    assert [each["what"] for each in found.json["other_differences"]] == ["backend", "--seed"]
    assert found.text.index("real token counts") < found.text.index("output_tok_per_s")
    assert (found.status, "worse ‡" in found.text) == (2, True)


@pytest.mark.parametrize("busy", ["a", "b", "ab"])
def test_a_busy_host_in_either_run_makes_the_comparison_unfair(compare, busy):
    a, b = point(), point()
    a.warnings, b.warnings = ([Notice("host_busy", "")] if name in busy else [] for name in "ab")
    (unfair,) = compare(run_of(a), run_of(b)).json["unfair"]
    assert [unfair[name] for name in "ab"] == ["host_busy" if name in busy else "none" for name in "ab"]


def test_engine_versions_and_resolved_settings_are_listed_but_a_pools_jitter_is_not():
    a, b = point(), point()
    for each, version, dtype, tokens in (
        (a, "0.10.1", "float16", 100_000),
        (b, "0.18.0", "bfloat16", 100_500),
    ):
        each.repeats[0].engine = EngineInfo(name="lmdeploy", version=version, settings={"dtype": dtype})
        each.memory.kv_capacity_tokens = tokens
    found = compared(run_of(a), run_of(b))
    listed = [(each.what, each.b) for each in found.other_differences]
    assert (found.unfair, listed) == ([], [("engine", "lmdeploy 0.18.0"), ("--dtype", "bfloat16")])


def test_points_match_by_what_was_varied_whatever_their_order():
    def variants(*values):
        points = [point(rate=scaled(value)) for value in values]
        for each, value in zip(points, values):
            each.varied = {"tp": value}
        return run_of(*points)

    found = compared(variants(1, 2), variants(4, 2)).points
    assert [(each.varied["tp"], each.a_status, each.b_status) for each in found] == [
        (1, "ok", "missing"),
        (2, "ok", "ok"),
        (4, "missing", "ok"),
    ]
    assert compared(variants(1), variants(2)).points[0].changes[0].ratio == pytest.approx(2)


def test_one_process_offers_its_rounds_and_never_its_tokens(compare, tmp_path):
    def measured(name, gaps_ms):
        run = run_of(point(2, rate=[100]))
        folder = saved(tmp_path / name, run)
        requests = [
            request(5000 * n, [5000 * n + 50 + gap * token for token in range(128)])
            for n, gap in enumerate(gaps_ms)
            for _ in range(2)
        ]
        repeat_folder(run, run.points[0], 0).mkdir(parents=True)
        save_recording(repeat_folder(run, run.points[0], 0), recording(*requests))
        return folder

    a, slow = measured("a", [10, 10.1, 9.9]), measured("slow", [15, 15.1, 14.9])
    found = compare(a, slow, "--fail-if-worse", "5%", "ttft.p99:5%")
    expected = {
        "value": pytest.approx(15),
        "samples": 3,
        "sample": "round",
        "thin": False,
        "estimated": False,
    }
    assert (found.status, found.changes["tpot.p50"]["b"]) == (3, expected)
    assert "understates the noise" in found.text and "50.0 ms*" in found.text
    assert (
        compare(a, measured("wobbly", [9, 13, 11])).changes["tpot.p50"]["verdict"] == "no detectable change"
    )
    # The same tail reads shorter in a round than in a whole process.
    mixed = compare(a, run_of(point(2)), "--fail-if-worse", "ttft.p99:5%")
    assert (mixed.status, mixed.changes["ttft.p99"]["ratio"]) == (2, None)
    assert mixed.changes["ttft.p50"]["ratio"] == pytest.approx(1)
    assert compare(a, measured("once", [15]), "--fail-if-worse", "5%").status == 2
    next(slow.rglob("tokens.npz")).write_bytes(b"cut")
    damaged = compare(a, slow, "--fail-if-worse", "5%")
    assert (damaged.status, "tokens.npz is damaged" in damaged.text) == (2, True)


@pytest.mark.parametrize(
    "content",
    [
        UPSTREAM,
        ("\n" + UPSTREAM.upper().replace(",", ", ").replace("\n", "\r\n\r\n")).encode("utf-8-sig"),
        UPSTREAM.replace(",", "\t").encode("utf-16"),
        "sep=;\nA100, last spring\n" + UPSTREAM.replace(",", ";").replace(".", ",").replace("(", "（"),
        UPSTREAM.replace("throughput(total tok/s),", "").replace("160.00,", ""),  # before lmdeploy 0.5.2
    ],
)
def test_upstreams_csv_gives_ratios_without_intervals(compare, content):
    found = compare(content, run_of(point(peak_bytes=[15 << 30] * 3)))
    ratios = {"output_tok_per_s": 1.25, "ttft.mean": 2, "itl.p50": 2, "itl.p99": 2, "mem": 1.5}
    assert {name: each["ratio"] for name, each in found.changes.items()} == pytest.approx(ratios)
    assert {(each["low"], each["verdict"]) for each in found.changes.values()} == {(None, "too little data")}
    assert (found.status, found.json["unfair"][0]["what"]) == (0, "settings and hardware")


def test_one_csv_row_cannot_pass_a_gate_and_joined_files_are_repeats(compare):
    assert compare(UPSTREAM, run_of(point()), "--fail-if-worse", "throughput:5%").status == 2
    joined = "".join(UPSTREAM.replace("80.00", rate) for rate in ("120", "121", "119"))
    found = compare(joined, run_of(point()), "--fail-if-worse", "throughput:5%")
    assert (found.status, found.changes["output_tok_per_s"]["a"]["samples"]) == (3, 3)


def test_our_own_csv_gives_its_real_token_counts(compare):
    header, row = UPSTREAM.splitlines()
    own = f"{header},status,requests_ok,mean_input_tokens,mean_output_tokens\n{row},ok,10,128,40.5\n"
    assert compare(own, run_of(point())).json["unfair"][0]["a"] == "128 in, 40.5 out"


def test_estimates_and_simulated_figures_keep_their_label(compare):
    guessed = point()
    guessed.sources["metrics.tpot_ms"] = "estimated: no counts"
    found = compare(run_of(point()), run_of(guessed))
    assert [name for name, each in found.changes.items() if each["b"]["estimated"]] == ["tpot.p50"]
    assert (found.text.count("~10.0 ms"), "~ An estimate" in found.text) == (1, True)
    header, row = UPSTREAM.splitlines()
    own = f"{header},status,backend,simulated,estimates\n{row},ok,my:Engine,true,metrics.itl_ms\n"
    found = compare(own, run_of(point()))
    assert (found.json["simulated"], found.changes["itl.p50"]["a"]["estimated"]) == (True, True)


def test_upstreams_throughput_csv(compare):
    content = (
        "backend,bs,dataset_name,sharegpt_output_len,random_input_len,random_output_len,random_range_ratio,"
        "num_prompts,completed,total_input_tokens,total_output_tokens,duration,request_throughput,"
        "input_throughput,output_throughput,mean_e2e_latency_ms,mean_ttft_ms,mean_tpot_ms,mean_itl_ms\n"
        "turbomind,1,sharegpt,,,,0.0,10,10,1280,1280,25.6,0.39,50,50,2560,-,20,-\n"
    )
    found = compare(content, run_of(point()))
    assert (found.changes["output_tok_per_s"]["ratio"], found.json["points"][0]["equal_tokens"]) == (2, True)


@pytest.mark.parametrize(
    ("a", "arguments", "words"),
    [
        ("name,age\nx,1\n", [], "neither a run nor a CSV"),
        (b"\x89PNG\0\xff", [], "Name a run folder"),
        (HEADER, [], "has no rows"),
        (UPSTREAM.replace("80.00", "fast"), [], "line 2: throughput(out tok/s) is 'fast'"),
        (UPSTREAM.replace("80.00", "inf"), [], "no measurement"),
        (UPSTREAM[:-20], [], "line 2: 10 cells for 13 columns"),
        ('{"format_version": 99}', [], "format_version 99"),
        (UPSTREAM, ["--fail-if-worse", "0.05"], "such as 5%"),
        (UPSTREAM, ["--fail-if-worse", "tft.p99:5%"], "Did you mean 'ttft.p99'"),
        (UPSTREAM, ["--fail-if-worse", "5%", "6%"], "given twice"),
        (UPSTREAM, ["--fail-if-worse", "100%"], "could never fail"),
        (UPSTREAM, ["--html", "."], "Name a new file"),
    ],
)
def test_bad_input_is_named(compare, a, arguments, words):
    found = compare(a, run_of(point()), *arguments)
    assert (found.status, words in found.text) == (2, True), found.text


def test_an_unknown_home_and_damaged_variants_give_no_traceback(compare):
    assert compare(Path("~no-such-user/a.csv"), run_of(point())).status == 2
    assert compare(run_of(point(), variants=[1]), run_of(point())).status == 0


def test_an_output_never_replaces_an_input(compare, tmp_path):
    folder = saved(tmp_path / "kept", run_of(point()))
    before = (folder / "run.json").read_bytes()
    assert compare(folder, folder, "--markdown", folder / "run.json").status == 2
    assert (folder / "run.json").read_bytes() == before


def test_markdown_and_html_hold_the_tables_and_keep_names_as_text(compare, tmp_path):
    a, b = run_of(point(), model="plain"), run_of(point(rate=scaled(0.5)), model="<b>x</b>|y")
    compare(a, b, "--markdown", tmp_path / "c.md", "--html", tmp_path / "c.html", "--fail-if-worse", "5%")
    markdown, html = (tmp_path / "c.md").read_text(), (tmp_path / "c.html").read_text()
    assert r"\<b\>x\</b\>\|y" in markdown and "&lt;b&gt;x&lt;/b&gt;|y" in html
    for text in (markdown, html):
        assert "Gate: failed" in text and "0.499 to 0.501" in text and "<b>x" not in text


@pytest.mark.slow
def test_measured_runs_from_end_to_end(tmp_path):
    grid = ("m", "--backend", "simulated", "-c", 2, "-pt", 4, "-ct", 4, "-tr", 2, "-w", 0, "--repeat", 3)
    for name, step_ms in (("fast", 2), ("slow", 150)):
        done = cli(tmp_path, *grid, "--engine-option", f"step_ms={step_ms}", "--out", name, "--verbose")
        assert done.status == 0, done.output
    assert "Repeats (simulated)" in done.stdout and "±" in done.stdout
    assert "Repeats (simulated)" in (tmp_path / "slow" / "report.html").read_text()
    (tmp_path / "baseline.json").write_bytes((tmp_path / "fast" / "run.json").read_bytes())
    # A busy machine may leave the slowdown unproven, but never lets it pass.
    worse = cli(tmp_path, "compare", "baseline.json", "slow", "--fail-if-worse", "tpot.p50:5%")
    assert worse.status in (2, 3) and "Changes (simulated)" in worse.stdout and "3/3" in worse.stdout
    assert cli(tmp_path, "compare", "slow", "slow", "--fail-if-worse", "5%").status == 0
    assert "ttft.mean" in cli(tmp_path, "compare", "fast/results.csv", "slow").stdout
    energy = cli(tmp_path, "compare", "fast", "slow", "--fail-if-worse", "joules_per_output_token:5%")
    assert (energy.status, "absent in each run" in energy.stdout) == (2, True)


def test_our_own_csv_tells_arrival_rates_apart(tmp_path, compare):
    run = run_of(
        *(
            msgspec.structs.replace(point(), id=f"r{rate}", concurrency=None, rate=rate)
            for rate in (0.0625, 4.0)
        )
    )
    write_results(run, tmp_path / "results.csv")
    compare(tmp_path / "results.csv", run)
    found = json.loads((tmp_path / "out/comparison.json").read_text())["points"]
    assert [(each["rate"], each["a_status"], each["b_status"]) for each in found] == [
        (0.0625, "ok", "ok"),
        (4, "ok", "ok"),
    ]


def test_settings_that_only_one_release_has_are_not_listed():
    def of(version, **settings):
        made = point()
        made.repeats[0].engine = EngineInfo(name="lmdeploy", version=version, settings=settings)
        return run_of(made)

    def listed(a, b):
        return [each.what for each in compared(a, b).other_differences]

    assert listed(of("0.10.1", chunk=1), of("0.18.0", chunk=2, nnodes=1)) == ["engine", "chunk"]
    assert listed(of("0.18.0"), of("0.18.0", nnodes=1)) == ["nnodes"]
