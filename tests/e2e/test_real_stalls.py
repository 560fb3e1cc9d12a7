import pytest

from profile_generation.analysis.explain.gaps import split_gaps
from profile_generation.analysis.explain.stalls import attribute
from tests.support.command import measure
from tests.support.long_prompt import during_long_prompts, long_prompt_in_mid_decode
from tests.support.stalling import STALL_S

pytestmark = pytest.mark.extras


def test_causes_planted_in_a_running_engine_reach_run_json_and_the_terminal(tmp_path):
    grid = ("-c", 3, "-pt", 8, "-ct", 120, "-tr", 1, "-w", 0)
    done = measure(tmp_path, "m", "--backend", "tests.support.stalling:Stalling", *grid, "--verbose")
    assert done.status == 0, done.output
    by_cause = done.points[0]["explanation"]["stalls"]["lost_ms_by_cause"]
    # Lower bounds, since a busy machine only lengthens each. Two sessions feel the prefill and three the pause.
    assert by_cause["prefill"] > 0.75 * 2 * STALL_S * 1e3
    assert by_cause["host"] > 0.75 * 3 * STALL_S * 1e3
    assert by_cause["kv_cache"] > 0.75 * STALL_S * 1e3
    assert by_cause["gpu_throttling"] is None
    assert "inferred from overlap" in done.stdout


def test_transformers_stalls_for_a_long_prompt_and_that_is_named_as_the_cause(tmp_path):
    recording = long_prompt_in_mid_decode(tmp_path)
    assert recording.ok.all()
    gaps = split_gaps(recording)
    during = during_long_prompts(gaps)
    assert gaps.lost_ns[during].sum() > 3 * 5 * gaps.typical_ns
    assert attribute(gaps, None).lost_ns["prefill"][during].sum() > 0.5 * gaps.lost_ns[during].sum()
