"""`-h` is one screen, and `--help` is complete."""

import re

import pytest

from profile_generation.cli.main import MEASURING_COMMANDS, OTHER_COMMANDS, main, other_parser
from profile_generation.cli.measure import build_parser

COMMANDS = [*MEASURING_COMMANDS, *OTHER_COMMANDS]


def shown(capsys, *words):
    with pytest.raises(SystemExit, match="0"):
        main(words)
    return capsys.readouterr().out


@pytest.mark.parametrize("command", COMMANDS)
def test_the_short_help_is_one_screen_with_room_for_the_prompt(capsys, command):
    lines = shown(capsys, command, "-h").splitlines()
    assert len(lines) < 24 and max(map(len, lines)) <= 80
    assert lines[0].startswith("usage: profile-generation") and "--help" in lines[-1]


@pytest.mark.parametrize("command", COMMANDS)
def test_the_full_help_has_every_flag_within_the_terminal(capsys, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "80")
    parser = other_parser(command) if command in OTHER_COMMANDS else build_parser(command)
    text = shown(capsys, command, "--help")
    assert set(parser._option_string_actions) <= set(re.findall(r"--?[\w-]+", text))
    assert [line for line in text.splitlines() if len(line) > 80] == []


def test_the_first_screen_names_every_command_wherever_the_flag_stands(capsys):
    text = shown(capsys, "-h")
    assert all(command in text for command in COMMANDS)
    assert shown(capsys, "MODEL", "-c", "1", "-h") == text


def test_the_default_command_may_be_named(capsys):
    words = ["toy", "--backend", "simulated", "-c", "2", "--dry-run"]
    assert main(words) == 0
    plain = capsys.readouterr().out
    assert main(["sweep", *words]) == 0
    assert capsys.readouterr().out == plain != ""
