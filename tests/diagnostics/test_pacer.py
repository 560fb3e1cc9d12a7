"""The reference server's pacer, on a clock that the test moves, with clients that are slow or gone."""

import ssl

import pytest

from profile_generation.diagnostics.reference import pacer
from profile_generation.diagnostics.reference.pacer import Pacer, Stream

MS = 1_000_000
SCRIPT = [(10 * MS, b"one "), (20 * MS, b"two "), (30 * MS, b"three")]


class Client:
    """Its socket takes `bytes_a_ms`. From `gone_ms` on, its socket or its TLS raises `error`."""

    now_ns = MS

    def __init__(self, tls, bytes_a_ms=100, gone_ms=1000, error=BrokenPipeError):
        self.bytes_a_ms, self.gone_ns, self.error = bytes_a_ms, gone_ms * MS, error
        self.received, self.chunk_ms, self.full_at_ns = b"", None, 0
        self.stream = Stream(self.send, self.encrypt if tls else None, self.ended)

    def encrypt(self, plain):
        if self.now_ns >= self.gone_ns and self.error is ssl.SSLError:
            raise self.error
        return b"<" + plain + b">"

    def send(self, data):
        if self.now_ns >= self.gone_ns:
            raise self.error
        if self.full_at_ns == self.now_ns:
            raise BlockingIOError
        self.full_at_ns = self.now_ns
        self.received += data[: self.bytes_a_ms]
        return min(len(data), self.bytes_a_ms)

    def ended(self, chunk_ns):
        assert self.chunk_ms is None
        self.chunk_ms = [each // MS - 1 for each in chunk_ns]


@pytest.fixture
def serve(monkeypatch):
    def to_the_end(*clients):
        paced = Pacer()
        for each in clients:
            paced.add(each.stream, b"h:", SCRIPT, MS)
        while (wait_s := paced.wait_s()) is not None:
            Client.now_ns += max(round(wait_s * 1e9), 0)
            paced.send_due()

    monkeypatch.setattr(Client, "now_ns", MS)
    monkeypatch.setattr(pacer, "monotonic_ns", lambda: Client.now_ns)
    return to_the_end


@pytest.mark.parametrize("tls", [False, True])
def test_a_slow_client_gets_every_byte_once_and_holds_up_no_other(serve, tls):
    clients = [Client(tls, bytes_a_ms) for bytes_a_ms in (1, 4, 100)]
    serve(*clients)
    for each in clients:
        assert each.received == (b"<h:><one ><two ><three>" if tls else b"h:one two three")
        assert each.chunk_ms == [10, 20, 30]


@pytest.mark.parametrize("gone_ms", [0, 5, 25])
@pytest.mark.parametrize(("tls", "error"), [(False, BrokenPipeError), (True, OSError), (True, ssl.SSLError)])
def test_a_client_that_is_gone_enters_no_truth_and_stops_no_other(serve, tls, error, gone_ms):
    gone, other = Client(tls, gone_ms=gone_ms, error=error), Client(tls)
    serve(gone, other)
    assert (gone.chunk_ms, other.chunk_ms) == (None, [10, 20, 30])
