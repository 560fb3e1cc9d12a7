import json
import re

import pytest

from profile_generation.report import sections
from profile_generation.report.html.page import write_html
from tests.support.saved_runs import add_planted, add_point, grid, new_run


@pytest.mark.parametrize("source", ["estimated: somehow", "measured"])
def test_an_estimate_is_labelled_wherever_the_page_shows_it(tmp_path, source):
    run = grid(tmp_path, loads=(2,), lengths=((16, 16),), repeats=2)
    (point,) = run.points
    memory = [f"memory.{name}_bytes" for name in ("gpu_peak", "weights", "kv_pool", "kv_used_peak")]
    point.sources |= dict.fromkeys(
        ["metrics.itl_ms", "metrics.tpot_ms", "metrics.output_tok_per_s", *memory], source
    )
    write_html(run)
    page = (tmp_path / "report.html").read_text()
    charts = json.loads(page.split('type="application/json">')[1].split("</script>")[0])["charts"]
    (repeats,) = (table for table in sections.tables(run) if table.title.startswith("Repeats"))
    found = (
        {chart["id"] for chart in charts if "Estimated:" in chart["caption"]},
        page.count("c2 16→16 (estimated)"),
        "then an estimated" in page and bool(re.search(r"an estimated [\d.,]+ output", page)),
        [cell.startswith("~") for cell in repeats.rows[0][2:]],
    )
    if source == "measured":
        assert found == (set(), 0, False, [False] * 5)
    else:
        ids = {"trade-off", "load-itl_ms", "tail-itl_ms", "position-median", "position-slowest", "gpu-memory"}
        assert found == (ids | {"throughput"}, 3, True, [True, False, True, True, True])


def test_notes_and_colours_follow_the_results_and_not_the_cells(tmp_path, monkeypatch):
    run = new_run(tmp_path)
    add_planted(run, 1, 16, 8, repeats=2)
    add_point(run, [(None, None)], status="crashed", error="boom")
    before = sections.tables(run)
    for topic in (sections.latency, sections.repeats):
        monkeypatch.setattr(topic, "qualified", lambda *_: "reworded")
    after = sections.tables(run)
    assert [table.notes for table in after] == [table.notes for table in before] and after != before
    assert sum("too few samples" in note for table in after for note in table.notes) == 3
    assert after[0].tones == {(1, 1): "bad"}
