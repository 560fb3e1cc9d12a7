# profile-generation throughput MODEL --config configs/throughput.yaml
# Random lengths, so no file is needed. With a DATASET, it gives the prompts their text.
dataset-name: random
random-input-len: 128
random-output-len: 32
random-range-ratio: 0.5
num-prompts: 32
concurrency: 8
stagger: auto
