"""Prefill's share of the stall time on real GPUs, against a reference and with first tokens shuffled in time.

    python -m benchmarks.stall_gpus FOLDER

`gpu_recordings.py` describes FOLDER. That server reads prompts in steps of their own, so the reference is the
share of the stall time that lies in gaps which hold another request's first token. It is inferred too.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from benchmarks.gpu_recordings import MOST_FAILED, recording
from profile_generation.analysis.explain.gaps import split_gaps
from profile_generation.analysis.explain.stalls import attribute
from profile_generation.protocol.recorder import FAILED
from tests.support.shuffled import SHUFFLES

#: The tokens of one step arrive within this time.
STEP_SPREAD_NS = 4_000_000


def reference(gaps):
    made = gaps.recording
    first_ns = np.sort(made.chunk_ns[made.first_chunk[made.request_chunks > 0]]) - STEP_SPREAD_NS
    holds = np.searchsorted(first_ns, gaps.end_ns, "right") > np.searchsorted(
        first_ns, gaps.begin_ns, "right"
    )
    return gaps.lost_ns[holds].sum() / gaps.lost_ns.sum()


def prefill_share(made):
    gaps = split_gaps(made)
    return attribute(gaps, None).lost_ns["prefill"].sum() / gaps.lost_ns.sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    files, rows = sorted(parser.parse_args().folder.glob("*.npz")), []
    if not files:
        parser.error("the folder has no .npz file")
    print(f"{'set-up':32} users  reference  ours  shuffled: {', '.join(SHUFFLES)}")
    for file in files:
        data = dict(np.load(file))
        for users in np.unique(data["users"][data["users"] > 1]):
            made, rng = recording(data, users), np.random.default_rng(users)
            gaps = split_gaps(made)
            if np.mean(made.request_outcome == FAILED) <= MOST_FAILED and gaps and len(gaps.chunk):
                shuffled = [prefill_share(shuffle(made, rng)) for shuffle in SHUFFLES.values()]
                rows.append([reference(gaps), prefill_share(made), *shuffled])
                print(f"{file.stem:32} {users:5}", *(f"{share:7.1%}" for share in rows[-1]))
    references, ours, *controls = np.array(rows).T
    errors, controls = abs(ours - references), np.array(controls)
    print(
        f"{len(rows)} levels of {len(files)} set-ups: {np.mean(errors <= 0.1):.1%} within 10 points "
        f"(median {100 * np.median(errors):.1f}, worst {100 * errors.max():.1f}), {np.sum(ours == 0)} at 0. "
        f"Shuffled: {np.mean(controls < 0.1):.1%} under 10% (worst {controls.max():.1%})."
    )
    return 0 if np.mean(errors <= 0.1) >= 0.95 and ours.all() and np.mean(controls < 0.1) >= 0.95 else 1


if __name__ == "__main__":
    sys.exit(main())
