"""The source and the docs use the declared facts, series and warning codes, and no others."""

import ast
import math
import re

import pytest

from profile_generation.protocol import names
from profile_generation.protocol.names import FACTS, OWN_FACTS, SERIES, WARNINGS, plugin_name
from tests.support.command import ROOT
from tests.support.recordings import recording, request

PACKAGE = ROOT / "profile_generation"
#: The reference server's engines are plug-ins, with a name of their own.
SOURCES = {
    str(path.relative_to(PACKAGE)): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
    if path != PACKAGE / "protocol/names.py" and path.parent != PACKAGE / "diagnostics/reference"
}
PAGES = {path.name: path.read_text() for path in (ROOT / "docs").glob("*.md")}


def texts(*nodes):
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def last_name(node):
    return getattr(node, "attr", None) or getattr(node, "id", "")


def keys_used(node):
    """The name of a dict that this node reads or writes, and the literal keys with which it does."""
    match node:
        case ast.Subscript(value=holder, slice=key):
            return last_name(holder), texts(key)
        case ast.Compare(left=key, ops=[ast.In() | ast.NotIn()], comparators=[holder]):
            return last_name(holder), texts(key)
        case ast.Call(func=ast.Attribute(value=holder, attr="get" | "setdefault" | "update")):
            return last_name(holder), texts(*node.args[:1]) + [each.arg for each in node.keywords if each.arg]
    return "", []


def undeclared_numbers(tree, in_child):
    """`in_child`: the file writes recordings, so any dict that has one declared key must have only such."""
    found = set()
    for node in ast.walk(tree):
        holder, keys = keys_used(node)
        found |= set(keys) - set({"facts": FACTS, "series": SERIES}.get(holder.lstrip("_"), keys))
        match node:
            case ast.Call(func=ast.Attribute(attr="report")) if in_child:
                found |= {each.arg for each in node.keywords if each.arg} - set(names.ENGINE_FACTS)
            case ast.Call(func=ast.Attribute(attr="note"), args=[name, _, _]):
                found |= set(texts(name)) - set(SERIES)
            case ast.Dict() if in_child and set(texts(*node.keys)) & {*FACTS, *SERIES}:
                found |= set(texts(*node.keys)) - {*FACTS, *SERIES}
            case ast.FunctionDef() if in_child and re.search(r"(^|_)(memory|gauges)$", node.name):
                used = [keys_used(each) for each in ast.walk(node)]
                keys = [key for holder, keys in used if holder == "found" for key in keys]
                keys += [
                    key for each in ast.walk(node) if isinstance(each, ast.Dict) for key in texts(*each.keys)
                ]
                found |= set(keys) - set(names.ENGINE_SERIES)
    return found


def codes_used(tree):
    """Those of a `Notice`, of a (code, message) pair and of a comparison with a code."""
    constants = {
        last_name(node.targets[0]): node.value for node in ast.walk(tree) if isinstance(node, ast.Assign)
    }
    found = []
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Name(id="Notice"), args=[code, _]):
                found += texts(code)
            case ast.Call(func=ast.Attribute(value=holder, attr="append"), args=[ast.Tuple(elts=[code, _])]):
                found += texts(code) if "warnings" in last_name(holder) else []
            case ast.Return(value=ast.AST() as value):
                lists = [each.elts for each in ast.walk(value) if isinstance(each, ast.List)]
                lists += [[each.elt] for each in ast.walk(value) if isinstance(each, ast.ListComp)]
                pairs = [each.elts for items in lists for each in items if isinstance(each, ast.Tuple)]
                found += [code for pair in pairs if is_warning(pair) for code in texts(pair[0])]
            case ast.Compare(left=left, comparators=[right]) if last_name(left) == "code":
                right = constants.get(last_name(right), right) if last_name(right) else right
                found += texts(right, *getattr(right, "elts", []))
    return set(found)


def is_warning(pair):
    return len(pair) == 2 and (last_name(pair[1]) == "message" or isinstance(pair[1], ast.JoinedStr))


def test_the_source_uses_only_declared_names():
    found = {
        path: undeclared_numbers(tree, path.startswith(("worker/", "client/")))
        | {code for code in codes_used(tree) if re.fullmatch(r"[a-z_]+", code)} - set(WARNINGS)
        for path, tree in SOURCES.items()
    }
    assert {path: wrong for path, wrong in found.items() if wrong} == {}


def test_every_declared_name_is_used():
    nodes = [node for tree in SOURCES.values() for node in ast.walk(tree)]
    used = {*texts(*nodes), *(node.arg for node in nodes if isinstance(node, ast.keyword))}
    assert {*FACTS, *SERIES, *WARNINGS} - used == set()


@pytest.mark.parametrize(
    "line",
    [
        "record.facts['typo'] = 1",
        "facts.update(events=1, typo=2)",
        "'typo' in recording.facts",
        "recording.series.get('typo')",
        "request.report(typo=1)",
        "recorder.note('typo', now_ns, 1)",
        "told = {'cached_tokens': 1, 'typo': 2}",
        "def memory(self): return {'typo': 1}",
        "def current_memory(): found['typo'] = 1",
        "Notice('typo', message)",
        "self.warnings.append(('typo', text))",
        "def check(): return [('typo', message)]",
        "notice.code == 'typo'",
        "wanted = ('typo',); notice.code in wanted",
    ],
)
def test_the_scan_finds_a_misspelt_name(line):
    tree = ast.parse(line)
    assert undeclared_numbers(tree, in_child=True) | codes_used(tree) == {"typo"}


def test_reading_an_undeclared_name_fails_at_once():
    recorded = recording(request(0, [1]))
    assert math.isnan(recorded.fact("queue_ms")[0]) and not len(recorded.readings("gc_pause_ms")[1])
    for read, name in ((recorded.fact, "queue_s"), (recorded.readings, "queue_ms")):
        with pytest.raises(KeyError, match=f"'{name}' is not declared"):
            read(name)


def test_no_two_names_of_a_plugin_are_recorded_as_one():
    given = [*FACTS, "mine", "plugin.mine", "plugin.buffered", "plugin.plugin.buffered"]
    recorded = {plugin_name(name, OWN_FACTS) for name in given}
    assert len(recorded) == len(given) and not recorded & set(OWN_FACTS)
    assert recorded > {"mine", *names.ENGINE_FACTS}


def table_rows(text, heading):
    """The rows of each table whose first column has this heading."""
    tables = re.findall(rf"^\| (?:{heading}) \|.*\n\|[-| ]+\n((?:\|.*\n)+)", text, re.M | re.I)
    return [row for table in tables for row in table.splitlines()]


@pytest.mark.parametrize(
    ("page", "heading", "declared"),
    [
        ("engines.md", "fact", names.ENGINE_FACTS),
        ("engines.md", "series", names.ENGINE_SERIES),
        ("files.md", "fact", names.OWN_FACTS),
        ("files.md", "series", names.OWN_SERIES),
    ],
)
def test_the_docs_tables_are_the_declarations(page, heading, declared):
    def valid(each):
        if each.high < math.inf:
            return f"{each.low:g} to {each.high:g}"
        return f"from {each.low:g}" if each.low > -math.inf else "any"

    rows = [f"| `{name}` | {each.unit} | {valid(each)} | {each.meaning} |" for name, each in declared.items()]
    assert table_rows(PAGES[page], heading) == rows


def test_the_docs_name_no_undeclared_warning():
    text = "\n".join(PAGES.values())
    cells = [row.split("|")[1] for row in table_rows(text, "warning|code")]
    listed = {*re.findall(r"`(\w+)`", " ".join(cells)), *re.findall(r"\bwarning\s+`(\w+)`", text)}
    assert listed <= set(WARNINGS)
