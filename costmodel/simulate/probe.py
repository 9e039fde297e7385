"""Finds what each op runs, saves and allocates, by running it and its backward on fake tensors."""

import contextlib
import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar.ir.graph import Graph, Node, Value, derived, map_leaves, tensors_in
from autopar.ir.ops.base import aten
from autopar.ir.ops.cost import UNPROBED
from autopar.ir.placement import Place
from autopar.ir.sizes import concrete
from autopar.runtime.lower.local import bound
from autopar.torch_internals import FakeTensorMode, TorchDispatchMode, quiet_fake_tensors

_CPU = torch.device("cpu")
_PRODUCTS = {aten.mm: 0, aten.bmm: 0, aten.addmm: 1, aten.baddbmm: 1}  # The left factor's place.
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
_LOOK_UPS = {aten.gather, aten.index, aten.index_select, aten.embedding}
_UPDATES = {aten.scatter_add_, aten.scatter_, aten.index_add_, aten.index_put_}


class Kernel(NamedTuple):
    bytes: int
    product: tuple[int, int, int, int] | None = None  # m, n, k and batch, if it is a matmul.
    dtype: torch.dtype = torch.float32


@dataclass
class Direction:
    """One direction of one op, at its whole shapes."""

    kernels: list[Kernel] = field(default_factory=list)
    calls: int = 0
    scratch_bytes: int = 0  # At its peak, beyond what it returns or saves.


@dataclass
class Probe:
    forward: Direction = field(default_factory=Direction)
    backward: Direction = field(default_factory=Direction)
    saved: frozenset[int] = frozenset()  # Operands, outputs counting after inputs.
    saved_bytes: int = 0  # Of tensors that are not operands.
    views: bool = False  # Its outputs share the first input's memory.
    passed_grads: frozenset[int] = frozenset()  # Inputs whose gradient is the output's own memory.
    recycled_grads: frozenset[int] = frozenset()  # And those whose gradient is saved memory.


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _touched_bytes(tensor: Tensor) -> int:
    return min(tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes())


def _product(op: Any, args: Any, result: Any) -> tuple[int, int, int, int] | None:
    if op in _PRODUCTS:
        left, right = args[_PRODUCTS[op] : _PRODUCTS[op] + 2]
        return left.shape[-2], right.shape[-1], left.shape[-1], math.prod(left.shape[:-2])
    if op is aten.convolution:
        wide, weight, transposed, groups, passes = result, args[1], args[6], args[8], 1
        wide = args[0] if transposed else wide
    elif op is aten.convolution_backward:
        weight, transposed, groups, passes = args[2], args[7], args[9], sum(args[10][:2])
        wide = args[1] if transposed else args[0]
    else:
        return None
    positions = wide.numel() // max(weight.shape[0], 1)
    return positions, weight.shape[0] // groups, math.prod(weight.shape[1:]), groups * passes


class _Recorder(TorchDispatchMode):
    def __init__(self, record: Direction) -> None:
        super().__init__()
        self.record = record
        self.live: dict[int, int] = {}
        self.peak_bytes = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        outputs = tensors_in(result)
        if not outputs or op is aten.detach.default:
            return result
        inputs = tensors_in((args, kwargs))
        known = {_storage(tensor) for tensor in inputs}
        fresh = [tensor for tensor in outputs if _storage(tensor) not in known]
        for tensor in fresh:
            self.live[_storage(tensor)] = tensor.untyped_storage().nbytes()
            weakref.finalize(tensor.untyped_storage(), self.live.pop, _storage(tensor), None)
        self.peak_bytes = max(self.peak_bytes, sum(self.live.values()))
        self.record.calls += 1
        packet = op.overloadpacket
        if (fresh or op._schema.is_mutable) and packet not in _ALLOCATIONS:
            moved = inputs[1:] + outputs * 2 if packet in _LOOK_UPS else inputs + outputs
            moved = inputs[1:] * 2 if packet in _UPDATES else moved
            size = sum(map(_touched_bytes, moved))
            self.record.kernels.append(
                Kernel(size, _product(packet, args, result), outputs[0].dtype)
            )
        return result


@derived
def probes(graph: Graph, pattern: int) -> dict[Node, Probe]:
    """For the nodes of one pattern of block. They run in order, so each sees its real strides."""
    known: dict[Value, Tensor] = {}
    with _on_fake_tensors():
        return {node: _probe(graph, node, known) for node in graph.blocks[pattern].nodes}


@derived
def stage_probe(graph: Graph, stage: Node) -> Probe:
    with _on_fake_tensors():
        return _probe(graph, stage, {})


@contextlib.contextmanager
def _on_fake_tensors() -> Iterator[None]:
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    mode.cache_enabled = False
    with mode, quiet_fake_tensors(), torch.enable_grad():
        yield


def _probe(graph: Graph, node: Node, known: dict[Value, Tensor]) -> Probe:
    def empty(value: Value) -> Tensor:
        return torch.empty(concrete(value.shape, graph.example), dtype=value.dtype)

    if node.op in UNPROBED:
        return Probe()
    inputs = [
        (known[value] if value in known else empty(value))
        .detach()
        .requires_grad_(value.requires_grad)
        for value in node.inputs
    ]
    given, place = iter(inputs), Place(graph.example, {}, {})
    args, kwargs = map_leaves(
        (node.args, node.kwargs),
        lambda leaf: next(given) if isinstance(leaf, Value) else bound(leaf, place, _CPU),
    )
    probe = Probe()
    try:
        known.update(zip(node.outputs, _run(node, args, kwargs, inputs, probe)))
    except Exception:  # An op that fake tensors cannot run is taken as one pass over its operands.
        one_pass = Direction(
            [Kernel(sum(_touched_bytes(empty(v)) for v in (*node.inputs, *node.outputs)))], 1
        )
        return Probe(one_pass, Direction(one_pass.kernels * 2, 2), frozenset(range(len(inputs))))
    return probe


def _run(node: Node, args: Any, kwargs: Any, inputs: list[Tensor], probe: Probe) -> list[Tensor]:
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        saved[_storage(tensor)] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with (
        torch.autograd.graph.saved_tensors_hooks(note, lambda t: t),
        _Recorder(probe.forward) as seen,
    ):
        outputs = tensors_in(node.op(*args, **kwargs))
    storages = [_storage(tensor) for tensor in (*inputs, *outputs)]
    probe.views = bool(inputs) and storages[len(inputs)] == storages[0]
    probe.saved = frozenset(at for at, storage in enumerate(storages) if storage in saved)
    probe.saved_bytes = sum(size for storage, size in saved.items() if storage not in storages)
    probe.forward.scratch_bytes = seen.peak_bytes - sum(seen.live.values())
    ends = [t for t, value in zip(outputs, node.outputs) if value.requires_grad and t.requires_grad]
    wanted = [at for at, tensor in enumerate(inputs) if tensor.requires_grad]
    if ends and wanted:
        arriving = [torch.empty_like(tensor) for tensor in ends]
        with _Recorder(probe.backward) as seen:
            grads = torch.autograd.grad(
                ends, [inputs[at] for at in wanted], arriving, allow_unused=True
            )
        homes = {at: _storage(grad) for at, grad in zip(wanted, grads) if grad is not None}
        passed = set(map(_storage, arriving))
        probe.passed_grads = frozenset(at for at, home in homes.items() if home in passed)
        probe.recycled_grads = frozenset(
            at for at, h in homes.items() if h not in passed and h not in seen.live
        )
        probe.backward.scratch_bytes = seen.peak_bytes - sum(seen.live.values())
    return outputs
