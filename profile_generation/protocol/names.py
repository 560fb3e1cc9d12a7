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


class Caveat(NamedTuple):
    """A warning's entry in the index of docs/warnings.md. Its message, where it is raised, has the particulars."""

    meaning: str
    remedy: str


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
    "analysis_failed": Caveat("a topic's analysis crashed", "report it"),
    "backend_auto": Caveat("the backend was chosen for you", "set `--backend`"),
    "blocks_disagree": Caveat(
        "a trace's lengths contradict its block ids", "use the original with `--scale-lengths`"
    ),
    "client_bound": Caveat("the client or worker fell behind", "give it idle cores"),
    "clock_step": Caveat("the wall clock jumped", "measure again"),
    "clock_uncertain": Caveat(
        "client nodes' clocks blur the throughput", "measure longer, or synchronize them"
    ),
    "concurrency_not_reached": Caveat("some sessions sent nothing", "raise `-n` or `--duration`"),
    "damaged_file": Caveat("a repeat's file is unreadable", "use `--resume`"),
    "dataset_short": Caveat("fewer usable rows than asked for", "lower `-n`"),
    "default_output_length": Caveat("rows without a length got a default", "set `--output-len`"),
    "delayed_delivery": Caveat("this lmdeploy release hides short gaps", "upgrade it"),
    "energy_window_short": Caveat("too short to measure energy", "measure longer"),
    "engine_changed": Caveat("resumed with another engine version", "start a new run"),
    "engine_queued": Caveat("the engine queued requests", "lower the load, or raise its limits"),
    "extrapolated": Caveat("a prediction lies beyond the measurements", "measure nearer"),
    "failed_when_measured": Caveat("a load no heavier than predicted failed", "mend that first"),
    "field_dropped": Caveat("the server rejected a field, now omitted", "check whether it matters"),
    "fields_dropped": Caveat("part of a row was not sent", "try `--dataset-name requests`"),
    "flag_ignored": Caveat("this backend ignores a flag", "leave it out"),
    "gpu_changed": Caveat("resumed on another kind of GPU", "start a new run"),
    "gpu_shared": Caveat("another job used the GPU", "redo with `--wait-for-idle`"),
    "gpu_throttled": Caveat("a GPU lowered its clock", "check cooling and power"),
    "gpu_unused": Caveat("torch cannot use the GPU", "run `doctor`"),
    "graph_captured": Caveat("CUDA graphs were captured while measuring", "raise `-w`"),
    "groups_merged": Caveat("the rarest values share a group", "choose a coarser field"),
    "hidden_reasoning": Caveat(
        "reasoning tokens were counted, never streamed", "stream or disable reasoning"
    ),
    "host_busy": Caveat("other programs took the CPU", "redo on a quiet host"),
    "images_uncounted": Caveat("the server may have dropped the images", "use a vision model"),
    "incomplete": Caveat("the point was cut short", "use `--resume`"),
    "invalid_value": Caveat("an impossible value was left out", "check the engine's reporting"),
    "kv_cache_full": Caveat("the KV cache was nearly full", "enlarge it, or lower the load"),
    "kv_pool_capped": Caveat("free memory limited the KV pool", "lower the load"),
    "metrics_unread": Caveat("the server's metrics are missing", "check `--metrics-url`"),
    "model_misfit": Caveat("the fit misses measured points", "measure before deciding"),
    "monitor_died": Caveat("memory figures were lost", "redo the point"),
    "no_limit_assumed": Caveat("a prediction assumes no unseen limit", "measure a higher load"),
    "no_usage": Caveat("the server counted no tokens", "give `--tokenizer`"),
    "node_lost": Caveat("a node was lost while it ran the point", "check the cluster"),
    "nodes_differ": Caveat("the nodes are of unlike kinds", "compare only like nodes"),
    "not_installed": Caveat("a dry run's engine is missing", "install it, or give `--python`"),
    "not_predictable": Caveat("the run cannot tell a figure", "measure it"),
    "old_release": Caveat("this vLLM release omits some figures", "upgrade it"),
    "preempted": Caveat("requests were evicted and resumed", "enlarge the cache, or lower the load"),
    "prefix_not_cached": Caveat("shared prefixes missed the cache", "enable prefix caching"),
    "profiler_variables": Caveat("lmdeploy's profiler variables were ignored", "use `--torch-trace`"),
    "prompt_length": Caveat("the server counted another prompt length", "check `--tokenizer`"),
    "prompts_cached": Caveat("whole prompts came from the cache", "restart the server"),
    "prompts_reused": Caveat("rows were sent more than once", "raise `-n`"),
    "proxy": Caveat("requests went through a proxy", "use `--proxy none`"),
    "queue_growing": Caveat("requests arrive faster than they are served", "lower the rate"),
    "requests_ran_out": Caveat("the prompts ended before `--duration`", "use longer requests"),
    "resent": Caveat("reused connections closed, so requests went twice", "raise the server's keep-alive"),
    "reuse_changed": Caveat("rounding moved a trace's prefix reuse", "raise `--scale-lengths`"),
    "rounds_drift": Caveat("token time drifted across rounds", "raise `-w`, or check cooling"),
    "rows_skipped": Caveat("some rows were unusable", "mend them, or raise `--max-prompt-tokens`"),
    "setting_changed": Caveat("the engine overrode a setting", "check the value it used"),
    "short_output": Caveat("requests ended early", "compare only like lengths"),
    "single_dp_rank": Caveat("only one data-parallel rank ran", "use `--server-cmd`"),
    "slo_few_samples": Caveat("too few samples for an objective's percentile", "raise `-n`"),
    "slo_unmeasured": Caveat("an objective without samples counts as missed", "choose another metric"),
    "slow_attention": Caveat("transformers ran without flash attention", "install flash-attn"),
    "source_repeated": Caveat("the source text is shorter than a prompt", "use a longer one"),
    "split_queue": Caveat("requests queued in one client process", "raise `-c`"),
    "steady_window_short": Caveat("a probe was too briefly at full load", "lengthen it"),
    "stream_left_open": Caveat("finished responses were never ended", "check the server or proxy"),
    "subagents_in_turn": Caveat("sub-agents' requests were sent in turn", "expect a higher real load"),
    "synthetic_prompts": Caveat("random ids distort experts or speculation", "give `--prompt-source`"),
    "time_unit_guessed": Caveat(
        "a trace's time unit is doubtful", "rename the field `timestamp_s` or `timestamp_ms`"
    ),
    "trace_damaged": Caveat("a torch trace is cut short", "check disk space"),
    "trace_empty": Caveat("a torch trace has no operators", "try `--worker-prefix`"),
    "trace_failed": Caveat("the trace worker failed", "read its log"),
    "trace_missing": Caveat("the trace worker wrote nothing", "read its log"),
    "unexpected_cache_hits": Caveat("unrelated prompts hit the cache", "change `--seed`"),
    "unknown_release": Caveat("the engine is newer than any known", "if requests fail, downgrade"),
    "usage_conflict": Caveat("the server's token counts are inconsistent", "bypass any gateway"),
    "warmup_failed": Caveat("figures may include a cold start", "read the log"),
    "workload_simplified": Caveat("a prediction omits shared prefixes or pauses", "measure to confirm"),
}


def declared(name: str, table: Mapping[str, Quantity]) -> str:
    """`name`, checked: a misspelt one would read as a figure that nobody reported."""
    if name not in table:
        raise KeyError(f"{name!r} is not declared in protocol/names.py")
    return name


def plugin_name(name: str, own: Container[str]) -> str:
    """The name under which an engine's number is recorded: as given, unless that would pass for our own."""
    return _PLUGIN_PREFIX + name if name in own or name.startswith(_PLUGIN_PREFIX) else name
