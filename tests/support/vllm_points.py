"""Run folders from points that were recorded on vLLM's real scheduler, through `shimmed.py`.

Its step took 20 ms + 0.4 ms a sequence + 0.002 ms a token held + 0.08 ms a prompt token. Its cache held 4,096
tokens, and a step at most 256.
"""

import json
import shutil
from pathlib import Path

from profile_generation.analysis.point import recompute
from profile_generation.store.folder import load_run

FITTED = [f"c{sessions}-{shape}" for sessions in (1, 4, 16) for shape in ("p64-o48", "p640-o24")]
_FIELDS = {"c": "concurrency", "r": "rate", "p": "prompt_tokens", "o": "completion_tokens"}


def entry(name, **fields):
    """A point of run.json without figures, as an old or a converted run has it."""
    key = {_FIELDS[part[0]]: int(part[1:]) for part in name.split("-")}
    status = fields.get("status", "ok")
    repeats = [{"index": 0, "status": status}]
    return {"id": name, "backend": "openai", "status": status, "repeats": repeats, **key, **fields}


def vllm_run(folder, points=FITTED, command="sweep", **settings):
    """`points` are names or entries. An id may end in `.SUFFIX`, to use a recording twice."""
    points = [entry(each) if isinstance(each, str) else each for each in points]
    for point in points:
        (repeat := folder / "points" / point["id"] / "0").mkdir(parents=True)
        if point["status"] == "ok":
            recorded = Path(__file__).with_name("vllm-points") / f"{point['id'].partition('.')[0]}.npz"
            shutil.copy(recorded, repeat / "tokens.npz")
    settings = {"model": "tiny", "url": "http://127.0.0.1:8000", "seed": 1, **settings}
    run = {
        "format_version": 1,
        "command": command,
        "settings": settings,
        "given": [*settings],
        "points": points,
    }
    (folder / "run.json").write_text(json.dumps(run))
    return folder


def measured(folder, name):
    """A recorded point's `Metrics`."""
    run = load_run(vllm_run(folder, [name]))
    assert recompute(run) == []
    return run.points[0].metrics
