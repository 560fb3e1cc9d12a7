"""Flags for an OpenAI-compatible server."""

from __future__ import annotations

from dataclasses import dataclass

from profile_generation.settings.option import option
from profile_generation.settings.values import choice, integer, many, text


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    url: str | None = option(None, text, "profile the server at this address", "URL")
    server_cmd: str | None = option(
        None, text, "a server to start and stop for each point, with {port} in it", "CMD"
    )
    api: str = option("completions", choice("completions", "chat"), "completions or chat", "API")
    header: tuple[str, ...] = option(
        (),
        many(text, None),
        "a request header; repeatable",
        "'NAME: VALUE'",
        shape="repeated",
        affects_results=False,
    )
    client_processes: int = option(1, integer(1, 256), "spread the streams over N client processes", "N")
