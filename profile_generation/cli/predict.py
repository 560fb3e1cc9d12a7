"""Predict points that were never run, from a saved run. It needs no engine or GPU.

examples:
  profile-generation predict runs/a -c 8 64 -pt 1000 -ct 200
  profile-generation predict runs/a --slo 'ttft.p95<=1s' --target-rate 50
  profile-generation predict runs/a trace.jsonl --replay-speed 3"""

from __future__ import annotations

import argparse
import dataclasses

from profile_generation.cli.measure import add_flag
from profile_generation.cli.outputs import output_paths, write_output
from profile_generation.settings.settings import OPTIONS

#: The measuring commands' flags that it takes, by group, with the help where it differs from theirs.
_FLAGS = {
    "what to predict": {
        "concurrency": "sessions in flight at once; with --rate or a timed trace, a cap "
        "(default: the powers of two, up to twice the highest measured)",
        "prompt_tokens": "prompt lengths, paired by position with -ct (default: drawn from the run's requests)",
        "completion_tokens": None,
        "rate": None,
        "arrival": None,
        "burstiness": None,
    },
    "the size of a point (default: as in the run)": {
        "test_round": None,
        "num_prompts": "requests in each point",
        "duration": None,
        "stagger": None,
    },
    "traces": {
        "replay_speed": "play the trace F times as fast; 1,2,4 gives a point for each",
        "window": None,
        "scale_lengths": "multiply the trace's lengths by F",
        "max_prompt_tokens": "skip longer prompts",
    },
    "capacity and cost": {
        "slo": "find the highest load that meets objectives such as 'ttft.p99<=500ms'",
        "search": "concurrency or rate (default: rate with --rate or --target-rate, else concurrency)",
        "max_concurrency": None,
        "max_rate": None,
        "target_rate": "also give the replicas that R arrivals a second need "
        "(default: a timed trace's rate at --replay-speed)",
        "gpu_hour_price": None,
        "server_gpus": None,
    },
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"{parser.prog} RUN [TRACE] [flags]"
    parser.add_argument("run", metavar="RUN", help="a run folder, which is only read")
    parser.add_argument(
        "dataset", nargs="?", metavar="TRACE", help="requests' lengths, with or without times"
    )
    parser.add_argument("--json", metavar="FILE", help="also write the prediction as JSON")
    for title, flags in _FLAGS.items():
        section = parser.add_argument_group(title)
        for name, text in flags.items():
            add_flag(section, name, dataclasses.replace(OPTIONS[name], help=text or OPTIONS[name].help), None)


def run(arguments: argparse.Namespace) -> int:
    from profile_generation.predict.answer import answer
    from profile_generation.predict.question import question_of
    from profile_generation.report.console import say
    from profile_generation.report.prediction import blocks
    from profile_generation.report.prediction_json import prediction_json
    from profile_generation.report.terminal import print_tables
    from profile_generation.store.folder import load_run

    saved = load_run(arguments.run)
    outputs = output_paths({"json": arguments.json}, [saved.path, arguments.dataset])
    question = question_of(saved, {name: value for name, value in vars(arguments).items() if name in OPTIONS})
    found = answer(saved, question)
    for block in blocks(found):
        if isinstance(block, str):
            say(block, hang=2)
        else:
            print_tables([block])
    if outputs:
        write_output("json", outputs["json"], prediction_json(found))
    # A prediction never passes or fails a gate, so the status does not depend on the objectives.
    return 0
