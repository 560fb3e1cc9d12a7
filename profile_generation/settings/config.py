"""Settings written down, in run.json, a config file or a command line, and read back."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import yaml

from profile_generation.errors import UsageError
from profile_generation.settings.option import flag
from profile_generation.settings.secrets import redact
from profile_generation.settings.settings import (
    OPTIONS,
    Settings,
    known_name,
    make_settings,
    parse_value,
    setting_name,
)
from profile_generation.settings.text import decode_text
from profile_generation.settings.values import scalar
from profile_generation.settings.variants import variant_overrides

CONFIG_FILE = "config.yaml"
#: Settings of one invocation, which a saved config or command line leaves out.
_NOT_REPRODUCED = ("out", "resume", "redo", "dry_run", "gpu_memory", "verbose")
#: How a config that a run has saved begins.
_SAVED = re.compile(r"\s*# profile-generation (\w+ )?--config config\.yaml")
MAX_CONFIG_BYTES = 1 << 20
MAX_DEPTH = 16
#: The most values in a file, counted with aliases expanded.
MAX_VALUES = 200_000
_MERGE_TAG = "tag:yaml.org,2002:merge"


def saved_form(settings: Settings) -> dict[str, Any]:
    """Every setting of the command as JSON values, without secrets."""
    saved = {
        name: redact(name, getattr(settings, name))
        for name, o in OPTIONS.items()
        if settings.command in o.commands
    }
    if "variants" in saved:
        saved["variants"] = {
            title: {key: redact(setting_name(key) or key, value) for key, value in raw.items()}
            for title, raw in settings.variants.items()
        }
    plain: dict[str, Any] = json.loads(json.dumps(saved, default=str))
    return plain


def settings_of(command: str, saved: Mapping[str, Any], given: Collection[str]) -> Settings:
    return make_settings(
        command, {name: saved[name] for name in {*given, "seed"} if saved.get(name) not in (None, [])}
    )


def _reproducing(saved: Mapping[str, Any], given: Collection[str]) -> dict[str, Any]:
    # Where no flag set them, chance settled the seed and the file's content settled how it is sent.
    settled = {"seed", "dataset_name"} if saved.get("dataset") else {"seed"}
    wanted = {*given, *settled}.difference(_NOT_REPRODUCED)
    return {name: value for name, value in saved.items() if name in wanted and value not in (None, [])}


def _program(command: str) -> list[str]:
    return ["profile-generation"] + ([] if command == "sweep" else [command])


class _Dumper(yaml.SafeDumper):
    """Quotes every text, so that none is read back as a number."""


_Dumper.add_representer(
    str,
    lambda dumper, text: dumper.represent_scalar(
        "tag:yaml.org,2002:str", text, "'" if text[:1] in "+-.0123456789" else None
    ),
)


def config_text(settings: Settings) -> str:
    return saved_config_text(settings.command, saved_form(settings), settings.given)


def saved_config_text(command: str, saved: Mapping[str, Any], given: Collection[str]) -> str:
    values = {flag(name)[2:]: value for name, value in _reproducing(saved, given).items()}
    body = yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)
    return f"# {' '.join(_program(command))} --config {CONFIG_FILE}\n{body}"


def command_line(command: str, saved: Mapping[str, Any], given: Collection[str]) -> str:
    """The command that reproduces a saved run. It parses nothing, so it works for any release's run."""
    values = _reproducing(saved, given)
    if "variants" in values:
        return shlex.join([*_program(command), "--config", CONFIG_FILE])
    words = _program(command) + [values.pop(name) for name in ("dataset", "model") if name in values]
    for name, value in values.items():
        words += _flag_words(name, value)
    return shlex.join(map(str, words))


def _flag_words(name: str, value: Any) -> list[str]:
    shape = OPTIONS[name].shape if name in OPTIONS else "one"
    if shape == "switch":
        return [flag(name)] if value else []
    if shape == "repeated":
        if name == "vary":
            value = {key: ",".join(map(_word, v)) if isinstance(v, list) else v for key, v in value.items()}
        if name == "engine_option":
            value = {key: _quoted_if_typed(item) for key, item in value.items()}
        if name in ("vary", "engine_option"):
            value = [f"{key}={_word(item)}" for key, item in value.items()]
        return [
            word
            for item in (value if isinstance(value, list) else [value])
            for word in (flag(name), _word(item))
        ]
    if isinstance(value, list):
        return (
            [flag(name), *map(_word, value)] if shape == "list" else [flag(name), ",".join(map(_word, value))]
        )
    return [flag(name), _word(value)]


def _quoted_if_typed(value: object) -> object:
    """Quote a text that would be read back as another type, such as "1"."""
    typed = isinstance(value, str) and (value.lstrip().startswith(("[", "{")) or scalar(value) != value)
    return f"'{value}'" if typed else value


def _word(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


class _LineError(Exception):
    def __init__(self, node: yaml.Node, message: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {message}")


def read_config(path: str, command: str) -> dict[str, Any]:
    """The raw values by setting name, each already checked so that an error can name its line."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise UsageError(f"--config {path}: {error.strerror}. Name a YAML file.") from None
    if len(data) > MAX_CONFIG_BYTES:
        raise UsageError(f"--config {path} is over the limit of 1 MiB. Is it a config file?")
    try:
        values = _settings(_compose(text := decode_text(data)), command)
        if "dataset" in values and _SAVED.match(text):  # release 0.1.0 saved no mode, and had this one
            values.setdefault("dataset_name", "sharegpt")
        return values
    except _LineError as error:
        raise UsageError(f"{path}, {error}") from None
    except RecursionError:
        raise UsageError(f"{path} is nested beyond the limit of {MAX_DEPTH} levels.") from None
    except yaml.MarkedYAMLError as error:
        # YAML's own message quotes the line, which may hold a key.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(
            f"{path}, line {line}: not valid YAML ({error.problem}). Write 'key: value' lines."
        ) from None
    except yaml.YAMLError:
        raise UsageError(f"{path} holds characters that are not text. Save it as UTF-8 YAML.") from None


def _compose(text: str) -> yaml.Node | None:
    # Editors and web pages leave tabs and no-break spaces where YAML wants spaces.
    lines = [line.replace("\u00a0", " ").rstrip().expandtabs(2) for line in text.rstrip("\x1a").split("\n")]
    node: yaml.Node | None = yaml.compose("\n".join(lines), yaml.SafeLoader)
    return node


def _settings(root: yaml.Node | None, command: str) -> dict[str, Any]:
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise _LineError(root, "expected 'key: value' lines, such as 'concurrency: [1, 16]'.")
    reader = _Reader()
    found: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for key, value in root.value:
        try:
            name = known_name(reader.key(key), command)
            if name in lines:
                raise UsageError(f"'{key.value}' is already set on line {lines[name]}. Keep one of the two.")
            lines[name] = key.start_mark.line + 1
            found[name] = reader.value(value, 0, typed=False)
            if found[name] is not None:
                parsed = parse_value(name, found[name])
                if name == "variants":
                    for raw in parsed.values():
                        variant_overrides(raw, command)
        except UsageError as error:
            raise _LineError(key, str(error)) from None
    return found


@dataclass
class _Reader:
    values_read: int = 0

    def key(self, node: yaml.Node) -> str:
        if not isinstance(node, yaml.ScalarNode):
            raise _LineError(node, "a key must be a plain name.")
        return str(node.value)

    def value(self, node: yaml.Node, depth: int, typed: bool) -> Any:
        """A node as Python values. Only those inside mappings are typed: a setting's parser types the rest."""
        self.values_read += 1
        if depth > MAX_DEPTH or self.values_read > MAX_VALUES:
            raise _LineError(
                node, f"beyond the limit of {MAX_DEPTH} levels and {MAX_VALUES:,} values, aliases included."
            )
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, depth + 1, typed) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return dict(self._entries(node, depth))
        if getattr(node, "style", None):  # quoted
            return node.value
        if node.tag.endswith(":null"):
            return None
        return scalar(node.value) if typed else node.value

    def _entries(self, node: yaml.MappingNode, depth: int) -> Iterator[tuple[str, Any]]:
        seen = set()
        for key, value in sorted(node.value, key=lambda entry: entry[0].tag != _MERGE_TAG):
            read = self.value(value, depth + 1, typed=True)
            if key.tag == _MERGE_TAG and isinstance(read, dict):
                yield from read.items()
                continue
            name = self.key(key)
            if name.replace("-", "_") in seen:
                raise _LineError(key, f"'{name}' is repeated. Keep one of the two.")
            seen.add(name.replace("-", "_"))
            yield name, read
