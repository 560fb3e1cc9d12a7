"""The fixed cost of one more point, on a simulated engine that takes no time, beside upstream's 5 s pause."""

import tempfile
import time
from pathlib import Path

from tests.support.command import measure
from tests.support.nvml import GPU_ENGINE, Driver

UPSTREAM_PAUSE_S = 5
FEW, MANY = 2, 22


def sweep_s(points, with_gpu):
    with tempfile.TemporaryDirectory() as folder:
        env = Driver.create(Path(folder), count=8).env if with_gpu else {}
        # An installed copy has bytecode. Without it, every child would compile our source again.
        env |= {"PYTHONDONTWRITEBYTECODE": ""}
        options = ["step_ms=0"] if with_gpu else ["step_ms=0", "prefill_ms=0"]
        engine = [
            "--backend",
            GPU_ENGINE if with_gpu else "simulated",
            *(f"--engine-option={o}" for o in options),
        ]
        began_s = time.monotonic()
        done = measure(folder, "m", *engine, "-c", *range(1, points + 1), "-pt", 1, "-ct", 2, env=env)
        assert done.status == 0, done.output
        return time.monotonic() - began_s


def main():
    sweep_s(1, with_gpu=True)  # writes that bytecode
    for name, with_gpu in (("no GPU", False), ("eight stand-in GPUs", True)):
        cost_s = (sweep_s(MANY, with_gpu) - sweep_s(FEW, with_gpu)) / (MANY - FEW)
        print(f"{name:20} {cost_s:.3f} s a point   1/{UPSTREAM_PAUSE_S / cost_s:.0f} of upstream's pause")


if __name__ == "__main__":
    main()
