"""How often `compare` raises a false alarm, and how often it catches a 5% slowdown. Seeded."""

import argparse

from tests.support.compared import simulate

SETUPS = {
    "two runs": {},
    "--by": {"by": True},
    "5% drift, unpaired": {"drift": 0.05},
    "5% drift, --by": {"by": True, "drift": 0.05},
    "2% slower each pass, --by": {"by": True, "trend": 0.02},
}
CASES = {
    "no change, gate at 0%": (["0%"], {}),
    "one point 5% slower, gate at 2%": (["2%"], {"slow_points": 1}),
    "only its throughput": (["2%"], {"slow_points": 1, "slow_metrics": 1}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=300)
    trials = parser.parse_args().trials
    print(f"{trials} trials each; 20 points, 5 repeats, 1% noise")
    for name, setup in SETUPS.items():
        print(f"{name}\n  no change, no gate: any verdict {simulate(trials, **setup).any_verdict:.1%}")
        for title, (gates, slow) in CASES.items():
            found = simulate(trials, gates, **setup, **slow)
            print(f"  {title}: exit 3 {found.gate_failed:.1%}, exit 2 {found.gate_undecided:.1%}", flush=True)


if __name__ == "__main__":
    main()
