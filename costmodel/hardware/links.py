"""The links to the host, in a node and between nodes, and the formulas that time collectives."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

from autopar.costmodel.hardware.device import Sharpness, blend
from autopar.records import Count, Natural, NotNegative, Positive, one_of

OPS = ("allreduce", "reduce", "broadcast", "allgather", "reduce_scatter", "alltoall", "sendrecv")
# A tree keeps fewer links busy than a ring, and a lone send fewer of NCCL's channels.
_TREE_EFFICIENCY = 0.85
_SEND_EFFICIENCY = 0.9
# NCCL takes the quicker of a low-latency protocol and a full-rate one: the factor on each hop's
# latency, and the share of the bandwidth.
_PROTOCOLS = ((1.0, 0.4), (3.0, 1.0))
# Which fitted curve stands in for an op that has none.
_LIKE = {"broadcast": "reduce_scatter", "reduce": "reduce_scatter", "sendrecv": "alltoall"}


def bus_factor(op: str, ranks: int) -> float:
    """Bus bandwidth over algorithm bandwidth, as nccl-tests defines it."""
    if op in ("broadcast", "reduce", "sendrecv"):
        return 1.0
    return (2 if op == "allreduce" else 1) * (ranks - 1) / ranks


def _steps(op: str, ranks: int) -> int:
    return 1 if op == "sendrecv" else (2 if op == "allreduce" else 1) * (ranks - 1)


@dataclass(frozen=True)
class Curve:
    """One op on one group size within a node: its latency and its limiting bus bandwidth."""

    op: Annotated[str, one_of(*OPS)]
    ranks: Count
    latency_s: Positive
    bytes_per_s: Positive
    sharpness: Sharpness


@dataclass(frozen=True)
class NodeLink:
    """What joins the devices of a node. `latency_s` is for one hop of a ring."""

    bytes_per_s: Positive
    latency_s: Positive = 1e-6
    overhead_s: NotNegative = 5e-6
    # The switch adds as it forwards (NVLink SHARP), which also halves two nodes' traffic.
    reduces_in_switch: bool = False
    curves: tuple[Curve, ...] = ()
    # How many devices it joins where it reaches beyond a node, as in a rack of 72; else 0.
    domain_devices: Natural = 0

    def curve(self, op: str, ranks: int) -> Curve:
        latency_s = self.overhead_s + _steps(op, ranks) * self.latency_s
        known = [c for c in self.curves if c.op == op] or [
            c for c in self.curves if c.op == _LIKE.get(op)
        ]
        if not known:
            return Curve(op, ranks, latency_s, self.bytes_per_s, 1.0)
        near = min(known, key=lambda curve: abs(math.log(curve.ranks / ranks)))
        latency_s *= near.latency_s / (self.overhead_s + _steps(op, near.ranks) * self.latency_s)
        rate = near.bytes_per_s
        if op == "sendrecv":  # One direction of one pair reaches the best rate of any group.
            rate = max(curve.bytes_per_s for curve in known)
        return Curve(op, ranks, latency_s, rate, near.sharpness)

    def scaled(self, latency: float, rate: float) -> "NodeLink":
        return replace(
            self,
            bytes_per_s=self.bytes_per_s * rate,
            latency_s=self.latency_s * latency,
            overhead_s=self.overhead_s * latency,
            curves=tuple(
                replace(c, latency_s=c.latency_s * latency, bytes_per_s=c.bytes_per_s * rate)
                for c in self.curves
            ),
        )


@dataclass(frozen=True)
class Network:
    """What joins the nodes. `bytes_per_s` is what one NIC sustains in one direction."""

    bytes_per_s: Positive
    nics: Count = 1
    latency_s: Positive = 5e-6
    overhead_s: NotNegative = 10e-6
    # A hop within a node, in a ring or tree that also crosses the network.
    local_hop_s: NotNegative = 2e-6
    sharpness: Sharpness = 1.0

    def scaled(self, latency: float, rate: float) -> "Network":
        return replace(
            self,
            bytes_per_s=self.bytes_per_s * rate,
            latency_s=self.latency_s * latency,
            overhead_s=self.overhead_s * latency,
            local_hop_s=self.local_hop_s * latency,
        )

    def rate(self, ranks_per_node: float, sharing: int) -> float:
        """One group's bytes per second out of a node: a NIC per rank, while there are enough."""
        return self.bytes_per_s * min(ranks_per_node, self.nics / sharing)


@dataclass(frozen=True)
class HostMemory:
    """A node's memory, and a device's copies one way while all the node's devices copy."""

    bytes_per_s: Positive
    latency_s: NotNegative = 10e-6
    capacity_bytes: Natural = 0  # 0 if it is not known: then the search offloads nothing.
    reserve_bytes: Natural = 4 << 30  # For each rank's process: torch, CUDA and the data.


@dataclass(frozen=True)
class Topology:
    """The link between each two devices of a node, by local index. All nodes are alike."""

    kinds: tuple[tuple[str, ...], ...]
    bytes_per_s: tuple[tuple[Positive, ...], ...]

    def rate(self, members: Sequence[int]) -> float:
        """The bandwidth of rings over `members`."""
        size = len(self.kinds)
        kinds = {self.kinds[a][b] for a in range(size) for b in range(size) if a != b}
        direct = {
            a: [b for b in members if b != a and self.kinds[a][b].removeprefix("NV").isdecimal()]
            for a in members
        }
        reached = {members[0]}
        for _ in members:
            reached |= {b for a in reached for b in direct[a]}
        # Behind a switch every pair shows all of a device's NVLinks; in a mesh they add up.
        switched = len(kinds) == 1 and size > 4
        if len(reached) == len(members) and not switched:
            return min(sum(self.bytes_per_s[a][b] for b in direct[a]) for a in members)
        return min(self.bytes_per_s[a][b] for a in members for b in members if a != b)

    def relative_rate(self, members: Sequence[int]) -> float:
        return self.rate(members) / self.rate(range(len(self.kinds))) if len(members) > 1 else 1.0


class Spread(NamedTuple):
    """All that a collective's time depends on in its members."""

    ranks: int
    nodes: int = 1  # Those that one NodeLink joins count as one.
    sharing: int = 1
    # Bandwidth among its members within a node, over that of the whole node.
    local_rate: float = 1.0


def formula_s(op: str, nbytes: float, group: Spread, link: NodeLink, network: Network) -> float:
    ranks, nodes = group.ranks, group.nodes
    if nodes == 1:
        curve = link.curve(op, ranks)
        transfer_s = nbytes * bus_factor(op, ranks) / (curve.bytes_per_s * group.local_rate)
        return blend(curve.latency_s, transfer_s, curve.sharpness)

    def total_s(local_hops: float, network_hops: float, transfer_s: float) -> float:
        hops_s = local_hops * network.local_hop_s + network_hops * network.latency_s
        return min(
            blend(network.overhead_s + hops_s * delay, transfer_s / share, network.sharpness)
            for delay, share in _PROTOCOLS
        )

    def local_rate(op: str) -> float:
        if ranks == nodes:
            return math.inf
        return link.curve(op, math.ceil(per_node)).bytes_per_s * group.local_rate

    per_node = ranks / nodes
    rate = network.rate(per_node, group.sharing)
    if op == "sendrecv":
        return total_s(0, 1, nbytes / (network.rate(1, group.sharing) * _SEND_EFFICIENCY))
    if op == "alltoall":
        leaving = nbytes * per_node * (nodes - 1) / nodes
        staying = nbytes * (per_node - 1) / ranks
        transfer_s = max(leaving / (rate * _SEND_EFFICIENCY), staying / local_rate(op))
        return total_s(ranks - per_node, 1, transfer_s)

    # A ring enters and leaves each node once per NIC, and runs at the pace of its slowest link.
    laps = 2 if op == "allreduce" else 1
    ring_rate = min(rate, local_rate("reduce_scatter"))
    ring_s = total_s(
        laps * (ranks - nodes), laps * (nodes - 1), nbytes * bus_factor(op, ranks) / ring_rate
    )
    if op != "allreduce":
        return ring_s
    # NCCL's double binary tree over the nodes, with a chain inside each: up, then down.
    crossing = 1.0 if nodes == 2 and link.reduces_in_switch else 2 / _TREE_EFFICIENCY
    transfer_s = nbytes * max(crossing / rate, 2 * (1 - 1 / per_node) / local_rate(op))
    return min(ring_s, total_s(2 * (per_node - 1), 2 * math.log2(nodes), transfer_s))
