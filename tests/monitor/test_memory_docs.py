import dataclasses

from profile_generation.report.sections import energy, memory
from profile_generation.store.samples import Samples
from profile_generation.store.schema.memory import Energy, GpuMemory, Memory
from tests.support.command import ROOT


def test_every_key_column_and_array_is_documented():
    names = [column.name for column in memory.COLUMNS + energy.COLUMNS]
    names += [name for struct in (Memory, GpuMemory, Energy) for name in struct.__struct_fields__]
    names += [field.name for field in dataclasses.fields(Samples)]
    page = "".join((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("memory.md", "files.md"))
    page += page.replace("_bytes`", "_gib`")  # the rule by which the page names the CSV columns
    assert [name for name in names if f"`{name}`" not in page] == []
