"""Plug-in engines that show where they run, and beside whom."""

import asyncio
import json
import os
import signal
import time
from pathlib import Path

from tests.support.engines import FAULTS, Faulty, faulty, notes
from tests.support.nvml import GpuEngine


class Located(Faulty):
    """Notes its `places`. With the option `meet`, loading ends only once that many engines have begun to."""

    def __init__(self, model, options):
        self.options = options
        place = {"gpus": os.environ.get("CUDA_VISIBLE_DEVICES"), "node": os.environ.get("TEST_NODE")}
        place |= {"niceness": os.nice(0), "threads": os.environ.get("OMP_NUM_THREADS")}
        others = [each for each in notes(".", "places") if Path(f"/proc/{each['pid']}").exists()]
        self.note("places", {**place, "pid": os.getpid(), "beside": [each["gpus"] for each in others]})
        while len(notes(".", "places")) < options.get("meet", 0):
            time.sleep(0.01)
        super().__init__(model, options)


class LosesItsTask(Located):
    """The second worker, which is the traced one, ends the Ray task that started it."""

    def __init__(self, model, options):
        super().__init__(model, options)
        if len(notes(".", "places")) == 2:
            os.kill(os.getppid(), signal.SIGKILL)


class OnGpu(GpuEngine):
    def __init__(self, model, options):
        super().__init__(model, options)
        Located(model, options)


class Picky(Located):
    def __init__(self, model, options):
        from profile_generation.protocol.failures import InputError

        super().__init__(model, options)
        if not options["valid"]:
            raise InputError("no such model")


class Slots(Located):
    """It fails the requests of every session past `slots`. With 8, it interrupts the run once if there is a `stop` file."""

    def __init__(self, model, options):
        from profile_generation.protocol.failures import InputError

        super().__init__(model, {"notes": ".", **options})
        if type(options["slots"]) is not int:
            raise InputError("no such number")
        if options["slots"] == 8 and os.path.exists("stop"):
            os.remove("stop")
            os.kill(os.getppid(), signal.SIGINT)
            time.sleep(60)

    async def stream_infer(self, request):
        await asyncio.sleep(0.002)
        if request.session >= self.options["slots"]:
            raise RuntimeError("full")
        for _ in range(request.max_new_tokens):
            await asyncio.sleep(0.001)
            yield 1


class PausesItsSearch(Slots):
    """Loaded again after a failed probe, it waits for the file `go`."""

    def __init__(self, model, options):
        super().__init__(model, options)
        if sum(each["options"] == options for each in notes(".", "loads")) > 1:
            self.note("faults", "wait")
            FAULTS["wait"]()


class UsesRay(Located):
    """Like lmdeploy's PyTorch engine, it asks whichever Ray it finds for a GPU."""

    def __init__(self, model, options):
        from tests.support.ray_cluster import assert_only_loopback

        assert_only_loopback()
        import ray

        ray.init(include_dashboard=False, num_cpus=1, object_store_memory=100 * 2**20)
        super().__init__(model, options)
        rank = ray.remote(num_gpus=1)(lambda: os.environ["CUDA_VISIBLE_DEVICES"])
        self.note("ranks", {"gpus": ray.get(rank.remote()), "ray": ray.get_runtime_context().gcs_address})


def placed(name="Located", **options):
    return faulty(f"tests.support.placed_engines:{name}", **options)


def statuses(folder):
    """As saved so far by the sweep that runs in `folder`."""
    path = folder / "run" / "run.json"
    return [point["status"] for point in json.loads(path.read_text())["points"]] if path.exists() else []
