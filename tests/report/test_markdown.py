from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from profile_generation.report.markdown import markdown
from profile_generation.report.table import Table, label, numeric_columns
from profile_generation.store.schema.run import Point

_PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
_TEXT = st.text(st.sampled_from("ab1 \n|\\*_`[]()<>&;#!-+.=~:é"), min_size=1, max_size=12).filter(str.strip)


@given(_TEXT, _TEXT, _TEXT, _TEXT)
def test_any_text_renders_as_itself(title, header, cell, note):
    tokens = _PARSER.parse(markdown([Table(title, [header, "n"], [[cell, "1"]], [note])]))
    inline = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inline for child in children} == {"text"}
    shown = ["".join(child.content for child in children) for children in inline]
    assert shown == [" ".join(text.split()) for text in (title, header, "n", cell, "1", note)]


def test_figures_align_right_and_names_left():
    rows = [["c1 128→128", "128→128", "1,024", "~3.5*", "14.0 GiB"], ["c2 1→1", "1→1", "–", "", "2 ± 1"]]
    assert numeric_columns(Table("", list("abcde"), rows)) == [False, False, True, True, True]


def test_marked_figures_are_numbers_and_paths_are_not():
    table = Table("", [""] * 4, [["c1", "†513 MiB", "./model", "~1.5"]])
    assert numeric_columns(table) == [False, True, False, True]


def test_a_varied_interpreter_is_named_by_its_environment():
    assert label(Point(id="0", varied={"python": "venvs/old/bin/python", "tp": 2})) == "python=venvs/old tp=2"
