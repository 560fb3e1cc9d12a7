"""Each cause's share of the stall time, against the step logs of vLLM and SGLang on their shims.

    python -m benchmarks.stall_steps FOLDER [vllm] [sglang] [in-process] [http]

The runs are kept in FOLDER, and one that is there already is only analysed again. All take about half an hour.
A run over HTTP is scored twice: as it is, and without what the server's metrics page gave.
"""

import argparse
import dataclasses
import json
import random
import statistics
import sys
from pathlib import Path

from benchmarks.shimmed_runs import WAYS, repeats, started
from profile_generation.analysis.explain.gaps import split_gaps
from profile_generation.analysis.explain.stalls import attribute
from profile_generation.store.samples import load_samples
from tests.support.shimmed import ENGINES
from tests.support.step_truth import share_error, true_lost_ms

#: Where the engine's own stalls take less of the decode time, a machine's noise would be what is scored.
LEAST_STALL_SHARE = 0.05
#: With this, SGLang admits more than will fit and retracts it later, unless a request ignores the end token.
OPTIMISTIC = {"SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": "16"}

SLOW = {"STEP_MS": 25, "DECODE_MS": 0.2, "PREFILL_MS": 1.2}
FAST = {"STEP_MS": 20, "CONTEXT_MS": 0.002, "PREFILL_MS": 0.5}
LONG_FREEZES, SHORT_FREEZES = {"PAUSE_MS": 250, "PAUSE_EVERY": 37}, {"PAUSE_MS": 150, "PAUSE_EVERY": 53}
# The shapes bring, in turn: next to nothing, prefill, chunked prefill, evictions, and the last two together.
GRID = "-c 8 -pt 8 56 136 16 144 -ct 64 32 24 224 64 -tr 2 -w 0"
OPEN = "--rate 2.5 -n 24 -pt 56 160 -ct 48 96 -w 0"
ROWS = "-c 10 16 -n 20"
STAGGERED = "-c 8 -pt 128 180 -ct 256 60 -tr 2 -w 0 --stagger 1"
QUEUED = "-c 12 32 -pt 56 -ct 24 -tr 4 -w 0 --stagger 1"
#: For each size of the KV pool: both engines' options, and the runs with their flags and costs.
SETUPS = {
    1280: (
        {"vllm": {"max_num_batched_tokens": 64, "max_num_seqs": 16}, "sglang": {"chunked_prefill_size": 64}},
        {
            "calm": (GRID, SLOW),
            "freezing": (GRID, SLOW | LONG_FREEZES),
            "open": (OPEN, SLOW | LONG_FREEZES),
            "rows": (ROWS, SLOW | {"PREFILL_MS": 0.6}),
            "rows-freezing": (ROWS, SLOW | {"PREFILL_MS": 0.6} | SHORT_FREEZES),
        },
    ),
    2048: (
        {"vllm": {"max_num_seqs": 20}, "sglang": {"max_running_requests": 20}},
        {"staggered": (STAGGERED, FAST | SHORT_FREEZES), "queued": (QUEUED, FAST | SHORT_FREEZES)},
    ),
}


def write_rows(path):
    """Requests of unequal lengths, which do not ignore the end token."""
    rng = random.Random(path.stem)

    def row():
        prompt = [rng.randrange(10, 200) for _ in range(rng.choice((8, 24, 56, 160)))]
        return json.dumps({"prompt": prompt, "max_tokens": rng.randrange(60, 220)})

    path.write_text("\n".join(row() for _ in range(40)))
    return path.resolve()


def record(engine, way, folder):
    for pool_tokens, (options, runs) in SETUPS.items():
        if missing := [name for name in runs if not (folder / name / "steps.json").exists()]:
            with started(engine, way, folder, pool_tokens, 512, OPTIMISTIC, **options[engine]) as running:
                for name in missing:
                    flags, cost = runs[name]
                    command = ["throughput", write_rows(folder / f"{name}.jsonl")] if flags == ROWS else []
                    running.record(name, *flags.split(), "--reuse-engine", command=command, **cost)


def scores(run, way):
    """Print each point of a run, and yield how it was seen with its largest error."""
    for repeat in repeats(run):
        truth_ms, seen = true_lost_ms(repeat.steps, repeat.cost), {way: repeat.recording}
        if truth_ms.total() * 1e6 < LEAST_STALL_SHARE * split_gaps(repeat.recording).decode_ns:
            continue
        if way == "http":
            own = {name: repeat.recording.readings(name) for name in ("client_lag_ms", "gc_pause_ms")}
            seen["http, no metrics page"] = dataclasses.replace(repeat.recording, series=own)
        samples = load_samples(repeat.folder)
        errors = {
            how: share_error(attribute(split_gaps(made), samples), truth_ms) for how, made in seen.items()
        }
        shares = (
            f"{truth_ms[cause] / truth_ms.total():7.0%}" for cause in ("prefill", "kv_cache", "unexplained")
        )
        name = f"{run.parent.name} {run.name} {repeat.point['id'][4:]}"
        print(f"{name:48}", *shares, *(f"{100 * error:6.1f}" for error in errors.values()), flush=True)
        yield from errors.items()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("only", nargs="*", help="engines and ways (default: all)")
    arguments, errors = parser.parse_args(), {}
    print(f"{'true shares, and the largest error in points':48} prefill evicted  frozen  error")
    for engine in [each for each in ENGINES if each in arguments.only] or ENGINES:
        for way in [each for each in WAYS if each in arguments.only] or WAYS:
            folder = arguments.folder / f"{engine}-{way}"
            record(engine, way, folder)
            for name in (name for _, runs in SETUPS.values() for name in runs):
                for how, error in scores(folder / name, way):
                    errors.setdefault(f"{engine}, {how}", []).append(100 * error)
    for how, points in errors.items():
        within = f"{sum(error <= 10 for error in points)} of {len(points)} within 10 points"
        print(f"{how}: {within}; median {statistics.median(points):.1f}, worst {max(points):.1f}")
    return 0 if max(map(max, errors.values())) <= 10 else 1


if __name__ == "__main__":
    sys.exit(main())
