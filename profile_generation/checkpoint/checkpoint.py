"""All that can be known of a model without loading it."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass

from profile_generation.checkpoint.config import Unknown, language_config, nested_config
from profile_generation.checkpoint.files import Source, as_source, is_hub_name, read_config
from profile_generation.checkpoint.quantization import asks_for_fp8_cache, read_quantization
from profile_generation.checkpoint.shape import Shape, shape_of
from profile_generation.checkpoint.weights import Weights, estimate, from_tensors, read_tensors


@dataclass(frozen=True)
class Checkpoint:
    """A model's architecture and weights, each with the reason if it is unknown."""

    shape: Shape | None = None
    weights: Weights | None = None
    #: Where `weights` come from, and why either is absent.
    weights_source: str = ""
    shape_absent: str = ""
    dtype: str | None = None
    quant_method: str | None = None
    max_positions: int | None = None
    #: Its quantizer asks for a KV cache in FP8, which not every engine heeds.
    fp8_cache: bool = False


@functools.cache
def read_checkpoint(model: str | Source, *, download: bool = True) -> Checkpoint:
    model = as_source(model)
    whole = read_config(model, download=download)
    if whole is None:
        reason = "it has no readable config.json"
        if model.revision:
            reason += f" at revision '{model.revision}'"
        if is_hub_name(model.name):
            reason += " here or on the hub (offline, gated or misspelled?)"
        elif not os.path.exists(model.name):
            reason = "there is no such folder"
        reason = model.out_of_reach or reason
        return Checkpoint(weights_source=f"absent: {reason}", shape_absent=reason)
    config = language_config(whole)
    quantization = read_quantization(model, config, download=download)
    shape, shape_absent, weights = None, "", None
    try:
        shape = shape_of(whole)
    except Unknown as error:
        shape_absent = str(error)
    if tensors := read_tensors(model, download=download):
        weights, source = from_tensors(tensors, shape), "from the safetensors headers"
    elif shape is None or "vision_config" in whole or nested_config(whole):
        source = f"absent: no safetensors header could be read, and {shape_absent or 'it is multimodal'}"
    else:
        try:
            weights = estimate(shape, quantization)
            source = "estimated from config.json, as no safetensors header could be read"
        except Unknown as error:
            source = f"absent: no safetensors header could be read, and {error}"
    dtype = config.get("dtype") or config.get("torch_dtype")
    method = quantization.get("quant_method")
    positions = config.get("max_position_embeddings")
    return Checkpoint(
        shape,
        weights,
        source,
        shape_absent,
        dtype and str(dtype),
        method and str(method),
        positions if isinstance(positions, int) else None,
        asks_for_fp8_cache(quantization),
    )
