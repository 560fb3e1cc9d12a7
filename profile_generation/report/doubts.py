"""The words for what makes an answer less sure. Every kind of answer takes them from here."""

from __future__ import annotations

from collections.abc import Sequence

from profile_generation.report.table import names
from profile_generation.store.schema.run import Point, has_warning

#: The warnings that cast doubt on an answer, where a point that decides it has them.
DOUBTS = {
    "slo_few_samples": "a percentile rests on too few samples (raise -n)",
    "slo_unmeasured": "an objective has no sample",
    "prompts_reused": "rows were sent more than once, so a cache may have held them",
    "concurrency_not_reached": "the load was never fully on",
    "host_busy": "other programs held up the measurement",
    "gpu_shared": "another program used the GPU",
    "client_bound": "the client could not keep up",
}


def warned(points: Sequence[Point]) -> list[str]:
    """A sentence for each doubt that any of the points has."""
    return [
        f"At {names(which)}, {words}."
        for code, words in DOUBTS.items()
        if (which := [point for point in points if has_warning(point, code)])
    ]


def tie(leader: str, rivals: str, disturbed: str, remedy: str = "More repeats (--repeat) may tell") -> str:
    """Why the leader is no winner. `disturbed` names those that other programs slowed, where no repeat would help."""
    if disturbed:
        return (
            f"other programs disturbed {disturbed}, so {leader} cannot be told from {rivals}. "
            "Measure again without them."
        )
    return f"{leader} is within the noise of {rivals}. {remedy}."
