# How first-token time and KV memory grow with the prompt. Add --dry-run first, to see what fits.
#   profile-generation MODEL --config configs/long-context.yaml
concurrency: [1, 4]
prompt-tokens: [4096, 16384, 32000, 65000, 128000]
completion-tokens: [256, 256, 256, 256, 256]
test-round: 2
