"""What a point's synthetic images came to. docs/files.md defines each."""

from __future__ import annotations

from msgspec import Struct, field

from profile_generation.store.schema.latency import Distribution


class Images(Struct, kw_only=True):
    per_request: int
    #: The server's count of each prompt, with its images. Empty where it gave none.
    prompt_tokens: Distribution = field(default_factory=Distribution)
