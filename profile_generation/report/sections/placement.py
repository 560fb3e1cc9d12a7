"""Where the points of `--parallel` and `--ray` ran."""

from __future__ import annotations

from collections.abc import Callable

from profile_generation.analysis.nodes import cpu_text, engine_text, gpus_text, nodes_differ
from profile_generation.report.table import ABSENT, Column, Table, row_name, size
from profile_generation.store.schema.run import Hardware, Point, Repeat, Run

NODE_ID_DIGITS = 8


def _node(repeat: Repeat) -> str:
    """The host's name and Ray's id of the node, since one host can carry several nodes."""
    if not (repeat.placement and repeat.placement.node):
        return ""
    return f"{repeat.hardware.host if repeat.hardware else ''}/{repeat.placement.node[:NODE_ID_DIGITS]}"


def _gpus(repeat: Repeat) -> str:
    """The repeat's GPUs, as nvidia-smi numbers them on that machine."""
    indices = {gpu.uuid: str(gpu.index) for gpu in repeat.hardware.gpus} if repeat.hardware else {}
    return " ".join(indices.get(gpu, gpu) for gpu in repeat.placement.gpus) if repeat.placement else ""


def _of_repeats(text: Callable[[Repeat], str]) -> Callable[[Point], str | None]:
    def value(point: Point) -> str | None:
        texts = [text(repeat) for repeat in point.repeats if repeat.placement]
        return "; ".join(texts) if any(texts) else None

    return value


def _engines(run: Run, node: str) -> str:
    ran = (repeat for point in run.points for repeat in point.repeats if _node(repeat) == node)
    return ", ".join(sorted({engine_text(repeat) for repeat in ran if repeat.engine})) or ABSENT


def _host_shared(point: Point) -> bool | None:
    ran = [repeat for repeat in point.repeats if repeat.hardware]
    return any(repeat.host_shared for repeat in ran) if ran else None


COLUMNS = [
    Column("node", _of_repeats(_node)),
    Column("assigned_gpus", _of_repeats(_gpus)),
    Column("host_shared", _host_shared),
]


def tables(run: Run) -> list[Table]:
    placed = [(point, repeat) for point in run.points for repeat in point.repeats if repeat.placement]
    if not placed:
        return []
    machines = {_node(repeat): repeat.hardware for _, repeat in placed if _node(repeat) and repeat.hardware}
    rows = [
        [
            row_name(point, f" #{repeat.index + 1}" if len(point.repeats) > 1 else ""),
            *([_node(repeat) or ABSENT] if machines else []),
            _gpus(repeat) or ABSENT,
            "yes" if repeat.host_shared else "no",
        ]
        for point, repeat in placed
    ]
    notes = []
    if any(repeat.host_shared for _, repeat in placed):
        notes.append(
            "Host shared: other points used the same CPUs, memory and disks meanwhile. "
            "Measure a close call again alone."
        )
    headers = ["point", *(["node"] if machines else []), "GPUs", "host shared"]
    return [Table("Placement", headers, rows, notes), *([_nodes(run, machines)] if machines else [])]


def _nodes(run: Run, machines: dict[str, Hardware]) -> Table:
    rows = [
        [node, gpus_text(m), m.driver or ABSENT, cpu_text(m), size(m.memory_bytes), _engines(run, node)]
        for node, m in machines.items()
    ]
    notes = [f"Warning: {warning.message}"] if (warning := nodes_differ(run)) else []
    return Table("Nodes", ["node", "GPUs", "driver", "CPUs", "memory", "engine"], rows, notes)
