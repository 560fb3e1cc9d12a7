"""A plug-in engine for three sessions that really stalls: for a prefill, a collection and a preemption."""

import asyncio
import gc
import time

STALL_S = 0.6
STEP_S = 0.01


def _slow_collection(phase, _):
    if phase == "stop":
        time.sleep(STALL_S)


class Stalling:
    """The third session's prompt is read, on the loop that all share, once the others have ten tokens."""

    vocab_size = 1000

    def __init__(self, model, options):
        self.under_way = asyncio.Event()

    def info(self):
        return {"name": "stalling", "simulated": True, "gpu_uuids": []}

    async def stream_infer(self, request):
        if request.session == 2:
            arrived_s = time.monotonic()
            await self.under_way.wait()
            request.report(queue_ms=(time.monotonic() - arrived_s) * 1e3)
            time.sleep(STALL_S)
        for token in range(request.max_new_tokens):
            yield 1
            await asyncio.sleep(STEP_S)
            if (request.session, token) == (0, 10):
                self.under_way.set()
            elif (request.session, token) == (0, 50):
                gc.callbacks.insert(0, _slow_collection)
                gc.collect()
                gc.callbacks.remove(_slow_collection)
            elif (request.session, token) == (1, 100):
                request.report(preemptions=1)
                await asyncio.sleep(STALL_S)
