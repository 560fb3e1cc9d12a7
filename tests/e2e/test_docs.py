"""Every command, config, snippet and link that the docs show still works."""

import gzip
import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from profile_generation import launch
from profile_generation.analysis.compare.gates import parse_gates
from profile_generation.backends import resolve
from profile_generation.cli.main import MEASURING_COMMANDS, OTHER_COMMANDS, other_parser
from profile_generation.cli.measure import given_on
from profile_generation.errors import UsageError
from profile_generation.protocol.endpoint import endpoint_of
from profile_generation.settings.checks import check_variants
from profile_generation.settings.variants import expand
from profile_generation.sweep.resume import gather_settings
from tests.support.command import ROOT, environment, measure
from tests.support.tiny_model import tiny_model
from tests.support.traffic import sharegpt

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CONFIGS = sorted((ROOT / "configs").glob("*.yaml"))
_COMMAND = re.compile(
    r"^(?:#\s+|\s*(?:- )?(?:run: )?)(?:profile-generation|python -m profile_generation) (.*)", re.M
)


def blocks(page, language=r"\w*"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def commands_in(text):
    return _COMMAND.findall(text.replace("\\\n", " "))


COMMANDS = [line for page in PAGES for block in blocks(page) for line in commands_in(block)]
COMMANDS += [line for config in CONFIGS for line in commands_in(config.read_text())]


def split(line):
    words = shlex.split(line, comments=True)
    return (words[0], words[1:]) if words[0] in MEASURING_COMMANDS + OTHER_COMMANDS else ("sweep", words)


def write_traffic_files():
    """A quarter of an hour of each kind of traffic, under the names that the docs use."""

    def lines(**fields):
        return "".join(json.dumps({"timestamp": 1000 * at_s, **fields}) + "\n" for at_s in range(0, 900, 50))

    body = {"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 8}
    Path("trace.jsonl").write_text(lines(input_length=8, output_length=8))
    Path("log.jsonl").write_text(lines(body=body, tenant="a"))
    Path("log.jsonl.gz").write_bytes(gzip.compress(Path("log.jsonl").read_bytes()))
    Path("batch.jsonl").write_text(json.dumps({"custom_id": "a", "body": body}))
    Path("sessions").mkdir()
    turns = [{"t": at_s, "in": 8, "out": 8, "think_time": 1} for at_s in (0, 5)]
    Path("sessions/one.json").write_text(json.dumps({"block_size": 4, "requests": turns}))


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Checks a command as its dry run would, with stand-ins for the files and programs that it names."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(resolve, "auto_backend", lambda _: ("turbomind", "the docs assume a GPU"))
    monkeypatch.chdir(tmp_path)
    Path("nsys").touch(0o755)
    for engine in ("lmdeploy", "vllm", "sglang"):
        Path(f"{engine}-env/bin").mkdir(parents=True)
        Path(f"{engine}-env/bin/python").symlink_to(sys.executable)
    Path("configs").symlink_to(ROOT / "configs")
    write_traffic_files()
    sharegpt(tmp_path)

    def check(line):
        command, words = split(line)
        if command in OTHER_COMMANDS:
            parse_gates(getattr(other_parser(command).parse(words), "fail_if_worse", []))
            return
        given, config = given_on(command, words)
        if not (Path(config).exists() if config else "model" in given):  # the user's config, or a saved run's
            config, slo = "own.yaml", "slo: e2e.max<=1s" if command == "capacity" else ""
            Path(config).write_text(f"model: MODEL\nbackend: turbomind\n{slo}")
        given = {name: value for name, value in given.items() if name not in ("python", "resume", "redo")}
        settings = gather_settings(command, given | {"dry_run": True}, config)
        check_variants(settings, [each for each, _ in expand(settings)])
        if settings.dataset == "sharegpt.json":
            settings = replace(settings, tokenizer=str(tiny_model()))
        assert launch.preview(replace(settings, gpus=()))  # they would be looked for

    return check


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_passes_the_checks(check, line):
    check(line)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("MODEL -pt 1 2 -ct 3", "pair by position"),
        ("MODEL --ray auto", "Name the backend"),
        ("MODEL --backend transformers --quant-policy 8", "--quant-policy"),
        ("throughput trace.jsonl MODEL --rate 2", "timed trace"),
        ("compare a b --fail-if-worse speed:5%", "speed"),
    ],
)
def test_a_command_that_only_parses_does_not_pass(check, line, words):
    with pytest.raises(UsageError, match=words):
        check(line)


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.name)
def test_a_shipped_config_shows_its_command(config):
    assert any(f"configs/{config.name}" in line for line in commands_in(config.read_text()))


def test_the_config_in_the_manual_reads(tmp_path):
    (tmp_path / "c.yaml").write_text(blocks(ROOT / "docs/sweeps.md", "yaml")[0])
    assert len(expand(gather_settings("sweep", {}, str(tmp_path / "c.yaml")))) == 3


def test_the_reference_server_serves_under_its_documented_name():
    (module,) = re.findall(r"python -m ([\w.]+reference_server)", (ROOT / "docs/accuracy.md").read_text())
    assert module == "profile_generation.runner.reference_server"
    command = [sys.executable, "-m", module, "--child", "--first-token-ms", "1", "--gap-ms", "1"]
    with subprocess.Popen(
        command, env=environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as server:
        endpoint = endpoint_of(server.stdout.readline().decode().strip())
        status, body = endpoint.call(
            "/v1/completions", b'{"model": "oracle", "prompt": [1], "max_tokens": 3}'
        )
    assert (status, json.loads(body)["usage"]["completion_tokens"]) == (200, 3)


@pytest.mark.slow
def test_the_python_snippets_run(tmp_path):
    (snippet,) = blocks(ROOT / "docs/python.md", "python")
    done = subprocess.run(
        [sys.executable, "-c", snippet], cwd=tmp_path, env=environment(), capture_output=True, text=True
    )
    assert "\n8 ok " in done.stdout, done.stderr
    page = ROOT / "docs/engines.md"
    (tmp_path / "my_engine.py").write_text(blocks(page, "python")[0])
    assert measure(tmp_path, *split(commands_in(blocks(page, "sh")[-1])[0])[1]).status == 0


def anchors(page):
    """The names that GitHub gives to a page's headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(folder, link):
    path, _, anchor = link.partition("#")
    return (folder / path).exists() and (not anchor or anchor in anchors(folder / path))


def test_a_link_resolves_only_to_a_file_and_a_heading_that_exist(tmp_path):
    (tmp_path / "a.md").write_text("## The `report` command, again\n```sh\n# comment\n```\n")
    links = ["a.md", "a.md#the-report-command-again", "a.md#comment", "a.md#report", "b.md"]
    assert [resolves(tmp_path, link) for link in links] == [True, True, False, False, False]


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_and_benchmarks_exist(page):
    text = page.read_text()
    links = re.findall(r"\]\((?!https?:)([^)]+)", text.replace("](#", f"]({page.name}#"))
    links += re.findall(r'<img src="([^"]+)', text)
    paths = [f"benchmarks/{name}.py" for name in re.findall(r"\bbenchmarks\.(\w+)", text)]
    paths += re.findall(r"\b(?:benchmarks|configs|profile_generation|scripts|tests)/[\w./-]*\w", text)
    assert [link for link in links if not resolves(page.parent, link)] == []
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_pages_that_the_source_names_exist():
    folders = ("profile_generation", "benchmarks", "configs", "scripts")
    suffixes = (".py", ".c", ".html", ".js", ".sh", ".yaml")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in suffixes]
    named = {
        link for path in files for link in re.findall(r"\bdocs/[\w-]+\.\w+(?:#[\w-]+)?", path.read_text())
    }
    assert "docs/metrics.md" in named
    assert [link for link in named if not resolves(ROOT, link)] == []


def test_the_paths_in_the_architecture_exist():
    paths = re.findall(r"`([\w./-]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text())
    real = [path for path in paths if "toy" not in path and path != ".cache/"]
    assert len(real) > 30
    assert [p for p in real if not ((ROOT / p).exists() or (ROOT / "profile_generation" / p).exists())] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []
