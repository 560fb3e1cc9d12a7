"""Keeps secrets out of text that is saved or shown."""

from __future__ import annotations

import re
from collections.abc import Iterable

#: Stands for a secret. It needs no quoting in a URL, a command line or YAML.
REDACTED = "REDACTED"
#: A shorter value is replaced only as a whole word, and one of a character or two would mangle any text.
_SHORTEST, _SHORTEST_WITHIN_A_WORD = 3, 8


def without(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_WITHIN_A_WORD:
            text = text.replace(secret, REDACTED)
        elif len(secret) >= _SHORTEST:
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", REDACTED, text)
    return text
