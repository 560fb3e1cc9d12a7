"""The split of first-token time on real vLLM against its log of steps, and whether each remedy helps.

python -m benchmarks.first_token FOLDER [ENGINE…] records what FOLDER lacks, in about ten minutes, and judges it.
With names from ENGINES, it only records those.
"""

import sys
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.shimmed_runs import repeats, started
from profile_generation.analysis import latency
from profile_generation.analysis.advice import stall_remedy
from profile_generation.analysis.explain.first_token import median_and_slowest
from profile_generation.analysis.point import recompute
from profile_generation.store.folder import load_run

COST = {"STEP_MS": 40, "PREFILL_MS": 0.25}
LOADS = {
    "burst": "-c 16 -pt 512 -ct 64 -tr 2",
    "staggered": "-c 16 -pt 512 -ct 64 -tr 2 --stagger 4",
    "overload": "--rate 5 -pt 1024 -ct 8 -n 50",
    "half": "--rate 2.5 -pt 1024 -ct 8 -n 30",
    "long": "-c 1 -pt 4000 -ct 4 -tr 4",
    "shorter": "-c 1 -pt 2000 -ct 4 -tr 4",
    "shared": "-c 1 -pt 4000 -ct 4 -tr 4 --shared-prefix 3000",
    "capped": "--rate 6 -c 2 -pt 64 -ct 12 -n 30",
    "uncapped": "--rate 6 -pt 64 -ct 12 -n 30",
    "wide": "-c 12 -pt 128 -ct 64 -tr 2 --stagger 2",
    "narrow": "-c 4 -pt 128 -ct 64 -tr 2 --stagger 2",
    "steady": "--rate 6 -pt 128 -ct 12 -n 80",
    "blocked": "--rate 6 -pt 128 -ct 12 -n 80 --backend benchmarks.first_token_engine:Blocking",
    "mixed": "",
}
LONG_CONTEXT = {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
TOLD = {"enable_per_request_metrics": True}
#: How each engine is reached, its options, and its loads.
ENGINES = {
    "default": ("http", TOLD, [load for load in LOADS if load not in ("blocked", "narrow")]),
    "silent": ("http", {"max_num_seqs": 4}, ["wide", "narrow", "mixed"]),
    "small-batch": ("http", TOLD | {"max_num_seqs": 4}, ["wide", "narrow"]),
    "small-pool": ("http", TOLD | {"pool_tokens": 1024, "context_tokens": 512}, ["wide"]),
    "threshold": ("http", TOLD | {"long_prefill_token_threshold": 256}, ["mixed"]),
    "short-steps": ("http", TOLD | {"max_num_batched_tokens": 256}, ["mixed"]),
    "in-process": ("in-process", {}, ["blocked", "steady", "mixed"]),
}
#: A run, whose requests are explained, the expected cause, words of its remedy, and the run that follows them.
REMEDIES = [
    ("default/burst", "slowest", "others_prefill", "--stagger", "default/staggered"),
    ("default/overload", "slowest", "others_prefill", "lower the load", "default/half"),
    ("default/mixed", "median", "others_prefill", "--long-prefill-token-threshold", "threshold/mixed"),
    ("default/long", "median", "own_prefill", "shorten", "default/shorter"),
    ("default/long", "median", "own_prefill", "share a prefix", "default/shared"),
    ("default/capped", "slowest", "session_wait", "--concurrency", "default/uncapped"),
    ("small-batch/wide", "slowest", "queue", "--max-num-seqs", "default/wide"),
    ("small-batch/wide", "slowest", "queue", "lower the load", "small-batch/narrow"),
    ("silent/wide", "slowest", "unknown", "--max-num-seqs", "default/wide"),
    ("small-pool/wide", "slowest", "queue", "KV pool", "default/wide"),
    ("in-process/blocked", "slowest", "late_send", "off its event loop", "in-process/steady"),
    ("in-process/blocked", "slowest", "late_send", "its server", "default/steady"),
]
STALL_REMEDIES = [
    ("default/mixed", "prefill", "short-steps/mixed"),
    ("small-pool/wide", "kv_cache", "default/wide"),
]
GROUPS = ("median", "slowest")
IN_ENGINE = ("queue", "others_prefill", "own_prefill")


def write_trace(path):
    """Short prompts, and every three seconds one of 4,000 tokens with some short ones close behind."""
    random = np.random.default_rng(0)
    rows = [(at, int(random.integers(32, 200))) for at in random.uniform(0, 15, 25)]
    for at in range(1, 15, 3):
        rows += [(at, 4000), *((at + s, int(random.integers(32, 200))) for s in random.uniform(0.05, 0.5, 8))]
    lines = [f"{at:.3f},{tokens},32" for at, tokens in sorted(rows)]
    path.write_text("\n".join(["arrived_at,num_prefill_tokens,num_decode_tokens", *lines]))


def record(folder, name):
    way, options, loads = ENGINES[name]
    if missing := [load for load in loads if not (folder / name / load / "steps.json").exists()]:
        options = {"pool_tokens": 65536, "context_tokens": 4200} | options
        with started("vllm", way, folder / name, env=LONG_CONTEXT, **options) as engine:
            for load in missing:
                command = ("throughput", folder / "mixed.csv") if load == "mixed" else ()
                # The server's prefix cache must not know a prompt from the load before.
                engine.record(
                    load, *LOADS[load].split(), "--seed", list(LOADS).index(load), command=command, **COST
                )


@cache
def analysed(folder):
    run = load_run(folder)
    assert not recompute(run)
    return run.points[0]


def logged_names(recording, steps):
    """The log's name for each request. Prompts of one length are paired in the order of their first tokens."""
    by_length = defaultdict(list)
    first_step = {name: at for at, step in reversed(list(enumerate(steps))) for name in step["sampled"]}
    for name in sorted(first_step, key=first_step.get):
        by_length[sum(step["prefilled"].get(name, 0) for step in steps[: first_step[name] + 1])].append(name)
    tokens = recording.request_prompt_tokens - np.nan_to_num(recording.fact("cached_tokens"))
    order = np.argsort(recording.chunk_ns[recording.first_chunk], kind="stable")
    return {request: by_length[int(tokens[request])].pop(0) for request in order}


def true_parts_ms(name, sent_s, steps, token_ms):
    """What the engine did from a request's send until the step that made its first token.

    A step that prefills only others is theirs, and one that only decodes is time in the queue.
    """
    parts = Counter()
    for step in steps:
        whole_ms = 1e3 * (step["end"] - step["start"])
        share = np.clip(1e3 * (step["end"] - sent_s) / whole_ms, 0, 1)
        if name in step["prefilled"]:
            others_ms = token_ms * (step["prefill_tokens"] - step["prefilled"][name])
            parts.update(others_prefill=share * others_ms, own_prefill=share * (whole_ms - others_ms))
        else:
            parts["others_prefill" if step["prefilled"] else "queue"] += share * whole_ms
        if name in step["sampled"]:
            return parts
    raise ValueError(f"the log has no token of {name}")


def agreement(folder):
    """For the median and the slowest requests: their split, and the same parts by the log."""
    logged, splits = next(repeats(folder)), analysed(folder).explanation.first_token
    r, names = logged.recording, logged_names(logged.recording, logged.steps)
    for group, chosen in zip(GROUPS, median_and_slowest(latency.request_ttft_ms(r)), strict=True):
        each = [
            true_parts_ms(names[i], r.request_sent_ns[i] / 1e9, logged.steps, logged.cost["PREFILL_MS"])
            for i in chosen
        ]
        yield group, getattr(splits, group), {part: np.mean([p[part] for p in each]) for part in IN_ENGINE}


def print_agreement(folder):
    print(
        f"{'ms, ours / by the log':30}{'first token':>12}", *(f"{part:>15}" for part in IN_ENGINE), " unknown"
    )
    errors, over_ms = [], []
    for run in sorted(path.parent for path in folder.glob("*/*/steps.json")):
        for group, split, truth in agreement(run):
            ours = split.ms_by_part
            cells = [f"{'-' if ours[p] is None else round(ours[p])} / {truth[p]:.0f}" for p in IN_ENGINE]
            name = f"{run.relative_to(folder)} {group}"
            print(f"{name:30}{split.ttft_ms:12.0f}", *(f"{c:>15}" for c in cells), f"{ours['unknown']:8.0f}")
            off_ms = [ours[part] - truth[part] for part in IN_ENGINE if ours[part] is not None]
            errors.append((split.ttft_ms, max(map(abs, off_ms), default=0)))
            over_ms.append(max(off_ms, default=0))
    step_ms = COST["STEP_MS"]
    slow = [100 * off_ms / ttft_ms for ttft_ms, off_ms in errors if ttft_ms > 10 * step_ms]
    print(
        f"{len(slow)} splits of over ten steps: the worst part is off by a median {np.median(slow):.1f} points "
        f"and at most {max(slow):.1f}. The other {len(errors) - len(slow)}: by at most "
        f"{max(off for ttft_ms, off in errors if ttft_ms <= 10 * step_ms):.0f} ms. "
        f"No part is more than {max(over_ms):.0f} ms too large."
    )


def print_remedies(folder):
    """Returns whether each was advised where it should be, and helped."""
    results = []

    def judge(advised, before_ms, after_ms, words):
        results.append(advised and after_ms < 0.8 * before_ms)
        print(f"{'helps' if results[-1] else 'FAILS'} {before_ms:6.0f} -> {after_ms:5.0f} ms  {words}")

    for before, group, cause, words, after in REMEDIES:
        old, new = (getattr(analysed(folder / n).explanation.first_token, group) for n in (before, after))
        advised = old.cause == cause and words in old.remedy
        judge(advised, old.ttft_ms, new.ttft_ms, f"{before}, {group}: {old.cause}, '{words}'")
    for before, cause, after in STALL_REMEDIES:
        old, new = (analysed(folder / name) for name in (before, after))
        lost_ms = old.explanation.stalls.lost_ms_by_cause
        advised = max(lost_ms, key=lambda name: lost_ms[name] or 0) == cause
        worst_ms = (point.metrics.chunk_gap_ms.max for point in (old, new))
        judge(advised, *worst_ms, f"{before}, worst gap: {cause}, '{stall_remedy(old, cause)}'")
    old, new = (
        analysed(folder / f"{n}/wide").explanation.first_token.slowest for n in ("silent", "small-batch")
    )
    unknown_ms = (split.ms_by_part["unknown"] for split in (old, new))
    why = analysed(folder / "silent/wide").sources["explanation.first_token.queue"]
    judge("--enable-per-request-metrics" in why, *unknown_ms, f"silent/wide, not known: '{why}'")
    old, new = (analysed(folder / f"{name}/mixed").metrics.ttft_ms.max for name in ("default", "threshold"))
    print(f"Letting short prompts pass takes the slowest request from {old:.0f} to {new:.0f} ms.")
    return all(results)


def main():
    folder = Path(sys.argv[1]).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    write_trace(folder / "mixed.csv")
    for name in sys.argv[2:] or ENGINES:
        record(folder, name)
    if not sys.argv[2:]:
        print_agreement(folder)
        sys.exit(not print_remedies(folder))


if __name__ == "__main__":
    main()
