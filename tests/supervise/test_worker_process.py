"""What a worker inherits."""

import pytest

from profile_generation.settings.settings import make_settings
from profile_generation.supervise.worker_process import engine_environment


@pytest.mark.parametrize(("asked", "known"), [("TRACE", "DEBUG"), ("WARN", "WARNING"), ("INFO", "INFO")])
def test_only_turbomind_gets_a_log_level_that_python_lacks(asked, known):
    """vLLM and SGLang hand the name to `logging`, and would not start."""
    env = engine_environment(make_settings("sweep", {"log_level": asked}))
    assert (env["PROFILE_GENERATION_LOG_LEVEL"], env["TM_LOG_LEVEL"]) == (known, asked)
