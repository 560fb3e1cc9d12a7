"""The pages in headless Chromium: their first screen, tables and themes."""

import pytest

from profile_generation.report.comparison import tables
from profile_generation.report.comparison_headline import comparison_headline
from profile_generation.report.headline import Headline
from profile_generation.report.html.page import comparison_page, write_html
from profile_generation.report.table import Table
from profile_generation.store.schema.run import Notice
from tests.support.browser import DESKTOP, PHONE, drawn, opened, text_faults
from tests.support.compared import compared, point, run_of, scaled
from tests.support.recordings import recording, request
from tests.support.saved_runs import add_planted, add_point, grid, new_run

pytestmark = pytest.mark.extras
MARKUP = "</script><img src=x.png><a href='y.html'>z</a> %{x} $a$ &amp; <!--"
LIGHT, DARK = "rgb(255, 255, 255)", "rgb(24, 30, 39)"


def column(page, number):
    return page.locator(f"tbody >> nth=0 >> td:nth-child({number})").all_text_contents()


def style(page, selector, name):
    return page.eval_on_selector(selector, "(part, name) => getComputedStyle(part)[name]", name)


def assert_answer_on_first_screen(page, screen):
    box = page.locator(".headline").bounding_box()
    assert box["y"] + box["height"] <= screen["viewport"]["height"]
    assert page.evaluate("document.documentElement.scrollWidth") <= screen["viewport"]["width"]
    assert text_faults(page, "header, .headline, .tiles, .findings") == []


def comparison_file(folder):
    found = compared(
        run_of(point(1), point(2)), run_of(point(1, rate=scaled(0.8)), point(2, rate=scaled(1.2))), "5%"
    )
    path = folder / "comparison.html"
    path.write_text(comparison_page(["A: a"], comparison_headline(found), tables(found)), encoding="utf-8")
    return path


def test_a_report_opens_with_each_curve_s_best_load_on_a_phone_and_a_desktop(browser, tmp_path):
    write_html(grid(tmp_path, loads=(1, 16), lengths=((128, 16), (1024, 16)), slo=["tpot.p50<=11ms"]))
    with opened(browser, tmp_path / "report.html", **PHONE) as page:
        drawn(page)
        assert "Best load within tpot.p50<=11ms" in page.inner_text(".headline")
        assert column(page, 1) == ["128→16", "1024→16"]
        assert_answer_on_first_screen(page, PHONE)
        page.set_viewport_size(DESKTOP["viewport"])
        page.wait_for_function("() => document.documentElement.scrollWidth <= 1280")
        assert_answer_on_first_screen(page, DESKTOP)
        assert page.inner_text("#command").startswith("profile-generation a-model ")


@pytest.mark.parametrize("screen", [DESKTOP, PHONE])
def test_a_failed_gate_is_on_the_first_screen_and_worse_does_not_look_like_better(browser, tmp_path, screen):
    with opened(browser, comparison_file(tmp_path), **screen) as page:
        assert page.inner_text(".headline").startswith("Gate: failed.")
        assert_answer_on_first_screen(page, screen)
        assert style(page, "details td.bad", "color") != style(page, "details td.good", "color")
        if screen is PHONE:  # where the verdict's own column is out of view
            worse, better = (style(page, f"details tr:has(.{n}) td", "boxShadow") for n in ("bad", "good"))
            assert "none" != worse != better != "none"


def test_the_theme_is_the_system_s_until_it_is_switched_and_paper_is_light(browser, tmp_path):
    with opened(browser, comparison_file(tmp_path), color_scheme="dark") as page:
        assert style(page, ".card", "backgroundColor") == DARK
        page.click("summary")
        page.evaluate(
            """addEventListener("beforeprint", () => window.printed = [
              getComputedStyle(document.querySelector(".card")).backgroundColor, document.querySelector("details").open
            ]); 0"""
        )
        page.pdf()
        assert page.evaluate("printed") == [LIGHT, True]
        page.wait_for_selector("[data-theme=dark] details:not([open])")
        page.click("#theme")
        page.reload()
        assert style(page, ".card", "backgroundColor") == LIGHT


def test_names_stay_text_and_failed_points_are_shown(browser, tmp_path):
    run = new_run(tmp_path, model=MARKUP)
    add_point(run, [(None, None)], status="out_of_memory", error=MARKUP, concurrency=64)
    add_planted(run, 2, 16, 16, varied={"variant": MARKUP}).warnings.append(Notice("odd", MARKUP))
    chunked = recording(request(0, [100, (130, 3), (160, 3)]), request(0, [], cause=MARKUP, session=1))
    add_point(run, [(chunked, None)], status="partial", error="busy", concurrency=2)
    add_point(run, [(recording(request(0, [], cause="refused")), None)], status="failed", error="refused")
    write_html(run)
    with opened(browser, tmp_path / "report.html") as page:
        drawn(page)
        assert page.inner_text("h1") == MARKUP
        assert page.inner_text("#findings").count(MARKUP) >= 3
        assert page.locator("main img, main a").count() == 0
        assert "3 of 4 points failed" in page.inner_text(".findings")
        assert column(page, 2) == ["out_of_memory", "ok", "partial", "failed"]
        assert MARKUP in page.inner_text("#chart-throughput + .key").replace("\u200b", "")
        assert page.locator("#chart-tail-chunk_gap_ms").count() == 1


def test_a_load_that_was_measured_twice_has_one_name_in_tables_and_charts(browser, tmp_path):
    write_html(grid(tmp_path, loads=(1, 2, 2), lengths=((16, 4),)))
    with opened(browser, tmp_path / "report.html") as page:
        drawn(page)
        names = ["c1 16→4", "c2 16→4", "c2 16→4 #2"]
        assert column(page, 1) == page.locator("#point option").all_text_contents() == names
        assert page.eval_on_selector("#chart-throughput", "(chart) => chart.data[0].hovertext") == names
        assert page.eval_on_selector("#chart-tail-itl_ms", "(c) => c.data.map((e) => e.meta.name)") == names


def test_a_run_in_which_nothing_worked_says_so(browser, tmp_path):
    run = new_run(tmp_path)
    add_point(run, [(None, None)], status="crashed", error="SIGSEGV")
    write_html(run)
    with opened(browser, tmp_path / "report.html") as page:
        assert page.inner_text(".headline.bad").startswith("No answer")
        assert "crashed – SIGSEGV" in page.inner_text(".findings")
        assert page.locator(".chart, .tiles").count() == 0


def test_a_table_sorts_sizes_by_amount_with_absent_ones_last(browser, tmp_path):
    rows = [["c16", "2.00 GiB"], ["c2", "–"], [MARKUP, "1,000 MiB"], ["c1", "9.00 KiB"]]
    text = comparison_page(
        [MARKUP], Headline("note", MARKUP, MARKUP), [Table("Sizes", ["name", "size"], rows)]
    )
    (path := tmp_path / "tables.html").write_text(text, encoding="utf-8")
    with opened(browser, path) as page:
        page.click("th:nth-child(2)")
        assert column(page, 2) == ["9.00 KiB", "1,000 MiB", "2.00 GiB", "–"]
        page.click("th:nth-child(2)")
        assert column(page, 2) == ["2.00 GiB", "1,000 MiB", "9.00 KiB", "–"]
        page.click("th:nth-child(1)")
        assert column(page, 1) == [MARKUP, "c1", "c2", "c16"]
