import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from profile_generation.analysis.latency import distribution, itl_ms, metrics
from profile_generation.store.files import DamagedFile
from profile_generation.store.recording import load_recording, save_recording
from tests.support.recordings import recording, request


def of(*requests, **options):
    return metrics([recording(*requests, **options)])


def test_nothing_generated_gives_no_figure():
    found = of(request(0, [], cause="no_output"))
    assert (found.requests_failed, found.output_tok_per_s, found.output_tokens, found.ttft_ms.mean) == (
        1,
        None,
        None,
        None,
    )


def test_failures_do_not_make_the_engine_look_faster():
    found = of(*[request(0, [1000]) for _ in range(8)], *[request(0, [1], cause="503") for _ in range(2)])
    assert (found.e2e_ms.mean, found.requests_ok, found.failures, found.output_tokens) == (
        1000,
        8,
        {"503": 2},
        8,
    )


def test_several_tokens_in_a_chunk():
    found = of(request(0, [100, (130, 3), (160, 3)]))
    assert (found.output_tokens, found.tpot_ms.mean, found.chunk_gap_ms.max) == (7, 10, 30)
    assert (found.itl_ms.count, found.itl_ms.min, found.itl_ms.max) == (6, 10, 10)


def test_neither_the_first_token_nor_the_trailer_enters_the_gaps():
    found = of(request(0, [100, 110, 120], end_ns=500_000_000))
    assert (found.ttft_ms.mean, found.itl_ms.max, found.tpot_ms.mean, found.e2e_ms.mean) == (100, 10, 10, 120)
    single = of(request(0, [100]))
    assert (single.ttft_ms.mean, single.itl_ms.p50, single.tpot_ms.mean) == (100, None, None)


def test_without_streaming_only_the_total_is_known():
    found = of(request(0, [(2000, 100)]), streamed=False)
    assert (found.e2e_ms.mean, found.ttft_ms.mean, found.chunk_gap_ms.count) == (2000, None, 0)


def test_throughputs_each_under_their_own_name():
    found = of(*[request(0, [1000, (2000, 99)], prompt_tokens=100) for _ in range(4)])
    assert (found.output_tok_per_s, found.request_output_tok_per_s, found.total_tok_per_s) == (200, 50, 400)
    assert found.peak_concurrency == 4
    assert of(request(0, [1000]), request(1000, [2000])).peak_concurrency == 1


def test_repeats_pool_their_windows_not_the_time_between_them():
    assert (
        metrics(
            [recording(request(0, [(1000, 10)])), recording(request(9000, [(12000, 10)]))]
        ).output_tok_per_s
        == 5
    )


def test_percentiles_are_linear_and_leave_out_missing_values():
    found = distribution(np.array([40, 10, np.nan, 30, 20]))
    assert (found.count, found.p50, found.p99) == (4, 25, pytest.approx(39.7))


@given(st.lists(st.floats(0, 1e6), min_size=1))
def test_percentiles_are_numpys_to_the_last_bit(values):
    found = distribution(np.array(values))
    assert [found.p50, found.p75, found.p90, found.p95, found.p99] == list(
        np.percentile(values, [50, 75, 90, 95, 99])
    )


@given(
    st.lists(
        st.tuples(st.booleans(), st.lists(st.tuples(st.integers(1, 50), st.integers(1, 4)), max_size=6)),
        max_size=6,
    )
)
def test_token_latencies_match_a_plain_loop(streams):
    requests, expected = [], []
    for start, (failed, steps) in enumerate(streams):
        times = np.cumsum([gap for gap, _ in steps]).tolist()
        chunks = [(start + time, tokens) for time, (_, tokens) in zip(times, steps)]
        requests.append(request(start, chunks, cause="x" if failed or not steps else None))
        expected += [] if failed else [gap / tokens for gap, tokens in steps[1:] for _ in range(tokens)]
    assert itl_ms(recording(*requests)).tolist() == pytest.approx(expected)


def test_a_recording_comes_back_from_its_file_or_is_named_as_damaged(tmp_path):
    saved = recording(
        request(0, [1, (2, 3)], facts={"queue_ms": 2}), request(1, [], cause="x"), series={"kv": [(5, 1.5)]}
    )
    save_recording(tmp_path, saved)
    loaded = load_recording(tmp_path)
    assert metrics([loaded]) == metrics([saved])
    assert (loaded.fact("queue_ms")[0], loaded.series["kv"][1].tolist()) == (2, [1.5])
    (tmp_path / "tokens.npz").write_bytes((tmp_path / "tokens.npz").read_bytes()[:-40])
    with pytest.raises(DamagedFile, match=r"tokens\.npz"):
        load_recording(tmp_path)
