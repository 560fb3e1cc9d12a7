"""How often `compare` raises a false alarm, and how often it catches a 5% slowdown. Seeded."""

import argparse

from tests.support.compared import simulate

GATE = ("2%",)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    trials = parser.parse_args().trials
    print(f"{trials} trials each; 20 points, 5 repeats, 1% noise")
    print(f"no change, no gate: any better or worse verdict  {simulate(trials).any_verdict:.1%}")
    for title, gates, slow in (
        ("no change, gate at 0%", ("0%",), {}),
        ("no change, gate at 2%", GATE, {}),
        ("every point 5% slower, gate at 2%", GATE, {"slow_points": 20}),
        ("one point 5% slower, gate at 2%", GATE, {"slow_points": 1}),
        ("only one point's throughput, gate at 2%", GATE, {"slow_points": 1, "slow_metrics": 1}),
    ):
        found = simulate(trials, gates, **slow)
        print(f"{title}: exit 3 {found.gate_failed:.1%}, exit 2 {found.gate_undecided:.1%}")


if __name__ == "__main__":
    main()
