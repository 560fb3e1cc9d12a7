"""Our HTTP client's error beside vLLM's Rust client and AIPerf, against a server that notes its own times.

benchmarks/peers/install.sh .cache/peers
python -m benchmarks.reach [steady] [long] [cost] [stalls] [memory]

The first three are the default, and take under ten minutes. The tables are Markdown, for docs/accuracy.md.
"""

import argparse
import dataclasses
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
import trustme

from benchmarks import peers
from benchmarks.usage import Usage, peak_memory_bytes
from profile_generation.analysis.latency import metrics
from profile_generation.client.transport import inbox
from profile_generation.diagnostics.calibrate import ROUNDS, Calibration
from profile_generation.diagnostics.reference.replies import MODEL, Schedule
from profile_generation.diagnostics.reference.truth import reference
from profile_generation.report.table import Table, figure, size
from profile_generation.supervise.worker_process import BOOT_SCRIPT
from profile_generation.system.limits import raise_file_limit
from tests.support.command import CACHE, measure

TOKENS = 128
STALLING = Schedule(gap_ms=50, tokens_per_chunk=4, stall_ms=300, stall_every=8)
#: With this, a chat event has about 350 bytes.
CHAT_SIZED = Schedule(id_bytes=100)
#: The runs at each number of streams. At the last the server is saturated, and a run takes longer.
RUNS = {1024: 5, 2048: 5, 4096: 1}
LONG_S = 120
NAMES = {
    "ours": "profile-generation",
    "vllm_rs": "vLLM's Rust client",
    "aiperf": "AIPerf",
    "floor": "floor.py",
}


@dataclasses.dataclass(frozen=True)
class Outcome:
    """An error is the distance from the client's figure to the server's own for the same requests."""

    ttft_p99_ms: float
    gap_p50_ms: float
    gap_p99_ms: float
    delivered: float
    #: These three are from the measured requests' time alone. A client is all its processes.
    client_us: float
    server_us: float
    memory_bytes: float


def error_text(error_ms):
    return f"{error_ms:.3f}" if error_ms < 0.01 else figure(error_ms)


#: For each field of `Outcome`: its header, and how it is written.
COLUMNS = {
    "ttft_p99_ms": ("first-token p99 error, ms", error_text),
    "gap_p50_ms": ("gap p50 error, ms", error_text),
    "gap_p99_ms": ("gap p99 error, ms", error_text),
    "delivered": ("load delivered", "{:.1%}".format),
    "client_us": ("client's CPU a chunk, µs", "{:.1f}".format),
    "server_us": ("server's CPU a chunk, µs", "{:.1f}".format),
    "memory_bytes": ("client's peak memory", size),
}
ERRORS = ["ttft_p99_ms", "gap_p50_ms", "gap_p99_ms", "delivered"]


def ours(_, job):
    """The whole command as a user runs it, with its monitor and its saving."""
    done = measure(
        job.folder, MODEL, "--url", job.url, "-c", job.streams, "-tr", job.rounds,
        "-pt", peers.PROMPT_TOKENS, "-ct", job.tokens,
        *(["--api", "chat"] if job.chat else []), *(["--ca-file", job.ca_file] if job.ca_file else []),
    )  # fmt: skip
    if done.status:
        raise RuntimeError(done.output)
    found = done.points[0]["metrics"]
    gaps = found["chunk_gap_ms"]
    return peers.Reported(found["requests_ok"], found["ttft_ms"]["p99"], gaps["p50"], gaps["p99"])


def certificate(folder):
    """One file with the server's key, its certificate and the authority's."""
    authority, path = trustme.CA(), folder / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(path)
    authority.cert_pem.write_to_path(path, append=True)
    return path


def run_once(name, home, streams, schedule, rounds=ROUNDS, chat=False, tls=False):
    began_s = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        pem = certificate(Path(folder)) if tls else None
        with reference(schedule, pem) as server:
            job = peers.Job(server.url, streams, rounds, TOKENS, Path(folder), chat, pem)
            with Usage(server.pid) as usage:
                said = (ours if name == "ours" else getattr(peers, name))(home.resolve(), job)
            truth = server.truth(job.requests)
    true = metrics([truth])
    if not said.requests == true.requests_ok == job.requests:
        raise RuntimeError(
            f"of {job.requests} requests, {said.requests} were reported and {true.requests_ok} served"
        )
    client_s, server_s, memory_bytes = usage.between(truth.start_ns, truth.chunk_ns.max())
    outcome = Outcome(
        abs(said.ttft_p99_ms - true.ttft_ms.p99),
        abs(said.gap_p50_ms - true.chunk_gap_ms.p50),
        abs(said.gap_p99_ms - true.chunk_gap_ms.p99),
        true.output_tok_per_s / server.ideal_tok_per_s(streams, TOKENS),
        client_s * 1e6 / len(truth.chunk_ns),
        server_s * 1e6 / len(truth.chunk_ns),
        memory_bytes,
    )
    print(f"{time.monotonic() - began_s:.0f} s:", name, streams, *cells([outcome], COLUMNS), file=sys.stderr)
    return outcome


def in_turns(arguments, runs, *load, names=None, **options):
    """Each client's outcomes. They take turns, so that all meet the same noise."""
    found = {name: [] for name in names or ["ours", *arguments.peers]}
    for _ in range(arguments.runs or runs):
        for name, outcomes in found.items():
            outcomes.append(run_once(name, arguments.home, *load, **options))
    return found


def cells(outcomes, fields):
    """The median of the runs, and their range."""
    found = []
    for field in fields:
        show, values = COLUMNS[field][1], [getattr(each, field) for each in outcomes]
        low, high = show(min(values)), show(max(values))
        found.append(show(statistics.median(values)) + (f" ({low}–{high})" if low != high else ""))
    return found


def table(title, first_header, groups, fields, notes=()):
    rows = [
        [label, NAMES[name], *cells(outcomes, fields)]
        for label, found in groups.items()
        for name, outcomes in found.items()
    ]
    return Table(title, [first_header, "client", *(COLUMNS[each][0] for each in fields)], rows, list(notes))


def missed_targets(streams, own_runs, rust_runs):
    own, rust = (
        Outcome(*map(statistics.median, zip(*map(dataclasses.astuple, runs))))
        for runs in (own_runs, rust_runs)
    )
    fiftieth = {"a fiftieth of its first-token error": own.ttft_p99_ms <= rust.ttft_p99_ms / 50}
    targets = {
        1024: {
            "99% of the load": own.delivered >= 0.99,
            **fiftieth,
            "a gap p99 error under 0.2 ms in every run": all(run.gap_p99_ms < 0.2 for run in own_runs),
        },
        2048: {
            "98% of the load, and no less than its": own.delivered >= max(0.98, rust.delivered),
            **fiftieth,
            "a gap p50 error under 0.1 ms": own.gap_p50_ms < 0.1,
            "a gap p99 error below its": own.gap_p99_ms < rust.gap_p99_ms,
        },
        4096: {
            **{
                f"no greater {COLUMNS[each][0]}": getattr(own, each) <= getattr(rust, each)
                for each in ERRORS[:3]
            },
            "no less load": own.delivered >= rust.delivered,
        },
    }
    missed = [words for words, holds in targets[streams].items() if not holds]
    return f"{streams:,} streams, targets beside the Rust client: " + (
        f"MISSED {'; '.join(missed)}." if missed else "all hold."
    )


def against_targets(title, found, fields):
    notes = [
        missed_targets(streams, each["ours"], each["vllm_rs"])
        for streams, each in found.items()
        if streams in RUNS and "vllm_rs" in each
    ]
    return table(title, "streams", {f"{streams:,}": each for streams, each in found.items()}, fields, notes)


def steady(arguments):
    found = {
        each: in_turns(arguments, RUNS.get(each, 1), each, Schedule()) for each in arguments.streams or RUNS
    }
    return against_targets("One token every 25 ms", found, [*ERRORS, "client_us", "server_us"])


def long(arguments):
    """Ours alone, unless --streams is given: a peer's run would take as long again."""
    rounds = -(-LONG_S * 10**9 // Schedule().chunks(TOKENS)[-1][0])
    names = None if arguments.streams else ["ours"]
    found = {
        each: in_turns(arguments, 1, each, Schedule(), names=names, rounds=rounds)
        for each in arguments.streams or [2048]
    }
    return against_targets(f"A point of {LONG_S} s", found, [*ERRORS, "client_us", "memory_bytes"])


def cost(arguments):
    """Plain completions are in `steady`, so here they are for floor.py alone."""
    streams, clients = (arguments.streams or [1024])[0], ["ours", *arguments.peers]
    able = [name for name in clients if name in ("ours", "vllm_rs")]
    found = {
        "completions": in_turns(arguments, 1, streams, Schedule(), names=["floor"], rounds=1),
        "chat": in_turns(arguments, 1, streams, CHAT_SIZED, names=able, rounds=1, chat=True),
        "chat over TLS": in_turns(
            arguments, 1, streams, CHAT_SIZED, names=able, rounds=1, chat=True, tls=True
        ),
    }
    return table(f"CPU time at {streams:,} streams", "events", found, ["client_us", "server_us"])


def stalls(arguments):
    found = {f"{each:,}": in_turns(arguments, 3, each, STALLING) for each in arguments.streams or [1024]}
    return table(
        "Four tokens every 50 ms, and a stall of 300 ms every eight chunks", "streams", found, ERRORS
    )


def memory(_):
    rows = []
    for token_bytes in (4, 4096, 32768):
        with (
            reference(Schedule(gap_ms=10, token_bytes=token_bytes)) as server,
            Calibration("http", server) as probe,
        ):
            measured, _ = probe.measure(64, TOKENS)
            (worker,) = (each for each in psutil.Process().children() if str(BOOT_SCRIPT) in each.cmdline())
            peak_bytes = peak_memory_bytes(worker.pid)
        rows.append([size(int(measured.chunk_tokens.sum()) * token_bytes), size(peak_bytes)])
    return Table("Client memory for the same tokens", ["text received", "peak memory"], rows)


CASES = {each.__name__: each for each in (steady, long, cost, stalls, memory)}


def show(found):
    lines = [found.headers, ["---"] * len(found.headers), *found.rows]
    print(
        f"\n{found.title}\n",
        *(f"| {' | '.join(line)} |" for line in lines),
        *found.notes,
        sep="\n",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", default=["steady", "long", "cost"])
    parser.add_argument("--home", type=Path, default=CACHE / "peers", help="where the peers are installed")
    parser.add_argument("--peers", nargs="*", choices=["vllm_rs", "aiperf", "floor"], default=["vllm_rs"])
    parser.add_argument("--streams", type=int, nargs="+", help="default: each case's own")
    parser.add_argument("--runs", type=int, help="default: each case's own")
    arguments = parser.parse_args()
    if not set(arguments.cases) <= set(CASES):
        parser.error(f"the cases are {', '.join(CASES)}")
    needs_peers = set(arguments.cases) - {"memory"} and set(arguments.peers) - {"floor"}
    if needs_peers and not (arguments.home / "tokenizer").exists():
        parser.error(f"the peers are not installed. Run: benchmarks/peers/install.sh {arguments.home}")
    print(f"Our client reads {'with' if inbox.compiled else 'WITHOUT'} its compiled reader.")
    raise_file_limit()  # the peers inherit it
    for case in arguments.cases:
        show(CASES[case](arguments))


if __name__ == "__main__":
    main()
