"""Say what really changed between two runs, or the variants of one, and optionally fail if it got worse."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from profile_generation.cli.outputs import output_paths, write_output
from profile_generation.errors import UsageError

if TYPE_CHECKING:
    from profile_generation.analysis.compare.result import Comparison

_FORMATS = ("json", "markdown", "html")
#: What a narrow terminal leaves out, in this order, to keep each verdict beside its figures.
#: The ratio stands in for a difference that is too wide.
_SPARE_COLUMNS = [("95% interval", "B ÷ A", "n"), ("B − A", "n", "95% interval")]
_STATUS = {None: 0, "passed": 0, "undecided": 2, "failed": 3}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run_a", metavar="RUN_A", help="the baseline: a run folder, a run.json or upstream's CSV"
    )
    parser.add_argument("run_b", metavar="RUN_B", nargs="?", help="the run to judge, likewise")
    parser.add_argument(
        "--by",
        metavar="KEY",
        help="in place of RUN_B: compare the values of a key that RUN_A varied; 'variant' for a config's variants",
    )
    parser.add_argument(
        "--baseline", metavar="VALUE", help="with --by: the value to compare with (the first)"
    )
    parser.add_argument(
        "--fail-if-worse",
        nargs="+",
        action="extend",
        default=[],
        metavar="LIMIT",
        help="exit 3 on a significant change for the worse past this, and 2 if that cannot be judged; "
        "5%% gates throughput, ttft.p50 and tpot.p50, or the capacity of searches; "
        "ttft.p99:10%% or mem:3%% gates that metric",
    )
    for name, title in zip(_FORMATS, ("JSON", "Markdown", "one HTML page")):
        parser.add_argument(f"--{name}", metavar="FILE", help=f"also write the comparison as {title}")


def _comparison(arguments: argparse.Namespace) -> Comparison:
    from profile_generation.analysis.compare.compared_run import open_compared_run
    from profile_generation.analysis.compare.comparison import compare, compare_variants
    from profile_generation.analysis.compare.gates import parse_gates
    from profile_generation.analysis.compare.variants import split

    if arguments.by is not None and arguments.run_b is not None:
        raise UsageError("--by compares the variants of one run. Name one run, or leave --by out.")
    if arguments.by is None and arguments.baseline is not None:
        raise UsageError(
            "--baseline names a value of --by KEY. Add that; of two runs, the first is the baseline."
        )
    a = open_compared_run(arguments.run_a)
    b = a if arguments.run_b is None else open_compared_run(arguments.run_b)
    thresholds = parse_gates(arguments.fail_if_worse, searches=bool(a.run.capacity and b.run.capacity))
    if arguments.by is not None:
        return compare_variants(a, split(a, arguments.by, arguments.baseline), thresholds)
    if arguments.run_b is None:
        keys = dict.fromkeys(f"--by {key}" for point in a.run.points for key in point.varied)
        variants = f", or compare this one's variants with {' or '.join(keys)}" if keys else ""
        raise UsageError(f"there is nothing to compare {a.name} with. Name a second run, RUN_B{variants}.")
    return compare(a, b, thresholds)


def run(arguments: argparse.Namespace) -> int:
    import msgspec

    from profile_generation.report import comparison as shown
    from profile_generation.report.comparison_headline import comparison_headline
    from profile_generation.report.console import say, width
    from profile_generation.report.html.page import comparison_page
    from profile_generation.report.layout import sparing
    from profile_generation.report.markdown import escape, headline_blocks, markdown
    from profile_generation.report.table import tidied
    from profile_generation.report.terminal import print_answer, print_tables

    named = {name: getattr(arguments, name) for name in _FORMATS}
    outputs, comparison = output_paths(named, [arguments.run_a, arguments.run_b]), _comparison(arguments)
    paragraphs, tables = shown.introduction(comparison), tidied(shown.tables(comparison))
    answer = comparison_headline(comparison)
    say("\n".join(paragraphs))
    print_tables(sparing(table, width(), *_SPARE_COLUMNS) for table in tables)
    print_answer(str(answer), [line for line in answer.lines + answer.doubts if line not in answer.text])
    render = {
        "json": lambda: msgspec.json.format(msgspec.json.encode(comparison), indent=1).decode() + "\n",
        "markdown": lambda: "\n\n".join(
            ["# Comparison", *map(escape, paragraphs), *headline_blocks(answer), markdown(tables)]
        ),
        "html": lambda: comparison_page(paragraphs, answer, tables),
    }
    for name, path in outputs.items():
        write_output(name, path, render[name]())
    judged = any(pair.changes for pair in comparison.points) or any(a.change for a in comparison.capacities)
    if not (comparison.gate or judged):
        raise UsageError(
            "no point is ok in both the baseline and another variant. Use --resume, or another --baseline."
            if comparison.by
            else "no point is ok in both runs. Compare runs with the same load, lengths and varied settings."
        )
    return _STATUS[comparison.gate]
