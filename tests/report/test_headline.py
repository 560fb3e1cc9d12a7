"""The answer of a run and of a comparison, and what the tiles and the Markdown make of it."""

import pytest
from markdown_it import MarkdownIt

from profile_generation.analysis.capacity import conclude
from profile_generation.report.comparison import tables
from profile_generation.report.comparison_headline import comparison_headline
from profile_generation.report.curves import curves
from profile_generation.report.headline import headline
from profile_generation.report.html.load_charts import throughput_charts
from profile_generation.report.html.tiles import tiles
from profile_generation.report.markdown import fenced, markdown
from profile_generation.report.reproduce import recipe
from profile_generation.report.sections import traffic
from profile_generation.report.table import ABSENT, Table, tidied
from profile_generation.settings.config import read_config, settings_of
from profile_generation.store.schema.inputs import Inputs
from profile_generation.store.schema.run import Notice
from tests.report.test_findings import add, rounds
from tests.support.compared import compared, point, run_of, scaled
from tests.support.saved_runs import add_point, new_run


def within_15_ms(folder, *loads):
    run = new_run(folder, slo=["tpot.p50<=15ms"])
    for sessions, step_ms in loads:
        add(run, sessions, step_ms)
    return run


def test_the_answer_and_its_tiles_are_the_best_load_that_meets_the_objective(tmp_path):
    run = within_15_ms(tmp_path, (1, 10), (4, 12.5), (16, 20))
    answer = headline(run)
    assert str(answer) == (
        "Best load within tpot.p50<=15ms (simulated): concurrency 4, at 320 output tokens/s. "
        "Concurrency 16 misses, since tpot.p50 is 20.0 ms."
    )
    assert [tile.value for tile in tiles(run, answer)] == ["4", "320", "12.5", "2"]
    assert (answer.tone, tiles(run, answer)[-1].note) == ("good", "1 missed")


def test_where_every_load_misses_nothing_is_praised(tmp_path):
    run = within_15_ms(tmp_path, (1, 20), (4, 20))
    answer = headline(run)
    assert (answer.tone, answer.points, tiles(run, answer)) == ("bad", [], [])
    assert answer.text.startswith("none. Even concurrency 1 misses")


@pytest.mark.parametrize(("loads", "tone"), [([(1, 10), (4, 20)], "warning"), ([(4, 20)], "bad")])
def test_a_miss_on_a_busy_host_is_a_doubt(tmp_path, loads, tone):
    run = within_15_ms(tmp_path, *loads)
    run.points[-1].warnings.append(Notice("host_busy", "…"))
    answer = headline(run)
    assert answer.doubts == answer.restated == ["At c4 128→128, other programs held up the measurement."]
    assert answer.tone == tone


def test_a_load_that_was_never_reached_gets_no_tick(tmp_path):
    run = within_15_ms(tmp_path, (1, 10))
    unfilled = add_point(run, [(rounds(3, [10] * 3), None)], concurrency=256)
    unfilled.warnings.append(Notice("concurrency_not_reached", "…"))
    answer = headline(run)
    assert (answer.tone, answer.points[0].concurrency) == ("warning", 256)
    assert answer.doubts == ["At c256 128→128 (only 3 in flight), the load was never fully on."]


def test_no_tick_or_full_marker_goes_to_a_load_that_was_not_kept_up(tmp_path):
    run = new_run(tmp_path, "capacity", slo=["tpot.p50<=15ms"])
    kept_up, growing, short = (add(run, sessions, 10) for sessions in (1, 2, 4))
    kept_up.warnings, growing.traffic.queue_growing = [], True
    short.warnings, short._inputs = [Notice("steady_window_short", "…")], Inputs(command="capacity")
    table = traffic.tables(run)[-1]
    assert [row[1] for row in table.rows] == ["pass", "queue grows", "too short"]
    assert table.tones == {(0, 1): "good", (1, 1): "bad"}
    (trace,) = throughput_charts(curves(run))[1].traces
    assert trace["marker"]["color"] == ["--series-0", "--card", "--card"]


def test_each_curve_has_its_answer_and_a_point_without_figures_is_a_miss(tmp_path):
    run = within_15_ms(tmp_path, (1, 20), (4, 10))
    add_point(run, [(None, None)], status="out_of_memory", concurrency=8)
    add_point(run, [(None, None)], status="pending", concurrency=16)
    add_point(run, [(rounds(1, [20] * 3), None)], prompt_tokens=512)
    answer = headline(run)
    assert [(row[1], row[-1]) for row in answer.table.rows] == [
        ("concurrency 4", "concurrency 8: its status is out of memory"),
        ("none", "concurrency 1: tpot.p50 is 20.0 ms"),
    ]
    lower, unmeasured = answer.doubts
    assert (answer.tone, "lower c1 " in lower, "c16 " in unmeasured) == ("warning", True, True)


def test_a_capacity_keeps_its_doubt_and_its_tile_has_the_same_throughput(tmp_path):
    run = within_15_ms(tmp_path, (8, 10), (8, 20), (4, 10))
    run.capacity = conclude(settings_of(run.command, run.settings, run.given), run.points, found=True)
    answer = headline(run)
    load, throughput, *_ = tiles(run, answer)
    assert (answer.tone, load.value) == ("warning", "4")
    assert f"{throughput.value} output tokens/s {throughput.note}" in answer.text
    assert answer.doubts[0].startswith("Passed, then missed when measured again: c8")


@pytest.mark.parametrize("code", ["client_bound", "gpu_shared"])
def test_a_capacity_gets_no_tick_where_the_miss_may_not_be_the_engine_s(tmp_path, code):
    run = within_15_ms(tmp_path, (8, 20), (4, 10))
    run.capacity = conclude(settings_of(run.command, run.settings, run.given), run.points, found=True)
    assert headline(run).tone == "good"
    run.points[0].warnings.append(Notice(code, "Why."))
    assert (headline(run).tone, headline(run).doubts) == ("warning", ["Why."])


@pytest.mark.parametrize(
    ("factor", "gates", "tone", "words"),
    [
        (
            0.8,
            ["5%"],
            "bad",
            "Gate: failed. output_tok_per_s at c1 128→128 is 20.0% worse (-20.0 ± 0.1 tok/s)",
        ),
        (0.8, ["25%"], "good", "Gate: passed. No gated change of 3"),
        (0.8, [], "bad", "B is worse. output_tok_per_s"),
        (1.2, [], "good", "B is better. output_tok_per_s at c1 128→128 is 20.0% better"),
        (1, [], "note", "No detectable change."),
    ],
)
def test_a_comparison_says_what_changed_by_how_much_and_the_gate(factor, gates, tone, words):
    found = compared(run_of(point()), run_of(point(rate=scaled(factor))), *gates)
    answer, text = comparison_headline(found), markdown(tables(found))
    assert (answer.tone, str(answer)[: len(words)]) == (tone, words)
    assert ("**worse**" in text, "unfair" in text) == (factor < 1, False)


def test_a_run_with_variants_is_reproduced_from_its_report_alone(tmp_path):
    variants = {"small": {"max_batch_size": 2}, "a ``` b": {"max_batch_size": 8}}
    again = recipe(new_run(tmp_path, variants=variants))
    (block,) = MarkdownIt().parse(fenced(again.config, "yaml"))
    (path := tmp_path / again.command.split()[-1]).write_text(block.content)
    assert read_config(str(path), "sweep")["variants"] == variants


def test_what_is_empty_is_left_out_and_its_reason_stays():
    half = Table("Half", list("abc"), [["x", ABSENT, "1"]], tones={(0, 2): "bad"})
    empty = Table("Energy", list("ab"), [["x", ABSENT]], [f"{ABSENT} no GPU."])
    assert tidied([half, empty]) == [
        Table("Half", list("ac"), [["x", "1"]], tones={(0, 1): "bad"}),
        Table("Not measured", [], [], ["Energy. no GPU."]),
    ]
