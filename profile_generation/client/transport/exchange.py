"""What a connection carries, and whom it tells of the outcome."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from profile_generation.client.reply import Reply
from profile_generation.client.transport.upload import Message
from profile_generation.protocol.failures import RequestError

if TYPE_CHECKING:
    from profile_generation.client.transport.connection import Connection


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
    #: If it is also given the connection, it may `send_ahead`.
    freed: Callable[[int, Connection | None], None] | None = None
    is_freed: bool = False

    def free(self, end_ns: int, connection: Connection | None = None) -> None:
        if self.freed and not self.is_freed:
            self.is_freed = True
            self.freed(end_ns, connection)


class Owner(Protocol):
    #: The server did not end the last response that it had answered.
    leaves_open: bool
    #: A connection may carry more than one exchange.
    reuse: bool

    def release(self, connection: Connection, successor: Exchange | None) -> None:
        """The connection's exchange is over. It is closed by now, unless it can take another.

        A `successor` was sent ahead on it, and must now be given to its `send`.
        """

    def conclude(self, exchange: Exchange, error: RequestError | None, end_ns: int) -> None:
        """The exchange's outcome is known."""

    def lost(self, connection: Connection, exchange: Exchange | None) -> None:
        """The server closed the connection while idle, or before any reply to `exchange`."""
