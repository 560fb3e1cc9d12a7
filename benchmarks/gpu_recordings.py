"""Reads token times from real GPUs.

A folder has a .npz file for each set-up, repacked from the raw data of github.com/IBM/LLM-performance-prediction
(CDLA-Permissive-2.0): closed loops of 1 to 128 users that send for 120 s. Its arrays have one value for each
request, sorted by `users` and start: `status` (0 succeeded, 1 failed, 2 cut off), `start_ms`, `end_ms` (-1 if
unknown), `input_tokens`, `output_tokens` and `chunks`. `chunk_ms` has the requests' arrival times end to end.
"""

import heapq

import numpy as np

from profile_generation.protocol.recorder import FAILED, OK
from profile_generation.store.recording import Recording

#: Short requests survive more often, so a level with more failures than this is not scored.
MOST_FAILED = 0.05


def recording(data, users):
    rows = data["users"] == users
    level = {name: values[rows].astype(np.int64) for name, values in data.items() if name != "chunk_ms"}
    chunk_ms = data["chunk_ms"][np.repeat(rows, data["chunks"])].astype(np.int64)
    chunks, status, start_ms = level["chunks"], level["status"], level["start_ms"]
    end_ms = np.where(level["end_ms"] < 0, chunk_ms.max(), level["end_ms"])
    output = np.where(status == OK, level["output_tokens"], chunks)
    # A token without text has no time of its own. Nearly always it is the first, and comes with the second.
    chunk_tokens = np.ones(len(chunk_ms), np.int32)
    chunk_tokens[(np.cumsum(chunks) - chunks)[chunks > 0]] += (output - chunks)[chunks > 0]
    # The source does not say who sent what, so each request goes to the user who was free first.
    free = [(-1, user) for user in range(users)]
    sessions = [
        heapq.heapreplace(free, (end, free[0][1]))[1] for end in np.maximum(start_ms, end_ms).tolist()
    ]
    return Recording(
        start_ns=0,
        streamed=True,
        request_conversation=np.arange(len(chunks)),
        request_turn=np.zeros(len(chunks), np.int64),
        request_session=np.array(sessions),
        request_prompt_tokens=level["input_tokens"],
        request_asked_tokens=level["output_tokens"],
        request_start_ns=start_ms * 10**6,
        request_sent_ns=start_ms * 10**6,
        request_end_ns=end_ms * 10**6,
        request_outcome=status,
        request_chunks=chunks,
        request_output_tokens=output,
        request_cause=np.where(status == FAILED, "server_error", ""),
        chunk_ns=chunk_ms * 10**6,
        chunk_tokens=chunk_tokens,
        facts={},
        series={},
    )
