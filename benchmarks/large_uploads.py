"""What large requests cost the client: memory in each process, and the stamps of other streams.

python -m benchmarks.large_uploads [memory] [stamps] [--requests 5000]

The uploads go to a server that throws them away. The stamps are held to the reference server's own.
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import httptools
import numpy as np
import psutil

from benchmarks.usage import peak_memory_bytes
from profile_generation.client.dialect import Dialect
from profile_generation.client.reply import Reply
from profile_generation.client.transport import connection, upload
from profile_generation.client.transport.clock import Clock
from profile_generation.client.transport.dial import find_address
from profile_generation.client.transport.loop import Loop
from profile_generation.client.transport.pool import Pool
from profile_generation.diagnostics.reference import replies
from profile_generation.diagnostics.reference.truth import reference
from profile_generation.protocol.endpoint import endpoint_of
from profile_generation.protocol.messages import Result
from profile_generation.protocol.plan import Image, Prompt
from profile_generation.protocol.recorder import RequestRecord
from profile_generation.report.table import Table, figure
from profile_generation.report.terminal import print_tables
from profile_generation.store.recording import from_result
from profile_generation.system.limits import raise_file_limit

#: Three of these make a request of just over 1 MB.
SIDE, IMAGES = 1024, 3
STREAMS, TOKENS, GAP_MS = 16, 400, 10
UPLOADS_AT_ONCE, IMAGES_AN_UPLOAD = 32, 12
REPLY = b"".join(
    b"data: %s\n\n" % json.dumps(each).encode()
    for each in (
        {"model": replies.MODEL, "choices": [{"delta": {"content": "a"}}]},
        {
            "choices": [{"delta": {"content": "a"}, "finish_reason": "length"}],
            "usage": {"completion_tokens": 2},
        },
    )
)


class Sink(asyncio.Protocol):
    """Answers every POST with two tokens."""

    def connection_made(self, transport):
        self.transport, self.parser = transport, httptools.HttpRequestParser(self)

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_message_complete(self):
        status, body = (200, REPLY) if self.parser.get_method() == b"POST" else (404, b"")
        head = b"HTTP/1.1 %d -\r\nContent-Type: text/event-stream\r\nContent-Length: %d\r\n\r\n"
        self.transport.write(head % (status, len(body)) + body)


def serve(listener):
    async def forever():
        server = await asyncio.get_running_loop().create_server(Sink, sock=listener, backlog=8192)
        await server.serve_forever()

    asyncio.run(forever())


@contextlib.contextmanager
def sink():
    with socket.create_server(("127.0.0.1", 0), backlog=8192) as listener:
        process = multiprocessing.Process(target=serve, args=(listener,), daemon=True)
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()


def peak_memory_mb(command):
    """Run a command. Returns its own peak and its largest child's, as the kernel records them."""
    peaks_bytes = {}
    with psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as parent:
        while parent.poll() is None:
            with contextlib.suppress(psutil.Error, OSError, IndexError):
                for each in (parent, *parent.children(recursive=True)):
                    peaks_bytes[each.pid] = peak_memory_bytes(each.pid)
            time.sleep(0.1)
    return peaks_bytes.pop(parent.pid) / 1e6, max(peaks_bytes.values()) / 1e6


def memory_row(url, requests, concurrency):
    """The whole command. A process's peak is the kernel's own record of it."""
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-m",
            "profile_generation",
            replies.MODEL,
            "--url",
            url,
            "--out",
            f"{folder}/run",
        ]
        command += ["-c", concurrency, "-n", requests, "-w", 0, "-pt", 32, "-ct", 2]
        command += ["--image-size", f"{SIDE}x{SIDE}", "--images", IMAGES, "--csv", f"{folder}/copy.csv"]
        parent_mb, others_mb = peak_memory_mb(command)
        (point,) = json.loads(Path(folder, "run", "run.json").read_text())["points"]
    size_bytes, done = point["client"]["upload_bytes"]["mean"], point["metrics"]["requests_ok"]
    share = max(parent_mb, others_mb) * 1e6 / (size_bytes * done)
    return [
        f"{concurrency:,}",
        f"{done:,}",
        *map(figure, (size_bytes / 1e6, parent_mb, others_mb)),
        f"{share:.1%}",
    ]


def token_times_ns(recording):
    """Each token's time, with the requests in the order of their prompt lengths, which differ."""
    lengths = np.repeat(recording.request_prompt_tokens, recording.request_chunks)
    order = np.argsort(lengths, kind="stable")
    return np.repeat(recording.chunk_ns[order], recording.chunk_tokens[order])


def stamp_row(name, sink_url, message):
    """Streams from the reference server, on the loop that also sends `message` over and over."""
    loop, sent, streamed = Loop(Clock()), [], []

    def send_upload(_=None):
        sent.append(record := RequestRecord(0, 0, 1, 2))
        uploads.submit(connection.Exchange(message, Reply(record), time.monotonic_ns(), send_upload))

    with reference(replies.Schedule(gap_ms=GAP_MS)) as server:
        ours, theirs = endpoint_of(server.url), endpoint_of(sink_url)
        streams, uploads = (Pool(loop, each, find_address(each, 10)) for each in (ours, theirs))
        streams.prepare(STREAMS)
        uploads.prepare(UPLOADS_AT_ONCE)
        records = [RequestRecord(number, 0, number + 1, TOKENS) for number in range(STREAMS)]
        began_s = time.monotonic()
        for record in records:
            request = Dialect(ours, replies.MODEL, "completions").message(
                Prompt([9] * record.prompt_tokens), TOKENS, True
            )
            streams.submit(connection.Exchange(request, Reply(record), time.monotonic_ns(), streamed.append))
        for _ in range(UPLOADS_AT_ONCE if message else 0):
            send_upload()
        loop.run(lambda: len(streamed) == STREAMS)
        rate = sum(each.facts.get("upload_bytes", 0) for each in sent) / 1e6 / (time.monotonic() - began_s)
        streams.abandon()
        uploads.abandon()
        loop.close()
        measured = from_result(Result(records[0].start_ns, records, {}))
        errors_ms = (token_times_ns(measured) - token_times_ns(server.truth(STREAMS))) / 1e6
    merged = 1 - len(measured.chunk_ns) / (STREAMS * TOKENS)
    return [name, figure(rate), *map(figure, np.percentile(errors_ms, [50, 99, 100])), f"{merged:.2%}"]


def stamp_rows(url):
    images = tuple(Image(SIDE, SIDE, 0, serial) for serial in range(IMAGES_AN_UPLOAD))
    message = Dialect(endpoint_of(url), replies.MODEL, "chat").message(
        Prompt(text="a", images=images), 2, True
    )
    rows = [stamp_row("none", url, None), stamp_row("in slices, as we do", url, message)]
    whole = b"".join(upload.slices(message))
    with mock.patch.object(upload, "SLICE_BYTES", len(whole)):
        return [*rows, stamp_row("each in one write", url, whole)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["memory", "stamps"], help="memory, stamps or both")
    parser.add_argument("--requests", type=int, default=5000)
    arguments = parser.parse_args()
    raise_file_limit()
    with sink() as url:
        if "memory" in arguments.parts:
            rows = [memory_row(url, arguments.requests, each) for each in (64, arguments.requests)]
            headers = [
                "at once",
                "requests",
                "MB each",
                "parent\npeak MB",
                "largest child\npeak MB",
                "of all\nsent",
            ]
            print_tables([Table("Memory", headers, rows)])
        if "stamps" in arguments.parts:
            headers = ["uploads", "MB/s", "error ms\np50", "error ms\np99", "error ms\nmax", "merged\nchunks"]
            title = (
                f"{STREAMS} streams at {GAP_MS} ms a token, beside {UPLOADS_AT_ONCE} uploads (simulated load)"
            )
            print_tables([Table(title, headers, stamp_rows(url))])


if __name__ == "__main__":
    main()
