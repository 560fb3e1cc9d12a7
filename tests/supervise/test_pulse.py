import pytest

from profile_generation.protocol.messages import Progress
from profile_generation.protocol.recorder import PACE_REQUESTS, Recorder, RequestRecord
from profile_generation.report.progress import Pulse
from profile_generation.supervise.pulse import PulseMeter


def request(ttft_ms, gap_ms, chunks=10, tokens=1):
    record = RequestRecord(0, 0, 4, 999, start_ns=5 * 10**9)
    for index in range(chunks):
        record.add_chunk(record.start_ns + (ttft_ms + index * gap_ms) * 10**6, tokens)
    return record


def test_latencies_show_before_any_request_has_ended():
    recorder = Recorder()
    for record in [request(0, 0, chunks=0), *(request(120, 40, tokens=4) for _ in range(99))]:
        recorder.begin(record)
    progress = Progress(*recorder.progress(), recorder.paces())
    assert len(progress.paces) == PACE_REQUESTS
    assert PulseMeter(True, 0).read(progress, 2) == Pulse(100, 120, 10, 99 * 40 / 2, 0)


def test_figures_follow_a_change_and_failures_add_up():
    meter, failed = PulseMeter(True, 0), request(0, 0, chunks=0)
    failed.fail("http_503", "busy")
    for second in range(1, 21):
        meter.add([failed, request(20, 5) if second <= 10 else request(900, 50)])
        pulse = meter.read(Progress(1000 * min(second, 10) + 100 * max(second - 10, 0), 0, 3), second)
    assert pulse == Pulse(3, 900, 50, pytest.approx(100), 20)
    assert meter.read(Progress(0, 0, 3), 30) == Pulse(3, 900, 50, 0, 20)


def test_the_time_before_the_first_request_is_no_part_of_the_rate():
    meter = PulseMeter(True, 0)
    assert [meter.read(Progress(0, 0, 0), second).output_tok_per_s for second in (1, 2)] == [0, 0]
    assert meter.read(Progress(100, 0, 4), 3).output_tok_per_s == 100


def test_answers_that_come_whole_show_no_latency():
    meter = PulseMeter(False, 0)
    meter.add([request(700, 0, chunks=1, tokens=50)])
    assert str(meter.read(Progress(50, 1, 1), 1)) == "1 in flight, TTFT –, ITL –, 50 tok/s, 0 failed"
