"""Which point, or which search, of B is set against which of A."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

from msgspec.structs import replace

from profile_generation.analysis.compare.variants import Split
from profile_generation.workload.key import PointKey, identity

K = TypeVar("K", bound=PointKey)
#: For each pair, the key that names it, and its member in A and in B.
Matches = list[tuple[PointKey, K | None, K | None]]


def match(a: Sequence[K], b: Sequence[K], ignored: Sequence[str] = ()) -> Matches[K]:
    """Pair two runs by their keys. The varied settings count only where they tell points apart."""
    groups: dict[object, tuple[list[K], list[K]]] = defaultdict(lambda: ([], []))
    for which, side in enumerate((a, b)):
        for each in side:
            groups[identity(each, "varied", *ignored)][which].append(each)
    partners: dict[int, K] = {}
    for of_a, of_b in groups.values():
        if len(of_a) == len(of_b) == 1:
            partners[id(of_a[0])] = of_b[0]
            continue
        waiting = defaultdict(list)
        for each in of_b:
            waiting[identity(each, *ignored)].append(each)
        for each in of_a:
            if candidates := waiting[identity(each, *ignored)]:
                partners[id(each)] = candidates.pop(0)
    taken = set(map(id, partners.values()))
    return [
        *((each, each, partners.get(id(each))) for each in a),
        *((each, None, each) for each in b if id(each) not in taken),
    ]


def match_variants(whole: Sequence[K], split: Split) -> Matches[K]:
    """Pair each point of another variant with the baseline's point that differs in nothing else."""

    def having(value: object) -> list[K]:
        return [each for each in whole if str(each.varied.get(split.key)) == str(value)]

    matches: Matches[K] = []
    for value in split.others:
        waiting = defaultdict(list)
        for each in having(value):
            waiting[identity(each)].append(each)
        for each in having(split.baseline):
            key = replace(each, varied=each.varied | {split.key: value})
            partners = waiting[identity(key)]
            matches.append((key, each, partners.pop(0) if partners else None))
        matches += [(each, None, each) for left in waiting.values() for each in left]
    return matches
