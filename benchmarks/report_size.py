"""Ten million tokens: the size of report.html, and its time against loading and sorting the arrays.

The recordings are synthetic, and times are CPU seconds of one thread.
Exits 1 if a page reaches 10 MB or takes over five times as long.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from profile_generation.report.html.page import HTML_FILE, write_html
from profile_generation.report.rewrite import rewrite
from profile_generation.store.folder import load_run, save_run
from tests.support.saved_runs import add_point, bulk, new_run

#: Points, sessions, rounds and tokens a request.
SHAPES = ((1, 256, 20, 1954), (20, 64, 4, 1954), (200, 64, 8, 98))
TRIES = 3


def load_and_sort(folder):
    for path in folder.glob("points/*/*/tokens.npz"):
        with np.load(path) as file:
            arrays = {name: file[name] for name in file.files}
        np.sort(arrays["chunk_ns"])


def seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def measure(folder, points, sessions, rounds, tokens):
    run = new_run(folder)
    for number in range(points):
        add_point(
            run,
            [bulk(sessions, rounds, tokens, seed=number)],
            concurrency=number % 10 + 1,
            prompt_tokens=128 * (number // 10 + 1),
        )
    save_run(run)
    works = (lambda: load_and_sort(folder), lambda: write_html(load_run(folder)))
    floor_s, page_s = np.min([[seconds(work) for work in works] for _ in range(TRIES)], axis=0)
    all_s = seconds(lambda: rewrite(load_run(folder)))
    page_mb = (folder / HTML_FILE).stat().st_size / 1e6
    print(
        f"{points:6} {points * sessions * rounds:9,} {points * sessions * rounds * tokens:11,} {page_mb:8.1f} "
        f"{floor_s:14.2f} {page_s:7.2f} {page_s / floor_s:5.1f}x {all_s:13.2f} {all_s / floor_s:5.1f}x",
        flush=True,
    )
    return page_mb < 10 and page_s <= 5 * floor_s


def main():
    print("points  requests      tokens  page MB  load + sort s  page s  ratio  all reports s ratio")
    met = []
    for shape in SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            met.append(measure(Path(folder), *shape))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
