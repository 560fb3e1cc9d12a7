# What a quantized KV cache costs in latency and gains in sessions that fit.
#   profile-generation MODEL --config configs/quantized-cache.yaml
backend: turbomind
concurrency: [16, 128]
prompt-tokens: [2048]
completion-tokens: [512]
variants:
  kv16: {quant-policy: 0}
  kv8: {quant-policy: 8}
  kv4: {quant-policy: 4}
