"""Writes a GGUF file for llama-server: `python -m tests.support.make_gguf FOLDER OUTPUT`.

No general converter: it takes plain Llama checkpoints with a byte-level BPE tokenizer.
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from safetensors.torch import load_file


def read_json(path: Path) -> dict:
    return json.loads(path.read_text(encoding="utf-8"))


def interleave_rotary_rows(weight: np.ndarray, head_dim: int) -> np.ndarray:
    """Reorder Q or K rows: transformers rotates (i, i + half), llama.cpp rotates (2i, 2i + 1)."""
    half = head_dim // 2
    order = [
        start + i + offset
        for start in range(0, len(weight), head_dim)
        for i in range(half)
        for offset in (0, half)
    ]
    return weight[order]


def write_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: dict) -> None:
    spec = read_json(folder / "tokenizer.json")
    entries = {i: (text, gguf.TokenType.NORMAL) for text, i in spec["model"]["vocab"].items()}
    for added in spec["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        entries[added["id"]] = (added["content"], kind)
    rows = [entries.get(i, (f"<unused{i}>", gguf.TokenType.UNUSED)) for i in range(config["vocab_size"])]
    merges = [m if isinstance(m, str) else " ".join(m) for m in spec["model"]["merges"]]
    if not merges:
        raise SystemExit("llama.cpp needs a BPE tokenizer with at least one merge")

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([text for text, _ in rows])
    writer.add_token_types([kind for _, kind in rows])
    writer.add_token_merges(merges)
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)

    template_file = folder / "chat_template.jinja"
    if template_file.exists():
        writer.add_chat_template(template_file.read_text(encoding="utf-8"))
    elif template := read_json(folder / "tokenizer_config.json").get("chat_template"):
        writer.add_chat_template(template)


def convert(folder: Path, output: Path) -> None:
    config = read_json(folder / "config.json")
    rope = config.get("rope_parameters") or config
    scaled = config.get("rope_scaling") or rope.get("rope_type", "default") != "default"
    if config.get("model_type") != "llama" or scaled:
        raise SystemExit("only plain Llama checkpoints without RoPE scaling are supported")
    layers = config["num_hidden_layers"]
    heads = config["num_attention_heads"]
    head_dim = config["hidden_size"] // heads

    writer = gguf.GGUFWriter(output, "llama")
    writer.add_name(output.stem)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.get("num_key_value_heads", heads))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(rope.get("rope_theta", 10000.0))
    write_tokenizer(writer, folder, config)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for shard in sorted(folder.glob("*.safetensors")):
        for name, tensor in load_file(shard).items():
            target = names.get_name(name, try_suffixes=(".weight",))
            if target is None:
                raise SystemExit(f"no GGUF name for tensor {name}")
            values = tensor.float().numpy()
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                values = interleave_rotary_rows(values, head_dim)
            # Matrices are stored as F16; norm vectors stay F32.
            writer.add_tensor(target, values.astype(np.float16) if values.ndim == 2 else values)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert(Path(sys.argv[1]), Path(sys.argv[2]))
