"""A cluster profile: the devices, where they sit, and how long kernels and collectives take."""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Any, ClassVar

import msgspec

from autopar.costmodel.hardware import links
from autopar.costmodel.hardware.device import Device, KernelShape
from autopar.costmodel.hardware.links import HostMemory, Network, NodeLink, Spread, Topology
from autopar.costmodel.hardware.measurements import (
    CollectivePoint,
    CollectiveTable,
    KernelPoint,
    KernelTable,
    OpPoint,
    Paging,
    Waiting,
)
from autopar.errors import AutoparError
from autopar.files import check_replaceable, write_atomically
from autopar.records import Count, Natural, Share, one_of
from autopar.units import parse_bytes

FORMAT = 1
MAX_DEVICES = 1 << 17
DEFAULT_PORT = 29500
MIN_HOST_BYTES = 10**6  # Less is a figure that lacks its unit.
_MEMO_SIZE = 1 << 17


@dataclass(frozen=True)
class Host:
    """A node. Its i-th device runs `ranks[i]`."""

    hostname: str
    addr: str
    port: Count
    ranks: tuple[Natural, ...]


def uniform_hosts(devices: int, devices_per_node: int) -> tuple[Host, ...]:
    if not 1 <= devices <= MAX_DEVICES or devices_per_node < 1:
        raise AutoparError(
            f"a cluster holds 1 to {MAX_DEVICES} devices, and a node at least 1; "
            f"got {devices}, with {devices_per_node} to a node."
        )
    spans = [range(devices)[i : i + devices_per_node] for i in range(0, devices, devices_per_node)]
    return tuple(Host(f"node{i}", f"node{i}", DEFAULT_PORT, tuple(s)) for i, s in enumerate(spans))


@dataclass(frozen=True, repr=False)
class Cluster:
    name: str
    device: Device
    hosts: tuple[Host, ...]
    node_link: NodeLink
    network: Network
    host_memory: HostMemory
    # The share of a collective's time that is hidden when it runs beside compute.
    overlap: Share
    basis: Annotated[str, one_of("measured", "preset", "mixed")] = "preset"
    topology: Topology | None = None
    kernels: tuple[KernelPoint, ...] = ()
    collectives: tuple[CollectivePoint, ...] = ()
    warnings: tuple[str, ...] = ()
    waiting: Waiting | None = None
    paging: Paging | None = None
    ops: tuple[OpPoint, ...] = ()
    # A GPU's fastest half-precision matmuls load 16 bytes at a time.
    unaligned_slowdown: ClassVar[int] = 2

    def __repr__(self) -> str:
        return (
            f"Cluster({self.name}: {self.devices} x {self.device.model} "
            f"on {self.nodes} node{'s' * (self.nodes > 1)}, {self.basis})"
        )

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}  # No memos.

    @property
    def devices(self) -> int:
        return len(self._seats)

    @property
    def nodes(self) -> int:
        return len(self.hosts)

    @cached_property
    def devices_per_node(self) -> int:
        return max(len(host.ranks) for host in self.hosts)

    @property
    def device_type(self) -> str:
        return self.device.type

    @property
    def memory_bytes(self) -> int:
        return self.device.memory_bytes

    @property
    def host_memory_bytes(self) -> int:
        """What one device may offload. A CPU rank's memory is the host's, so it has none beside."""
        share = self.host_memory.capacity_bytes // self.devices_per_node
        return max(share - self.host_memory.reserve_bytes, 0) * (self.device_type == "cuda")

    def with_host_memory(self, size: int | str | None) -> "Cluster":
        """With this much in each node, as in `128GiB`. None keeps the profile's figure."""
        if size is None:
            return self
        if self.device_type != "cuda":
            raise AutoparError("a CPU rank's memory is the host's. Cap it with --memory.")
        if (node_bytes := parse_bytes(size)) < MIN_HOST_BYTES:
            raise AutoparError(
                f"the host's memory cannot be {node_bytes} bytes. Give a unit, as in 128GiB."
            )
        return replace(self, host_memory=replace(self.host_memory, capacity_bytes=node_bytes))

    def host_link_s(self, nbytes: int) -> float:
        """One copy between a device and pinned memory. The two ways are separate streams."""
        link = self.host_memory
        return link.latency_s + nbytes / link.bytes_per_s if nbytes else 0.0

    @property
    def launch_s(self) -> float:
        return self.device.launch_s

    def outside_bytes(self, communicators: int) -> int:
        """What a GPU holds beside torch's tensors."""
        each = self.device.communicator_bytes if self.device_type == "cuda" else 0
        return self.device.reserve_bytes + communicators * each

    def nodes_of(self, ranks: Iterable[int]) -> set[int]:
        seats = self._seats
        return {seats[rank][0] for rank in ranks}

    def peak_flops(self, dtype: str) -> float:
        """A rate that `matmul_s` never beats."""
        return self.device.peak_flops[dtype]

    def matmul_s(self, m: int, n: int, k: int, dtype: str, batch: int = 1) -> float:
        """`batch` products of (m x k) and (k x n), without the launch."""
        return self._kernel_s("matmul", dtype, (m, n, k, batch))

    def attention_s(
        self,
        batch: int,
        heads: int,
        kv_heads: int,
        q_len: int,
        kv_len: int,
        head_dim: int,
        dtype: str,
        causal: bool,
        backward: bool,
    ) -> float:
        """The fused kernel's forward pass, or its backward pass alone."""
        shape = (batch, heads, kv_heads, q_len, kv_len, head_dim, int(causal))
        return self._kernel_s("attention_backward" if backward else "attention", dtype, shape)

    def memory_s(self, nbytes: int) -> float:
        """An element-wise kernel that reads and writes `nbytes` in all."""
        return self._kernel_s("memory", "fp32", (nbytes,))

    def optimizer_s(self, elements: int, fused: bool) -> float:
        """One fp32 AdamW step over all of a rank's `elements`."""
        return self._kernel_s("optimizer_fused" if fused else "optimizer", "fp32", (elements,))

    def collective_s(self, op: str, nbytes: int, ranks: tuple[int, ...], sharing: int = 1) -> float:
        """`nbytes` is the whole buffer; `sharing` such groups use each node's network at once."""
        return self.spread_s(op, nbytes, self.spread(ranks, sharing))

    def to_dict(self) -> dict[str, Any]:
        size = {"format": FORMAT, "devices": self.devices, "nodes": self.nodes}
        return size | msgspec.json.decode(msgspec.json.encode(self.__getstate__(), enc_hook=float))

    def save(self, path: str | Path) -> None:
        """As JSON, with one host or measured point to a line."""

        def entry(value: Any) -> str:
            if isinstance(value, list) and value:
                return "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]"
            if isinstance(value, dict):
                pairs = (f"{json.dumps(key)}: {json.dumps(item)}" for key, item in value.items())
                return "{\n  " + ",\n  ".join(pairs) + "\n }"
            return json.dumps(value)

        lines = (f' "{key}": {entry(value)}' for key, value in self.to_dict().items())
        write_atomically(path, "{\n" + ",\n".join(lines) + "\n}\n")

    @staticmethod
    def check_replaceable(path: str | Path) -> None:
        """A profile that was written by hand is laid out otherwise."""
        check_replaceable(path, b'\n "format": ', b'\n "basis": ', b'\n "hosts": [\n  {"hostname"')

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(self.to_dict(), sort_keys=True).encode()).hexdigest()[:16]

    def formula_for(self, point: CollectivePoint) -> float:
        """What the links alone predict for a measured point, on a node's first devices."""
        group = point.group
        if self.topology:
            members = range(min(-(-point.ranks // point.nodes), len(self.topology.kinds)))
            group = group._replace(local_rate=self.topology.relative_rate(members))
        return links.formula_s(point.op, point.bytes, group, self.node_link, self.network)

    @cached_property
    def _seats(self) -> dict[int, tuple[int, int]]:
        return {
            rank: (node, index)
            for node, host in enumerate(self.hosts)
            for index, rank in enumerate(host.ranks)
        }

    @cached_property
    def spread(self) -> Callable[[tuple[int, ...], int], Spread]:
        @lru_cache(4096)
        def group(ranks: tuple[int, ...], sharing: int) -> Spread:
            members = defaultdict(list)
            for rank in set(ranks):
                node, index = self._seats[rank]
                members[node].append(index)
            rate = 1.0
            if self.topology and members:
                rate = min(map(self.topology.relative_rate, {tuple(m) for m in members.values()}))
            size = sum(map(len, members.values()))
            return Spread(size, len(members), max(sharing, 1) if len(members) > 1 else 1, rate)

        return group

    @cached_property
    def _kernel_s(self) -> Callable[[str, str, KernelShape], float]:
        measured = defaultdict(list)
        for point in self.kernels:
            measured[point.kind, point.dtype].append(point)
        tables = {key: KernelTable(self.device, points) for key, points in measured.items()}

        @lru_cache(_MEMO_SIZE)
        def kernel_s(kind: str, dtype: str, shape: KernelShape) -> float:
            peak_flops = self.peak_flops(dtype)
            if not all(shape[:6]):  # An empty shard. The seventh entry is attention's flag.
                return 0.0
            seconds = self.device.formula_s(kind, dtype, shape)
            if table := tables.get((kind, dtype)):
                seconds *= table.correction(shape)
            return max(seconds, 2 * math.prod(shape) / peak_flops) if kind == "matmul" else seconds

        return kernel_s

    @cached_property
    def spread_s(self) -> Callable[[str, int, Spread], float]:
        measured = defaultdict(list)
        for point in self.collectives:
            measured[point.op, point.nodes > 1].append(point)
        tables = {key: CollectiveTable(self.formula_for, pts) for key, pts in measured.items()}

        @lru_cache(_MEMO_SIZE)
        def collective_s(op: str, nbytes: int, group: Spread) -> float:
            if group.ranks < 2:
                return 0.0
            seconds = links.formula_s(op, nbytes, group, self.node_link, self.network)
            table = tables.get((op, group.nodes > 1))
            return seconds * table.correction(nbytes, group) if table else seconds

        return collective_s
