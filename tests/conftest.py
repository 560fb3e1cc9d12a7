import os
import sys

import pytest
from hypothesis import HealthCheck, settings

from profile_generation.monitor import handle
from tests.support.nvml import Driver

# Seeded, and free of deadlines that a busy machine would miss.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ["OMP_NUM_THREADS"] = "1"
# Tests look for whole sentences, which a stated width would fold.
os.environ.pop("COLUMNS", None)
# Tests start thousands of interpreters, and install packages without compiling them. Many container images
# forbid saving bytecode, and then each start would compile all that it imports again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# The tests are each other's busy neighbours. One that is about `host_busy` takes this away.
os.environ["_PROFILE_GENERATION_WATCH_HOST"] = "0"


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """Eight stand-in GPUs, for the processes that the test starts."""
    driver = Driver.create(tmp_path, count=8)
    for name, value in driver.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(handle, "_owed_levels", {})
    return driver


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if item.get_closest_marker("gpu") is None:
        _fail_skip_in_ci(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_skip_in_ci((yield))


def _fail_skip_in_ci(report):
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI skips only for want of a GPU: {report.longrepr}"
    return report
