"""Flags for an OpenAI-compatible server."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from profile_generation.settings.grid import MAX_CLIENT_NODES
from profile_generation.settings.option import option
from profile_generation.settings.values import choice, integer, many, pairs, path, scalar, text

_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+)\s*:[ \t]*([^\x00-\x08\x0a-\x1f\x7f]*)", re.ASCII)


def _url(raw: object) -> str:
    from profile_generation.protocol.endpoint import split_url  # late: ssl would slow --help down

    split_url(text(raw))
    return text(raw)


def _metrics_urls(raw: object) -> tuple[str, ...]:
    def one(item: object) -> str:
        _url(text(item).replace("{port}", "1"))
        return text(item)

    return () if raw in ((), []) else many(one, None)(raw)


def _proxy(raw: object) -> str:
    return "none" if str(raw).strip().lower() == "none" else _url(raw)


def _command(raw: object) -> str:
    command = shlex.join(map(str, raw)) if isinstance(raw, list | tuple) else text(raw)
    try:
        shlex.split(command)
    except ValueError:
        raise ValueError("a command whose quotes are closed") from None
    return text(command)


def _header(raw: object) -> str:
    found = _HEADER.fullmatch(text(raw))
    if not found:
        raise ValueError("'NAME: VALUE' on one line")
    if found[1].lower() in ("content-length", "transfer-encoding"):
        raise ValueError("a header other than Content-Length and Transfer-Encoding, which the client sets")
    return f"{found[1]}: {found[2]}"


def _headers(raw: object) -> tuple[str, ...]:
    lines: list[object] = []
    for item in raw if isinstance(raw, list | tuple) else [raw]:
        lines += [f"{name}: {value}" for name, value in item.items()] if isinstance(item, Mapping) else [item]
    return many(_header, None)(lines) if lines else ()


def _extra_body(raw: object) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for item in raw if isinstance(raw, list | tuple) else [raw]:
        try:
            if isinstance(item, str):
                item = json.loads(item) if item.lstrip().startswith("{") else pairs(scalar)(item)
            if not isinstance(item, Mapping):
                raise TypeError
            fields |= json.loads(json.dumps(dict(item), allow_nan=False))
        except (ValueError, TypeError, RecursionError):
            raise ValueError("a JSON object such as '{\"seed\": 1}', or KEY=VALUE") from None
    return fields


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    url: str | None = option(
        None,
        _url,
        "profile this server; the key is OPENAI_API_KEY, or for --api messages ANTHROPIC_API_KEY",
        "URL",
    )
    server_cmd: str | None = option(
        None, _command, "a server to start and stop for each point, with {port} in it", "CMD"
    )
    api: str = option(
        "completions",
        choice("completions", "chat", "responses", "messages"),
        "completions, chat, responses or messages (default: as --url ends, else completions)",
        "API",
    )
    metrics_url: tuple[str, ...] = option(
        (),
        _metrics_urls,
        "the server's Prometheus page, if not beside --url; repeat for each replica",
        "URL",
        shape="repeated",
        affects_results=False,
    )
    header: tuple[str, ...] = option(
        (), _headers, "a request header; repeatable", "'NAME: VALUE'", shape="repeated", affects_results=False
    )
    extra_body: dict[str, Any] = option(
        {},
        _extra_body,
        "more request fields, as JSON or KEY=VALUE; null removes one; repeatable",
        "JSON",
        shape="repeated",
    )
    ca_file: str | None = option(
        None, path, "also trust the certificates in this PEM file", "FILE", affects_results=False
    )
    proxy: str | None = option(
        None, _proxy, "an HTTP proxy, or none (default: HTTP_PROXY, HTTPS_PROXY and NO_PROXY)", "URL"
    )
    client_processes: int = option(1, integer(1, 256), "spread the streams over N client processes", "N")
    client_nodes: int | None = option(
        None, integer(1, MAX_CLIENT_NODES), "with --url and --ray: send the streams from N nodes", "N"
    )
