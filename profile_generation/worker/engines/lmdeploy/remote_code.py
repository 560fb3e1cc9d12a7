"""A model's own Python code stays off unless the user allows it."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Any, Iterator

from profile_generation.worker.engines.lmdeploy.releases import Rules
from profile_generation.worker.failures import InputError, describe


@contextlib.contextmanager
def refused(model: str, folder: str, rules: Rules) -> Iterator[None]:
    """Around a load without --trust-remote-code: a model that needs the flag is told so."""
    advice = f"the model '{model}' comes with its own Python code. If you trust it, add --trust-remote-code."
    config = _read(Path(folder, "config.json"))
    tokenizers = ("tokenizer_config.json", "triton_models/tokenizer/tokenizer_config.json")
    has_code = any(each.get("auto_map") for each in (config, *(_read(Path(folder, n)) for n in tokenizers)))
    if has_code and rules.always_runs_remote_code:
        raise InputError(advice)
    try:
        yield
    except Exception as error:
        from transformers import CONFIG_MAPPING

        # lmdeploy may go on with a generic config, and fail later on something that seems unrelated.
        if "trust_remote_code" in str(error) or (has_code and config.get("model_type") not in CONFIG_MAPPING):
            raise InputError(f"{advice} Without it: {describe(error).splitlines()[0][:200]}") from error
        raise


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise InputError(f"{path} is not a JSON object ({error}). Mend it or download it again.") from error
