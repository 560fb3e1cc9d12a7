"""What a connection carries."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from profile_generation.client.reply import Reply
from profile_generation.client.transport.upload import Message

#: Sends a request on a connection whose last reply is still to be parsed, and says whether it could.
SendAhead = Callable[[Message, Callable[[], "Exchange"]], bool]


@dataclass(eq=False, slots=True)
class Exchange:
    """One HTTP request and its reply, as a connection carries them."""

    message: Message
    reply: Reply
    #: When it could have gone out, had the client no delay of its own.
    due_ns: int
    #: Called with the time at which it ended, once the reply has all its events and the record any failure.
    ended: Callable[[int], None]
    #: The record's `start_ns` is a scheduled time, which the send does not move.
    scheduled: bool = False
    #: Called with the same time, before `ended` and as early as it is known, for what needs no outcome.
    freed: Callable[[int, SendAhead | None], None] | None = None
    is_freed: bool = False

    def free(self, end_ns: int, send_ahead: SendAhead | None = None) -> None:
        if self.freed and not self.is_freed:
            self.is_freed = True
            self.freed(end_ns, send_ahead)
