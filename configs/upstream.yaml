# The default grid of lmdeploy's profile_generation.py: 4 concurrencies × 5 pairs of lengths.
#   profile-generation MODEL --config configs/upstream.yaml
concurrency: [1, 16, 32, 64]
prompt-tokens: [1, 128, 128, 2048, 2048]
completion-tokens: [128, 128, 2048, 128, 2048]
test-round: 3
warmup-round: 1
