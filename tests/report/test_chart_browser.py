"""What a reader does with the charts, in headless Chromium. Tests share their pages, which are slow to draw."""

import re
import struct
import urllib.parse

import pytest

from profile_generation.report.html.page import write_html
from profile_generation.store.schema.repeats import Interval
from tests.support.browser import PHONE, click_on, drawn, middle, opened, text_faults
from tests.support.recordings import recording, request
from tests.support.saved_runs import add_planted, add_point, grid, new_run

pytestmark = pytest.mark.extras
LONG_NAME = "</script><b>%{x} &amp; /models/a-very-long-name-of-a-checkpoint-70B-Instruct-FP8-dynamic"
EVERY_CHART = [
    *(
        "trade-off",
        "throughput",
        "load-ttft_ms",
        "load-itl_ms",
        "tail-ttft_ms",
        "tail-itl_ms",
        "ttft-by-length",
    ),
    *("position-median", "position-slowest", "stalls", "gpu-memory", "engine-memory", "host-memory"),
]
OF_ONE_POINT = ["ttft-by-length", "engine-memory"]
LONG, FAILED = ["003", "004", "005"], "007"
#: The ids of the points that a chart draws.
POINTS = (
    "(chart) => [...new Set(chart.data.flatMap((each) => each.meta?.point ?? each.customdata ?? []))].sort()"
)


def replies(frozen_ms):
    """Three requests of unequal lengths. One token comes at once after another, and one `frozen_ms` late."""
    made = []
    for session, first_ms in enumerate((300, 555, 1300)):
        times_ms = [first_ms + 10 * n + (frozen_ms if n > 20 else 0) for n in range(40)]
        times_ms[5] = times_ms[4] + 0.001
        made.append(request(0, times_ms, session=session, prompt_tokens=100 * (session + 1)))
    return recording(*made), None


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("charts")
    run = new_run(folder, slo=["tpot.p50<=12ms", "ttft.p99<=90s"])
    for prompt_tokens in (128, 1024):
        for sessions in (1, 4, 16):
            add_planted(run, sessions, prompt_tokens, 32, repeats=2)
    run.points[1].intervals["output_tok_per_s"] = Interval(repeats=2, mean=300, stdev=1, low=-5e4, high=5e4)
    run.points[2].status, run.points[2].incomplete = "interrupted", True
    add_point(run, [replies(0), replies(400)], concurrency=3, varied={"variant": LONG_NAME})
    failed = {"concurrency": 64, "prompt_tokens": 1024, "completion_tokens": 32}
    add_point(run, [(None, None)], status="out_of_memory", error="no room", **failed)
    assert write_html(run) == []
    return folder / "report.html"


@pytest.fixture(scope="module")
def desktop(browser, report):
    with opened(browser, report) as page:
        drawn(page)
        yield page


@pytest.fixture
def page(desktop):
    if desktop.is_visible("#selection"):
        desktop.click("#selection button")
        drawn(desktop)
    return desktop


def points_by_chart(page):
    return {name: page.eval_on_selector(f"#chart-{name}", POINTS) for name in EVERY_CHART}


def saved(page, chart, texts="> svg > text"):
    """Saves a chart, and lays out the picture's SVG as `#slide`. Returns its `texts` and the colours of its key."""
    page.evaluate(
        "() => { window.Image = function () { return (window.slide = document.createElement('img')); }; }"
    )
    with page.expect_download() as download:
        page.click(f"figure:has({chart}) button:text-is('Save')")
    svg = urllib.parse.unquote(page.evaluate("slide.src").partition(",")[2])
    size = struct.unpack(">II", download.value.path().read_bytes()[16:24])
    assert size == tuple(2 * int(px) for px in re.search(r'width="(\d+)" height="(\d+)"', svg).groups())
    page.evaluate("(svg) => document.body.insertAdjacentHTML('beforeend', `<div id=slide>${svg}</div>`)", svg)
    assert text_faults(page, "#slide > svg") == [] and "non-scaling-stroke" not in svg
    lines = page.locator(f"#slide {texts}").all_text_contents()
    colours = page.eval_on_selector_all(
        "#slide [aria-hidden]", "(all) => all.map((e) => e.getAttribute('stroke'))"
    )
    page.eval_on_selector("#slide", "(slide) => slide.remove()")
    return lines, colours


def test_every_chart_is_labelled_and_no_text_covers_another(page):
    assert page.eval_on_selector_all("[id^=chart-]", "(all) => all.map((e) => e.id.slice(6))") == EVERY_CHART
    titles = page.locator(".infolayer text[class$=title]").all_text_contents()
    assert len(titles) >= 2 * len(EVERY_CHART) and all(re.search(r"\(.+\)", title) for title in titles)
    assert page.locator(".tags").all_text_contents() == ["simulated"] * (len(EVERY_CHART) + 1)
    assert f"128→128 {LONG_NAME}" in page.inner_text("#chart-throughput + .key")
    assert "c16 128→32 (incomplete)" in page.inner_text("#chart-tail-itl_ms + .key")
    words = page.text_content("figure:has(#sessions)")
    assert all(part in words for part in ("decode", "stall: prefill", "GPU memory", "KV in use", "GPU power"))
    assert text_faults(page, "figure") == []
    style = page.add_style_tag(content="#chart-throughput .ytick text { font-size: 60px !important; }")
    assert any("covers" in fault for fault in text_faults(page, "figure")), "the check must be able to fail"
    style.evaluate("(style) => style.remove()")


def test_no_error_bar_minimum_or_objective_squeezes_the_curves(page):
    def shown(name):
        axis = page.eval_on_selector(f"#chart-{name}", "(chart) => chart.layout.yaxis")
        return [10**end for end in axis["range"]] if axis["type"] == "log" else axis["range"]

    highest = page.eval_on_selector(
        "#chart-throughput", "(chart) => Math.max(...chart.data.flatMap((e) => e.y))"
    )
    assert highest < shown("throughput")[1] < 1.6 * highest
    assert shown("tail-itl_ms")[0] > 5
    assert shown("load-ttft_ms")[1] < 5000
    assert "(off the chart)" in page.inner_text("#chart-load-ttft_ms + .key")
    assert "objective tpot.p50<=12ms" in page.locator("#chart-trade-off + .key > *").all_inner_texts()


def test_a_curve_filters_every_chart_the_timeline_and_the_tables(page):
    page.select_option("#curve", label="1024→32")
    drawn(page)
    assert points_by_chart(page) == dict.fromkeys(EVERY_CHART, LONG) | {name: [] for name in OF_ONE_POINT}
    assert "nothing to show" in page.inner_text("figure:has(#chart-ttft-by-length)")
    assert page.eval_on_selector_all("#point option", "(all) => all.map((e) => e.value)") == LONG
    assert page.locator("#sessions .ytick").count() == 16
    rows = page.eval_on_selector_all(
        "tr[data-point]:not([hidden])", "(all) => all.map((e) => e.dataset.point)"
    )
    assert {*rows} == {*LONG, FAILED}

    page.click(f"tr[data-point='{FAILED}']:visible >> nth=0")
    drawn(page)
    assert page.inner_text("#sessions-caption") == "This page has no timeline of c64 1024→32."


def test_a_click_marks_its_point_everywhere(page):
    click_on(page, "#chart-throughput .scatterlayer .trace >> nth=1 >> .point >> nth=2")
    assert page.input_value("#point") == LONG[2]
    marked = page.locator("figure:has(.key :text-is('selected: c16 1024→32')) .chart")
    assert marked.count() == len(EVERY_CHART) - len(OF_ONE_POINT)
    (ring,) = page.eval_on_selector("#chart-throughput", "(c) => c.data.filter((e) => e.name === 'selected')")
    assert ring["x"] == [16] and ring["y"] == page.eval_on_selector(
        "#chart-throughput", "(c) => [c.data[1].y[2]]"
    )
    assert page.eval_on_selector("#chart-gpu-memory", "(chart) => chart.layout.shapes[0].y0") == 4.5
    rows = page.eval_on_selector_all("tr.selected", "(all) => all.map((e) => e.dataset.point)")
    assert len(rows) > 2 and {*rows} == {LONG[2]}

    lines, _ = saved(page, "#chart-load-itl_ms")
    assert lines[0] == "Token latency against load (simulated)" and lines[1].startswith("a-model · ")
    assert {"128→32", "1024→32", "selected: c16 1024→32"} <= {*lines}
    assert "Solid: median. Dotted: p99." in " ".join(lines)


def test_a_stall_bar_opens_the_repeat_that_stalled(page):
    click_on(page, "#chart-stalls .barlayer .trace >> nth=-1 >> .point >> nth=6 >> path")
    assert page.inner_text("#point :checked").endswith(f"{LONG_NAME}, repeat 2 of 2")
    assert "stall: " in page.inner_text("#sessions + .key")
    assert saved(page, "#sessions")[0][0].startswith("Sessions over time at c3")


def test_a_drag_zooms_the_saved_chart_too_and_a_double_click_goes_back(page):
    ends = "document.getElementById('sessions').layout.xaxis.range[0]"
    x, y = middle(page, "#sessions .nsewdrag >> nth=0")
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + 100, y, steps=2)
    page.mouse.up()
    page.wait_for_function(f"() => {ends} > 0")
    zoomed = page.locator("#sessions .xtick").all_text_contents()
    assert "0" not in zoomed and "0" not in saved(page, "#sessions", ".xtick")[0]
    x, y = middle(page, "#sessions .nsewdrag >> nth=0")
    # Plotly counts two clicks as one double click only if they come this close, which a busy machine may miss.
    page.eval_on_selector("#sessions", "(chart) => (chart._context.doubleClickDelay = 60_000)")
    page.mouse.dblclick(x, y)
    page.wait_for_function(f"() => {ends} === 0")


def test_on_a_dark_phone_text_stays_apart_a_swipe_scrolls_and_a_tap_selects(browser, report):
    with opened(browser, report, color_scheme="dark", **PHONE) as page:
        drawn(page)
        assert text_faults(page, "figure") == []
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        paper = "getComputedStyle(document.querySelector('#sessions .main-svg')).backgroundColor"
        assert page.evaluate(paper) == "rgb(24, 30, 39)"

        x, y = middle(page, "#chart-throughput")
        before, axes = (
            page.evaluate("scrollY"),
            "(chart) => [chart.layout.xaxis.range, chart.layout.yaxis.range]",
        )
        ranges = page.eval_on_selector("#chart-throughput", axes)
        touch = page.context.new_cdp_session(page)
        for step, kind in enumerate(("touchStart", *["touchMove"] * 4, "touchCancel")):
            fingers = [] if kind == "touchCancel" else [{"x": x, "y": y - 25 * step}]
            touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})
        page.wait_for_function("(before) => scrollY > before + 40", arg=before)
        assert page.eval_on_selector("#chart-throughput", axes) == ranges and page.is_hidden("#selection")

        page.touchscreen.tap(
            *middle(page, "#chart-throughput .scatterlayer .trace >> nth=1 >> .point >> nth=2")
        )
        page.wait_for_selector("#selection :text-is('Selected: c16 1024→32')")
        page.click("#theme")
        drawn(page)
        assert page.evaluate(paper) == "rgb(255, 255, 255)"
        assert text_faults(page, "figure") == []


def test_two_hundred_points_keep_their_whole_key_in_distinct_colours(browser, tmp_path):
    lengths = [(prompt, output) for prompt in (32, 128, 512, 1024, 2048) for output in (4, 8, 12, 16)]
    assert write_html(grid(tmp_path, loads=range(1, 11), lengths=lengths, script={"rounds": 2})) == []
    assert (tmp_path / "report.html").stat().st_size < 10e6
    with opened(browser, tmp_path / "report.html") as page:
        drawn(page)
        assert page.locator("#point option").count() == 200
        assert page.locator("#chart-throughput .scatterlayer .point").count() == 200
        assert text_faults(page, "figure") == []
        lines, colours = saved(page, "#chart-throughput")
        assert lines[2:22] == [f"{prompt}→{output}" for prompt, output in lengths]
        assert len(colours) == len({*colours}) == 20
        page.click("#chart-throughput + .key button:text-is('512→8')")
        drawn(page)
        assert page.locator("#chart-tail-itl_ms .scatterlayer .js-line").count() == 10
        assert "c10 512→8" in page.inner_text("#chart-tail-itl_ms + .key")
