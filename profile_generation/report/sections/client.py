"""The HTTP client's own part in the figures."""

from __future__ import annotations

from profile_generation.report.table import (
    ABSENT,
    Column,
    Table,
    at,
    figure,
    row_name,
)
from profile_generation.store.schema.client import Client
from profile_generation.store.schema.run import Point, Run

COLUMNS = [
    Column("connect_p50_ms", at("client.connect_ms.p50")),
    Column("client_lag_p99_ms", at("client.lag_ms.p99")),
]
_NOTES = [
    "Connecting is outside first-token time. Lag is from a chunk's arrival to its being read; with the "
    "kernel's clock it enters no figure unless two chunks wait together (merged)."
]


def tables(run: Run) -> list[Table]:
    rows = [_row(point, point.client) for point in run.points if point.client]
    headers = ["point", "clock", "connections", "connect ms\np50", "lag ms\np99", "send delay ms\np99"]
    headers += ["merged\nchunks", "resent", "token\ncounts"]
    return [Table("HTTP client", headers, rows, _NOTES), *_node_tables(run)] if rows else []


def _node_tables(run: Run) -> list[Table]:
    rows = [
        [
            row_name(point),
            str(len(client.nodes) // len({node.repeat for node in client.nodes})),
            figure(client.timeline_uncertainty_ms),
            ABSENT if client.throughput_uncertainty is None else f"{client.throughput_uncertainty:.3%}",
            ", ".join(dict.fromkeys(node.name for node in client.nodes if node.lost_requests)) or "none",
        ]
        for point in run.points
        if (client := point.client) and client.nodes
    ]
    headers = ["point", "nodes", "timeline\n± ms", "throughput\n±", "lost"]
    note = "A request is timed on one node's clock. The offsets between clocks enter only throughput and the timeline."
    return [Table("Client nodes", headers, rows, [note])] if rows else []


def _row(point: Point, client: Client) -> list[str]:
    counts = point.sources.get("metrics.output_tokens", ABSENT).partition(":")[0]
    return [
        row_name(point),
        client.clock or ABSENT,
        f"{client.connect_ms.count:,}",
        figure(client.connect_ms.p50),
        figure(client.lag_ms.p99),
        figure(client.send_delay_ms.p99),
        f"{client.merged_events / client.events:.1%}" if client.events else ABSENT,
        f"{client.resent_requests:,}",
        "server's" if counts == "engine" else counts,
    ]
