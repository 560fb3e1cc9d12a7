"""A 12-point grid of short requests on the demo model, with and without --reuse-engine."""

import tempfile
import time

from tests.support.command import measure

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRID = ["-c", 1, 2, 3, 4, "-pt", 4, 8, 16, "-ct", 4, 4, 4, "-tr", 1]


def sweep_s(*flags):
    with tempfile.TemporaryDirectory() as folder:
        began_s = time.monotonic()
        done = measure(folder, MODEL, "--backend", "transformers", *flags, timeout=1800)
        assert done.status == 0, done.output
        return time.monotonic() - began_s


def main():
    sweep_s("-c", 1, "-pt", 4, "-ct", 4)  # downloads the model and fills the file cache
    fresh_s, reused_s = sweep_s(*GRID), sweep_s(*GRID, "--reuse-engine")
    print(
        f"a fresh worker a point {fresh_s:.1f} s, --reuse-engine {reused_s:.1f} s: {fresh_s / reused_s:.1f}× faster"
    )


if __name__ == "__main__":
    main()
