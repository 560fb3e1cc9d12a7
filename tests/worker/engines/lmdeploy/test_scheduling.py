"""The sizes that we choose leave lmdeploy scheduling as its own server does, or the settings say so."""

import pytest

from profile_generation.supervise.worker_process import WorkerFailed
from profile_generation.worker.engines.options import AT_LEAST
from tests.support.lmdeploy_envs import each_release, since
from tests.support.tiny_model import CONTEXT
from tests.worker.engines.lmdeploy.test_releases import run, turn, values, worker

pytestmark = pytest.mark.extras


def sized(tmp_path, version, backend, sessions, context_tokens, **options):
    options[AT_LEAST] = {"max_batch_size": sessions, "session_len": context_tokens}
    return worker(tmp_path, version, backend, max_batch_size=None, session_len=None, **options)


def prompts_in_a_step(settings, prompt_tokens):
    """How many waiting prompts the stand-in's scheduler prefills whole in one step."""
    import torch

    from tests.support.lmdeploy_cpu.turbomind_stand_in import _Job, _Model

    model = _Model(0, lambda name, *others: settings[name], (0, 18))
    model.jobs = [_Job(torch.ones(prompt_tokens), 1, model.session_len, None) for _ in range(16)]
    return sum(not job.unread for job in model._schedule())


@pytest.mark.parametrize("version", each_release())
def test_turbomind_prefills_as_many_prompts_in_a_step_as_its_server(tmp_path, version):
    needed_tokens = 2048 + 128 + 66
    with sized(tmp_path, version, "turbomind", 4, needed_tokens) as session:
        settings = session.start().settings
        records, _ = run(session, *(turn(n, 4, 2048) for n in range(6)))
    assert all(record.tokens >= 4 for record in records)
    assert settings["max_batch_size"] == 128
    assert bool(settings["unlike_own_server"]) == (not since(version, "0.5.0"))
    settings.setdefault("max_prefill_token_num", 8192)
    assert prompts_in_a_step(settings, 2048) == 4
    assert prompts_in_a_step(settings | {"session_len": needed_tokens}, 2048) == 1


def test_the_pytorch_engine_takes_its_servers_sizes_overrides_a_setting_and_caches(tmp_path):
    with sized(tmp_path, "0.18.0", "pytorch", 4, 400, enable_prefix_caching=True, dp=2) as session:
        ready = session.start()
        cached = [run(session, turn(0, 2, 300))[0][0].facts["cached_tokens"] for _ in range(2)]
    assert (ready.settings["max_batch_size"], ready.settings["session_len"]) == (128, CONTEXT)
    assert ready.settings["unlike_own_server"] == []
    ((code, message),) = ready.warnings
    assert code == "setting_changed" and "dp from 2 to 1" in message
    assert cached == [0, 256]


def test_a_run_that_needs_more_gets_it_and_says_so(tmp_path):
    with sized(tmp_path, "0.18.0", "turbomind", 200, 3 * CONTEXT) as session:
        assert session.start().settings["unlike_own_server"] == [
            "max_batch_size 200 (server: 128)",
            f"session_len {3 * CONTEXT} (server: {CONTEXT})",
        ]
    assert "Warm-up" not in (tmp_path / "engine.log").read_text()


@pytest.mark.parametrize("version", each_release(among=("0.10.1", "0.18.0")))
def test_turbomind_counts_the_requests_beyond_its_batch_as_waiting(tmp_path, version):
    with worker(tmp_path, version, "turbomind", max_batch_size=2) as session:
        session.start()
        _, series = run(session, *(turn(n, 40) for n in range(8)))
    assert (2, 6) in zip(values(series, "running_requests"), values(series, "waiting_requests"))


def test_a_worker_refuses_a_block_count_that_would_abort_it(tmp_path):
    with (
        worker(tmp_path, "0.18.0", "turbomind", cache_max_entry_count=100) as session,
        pytest.raises(WorkerFailed, match="below 1") as stopped,
    ):
        session.start()
    assert stopped.value.bad_input
