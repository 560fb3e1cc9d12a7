"""Engines that show what a load did to them."""

import asyncio
import json
import os
import signal
import time


def _shared(one, other):
    return next((at for at, (a, b) in enumerate(zip(one, other)) if a != b), min(len(one), len(other)))


class Witness:
    """Writes a line to the file `log` for each request, once that has ended."""

    vocab_size = 512

    def __init__(self, model, options):
        self.options = options
        self.active = self.decodes = 0
        self.cache = []

    def encode(self, text):
        time.sleep(0.02)
        return [2 + ord(letter) % 500 for letter in text]

    def decode(self, ids):
        self.decodes += 1
        return ""

    async def stream_infer(self, request):
        prompt, reply = list(request.prompt_ids), []
        request.report(cached_tokens=max((_shared(prompt, old) for old in self.cache), default=0))
        self.cache.append(prompt)
        try:
            if len(prompt) == self.options.get("fail_length") and self.options.pop("fail_length"):
                raise RuntimeError("boom")
            for index in range(request.max_new_tokens):
                await asyncio.sleep(0)
                reply.append(2 + (request.id + index) % 500)
                yield reply[-1:]
        finally:
            self.cache.append(prompt + reply)
            seen = {
                "prompt": prompt,
                "reply": reply,
                "asked": request.max_new_tokens,
                "decodes": self.decodes,
            }
            with open(self.options["log"], "a") as file:
                print(json.dumps(seen), file=file)


class Gated:
    """The request for 9 tokens ends only after ten others have."""

    def __init__(self, model, options):
        self.done = 0

    async def stream_infer(self, request):
        while request.max_new_tokens == 9 and self.done < 10:
            await asyncio.sleep(0.001)
        yield request.max_new_tokens
        self.done += 1


class Limited:
    """Out of memory in every session past `limit`. With `stop_file`, interrupts the run once, at session 9."""

    def __init__(self, model, options):
        self.limit, self.stop_file = options["limit"], options.get("stop_file")

    async def stream_infer(self, request):
        if request.session == 9 and self.stop_file and os.path.exists(self.stop_file):
            os.remove(self.stop_file)
            os.kill(os.getppid(), signal.SIGINT)
            await asyncio.sleep(60)
        if request.session >= self.limit:
            raise MemoryError
        for _ in range(request.max_new_tokens):
            await asyncio.sleep(0.02)  # long beside a busy host's delays, so that all sessions overlap
            yield 1


class CrashesOnce:
    """Its worker dies at session 9, while there is a `crash_file`."""

    def __init__(self, model, options):
        self.crash_file = options["crash_file"]

    async def stream_infer(self, request):
        if request.session == 9 and os.path.exists(self.crash_file):
            os.remove(self.crash_file)
            os._exit(1)
        for _ in range(request.max_new_tokens):
            await asyncio.sleep(0.001)
            yield 1


class StaysDown:
    """Its worker dies in session 9. It then loads no more."""

    def __init__(self, model, options):
        if os.path.exists("down"):
            raise RuntimeError("the GPU has fallen off the bus")

    async def stream_infer(self, request):
        if request.session == 9:
            open("down", "w").close()
            os._exit(1)
        for _ in range(request.max_new_tokens):
            await asyncio.sleep(0.02)
            yield 1


class ColdStart:
    """Its first request of each shape is unlike the others: one chunk holds all its tokens."""

    vocab_size = 512

    def __init__(self, model, options):
        self.warm = set()

    def stream_infer(self, request):
        shape = len(request.prompt_ids), request.max_new_tokens
        yield from [1] * shape[1] if shape in self.warm else [shape[1]]
        self.warm.add(shape)


class Knee:
    """A token takes `step_ms` up to `limit` requests at once, and four times as long above. So does the first."""

    def __init__(self, model, options):
        self.limit, self.step_s, self.active = options["limit"], options["step_ms"] / 1e3, 0

    async def stream_infer(self, request):
        self.active += 1
        try:
            await asyncio.sleep(0)  # lets the requests that end at this moment go
            for _ in range(request.max_new_tokens):
                await asyncio.sleep(self.step_s * (1 if self.active <= self.limit else 4))
                yield 1
        finally:
            self.active -= 1
