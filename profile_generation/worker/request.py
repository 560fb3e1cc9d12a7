"""The request that an engine's `stream_infer` receives. Its attributes are public."""

from __future__ import annotations

import numbers
from dataclasses import dataclass, field


@dataclass
class Request:
    #: Unique within the worker, warm-up included.
    id: int
    #: The slot, from 0. No two requests in flight share one.
    session: int
    prompt_ids: list[int]
    max_new_tokens: int
    top_k: int = 1
    top_p: float = 0.8
    temperature: float = 0.8
    #: False under `--no-stream-output`: the engine may deliver everything at the end.
    stream: bool = True
    _facts: dict[str, float] = field(default_factory=dict, repr=False)

    def report(self, **facts: object) -> None:
        """Keep numbers that the engine knows about this request; anything else is left out.

        Reports read `queue_ms`, `cached_tokens`, `draft_tokens`, `accepted_draft_tokens` and `preemptions`.
        """
        for name, value in facts.items():
            if isinstance(value, numbers.Real):
                self._facts[name] = float(value)
