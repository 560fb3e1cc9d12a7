# Four points: about two minutes for a model of 135M parameters on two CPU cores.
#   profile-generation MODEL --config configs/quick.yaml
concurrency: [1, 4]
prompt-tokens: [32, 128]
completion-tokens: [64, 32]
