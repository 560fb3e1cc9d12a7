"""Kills the parent or the worker of a sweep at seeded random moments: `python -m benchmarks.random_kills [KILLS]`.

After each kill no process may be left, no finished point lost and no row wrong; the first breach ends it.
"""

import collections
import itertools
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.chaos import kill_and_resume

AT_ONCE = 2


def one_run(seed):
    with tempfile.TemporaryDirectory(prefix=f"seed-{seed}-") as folder:
        return kill_and_resume(Path(folder), seed, kills=8)


def main(wanted=500):
    landed, seeds = collections.Counter(), itertools.count()
    with ThreadPoolExecutor(AT_ONCE) as pool:
        while landed.total() < int(wanted):
            for blows in pool.map(one_run, itertools.islice(seeds, 5 * AT_ONCE)):
                landed.update(blows)
            print(f"{landed.total()} kills", file=sys.stderr)
    print(f"{landed.total()} kills over {next(seeds)} runs, nothing lost and no wrong row: {dict(landed)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
