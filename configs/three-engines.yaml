# lmdeploy, vLLM and SGLang in-process, into one report, with the same prompts, lengths and limits.
#
#   profile-generation --config configs/three-engines.yaml --out runs/engines
#   profile-generation compare runs/engines --by variant
#
# Each engine pins its own torch, so each has an environment, made once:
#   for e in lmdeploy vllm sglang; do python -m venv $e-env && $e-env/bin/pip install $e; done
model: Qwen/Qwen2.5-7B-Instruct
concurrency: [1, 16, 64]
prompt-tokens: [128, 1024]
completion-tokens: [128, 256]
repeat: 3
max-batch-size: 64
session-len: 4096
enable-prefix-caching: false
# Their memory shares differ in meaning, so each pool is given in tokens: 131,072, which is 7 GiB for this model.
# TurboMind takes only a share, so lmdeploy runs its PyTorch engine.
cache-block-seq-len: 64
variants:
  lmdeploy:
    backend: pytorch
    python: lmdeploy-env/bin/python
    engine-option: {num_gpu_blocks: 2048}
  vllm:
    backend: vllm
    python: vllm-env/bin/python
    engine-option: {num_gpu_blocks_override: 2049}  # vLLM reserves one block
  sglang:
    backend: sglang
    python: sglang-env/bin/python
    engine-option: {max_total_tokens: 131072}
