"""Whether the machines that measured a run are alike."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from profile_generation.store.schema.run import Hardware, Notice, Repeat

#: Firmware and kernel keep a little more on one machine than on its twin.
MEMORY_TOLERANCE = 0.05


def gpus_text(machine: Hardware) -> str:
    kinds = Counter(
        (gpu.name or "GPU") + (f" ({gpu.total_bytes / 2**30:.0f} GiB)" if gpu.total_bytes else "")
        for gpu in machine.gpus
    )
    return ", ".join(f"{count} × {kind}" for kind, count in sorted(kinds.items())) or "none seen"


def cpu_text(machine: Hardware) -> str:
    return f"{machine.cpu_count} × {machine.cpu}"


def nodes_differ(repeats: Sequence[Repeat]) -> Notice | None:
    """A warning if `repeats` ran on a cluster, and on unlike machines."""
    if not any(repeat.placement and repeat.placement.node for repeat in repeats):
        return None
    machines = [repeat.hardware for repeat in repeats if repeat.hardware]
    found = {
        "GPUs": {gpus_text(machine) for machine in machines},
        "driver": {machine.driver or "none" for machine in machines},
        "CPUs": {cpu_text(machine) for machine in machines},
        "system": {machine.platform for machine in machines},
    }
    sizes = [machine.memory_bytes for machine in machines if machine.memory_bytes]
    if sizes and not math.isclose(min(sizes), max(sizes), rel_tol=MEMORY_TOLERANCE):
        found["memory"] = {f"{each / 2**30:.1f} GiB" for each in (min(sizes), max(sizes))}
    unlike = [f"{name}: {' against '.join(sorted(texts))}" for name, texts in found.items() if len(texts) > 1]
    if not unlike:
        return None
    return Notice(
        "nodes_differ",
        f"the nodes differ ({'; '.join(unlike)}). Compare only rows of like nodes, or use a cluster of one kind.",
    )
