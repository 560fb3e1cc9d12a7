"""A vLLM worker that runs no model: each step takes the time that step_cost gives it."""

import pathlib
import types

import torch
from step_cost import PretendGpu, settings, wait_until
from transformers import AutoTokenizer
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase


class PendingOutput(AsyncModelRunnerOutput):
    def __init__(self, output, end):
        self.output, self.end = output, end

    def get_output(self):
        wait_until(self.end)
        return self.output

    def get_kv_connector_output(self):
        return None


class StandInWorker(WorkerBase):
    def init_device(self):
        self.pretend = PretendGpu(AutoTokenizer.from_pretrained(self.model_config.tokenizer))
        self.known_tokens = {}
        #: The length below which the real sampler masks a request's end token, for `min_tokens`.
        self.least_tokens = {}
        self.pending = None

    def load_model(self, **_):
        weights = pathlib.Path(self.model_config.model).glob("*.safetensors")
        self.model_runner = types.SimpleNamespace(
            model_memory_usage=sum(file.stat().st_size for file in weights)
        )

    def get_supported_tasks(self):
        return ("generate",)

    def get_supported_kv_cache_layouts(self):
        return ["LBNHC"]

    def get_kv_cache_layer_configs(self):
        model = self.model_config
        spec = AttentionSpec(
            block_size=self.cache_config.block_size,
            num_kv_heads=model.get_num_kv_heads(self.parallel_config),
            head_size=model.get_head_size(),
            dtype=model.dtype,
        )
        layers = range(model.get_num_layers(self.parallel_config))
        return {f"model.layers.{n}.self_attn.attn": FullAttentionManager.layer_config(spec) for n in layers}

    def determine_available_memory(self):
        return self.cache_config.kv_cache_memory_bytes or int(settings()["FREE_MB"] * 2**20)

    def initialize_from_config(self, kv_cache_config):
        self.model_runner.kv_cache_config = kv_cache_config

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def update_max_model_len(self, max_model_len):
        self.model_config.max_model_len = max_model_len

    def reset_encoder_cache(self):
        pass

    def execute_model(self, step):
        for request_id in step.finished_req_ids:
            self.known_tokens.pop(request_id, None)
            self.least_tokens.pop(request_id, None)
        if not step.total_num_scheduled_tokens:
            return ModelRunnerOutput(req_ids=[])

        cached = step.scheduled_cached_reqs
        computed = dict(zip(cached.req_ids, cached.num_computed_tokens))
        # A request that resumes after preemption comes as a new one, with its output so far to prefill.
        cached_tokens = 0
        for new in step.scheduled_new_reqs:
            cached_tokens += 0 if new.req_id in self.known_tokens else new.num_computed_tokens
            computed[new.req_id] = new.num_computed_tokens
            self.known_tokens[new.req_id] = len(new.prefill_token_ids)
            self.least_tokens[new.req_id] = len(new.prompt_token_ids) + new.sampling_params.min_tokens

        prefill_tokens = decode_seqs = context_tokens = 0
        positions, prefilled = {}, {}
        for request_id, count in step.num_scheduled_tokens.items():
            known, length = self.known_tokens[request_id], computed[request_id] + count
            if computed[request_id] < known:
                prefill_tokens += count
                prefilled[request_id] = count
            else:
                decode_seqs += 1
                context_tokens += length
            if length >= known:
                positions[request_id] = length

        preempted = sorted(step.preempted_req_ids or ())
        facts = {"sampled": list(positions), "preempted": preempted, "cached_tokens": cached_tokens}
        end = self.pretend.submit(prefill_tokens, decode_seqs, context_tokens, prefilled=prefilled, **facts)
        requests = list(step.num_scheduled_tokens)
        sampled = {
            name: self.pretend.token_at(at, at >= self.least_tokens[name]) for name, at in positions.items()
        }
        tokens = [[sampled[name]] if name in sampled else [] for name in requests]
        output = ModelRunnerOutput(req_ids=requests, sampled_token_ids=tokens)
        self.pending = PendingOutput(output, end)
        return None

    def sample_tokens(self, grammar_output):
        return self.pending

    def shutdown(self):
        # vLLM calls these on its way out, and they raise where there is no accelerator.
        torch.accelerator.empty_cache = torch.accelerator.empty_host_cache = lambda: None
