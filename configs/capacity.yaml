# profile-generation capacity MODEL --config configs/capacity.yaml
# Small enough for a model of 135M parameters on two CPU cores. Put in your own shape and limits.
prompt-tokens: 32
completion-tokens: 16
slo: ["ttft.p90<=1500ms", "itl.p95<=400ms"]
max-concurrency: 16
