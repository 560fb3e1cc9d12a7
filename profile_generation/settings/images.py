"""Flags for synthetic images."""

from __future__ import annotations

import re
from dataclasses import dataclass

from profile_generation.settings.option import option
from profile_generation.settings.values import integer, many

MAX_IMAGES = 256
_SIDES = range(16, 8192 + 1)


def sides_of(size: str) -> tuple[int, int]:
    """The width and height of a parsed `--image-size`."""
    width, height = map(int, size.split("x"))
    return width, height


def _size(raw: object) -> str:
    found = re.fullmatch(r"([0-9]{1,9})\s*[xX×*]\s*([0-9]{1,9})", str(raw).strip())
    if not found or not all(int(side) in _SIDES for side in found.groups()):
        raise ValueError(f"WIDTHxHEIGHT, such as 1024x768, each from {_SIDES[0]} to {_SIDES[-1]:,} pixels")
    return f"{int(found[1])}x{int(found[2])}"


@dataclass(frozen=True, kw_only=True)
class ImageOptions:
    image_size: tuple[str, ...] = option(
        (),
        many(_size, r"\s*[,;]\s*|(?<=\d)\s+(?=\d)"),
        "send a server synthetic photographs, with a point for each size",
        "WxH",
        shape="list",
    )
    images: int = option(1, integer(1, MAX_IMAGES), "images in each request", "N")
