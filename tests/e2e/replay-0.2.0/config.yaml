# profile-generation throughput --config config.yaml
dataset: requests.jsonl
dataset-name: requests
replay-speed:
- 8.0
- 4.0
- 0.5
slo:
- ttft.p50<=500ms
group-by: tenant
gpu-hour-price: 2.0
server-gpus: 1
url: http://127.0.0.1:43645
model: scripted
seed: 0
