"""The page of a real server's recordings with stand-in GPU readings, groups, predictions and an incomplete point."""

import dataclasses
import json

import numpy as np
import pytest

from profile_generation.analysis.point import regroup
from profile_generation.report.rewrite import rewrite
from profile_generation.store.folder import load_run
from profile_generation.store.recording import load_recording
from profile_generation.store.samples import save_samples
from tests.support import planted
from tests.support.browser import DESKTOP, PHONE, click_on, drawn, opened, text_faults
from tests.support.vllm_points import entry, vllm_run

pytestmark = pytest.mark.extras
#: The text of each flag that a line break divides.
BROKEN_FLAGS = """(parts) => parts.flatMap((part) => {
  const walker = document.createTreeWalker(part, NodeFilter.SHOW_TEXT), range = document.createRange(), broken = [];
  while (walker.nextNode()) for (const { 0: flag, index } of walker.currentNode.data.matchAll(/--[a-z-]+/g)) {
    range.setStart(walker.currentNode, index);
    range.setEnd(walker.currentNode, index + flag.length);
    if (range.getClientRects().length > 1) broken.push(flag);
  }
  return broken;
})"""


def add_gpu_readings(repeat):
    recording = load_recording(repeat)
    ticks_ms = np.arange(0, (recording.request_end_ns.max() - recording.start_ns) / 1e6, planted.SAMPLE_MS)
    samples = planted.gpu_samples(ticks_ms, ticks_ms < 0, ticks_ms * 0, np.random.default_rng(0))
    times = dict.fromkeys(
        ("memory_ns", "sensor_ns", "host_ns"), recording.start_ns + (ticks_ms * 1e6).astype(int)
    )
    save_samples(repeat, dataclasses.replace(samples, **times, gpu_baseline_bytes=np.array([np.nan])))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    cut = entry("c8-p160-o32", repeats=[{"index": 0, "status": "interrupted", "incomplete": True}])
    points = ["c1-p64-o48", "c4-p64-o48", "c16-p64-o48", cut]
    folder = vllm_run(tmp_path_factory.mktemp("server"), points, gpus="0", slo=["e2e.p50<=1300ms"])
    for repeat in folder.glob("points/*/0"):
        add_gpu_readings(repeat)
    run = load_run(folder)
    regroup(run, "prompt_tokens")
    assert rewrite(run) == []
    return folder


@pytest.fixture(scope="module")
def page(browser, folder):
    with opened(browser, folder / "report.html") as page:
        drawn(page)
        yield page


def test_the_client_s_memory_is_not_shown_as_the_server_s(page, folder):
    words = page.text_content("figure:has(#sessions)")
    assert "GPU memory" in words and "GPU power" in words and "host memory" not in words
    events = json.loads((folder / "perfetto.json").read_text())["traceEvents"]
    counters = {event["name"] for event in events if event["ph"] == "C"}
    assert "GPU power" in counters and "host memory" not in counters


def test_a_server_s_gpu_memory_says_what_it_holds_and_only_where_it_is_shown(page):
    whole = "all memory in use on the GPU"
    assert whole in page.inner_text("figure:has(#chart-gpu-memory)")
    memory = page.text_content("details:has(summary:text-is('Memory'))")
    assert whole in memory and "above its level before loading" not in memory
    assert whole not in page.text_content("details:has(summary:text-is('Distributions'))")


def test_an_objective_on_request_latency_has_its_line(page):
    assert "objective e2e.p50<=1300ms" in page.inner_text("#chart-load-e2e_ms + .key")


def test_a_group_that_misses_is_marked_and_in_view(page):
    table = page.locator("details[open]:has(summary:text-is('Objectives by prompt_tokens'))")
    assert table.locator("tr:has(.bad) > :first-child").all_text_contents() == ["c16 64→48"]


def test_a_marker_under_a_predicted_curve_selects_its_groups(page):
    assert "partly predicted" in page.inner_text("figure:has(#chart-throughput) h3")
    click_on(page, "#chart-throughput .scatterlayer .point >> nth=0")
    assert page.inner_text("#selection span") == "Selected: c1 64→48"
    groups = page.locator("details:has(summary:text-is('Latency by prompt_tokens')) tr.selected td")
    assert groups.all_text_contents()[:2] == ["c1 64→48", "33-64"]
    page.click("#selection button")


@pytest.mark.parametrize(("screen", "theme"), [(DESKTOP, "light"), (PHONE, "dark")])
def test_the_answer_comes_first_and_no_text_is_covered_or_torn(page, screen, theme):
    width, height = screen["viewport"].values()
    page.set_viewport_size(screen["viewport"])
    page.emulate_media(color_scheme=theme)
    page.wait_for_function(
        "() => [...document.querySelectorAll('.chart')].every((each) => each.layout.width === each.clientWidth)"
    )
    drawn(page)
    assert "c8 160→32 (incomplete)" in page.inner_text(".headline")
    assert page.eval_on_selector(".headline", "(part) => part.offsetTop + part.offsetHeight") <= height
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert text_faults(page, "header, .headline, .findings, figure") == []
    assert page.eval_on_selector_all("#findings, #command", BROKEN_FLAGS) == []
