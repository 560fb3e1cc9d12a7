import os
import shlex
import subprocess
from unittest import mock

from hypothesis import example, given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from profile_generation.report.console import folded, folded_command
from profile_generation.report.layout import lines_of, sparing
from profile_generation.report.table import ABSENT, Table, figure, objective_figure
from profile_generation.report.terminal import print_tables
from profile_generation.store.schema.traffic import Objective

WORDS = st.text("ab 語→=", max_size=150)
WIDTHS = st.integers(80, 130)


@given(
    st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=3), st.integers(1, 3), st.integers(1, 20), WIDTHS
)
def test_any_table_fits_and_keeps_each_figure_whole(names, times, figures, width):
    rows = [
        [name, words, *(f"{1000 + 100 * row + n:,}.5" for n in range(figures))]
        for row, (name, words) in enumerate(each for each in names for _ in range(times))
    ]
    lines = lines_of(Table("", ["point", "what", *["p50\nms"] * figures], rows), width)
    assert max(map(cell_len, lines)) <= width
    cells = " ".join(lines).split()
    assert all(cell in cells for row in rows for cell in row[2:])


@given(WORDS, WIDTHS)
def test_folding_loses_only_spaces(text, width):
    with mock.patch.dict(os.environ, COLUMNS=str(width)):
        shown = folded(text, hang=2)
    assert max(map(cell_len, shown.split("\n"))) <= width and "".join(shown.split()) == "".join(text.split())


@settings(max_examples=40)
@given(st.lists(st.text("ab <'\"/", min_size=1, max_size=120), min_size=2, max_size=6))
def test_a_folded_command_still_runs(words):
    with mock.patch.dict(os.environ, COLUMNS="80"):
        command = folded_command(shlex.join(["printf", r"%s\n", *words]))
    assert max(map(len, command.splitlines())) <= 80
    assert subprocess.check_output(["sh", "-c", command], text=True).splitlines() == words


def test_a_remedys_command_is_set_apart(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    words, command = folded(f"Ray is missing. Run: /{'v' * 50}/python -m pip install 'ray>=2,<3'").split(
        "\n", 1
    )
    assert words == "Ray is missing. Run:" and command.endswith("install \\\n  'ray>=2,<3'")


def test_spare_columns_go_in_their_order_and_only_as_needed():
    table = Table("", ["point", "a", "b", "c"], [["p", *["1" * 30] * 3]])
    assert sparing(table, 120, ["b", "a"]).headers == table.headers
    assert sparing(table, 80, ["b", "a"]).headers == ["point", "a", "c"]


def test_a_later_order_is_taken_only_if_it_alone_fits():
    table = Table("", ["point", "a", "b", "c"], [["p", "1" * 5, "1" * 40, "1" * 40]])
    assert sparing(table, 90, ["a"], ["b"]).headers == ["point", "b", "c"]
    assert sparing(table, 80, ["a"], ["b"]).headers == ["point", "a", "c"]


def test_empty_columns_and_tables_are_left_out(capsys):
    dashes = Table("Energy", ["point", "watts"], [["c1", ABSENT]], ["– watts: no driver."])
    print_tables([dashes, Table("Memory", ["point", "GPU", "host"], [["c1", ABSENT, "26"]])])
    assert capsys.readouterr().out.split() == ["Memory", "point", "host", "─" * 11, "c1", "26"]


@given(st.integers(1, 200_000), st.integers(-600, 600))
@example(10_000, 30)
@example(10_060, -1)
def test_a_figure_never_rounds_to_the_other_side_of_its_limit(limit_hundredths, over_hundredths):
    limit_ms, value_ms = limit_hundredths / 100, max(limit_hundredths + over_hundredths, 1) / 100
    text = objective_figure(
        Objective(metric="tpot_ms", statistic="p90", limit_ms=limit_ms, value_ms=value_ms)
    )
    assert (float(text.replace(",", "")) <= limit_ms) == (value_ms <= limit_ms)
    assert abs(value_ms - limit_ms) < 1 or text == figure(value_ms)
