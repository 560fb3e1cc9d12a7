# lmdeploy's two engines on one grid, three fresh processes a point so that each figure has an interval.
#   profile-generation MODEL --config configs/backends.yaml
concurrency: [1, 16, 64]
prompt-tokens: [128, 2048]
completion-tokens: [128, 128]
repeat: 3
vary:
  backend: [turbomind, pytorch]
