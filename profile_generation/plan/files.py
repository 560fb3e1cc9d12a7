"""Reads the files that a run names, before any engine loads."""

from __future__ import annotations

from profile_generation.model.tokenizer import Tokenizer, load_tokenizer
from profile_generation.plan.material import Material
from profile_generation.settings.settings import Settings


def tokenizer_of(settings: Settings) -> Tokenizer:
    return load_tokenizer(settings.tokenizer or settings.model, settings.trust_remote_code)


def read_material(settings: Settings, rows: int) -> Material:
    return Material()
