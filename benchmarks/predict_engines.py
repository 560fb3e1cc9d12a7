"""How well `predict` tells other lengths and rates on real engines, beside log-log interpolation.

vLLM and SGLang run their real schedulers on a simulated step, with chunked prefill and a cache that fills.
llama.cpp really computes, on one core. Runs that FOLDER already holds are scored again, and not recorded.

python -m benchmarks.predict_engines [vllm] [sglang] [llama.cpp] [--keep FOLDER]
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.shimmed_runs import repeats, started
from profile_generation.store.folder import load_run
from tests.support.command import ROOT, cli
from tests.support.llama_server import llama_program, running

#: The most median error, in the order of the columns, that vLLM and SGLang may show.
TARGETS = {"ttft.p50": 0.10, "ttft.p95": 0.15, "tpot.p50": 0.05, "output_tok_per_s": 0.05}
#: Slow steps, so that a busy host delays tokens by little beside them.
COST = {"STEP_MS": 50, "DECODE_MS": 1, "CONTEXT_MS": 0.005, "PREFILL_MS": 0.2}
CHUNKS = {
    "vllm": {"max_num_batched_tokens": 256, "max_num_seqs": 64},
    "sglang": {"chunked_prefill_size": 256},
}
#: The first run is fitted, and the others are held out. The longer requests overfill the pool from 16 sessions.
SHIMMED_LOADS = [
    "-c 1 4 16 -pt 64 256 640 -ct 24 32 12 -tr 2",
    "-c 2 8 24 -pt 160 448 -ct 16 20 -tr 2",
    "--rate 3 7 -pt 160 -ct 16 --duration 15",
    "--rate 2.4 -pt 448 -ct 20 --duration 20",
]
LLAMA_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_LOADS = [
    "-c 1 3 6 -pt 16 64 -ct 16 8 -tr 2",
    "-c 2 4 -pt 24 48 -ct 12 10 -tr 2",
    "--rate 0.5 1 -pt 32 -ct 10 --duration 20",
]


def named(loads):
    return {f"held-{n - 1}" if n else "fit": words.split() for n, words in enumerate(loads)}


def recordings(loads):
    """Each run's name and flags. No two share a seed, or the server would have their prompts cached."""
    runs = {"warm-up": ["-c", 2, "-pt", 64, "-ct", 8], **named(loads)}
    return [(name, [*words, "-w", 0, "--seed", seed]) for seed, (name, words) in enumerate(runs.items())]


def record_shimmed(engine, folder):
    with started(engine, "http", folder, pool_tokens=4096, context_tokens=2048, **CHUNKS[engine]) as server:
        for name, words in recordings(SHIMMED_LOADS):
            server.record(name, *words, **COST)


def record_llama(folder):
    from huggingface_hub import snapshot_download

    folder.mkdir(parents=True, exist_ok=True)
    model = snapshot_download(LLAMA_MODEL, allow_patterns=["*.json", "model.safetensors"])
    with tempfile.TemporaryDirectory() as scratch:
        gguf = Path(scratch, "model.gguf")
        subprocess.run([sys.executable, "-m", "tests.support.make_gguf", model, gguf], cwd=ROOT, check=True)
        small = Path(scratch, "q8.gguf")  # a CPU multiplies 16-bit floats slowly
        quantize = [Path(llama_program()).with_name("llama-quantize"), gguf, small, "Q8_0", "1"]
        subprocess.run(quantize, check=True, capture_output=True)
        server = [llama_program(), "-m", str(small), "--alias", LLAMA_MODEL]
        flags = " --host 127.0.0.1 --port {port} -np 8 -c 4096 -t 1 --metrics --log-disable"
        with running(shlex.join(server) + flags) as url:
            for name, words in recordings(LLAMA_LOADS):
                done = cli(folder, LLAMA_MODEL, "--url", url, "--tokenizer", model, *words, "--out", name)
                assert done.status == 0, done.output


def measured(point, figure):
    metric, _, statistic = figure.partition(".")
    return (
        getattr(getattr(point.metrics, f"{metric}_ms"), statistic)
        if statistic
        else getattr(point.metrics, metric)
    )


def interpolated(fitted, point, figure):
    """Log-log in prompt length and concurrency. A rate gets the concurrency at which a closed loop serves it."""

    def between(x, pairs):
        xs, ys = np.log(sorted(pairs)).T
        low = int(np.clip(np.searchsorted(xs, np.log(x)) - 1, 0, len(xs) - 2))
        return np.exp(ys[low] + (ys[low + 1] - ys[low]) * (np.log(x) - xs[low]) / (xs[low + 1] - xs[low]))

    def by_level(read):
        levels = sorted({each.concurrency for each in fitted})
        rows = {
            c: [(each.prompt_tokens, read(each)) for each in fitted if each.concurrency == c] for c in levels
        }
        return [(c, between(point.prompt_tokens, row)) for c, row in rows.items()]

    concurrency = point.concurrency
    if point.rate:
        offered = point.rate * point.completion_tokens
        served = by_level(lambda each: each.metrics.output_tok_per_s)
        concurrency = max(between(offered, [(tok_per_s, c) for c, tok_per_s in served]), 1)
    return between(concurrency, by_level(lambda each: measured(each, figure)))


def score(folder, loads):
    """For each figure and held-out point: our error, interpolation's, whether our band held, and its half-width."""
    fitted, rows = load_run(folder / "fit").points, {figure: [] for figure in TARGETS}
    for name, words in list(named(loads).items())[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            done = cli(scratch, "predict", folder / "fit", *words, "--json", "predicted.json")
            assert done.status == 0, done.output
            predicted = json.loads(Path(scratch, "predicted.json").read_text())["points"]
        for point, ours in zip(load_run(folder / name).points, predicted, strict=True):
            assert (point.rate, point.prompt_tokens) == (ours["rate"], ours["prompt_tokens"])
            for figure, found in rows.items():
                truth, band = measured(point, figure), ours["metrics"][figure]
                plain = abs(interpolated(fitted, point, figure) / truth - 1)
                if band is None:  # an absent figure counts as wholly wrong
                    found.append((1, plain, False, 1))
                    continue
                width = (band["high"] - band["low"]) / 2 / band["value"]
                found.append(
                    (abs(band["value"] / truth - 1), plain, band["low"] <= truth <= band["high"], width)
                )
    return {figure: np.array(found, float) for figure, found in rows.items()}


def delivery_ms(folder):
    """The median time from a step's end to a token, at the point where it is longest. A busy host raises it."""
    medians = []
    for name in named(SHIMMED_LOADS):
        for logged in repeats(folder / name):
            ends_s, tokens_s = (
                np.array([step["end"] for step in logged.steps]),
                logged.recording.chunk_ns / 1e9,
            )
            medians.append(np.median(tokens_s - ends_s[np.maximum(np.searchsorted(ends_s, tokens_s) - 1, 0)]))
    return 1e3 * max(medians)


def show(title, rows):
    print(
        f"\n{f'{title}, {len(rows[next(iter(rows))])} points':34}" + "".join(f"{name:>17}" for name in rows)
    )
    summaries = {
        "median error": lambda found: np.median(found[:, 0]),
        "worst error": lambda found: found[:, 0].max(),
        "log-log interpolation, median": lambda found: np.median(found[:, 1]),
        "inside the band": lambda found: found[:, 2].mean(),
        "median half-width": lambda found: np.median(found[:, 3]),
    }
    for name, summary in summaries.items():
        print(f"  {name:32}" + "".join(f"{summary(found):17.1%}" for found in rows.values()), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", default=[*CHUNKS, "llama.cpp"])
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    arguments, met = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as scratch:
        for engine in arguments.engines:
            folder, shimmed = (arguments.keep or Path(scratch)).resolve() / engine, engine != "llama.cpp"
            if not folder.exists():
                record_shimmed(engine, folder) if shimmed else record_llama(folder)
            rows = score(folder, SHIMMED_LOADS if shimmed else LLAMA_LOADS)
            show(engine, rows)
            if shimmed:
                print(f"  tokens came up to {delivery_ms(folder):.1f} ms after their step (a point's median)")
            met &= not shimmed or all(np.median(rows[name][:, 0]) <= most for name, most in TARGETS.items())
    sys.exit(0 if met else "A median error is above its target. Was the machine idle?")


if __name__ == "__main__":
    main()
