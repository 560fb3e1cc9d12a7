"""Sampling 5,000 requests from a generated 700 MB ShareGPT file, beside `json.load` of the same file.

Each runs in a fresh process on a warm page cache, best of two. Tokenizing is left out: a stand-in counts
four characters as a token.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.usage import peak_memory_bytes

REQUESTS = 5000


def generate(path, size_bytes):
    """Indented and ASCII-escaped, as the public file is, with 1 to 14 turns a conversation."""
    draw = random.Random(0)
    words = ["".join(draw.choices("etaoinshrdlucmfw", k=draw.randint(2, 9))) for _ in range(5000)]
    words += ["\n"] * 150 + ['"quoted"'] * 30 + ["é", "中文", "{a: [1]},", "😀"] * 3
    text = " ".join(draw.choices(words, k=300_000))

    def turn(index):
        length = draw.randint(100, 3000) if index % 2 else draw.randint(10, 600)
        start = draw.randrange(len(text) - length)
        return {"from": "gpt" if index % 2 else "human", "value": text[start : start + length]}

    with open(path, "w") as file:
        rows = 0
        while file.tell() < size_bytes:
            row = {"id": f"c{rows}", "conversations": [turn(i) for i in range(draw.randint(1, 14))]}
            file.write((",\n" if rows else "[\n") + json.dumps(row, indent=2))
            rows += 1
        file.write("\n]")
    return rows


def read(how, path):
    if how == "json.load":
        start = time.perf_counter()
        with open(path) as file:
            held = json.load(file)
    else:
        from profile_generation.checkpoint.tokenizer import Tokenizer
        from profile_generation.settings.settings import make_settings
        from profile_generation.workload.datasets.rows import open_rows
        from profile_generation.workload.datasets.sampling import sample

        tokenizer = Tokenizer(lambda texts: [[0] * (len(text) // 4) for text in texts], str, 1, [])
        start = time.perf_counter()
        with open_rows(path) as rows:
            held = sample(rows, make_settings("throughput", {"dataset": path}), tokenizer, REQUESTS).rows
        assert len(held) == REQUESTS
    seconds = time.perf_counter() - start
    print(seconds, peak_memory_bytes())


def best_of_two(how, path):
    command = [sys.executable, "-m", "benchmarks.dataset_read", "--read", how, str(path)]
    return min(tuple(map(float, subprocess.check_output(command).split())) for _ in range(2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=700)
    parser.add_argument("--read", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.read:
        return read(*arguments.read)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "sharegpt.json")
        rows = generate(path, arguments.megabytes * 10**6)
        print(f"{path.stat().st_size / 1e6:.0f} MB, {rows:,} conversations")
        results = {how: best_of_two(how, path) for how in ("json.load", "sample")}
    for how, (seconds, peak_bytes) in results.items():
        print(f"{how:10} {seconds:6.2f} s {peak_bytes / 1e6:8.0f} MB")
    ratios = [ours / theirs for ours, theirs in zip(results["sample"], results["json.load"])]
    print(f"ratio: time {ratios[0]:.2f}, peak memory {ratios[1]:.2f} (target: at most 0.5 each)")
    return int(max(ratios) > 0.5)


if __name__ == "__main__":
    sys.exit(main())
