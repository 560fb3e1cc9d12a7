"""Images and other large requests: the prompt as the server counted it, and the upload."""

from __future__ import annotations

from profile_generation.report.table import ABSENT, Column, Table, at, figure, row_name
from profile_generation.store.schema.client import Client
from profile_generation.store.schema.run import Point, Run

COLUMNS = [
    Column("images", at("images.per_request"), since=(0, 2)),
    Column("counted_prompt_tokens", at("images.prompt_tokens.mean"), since=(0, 2)),
    Column("upload_p50_ms", at("client.upload_ms.p50"), since=(0, 2)),
    Column("upload_p99_ms", at("client.upload_ms.p99"), since=(0, 2)),
]
_NOTE = "The upload lasts until a request's last byte has left this machine, and is inside first-token time."


def tables(run: Run) -> list[Table]:
    uploaded = [(p, p.client) for p in run.points if p.client and (p.images or p.client.upload_ms.count)]
    headers = ["point", "MB a\nrequest", "upload ms\np50", "upload ms\nmax"]
    rows = [_upload_cells(point, client) for point, client in uploaded]
    if not any(point.images for point, _ in uploaded):
        return [Table("Uploads", headers, rows, [_NOTE])] if rows else []
    for row, (point, _) in zip(rows, uploaded):
        images = point.images
        row += [str(images.per_request), figure(images.prompt_tokens.mean)] if images else [ABSENT] * 2
    note = "Prompt tokens are the server's mean count, of the text and the images together."
    return [Table("Images", [*headers, "images", "prompt\ntokens"], rows, [_NOTE, note])]


def _upload_cells(point: Point, client: Client) -> list[str]:
    size_bytes = client.upload_bytes.mean
    size = ABSENT if size_bytes is None else f"{size_bytes / 1e6:.3f}"
    return [row_name(point), size, figure(client.upload_ms.p50), figure(client.upload_ms.max)]
