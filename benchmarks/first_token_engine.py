"""vLLM with a fault for `first_token.py`: now and then a call blocks the event loop."""

import itertools
import time

from profile_generation.worker.engines.vllm.engine import VllmEngine


class Blocking(VllmEngine):
    _calls = itertools.count(1)

    def memory(self):
        if next(self._calls) % 25 == 0:
            time.sleep(1.1)
        return super().memory()
