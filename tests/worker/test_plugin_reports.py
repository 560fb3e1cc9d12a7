"""What a plug-in reports and raises, in an environment that has nothing but the standard library."""

import re

import numpy as np
import pytest

from profile_generation.worker.info import KEYS
from tests.backends.test_interpreters import bare, interpreters
from tests.support.command import ROOT, measure

MANUAL = (ROOT / "docs/engines.md").read_text()
GRID = ["-c", 2, "-pt", 4, "-ct", 5, "-tr", 1]
COLLIDING = """
import time

class Engine:
    vocab_size = 1000

    def __init__(self, model, options):
        pass

    def info(self):
        return {"warnings": [("my_code", "my message")]}

    def memory(self):
        return {"gc_pause_ms": 777, "client_lag_ms": 777, "running_requests": 2, "my_series": 3}

    def stream_infer(self, request):
        request.report(send_delay_ms=9, buffered=1, tokens_estimated=1, queue_ms=2, my_fact=4)
        for _ in range(request.max_new_tokens):
            time.sleep(0.001)
            yield 1
"""


@pytest.mark.slow
def test_a_plugins_names_are_kept_and_never_taken_for_ours(tmp_path):
    (tmp_path / "own.py").write_text(COLLIDING)
    done = measure(tmp_path, "m", "--backend", "own:Engine", *GRID)
    assert done.status == 0, done.output
    (point,) = done.points
    assert point["client"] is None and point["metrics"]["itl_ms"]["count"] == 8
    assert not point["sources"].get("metrics.itl_ms", "").startswith("estimated")
    assert point["explanation"]["stalls"]["lost_ms_by_cause"]["client_lag"] is None
    assert (point["engine_facts"]["queue_ms"]["max"], point["engine_facts"]["peak_running_requests"]) == (
        2,
        2,
    )
    assert {"code": "my_code", "message": "my message"} in point["warnings"]
    with np.load(next(done.folder.glob("points/*/0/tokens.npz"))) as arrays:
        saved = {name: arrays[name][0] for name in arrays if name.startswith(("fact_", "series_"))}
    assert saved.pop("series_gc_pause_ms", None) != 777
    assert saved == {
        "fact_plugin.send_delay_ms": 9,
        "fact_plugin.buffered": 1,
        "fact_plugin.tokens_estimated": 1,
        "fact_queue_ms": 2,
        "fact_my_fact": 4,
        "series_plugin.gc_pause_ms": 777,
        "series_plugin.client_lag_ms": 777,
        "series_running_requests": 2,
        "series_my_series": 3,
    }


@pytest.mark.extras
@pytest.mark.parametrize("base", interpreters())
def test_the_manuals_engine_signals_bad_input_and_names_a_failure(tmp_path, base):
    python, site_packages = bare(tmp_path, base)
    (source,) = [each for each in re.findall(r"```python\n(.*?)```", MANUAL, re.S) if "StrictEngine" in each]
    (site_packages / "strict.py").write_text(source)
    command = ["m", "--backend", "strict:StrictEngine", "--python", python, *GRID]

    done = measure(tmp_path, *command, "--engine-option", "slots=0", env={"PYTHONPATH": ""})
    assert done.status == 2 and "Traceback" not in done.output and "UsageError" not in done.output
    assert "--engine-option slots must be 1 or more." in " ".join(done.output.split())

    (tmp_path / "second").mkdir()
    done = measure(tmp_path / "second", *command, "--warmup-round", 0, env={"PYTHONPATH": ""})
    (point,) = done.points
    assert (point["status"], point["metrics"]["failures"]) == ("partial", {"QueueFull": 1})


def test_the_manual_lists_every_key_that_is_read_from_info():
    rows = MANUAL.split("### info()")[1].split("###")[0]
    assert set(KEYS) == set(re.findall(r"`(\w+)`", " ".join(re.findall(r"^- (`.*?):", rows, re.M))))
