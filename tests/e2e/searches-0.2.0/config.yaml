# profile-generation capacity --config config.yaml
slo:
- ttft.p50<=60ms
max-concurrency: 2
gpu-hour-price: 2.0
target-rate: 50.0
backend: simulated
model: stand-in
prompt-tokens:
- 8
completion-tokens:
- 6
seed: 0
vary:
  max_batch_size: '1,2'
