#!/usr/bin/env bash
# Installs AIPerf and vLLM's Rust client, about 2 GB, into the given folder. Needs Python 3.11.
# Nothing is resolved, so nothing can pull in torch or CUDA.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "${1:?usage: install.sh FOLDER}"
cd "$1"

python3 -m venv aiperf
aiperf/bin/pip install -q --no-deps -r "$here/aiperf.txt"
# The Rust client is one program in the vLLM wheel.
python3 -m venv vllm
vllm/bin/pip install -q --no-deps --no-compile vllm==0.35.0
ln -sf "$PWD"/vllm/lib/python3*/site-packages/vllm/vllm-rs vllm/bin/vllm-rs

# The peers need a tokenizer for their prompts, and run offline. AIPerf rejects a snapshot without weights.
HF_HUB_DISABLE_TELEMETRY=1 HF_HOME=$PWD/hf HF_HUB_CACHE=$PWD/hf/hub aiperf/bin/python - <<'PY'
import shutil
from huggingface_hub import snapshot_download

folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct")
shutil.copytree(folder, "tokenizer", dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
PY
