"""Make a run's CSV, tables, HTML page and Perfetto trace again from its recordings."""

from __future__ import annotations

import argparse
from pathlib import Path

from profile_generation.errors import UsageError
from profile_generation.settings.groups import BY_LENGTH, GROUPS_FILE, group_field


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run", metavar="RUN", help="a run folder; run.json is only read, unless a killed point is recovered"
    )
    parser.add_argument(
        "--group-by",
        metavar="FIELD",
        help=f"{BY_LENGTH}, for the figures of each range of prompt length; they are also written to {GROUPS_FILE}",
    )


def run(arguments: argparse.Namespace) -> int:
    from profile_generation.analysis.point import regroup
    from profile_generation.report.console import note, say
    from profile_generation.report.ending import print_ending, shown
    from profile_generation.report.rewrite import FILES, rewrite, write_groups
    from profile_generation.store.folder import load_run
    from profile_generation.sweep.salvage import salvaged

    try:
        field = None if arguments.group_by is None else group_field(arguments.group_by)
    except ValueError as expected:
        raise UsageError(f"--group-by: expected {expected}, not {arguments.group_by!r}.") from None
    saved = load_run(arguments.run)
    try:
        saved = salvaged(saved)
        if field:
            regroup(saved, field)
        damaged = rewrite(saved)
        if field:
            write_groups(saved, field)
    except OSError as error:
        raise UsageError(
            f"cannot write the reports in {saved.path}: {error.strerror}. "
            "Copy the run to a folder that can be written, and name the copy."
        ) from None
    print_ending(saved, verbose=True)
    for sentence in damaged:
        note(f"warning: {sentence}. Its point keeps the figures saved in run.json.")
    names = [*FILES, GROUPS_FILE] if field else FILES
    say(f"Written in {shown(Path(saved.path))}: {', '.join(names)}", hang=2)
    return 0 if not damaged and all(point.status == "ok" for point in saved.points) else 1
