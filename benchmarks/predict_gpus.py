"""The error of `predict` on token times from real GPUs, beside log-log interpolation.

    python -m benchmarks.predict_gpus FOLDER

benchmarks/gpu_recordings.py says what FOLDER holds.
"""

import argparse
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.gpu_recordings import MOST_FAILED, recording
from profile_generation.predict.bands import predict
from profile_generation.predict.fit import fit
from profile_generation.predict.load import Load
from profile_generation.predict.outcome import FIGURES, measured_outcome
from profile_generation.predict.prediction import Estimate
from profile_generation.protocol.recorder import FAILED
from profile_generation.store.folder import repeat_folder
from profile_generation.store.recording import save_recording
from profile_generation.store.schema.inputs import Inputs
from profile_generation.store.schema.run import Point, Repeat, Run

DURATION_S = 120
#: The levels that are fitted, those that are predicted, and the most that each figure's median error may be.
CASES = {
    "between": ((1, 8, 32, 128), (2, 4, 16, 64), (0.05, 0.07, 0.035, None, 0.03)),
    "beyond": ((1, 2, 4, 8, 16), (32, 64), (0.08, 0.09, 0.07, None, 0.06)),
}


@dataclass
class Score:
    setup: str
    users: int
    figure: str
    measured: float
    predicted: Estimate
    interpolated: float
    #: The time that the prediction took, over the time that measuring did.
    time_share: float


def saved_run(file, folder):
    """A run of the levels in which few requests failed, and each one's measured figures."""
    data, run, measured = dict(np.load(file)), Run(path=str(folder)), {}
    for users in np.unique(data["users"]).tolist():
        if np.mean(data["status"][data["users"] == users] == FAILED) <= MOST_FAILED:
            repeats = [Repeat(index=0, status="ok")]
            point = Point(
                id=f"c{users}", concurrency=users, backend="openai", _inputs=Inputs(), repeats=repeats
            )
            repeat_folder(run, point, 0).mkdir(parents=True, exist_ok=True)
            save_recording(repeat_folder(run, point, 0), level := recording(data, users))
            run.points.append(point)
            measured[users] = measured_outcome([level])
    return run, measured


def log_log(known, users):
    """The straight line, on logarithmic axes, through the two levels around `users` or else the last two."""
    levels = sorted(known)
    high = min(max(int(np.searchsorted(levels, users)), 1), len(levels) - 1)
    a, b = levels[high - 1], levels[high]
    return known[a] * (known[b] / known[a]) ** (np.log(users / a) / np.log(b / a))


def scores(setup, model, measured, case):
    fitted = [users for users in CASES[case][0] if users in measured]
    for users in CASES[case][1]:
        if users not in measured or (case == "between" and users > max(fitted)):
            continue
        began = time.process_time()
        prediction = predict(model, Load(model.lengths, users, duration_s=DURATION_S))
        share = (time.process_time() - began) / DURATION_S
        for name in FIGURES:
            line = log_log({each: measured[each].figure(name) for each in fitted}, users)
            yield Score(
                setup, users, name, measured[users].figure(name), prediction.figures[name], line, share
            )


def report(case, found):
    """Print the case's table, and return whether it meets its targets."""
    print(f"\n{case}: {len(found) // len(FIGURES)} points of {len({each.setup for each in found})} set-ups")
    print(
        f"{'':17}{'error: median':>14}{'p90':>7}{'target':>8}{'log-log':>9}{'in band':>9}{'half-width':>12}"
    )
    met = True
    for name, target in [*zip(FIGURES, CASES[case][2]), ("all", None)]:
        own = [each for each in found if name in (each.figure, "all")]
        errors = [abs(each.predicted.value / each.measured - 1) for each in own]
        line = np.median([abs(each.interpolated / each.measured - 1) for each in own])
        held = np.mean([each.predicted.low <= each.measured <= each.predicted.high for each in own])
        width = np.median(
            [(each.predicted.high - each.predicted.low) / 2 / each.predicted.value for each in own]
        )
        print(
            f"{name:17}{np.median(errors):14.1%}{np.percentile(errors, 90):7.1%}"
            f"{f'{target:.1%}' if target else '':>8}{line:9.1%}{held:9.0%}{width:12.1%}"
        )
        met &= not target or np.median(errors) <= target
    slowest = max(each.time_share for each in found)
    print(f"the slowest point took 1/{1 / slowest:.0f} of the time that measuring it did")
    return met and slowest <= 1 / 50 and (case != "between" or (0.85 <= held <= 0.95 and width < 0.15))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    if not (files := sorted(parser.parse_args().folder.glob("*.npz"))):
        parser.error("the folder has no .npz file")
    found, fits_s = {case: [] for case in CASES}, []
    for file in files:
        with tempfile.TemporaryDirectory() as folder:
            run, measured = saved_run(file, folder)
            for case, (levels, _, _) in CASES.items():
                points = [point for point in run.points if point.concurrency in levels]
                if len(points) > 1:
                    began = time.process_time()
                    model = fit(run, points)
                    fits_s.append(time.process_time() - began)
                    found[case] += scores(file.stem, model, measured, case)
    met = [report(case, each) for case, each in found.items() if each]
    print(f"\na fit took {np.median(fits_s):.1f} s, and at most {max(fits_s):.1f} s")
    return 0 if met and all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
