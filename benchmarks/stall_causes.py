"""How much stall time goes to the right cause: planted on a simulated engine, and on transformers."""

import dataclasses
import sys
import tempfile
from pathlib import Path

import numpy as np

from profile_generation.analysis.explain.gaps import split_gaps
from profile_generation.analysis.explain.stalls import attribute
from tests.support.long_prompt import during_long_prompts, long_prompt_in_mid_decode
from tests.support.planted import PLANTED, credited_share, simulate

SEEDS = 20


def main():
    print(f"simulated engine, {SEEDS} seeds   mean  worst")
    means = []
    for name, script in PLANTED.items():
        shares = [credited_share(simulate(dataclasses.replace(script, seed=seed))) for seed in range(SEEDS)]
        means.append(np.mean(shares))
        print(f"{name:26} {means[-1]:6.1%} {min(shares):6.1%}")
    with tempfile.TemporaryDirectory() as folder:
        gaps = split_gaps(long_prompt_in_mid_decode(Path(folder)))
    prefill_ns, during = attribute(gaps, None).lost_ns["prefill"], during_long_prompts(gaps)
    share = prefill_ns[during].sum() / gaps.lost_ns[during].sum()
    print(
        f"transformers: prefill gets {share:.1%} of the stall time during long prompts, "
        f"and {prefill_ns.sum() / gaps.lost_ns.sum():.1%} of all {gaps.lost_ns.sum() / 1e6:,.0f} ms"
    )
    return 0 if min(*means, share) >= 0.9 else 1


if __name__ == "__main__":
    sys.exit(main())
