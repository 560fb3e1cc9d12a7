"""Settings and texts without their secrets."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Mapping
from typing import Any, TypeVar, cast
from urllib.parse import quote, unquote

from msgspec import Struct
from msgspec.structs import replace

from profile_generation.protocol.apis import KEY_HEADERS
from profile_generation.protocol.scrubbing import REDACTED, Named, Secret, plain, without
from profile_generation.settings.settings import SENSITIVE, Settings
from profile_generation.settings.values import key_name

T = TypeVar("T")
_SECRET_NAME = re.compile(
    r"(^|_)(api_?keys?|key|token|secret|pass(word|wd|phrase)|auth(orization)?|credentials?|cookie|bearer)$"
    r"|(^|_)secret_"
)
#: `eos_token` and `kv_bytes_per_token` speak of the model's tokens.
_MODEL_TOKEN = re.compile(r"(^|_)(bos|eos|pad|unk|sep|mask|stop|start|end|first|per|special|image)_token$")
_URL = re.compile(r"[a-z][a-z0-9+.-]*://\S+", re.IGNORECASE)
_JSON_MEMBER = re.compile(r'("([\w-]+)"\s*:\s*")([^"]+)')
#: Values too common to search a text for: they would be found in every status, address and count.
_COMMON = re.compile(r"[\d.]{1,7}|.{1,2}|true|false|yes|off|none|null", re.IGNORECASE)
#: What a server may quote alone: the key of `Bearer KEY`, or one cookie of several.
_PART = re.compile(r"[\w.~+/-]{8,}(?=[\s;,]|=*$)|(?i:(?<=^bearer )|(?<=^basic )|(?<=^token ))\S+", re.ASCII)


def redact(name: str, value: Any) -> Any:
    """A setting's value as it may be saved: of the same shape, so that it still parses."""
    return _Redactor().setting(name, value)


def scrub(value: T, settings: Settings) -> T:
    """A text, or any nesting of lists, dicts and structs that holds texts, without secrets and control characters."""
    secrets = secrets_of(settings)

    def clean(part: Any) -> Any:
        if isinstance(part, str):
            return without(part, secrets)
        if isinstance(part, Struct):
            return replace(part, **{name: clean(getattr(part, name)) for name in part.__struct_fields__})
        if isinstance(part, dict):
            return {clean(key): clean(item) for key, item in part.items()}
        return [clean(item) for item in part] if isinstance(part, list | tuple) else part

    return cast(T, clean(value))


def secrets_of(settings: Settings) -> tuple[Secret, ...]:
    redactor = _Redactor()
    for name in SENSITIVE:
        redactor.setting(name, getattr(settings, name))
    for name, value in os.environ.items():
        if name.lower() in ("http_proxy", "https_proxy", "all_proxy"):
            redactor.setting("proxy", value)
    # An engine or server inherits the environment, and may print its part of it.
    inherited = [value for name, value in os.environ.items() if _is_secret_name(name) and len(value) >= 8]
    found = {*redactor.found, *inherited, *(os.environ.get(name, "") for name in KEY_HEADERS)}
    spelled = {spelling for secret in found for spelling in _spellings(secret.strip())}
    # A gateway's header may repeat the model's name, which every file holds.
    return (*spelled - {"", REDACTED, settings.model or ""}, *redactor.named)


def _spellings(secret: str) -> set[str]:
    """The forms in which a secret may come back: in JSON, a URL or a repr, or in a message put on one line."""
    in_json, in_url = json.dumps(secret)[1:-1], quote(secret, "", errors="replace")
    return {
        plain(secret),
        in_json,
        in_json.replace("/", r"\/"),
        in_url,
        repr(secret)[1:-1],
        " ".join(secret.split()),
    }


def _is_secret_name(name: object) -> bool:
    words = key_name(re.sub(r"(?<=[a-z])(?=[A-Z])|\.", "_", str(name)))
    return bool(_SECRET_NAME.search(words)) and not _MODEL_TOKEN.search(words)


class _Redactor:
    """Takes the secrets out of settings, and remembers what it took."""

    def __init__(self) -> None:
        self.found: list[str] = []
        self.named: list[Named] = []

    def setting(self, name: str, value: Any) -> Any:
        if value is None or name not in SENSITIVE:
            return value
        if name == "header":
            return self._headers(value)
        if isinstance(value, list | tuple):
            return type(value)(self.setting(name, item) for item in value)
        if isinstance(value, Mapping):
            if name == "variants":
                return {label: self.setting("vary", changes) for label, changes in value.items()}
            return {key: self._member(key, item, name == "vary") for key, item in value.items()}
        if not isinstance(value, str):
            return value
        if name in ("url", "metrics_url", "proxy", "ray"):
            return self._url(value)
        return self._command(value) if name in ("server_cmd", "worker_prefix") else self._word(value)

    def _member(self, key: object, value: Any, is_setting: bool) -> Any:
        # An axis that is just called `key` stands for any name.
        if _is_secret_name(key) and not (is_setting and key == "key"):
            return self._hide(value)
        known = is_setting and key_name(key) in SENSITIVE
        return self.setting(key_name(key) if known else "extra_body", value)

    def _hide(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: self._hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(self._hide, value))
        if value is None or isinstance(value, bool) or not str(value).strip():
            return value
        self.found.append(str(value))
        if re.search(r"[\s;,=]", str(value)):
            self.found += _PART.findall(str(value))
        return REDACTED

    def _hide_named(self, name: str, value: str) -> Any:
        """Hide a header's or a query's value. None is saved, though it need not be a secret."""
        if _COMMON.fullmatch(value) and (len(value) < 3 or not _is_secret_name(name)):
            self.named.append(Named(name, value))
            return REDACTED
        return self._hide(value)

    def _headers(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: self._hide_named(str(name), str(item)) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(self._headers, value))
        name, colon, content = str(value).partition(":")
        return f"{name}: {self._hide_named(name, content.strip())}" if colon else self._hide(value)

    def _url(self, url: str) -> str:
        def hidden(match: re.Match[str]) -> str:
            self.found += [unquote(match[2]), unquote(match[2].partition(":")[2]), match[2].partition(":")[2]]
            return f"{match[1]}{self._hide(match[2])}"

        def hidden_in_query(match: re.Match[str]) -> str:
            if match[2] and _COMMON.fullmatch(match[3]):
                return f"{match[1]}{self._hide_named(match[2], match[3])}"
            self.found.append(unquote(match[3]))
            return f"{match[1]}{self._hide(match[3])}"

        address, mark, query = url.partition("?")
        address = re.sub(r"^((?:[^/]*://)?)([^/]+)(?=@)", hidden, address)
        if not query:
            return address
        return address + mark + re.sub(r"((?:^|&)(?:([^&=]*)=)?)([^&]*)", hidden_in_query, query)

    def _word(self, word: str) -> str:
        """Redact `NAME=VALUE`, or any text with URLs or JSON in it."""
        name, equals, value = word.partition("=")
        if equals and re.fullmatch(r"[\w.-]+", name):
            return f"{name}={self._hide(value) if _is_secret_name(name) else self._word(value)}"
        word = _JSON_MEMBER.sub(lambda m: m[1] + self._hide(m[3]) if _is_secret_name(m[2]) else m[0], word)
        return _URL.sub(lambda match: self._url(match[0]), word)

    def _command(self, command: str) -> str:
        try:
            words = shlex.split(command)
        except ValueError:
            words = command.split()
        kept: list[str] = []
        after_secret_flag = False
        for word in words:
            if word.startswith("--") or re.fullmatch(r"-[a-z]{1,3}", word):
                after_secret_flag = "=" not in word and _is_secret_name(word)
                kept.append(self._word(word))
            elif after_secret_flag:
                kept.append(self._hide(word))
            elif re.match(r"[^{\[].*\s", word):  # a command within the command, as after `sh -c`
                kept.append(self._command(word))
            else:
                kept.append(self._word(word))
        return command if kept == words else shlex.join(kept)
