"""Every fact, series and warning code, declared once. Tests hold the source and the docs to these tables.

A fact is a number about one request, and a series is a number read over time. Both are saved in tokens.npz.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping
from typing import NamedTuple


class Quantity(NamedTuple):
    """A valid value is finite, and lies from `low` to `high`."""

    unit: str
    meaning: str
    low: float = 0
    high: float = math.inf


#: What an engine may pass to `request.report()`. The HTTP client takes some from a server's replies.
ENGINE_FACTS = {
    "queue_ms": Quantity("ms", "the wait in the engine's queue"),
    "prefill_time_ms": Quantity("ms", "from leaving the queue until the engine had made the first token"),
    "cached_tokens": Quantity("tokens", "the part of the prompt that came from the prefix cache"),
    "draft_tokens": Quantity("tokens", "proposed by speculative decoding"),
    "accepted_draft_tokens": Quantity("tokens", "the draft tokens that were kept"),
    "preemptions": Quantity("count", "how often the request was evicted and resumed"),
}
#: What the drivers note. All after `buffered` come from the HTTP client alone.
OWN_FACTS = {
    "tokenized_in_request": Quantity("flag", "the engine tokenized the prompt on the clock", high=1),
    "reply_synthetic": Quantity("flag", "the next turn carried filler in place of this reply", high=1),
    "reusable_tokens": Quantity("tokens", "the prefix that a trace's request shares with an earlier one"),
    "buffered": Quantity("flag", "the reply came at once, so its token times say nothing", high=1),
    "send_delay_ms": Quantity("ms", "how long after it was due the request went out"),
    "connect_ms": Quantity("ms", "the time to connect, for a connection's first request"),
    "upload_bytes": Quantity("bytes", "the size of a large request"),
    "upload_ms": Quantity("ms", "from a large request's first byte until its last had left this machine"),
    "upload_wait_ms": Quantity("ms", "the part of that in which the client was busy with other streams"),
    "resent": Quantity("flag", "sent again, because a reused connection closed before any reply", high=1),
    "left_open": Quantity(
        "flag", "the server did not end a finished response, so the client hung up", high=1
    ),
    "client_lag_ms": Quantity("ms", "the longest that a part of the reply waited to be read"),
    "reads": Quantity("count", "reads of the socket"),
    "unstamped_reads": Quantity("count", "reads without a kernel timestamp"),
    "events": Quantity("count", "events that held a token"),
    "merged_events": Quantity("count", "events that share a timestamp with the one before"),
    "late_events": Quantity("count", "merged events that the client's lag explains"),
    "late_first_events": Quantity("count", "late events in the first chunk"),
    "target_prompt_tokens": Quantity("tokens", "the prompt length that was asked for"),
    "text_prompt_tokens": Quantity("tokens", "the length of the text in a prompt with synthetic images"),
    "prompt_from_usage": Quantity("flag", "the server counted the prompt", high=1),
    "output_from_usage": Quantity("flag", "the server counted the output, or sent its ids", high=1),
    "tokens_estimated": Quantity("flag", "the tokens in each chunk are an estimate", high=1),
    "hidden_tokens": Quantity("tokens", "reasoning that the server counted and never streamed"),
    "reasoned": Quantity("flag", "the reply held reasoning, streamed or only counted", high=1),
    "reasoning_unopened": Quantity("flag", "its reasoning had only a closing tag", high=1),
    "first_answer_ms": Quantity(
        "ms", "from the start to the answer's first token, if the reply held reasoning"
    ),
    "usage_conflict": Quantity("flag", "the server's counts contradict each other or the stream", high=1),
    "retry_after_s": Quantity("s", "the wait that the server asked for when it refused the request"),
    "server_decode_ms": Quantity("ms", "the decode time by the server's own clock"),
    "client_node": Quantity("index", "which of `--client-nodes` sent it"),
}
#: The keys of an engine's `memory()`, over all its GPUs. A server's metrics page gives some.
ENGINE_SERIES = {
    "weights_bytes": Quantity("bytes", "the loaded weights"),
    "kv_pool_bytes": Quantity("bytes", "the KV cache, used or not"),
    "kv_used_bytes": Quantity("bytes", "the KV cache in use"),
    "kv_used_fraction": Quantity("fraction", "the share of the KV cache in use", high=1),
    "kv_bytes_per_token": Quantity("bytes", "the KV cache that one token takes"),
    "kv_capacity_tokens": Quantity("tokens", "what the KV cache can hold"),
    "kv_block_tokens": Quantity("tokens", "the size of the blocks in which the KV cache is given out", low=1),
    "running_requests": Quantity("count", "requests in the engine's batch"),
    "waiting_requests": Quantity("count", "requests in the engine's queue"),
    "graph_captures": Quantity("count", "the CUDA graphs that the engine has captured since it loaded"),
}
OWN_SERIES = {
    "gc_pause_ms": Quantity("ms", "a garbage collection in the worker, noted at its start"),
    "loop_lag_ms": Quantity("ms", "how late a timer of the worker's event loop fired, noted when it was due"),
    "client_lag_ms": Quantity("ms", "the HTTP client's worst lag since the reading before"),
    "clock_step_ms": Quantity("ms", "a step of the wall clock, forward or back", low=-math.inf),
    "clock_node": Quantity("index", "the client node whose clock was read, before or after the measurement"),
    "clock_offset_ms": Quantity("ms", "that node's clock less the recording's", low=-math.inf),
    "clock_uncertainty_ms": Quantity("ms", "the most by which that offset can be wrong"),
    "preemptions_total": Quantity("count", "the rise of a server's counter of evictions"),
    "cached_tokens_total": Quantity("tokens", "the rise of a server's counter of cached prompt tokens"),
    "draft_tokens_total": Quantity("tokens", "the rise of a server's counter of draft tokens"),
    "accepted_draft_tokens_total": Quantity("tokens", "the rise of a server's counter of kept draft tokens"),
}
FACTS, SERIES = {**ENGINE_FACTS, **OWN_FACTS}, {**ENGINE_SERIES, **OWN_SERIES}
_PLUGIN_PREFIX = "plugin."

#: A plug-in's `info()` may add codes of its own.
WARNINGS = {
    "analysis_failed": "a topic could not be computed, and its figures are absent",
    "backend_auto": "`--backend auto` chose the backend",
    "blocks_disagree": "a trace's prompt lengths do not fit its counts of block ids",
    "client_bound": "the HTTP client or the worker did not keep up, which distorts the figures",
    "clock_step": "the wall clock was stepped during the point",
    "clock_uncertain": "the client nodes' clocks are known too poorly for an exact throughput",
    "concurrency_not_reached": "some sessions sent nothing",
    "damaged_file": "a repeat's file cannot be read, and is left out",
    "dataset_short": "the data set has fewer usable rows than were asked for",
    "default_output_length": "prompts without a reply ask for a default length",
    "delayed_delivery": "this lmdeploy release holds tokens back, which hides short gaps",
    "energy_window_short": "the point was too short to measure energy well",
    "engine_changed": "the engine's version changed before the run was resumed",
    "engine_queued": "the engine queued requests that it was meant to run at once",
    "extrapolated": "a predicted point lies beyond the measured loads or lengths",
    "failed_when_measured": "a measured point that is no heavier than the predicted one failed",
    "field_dropped": "the server rejected a field, so requests go without it",
    "fields_dropped": "a data set's rows held something that was not sent",
    "flag_ignored": "a flag has no effect with this backend",
    "gpu_changed": "the kind of GPU changed before the run was resumed",
    "gpu_shared": "another job used the GPU",
    "gpu_throttled": "a GPU lowered its clock for heat or power",
    "gpu_unused": "the engine ran on the CPU, since torch cannot use the GPU that is there",
    "graph_captured": "the engine captured CUDA graphs during the measurement",
    "groups_merged": "the field of `--group-by` has too many values, so the rarest share a group",
    "hidden_reasoning": "the server counted reasoning tokens that it never streamed",
    "host_busy": "other programs kept the engine or the client from a CPU",
    "images_uncounted": "the server counted no tokens for the images, and may have dropped them",
    "incomplete": "the point was cut short, and its figures cover only the requests that had ended",
    "invalid_value": "the engine or server gave a value that cannot be true, and no figure uses it",
    "kv_cache_full": "the engine's KV cache was nearly full",
    "kv_pool_capped": "free memory kept the KV pool below what the load needs",
    "metrics_unread": "a server's Prometheus page could not be read, so some of its figures are absent",
    "model_misfit": "the fitted model does not reproduce the measured points",
    "monitor_died": "the monitor ended early, so the point has no memory figures",
    "no_limit_assumed": "a prediction assumes that no unseen batch limit or cache size lies ahead",
    "no_usage": "the server gave no token counts, so lengths are estimates",
    "node_lost": "the point's Ray node was lost, and it ran again",
    "nodes_differ": "the cluster's nodes are of unlike kinds",
    "not_installed": "the engine of a dry run is not installed",
    "not_predictable": "the run cannot tell a figure, so it is absent",
    "old_release": "this vLLM release does not report some figures",
    "preempted": "the engine evicted requests and resumed them",
    "prefix_not_cached": "a shared prefix hit the engine's cache far less than intended",
    "profiler_variables": "lmdeploy's profiler variables were set, and had no effect",
    "prompt_length": "the server counted another prompt length than was asked for",
    "prompts_cached": "a data set's prompts came almost whole from the engine's cache",
    "prompts_reused": "rows of the data set were sent more than once",
    "proxy": "requests went through a proxy",
    "queue_growing": "the rate is more than the engine serves",
    "requests_ran_out": "the prompts ran out before `--duration`",
    "resent": "requests were sent again, because a reused connection closed",
    "reuse_changed": "rounding under `--scale-lengths` moved a trace's prefix reuse",
    "rounds_drift": "the time per token moved one way from round to round",
    "rows_skipped": "rows of the data set could not be used",
    "setting_changed": "the engine changed a setting that was asked for",
    "short_output": "requests ended early under `--allow-short-output`",
    "single_dp_rank": "one PyTorch engine is a single data-parallel rank, whatever `--dp` says",
    "slo_few_samples": "an objective's percentile has too few samples",
    "slo_unmeasured": "an objective has no sample, and counts as missed",
    "steady_window_short": "too little of a probe ran under its full load for it to pass",
    "slow_attention": "transformers ran without flash attention on a GPU",
    "source_repeated": "the source text is shorter than a prompt",
    "split_queue": "requests waited for a slot of their own client process",
    "stream_left_open": "the server did not end responses that it had finished",
    "subagents_in_turn": "sub-agents' requests are sent as turns of their parent",
    "synthetic_prompts": "random ids meet a mixture of experts or speculative decoding",
    "time_unit_guessed": "the unit of a trace's times is a doubtful guess",
    "trace_damaged": "a torch trace is cut short, or is no trace",
    "trace_empty": "a torch trace holds no operators",
    "trace_failed": "the trace worker failed",
    "trace_missing": "the trace worker wrote no file",
    "unexpected_cache_hits": "prompts that share no prefix came from the engine's cache",
    "unknown_release": "the engine's release is newer than any that this version knows",
    "usage_conflict": "the server's token counts contradict each other or the stream",
    "warmup_failed": "a warm-up request failed, so the figures may include a cold start",
    "workload_simplified": "a prediction leaves out shared prefixes or pauses between turns",
}


def declared(name: str, table: Mapping[str, Quantity]) -> str:
    """`name`, checked: a misspelt one would read as a figure that nobody reported."""
    if name not in table:
        raise KeyError(f"{name!r} is not declared in protocol/names.py")
    return name


def plugin_name(name: str, own: Container[str]) -> str:
    """The name under which an engine's number is recorded: as given, unless that would pass for our own."""
    return _PLUGIN_PREFIX + name if name in own or name.startswith(_PLUGIN_PREFIX) else name
