"""`--client-nodes`: an agent on each of the nodes that send a point's streams."""

from __future__ import annotations

import contextlib
import ipaddress
import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from profile_generation.client.agent import Agent, Offer
from profile_generation.errors import UsageError
from profile_generation.placement.ray.connection import NORMAL_PRIORITY
from profile_generation.protocol.nodes import ClientNode
from profile_generation.settings.server_setup import endpoint_for
from profile_generation.system import interrupts
from profile_generation.version import __version__
from profile_generation.workload.plans import warmup_size
from profile_generation.workload.spec import PointSpec

START_S = 120.0
POLL_S = 0.2
#: An entry of `ray.nodes()`.
_RayNode = dict[str, Any]


class ClientNodes:
    """The agents of a run, each with a CPU reserved for every client process. Refuses points that they cannot hold."""

    def __init__(self, specs: Sequence[PointSpec]) -> None:
        self._specs = specs
        self._count = specs[0].settings.client_nodes or 1
        self._cpus = specs[0].settings.client_processes
        #: Each agent's actor and its offer, by Ray's id of the node.
        self._actors: dict[str, Any] = {}
        self._offers: dict[str, Offer] = {}

    def open(self) -> None:
        if len(nodes := self._candidates()) < self._count:
            raise UsageError(
                f"--client-nodes {self._count} needs as many nodes with a CPU for each of --client-processes "
                f"{self._cpus}, and the cluster has {len(nodes)}. Add nodes with `ray start --address`, or lower one "
                "of those flags."
            )
        self._start(nodes[: self._count])

    def for_next_point(self) -> tuple[ClientNode, ...]:
        """A lost node is replaced if the cluster has a spare; if not, the worker will fail to reach it."""
        for node_id in [each for each, actor in self._actors.items() if not _answers(actor)]:
            self._replace(node_id)
        return tuple(offer.node for offer in self._offers.values())

    def close(self) -> None:
        with interrupts.shielded():
            for actor in self._actors.values():
                ray.kill(actor)

    def _replace(self, lost_id: str) -> None:
        """Try each spare, and the node itself last, since Ray lists a dead node as alive for a while."""
        ray.kill(self._actors[lost_id])
        actors, offers = self._actors, self._offers
        kept = [node_id for node_id in actors if node_id != lost_id]
        spares = [each for each in self._candidates() if each["NodeID"] not in kept]
        for spare in sorted(spares, key=lambda each: each["NodeID"] == lost_id):
            self._actors = {node_id: actors[node_id] for node_id in kept}
            self._offers = {node_id: offers[node_id] for node_id in kept}
            with contextlib.suppress(UsageError):  # the spare is dead too, or unfit
                return self._start([spare])
            if actor := self._actors.get(spare["NodeID"]):
                ray.kill(actor)
        self._actors, self._offers = actors, offers

    def _candidates(self) -> list[_RayNode]:
        """The nodes that are large enough, best first: one with GPUs may hold the server, and this one gathers."""
        here = ray.get_runtime_context().get_node_id()
        nodes = [
            each for each in ray.nodes() if each["Alive"] and each["Resources"].get("CPU", 0) >= self._cpus
        ]
        return sorted(
            nodes, key=lambda each: ("GPU" in each["Resources"], each["NodeID"] == here, _name(each))
        )

    def _start(self, nodes: list[_RayNode]) -> None:
        _check_loopback(self._specs, nodes)
        agent = ray.remote(num_cpus=self._cpus, runtime_env={"env_vars": NORMAL_PRIORITY})(Agent)
        for node in nodes:
            there = agent.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            )
            self._actors[node["NodeID"]] = there.remote(_name(node), node["NodeManagerAddress"])
        for node in nodes:
            self._offers[node["NodeID"]] = _offer(self._actors[node["NodeID"]], _name(node))
        for spec in self._specs:
            _check_room(spec, list(self._offers.values()))


def _name(node: _RayNode) -> str:
    return f"{node['NodeManagerHostname']} {node['NodeID'][:8]}"


def _answers(actor: Any) -> bool:
    with contextlib.suppress(UsageError):
        return bool(_offer(actor, ""))
    return False


def _offer(actor: Any, name: str) -> Offer:
    answer, deadline_s = actor.offer.remote(), time.monotonic() + START_S
    while not ray.wait([answer], timeout=POLL_S)[0]:
        interrupts.check()
        if time.monotonic() > deadline_s:
            raise UsageError(
                f"Ray started no client on the node {name} within {START_S:g} s. `ray status` shows what holds "
                "its CPUs."
            )
    remedy = f"Check that every node has profile_generation {__version__} in Ray's own Python."
    try:
        offer: Offer = ray.get(answer)
    except ray.exceptions.RayError as error:
        cause = str(error).strip().rpartition("\n")[2].rstrip(".")
        raise UsageError(f"the client on the node {name} did not start: {cause}. {remedy}") from None
    if offer.version != __version__:
        raise UsageError(f"the node {name} has profile_generation {offer.version}. {remedy}")
    return offer


def _check_loopback(specs: Sequence[PointSpec], nodes: list[_RayNode]) -> None:
    """Refuse an address that would lead each node to a server of its own."""
    others = [each for each in nodes if each["NodeManagerAddress"] != ray.util.get_node_ip_address()]
    for host in {endpoint_for(spec.settings, spec.settings.url or "").first_hop[0] for spec in specs}:
        if others and _is_loopback(host):
            raise UsageError(
                f"on the node {_name(others[0])}, {host} is that node itself. Give --url, and any proxy, by an "
                "address that every node can reach."
            )


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return f".{host.rstrip('.')}".endswith(".localhost")


def _check_room(spec: PointSpec, offers: Sequence[Offer]) -> None:
    """Refuse a node that would run out of ports or descriptors. Nodes at one address share its ports."""
    is_open = spec.rate is not None or spec.dataset.timed
    # How many streams an open loop holds depends on the server, so only its warm-up is known.
    streams = warmup_size(spec)[0] if is_open else spec.most_sessions
    neighbours = Counter(offer.node.host for offer in offers)
    for offer in offers:
        nodes = neighbours[offer.node.host]
        held = min(streams, math.ceil(streams / len(offers)) * nodes)
        if shortage := offer.limits.shortage(held, spec.settings.client_processes * nodes):
            raise UsageError(
                f"the client node {offer.node.name} cannot hold its part of the point {spec.id}: {shortage} "
                "A node has the limit on open files that its `ray start` had."
            )
