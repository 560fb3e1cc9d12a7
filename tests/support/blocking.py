"""An engine whose tokens are made on time, and whose `memory()` blocks the event loop now and then."""

import asyncio
import itertools
import time

BLOCKING = "tests.support.blocking:Blocking"


class Blocking:
    vocab_size = 1000

    def __init__(self, model, options):
        self.block_s, self.every = options.get("block_ms", 0) / 1e3, options.get("every", 1)
        self._calls = itertools.count(1)

    def memory(self):
        if next(self._calls) % self.every == 0:
            time.sleep(self.block_s)
        return {}

    async def stream_infer(self, request):
        due_s = time.monotonic() + 0.04
        for _ in range(request.max_new_tokens):
            await asyncio.sleep(due_s - time.monotonic())
            yield 1
            due_s += 0.01
