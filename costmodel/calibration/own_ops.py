"""Times the ops of some Programs on this machine, at their local shapes, for a profile."""

import dataclasses
import functools
import io
import math
import operator
import pickle
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import cloudpickle
import torch

from autopar.costmodel.calibration.bench_blocks import (
    BACKWARD,
    COLD_BYTES,
    BlockCase,
    Input,
    Times,
    time_blocks,
)
from autopar.costmodel.calibration.machine import free_host_bytes
from autopar.costmodel.hardware.cluster import Cluster
from autopar.costmodel.hardware.measurements import OpPoint
from autopar.costmodel.presets import gpu_for_model
from autopar.costmodel.simulate.block import BlockPricer
from autopar.costmodel.simulate.step import pricer_for
from autopar.costmodel.simulate.timed import Unit, op_table, timed_s
from autopar.errors import AutoparError
from autopar.ir.graph import Node, Value
from autopar.ir.ops.spans import Spans
from autopar.ir.placement import window
from autopar.ir.sharding.dist_attr import OpAttr
from autopar.runtime.lower.hoisted.counted_rows import counted_share, is_counted_rows
from autopar.runtime.lower.hoisted.masks import is_mask, planned_mask_form
from autopar.runtime.lower.partition import BlockProgram, Call, Feed, Move
from autopar.runtime.lower.program import Program
from autopar.runtime.ranks.launch import run_ranks
from autopar.runtime.ranks.process import available_cores, start_process_group, usable_gpus
from autopar.torch_internals import OpOverload

_LEAST_PASSES = 2  # One to warm up, and one that counts.
_USABLE_SHARE = 0.8  # Of the free memory.


class Sample(NamedTuple):
    """A block to time, and what the formulas say of it."""

    case: BlockCase
    units: list[Unit]
    added_s: Counter[int]  # By step: sums of gradients, which are timed with it but priced apart.
    pass_s: float
    peak_bytes: int


class Timed(NamedTuple):
    points: list[OpPoint]
    left_out: list[str]  # Why, for each block that was not timed.


def check_same_device(cluster: Cluster) -> None:
    device, on_gpu = cluster.device, usable_gpus() > 0
    here = torch.cuda.get_device_properties(0).name if on_gpu else "CPU"
    if on_gpu != (device.type == "cuda") or (
        on_gpu and (gpu_for_model(here) or here) != (gpu_for_model(device.model) or device.model)
    ):
        raise AutoparError(
            f"ops are timed on this machine's {here}, but {cluster.name} has {device.model}. "
            "Run this on one of its devices, or leave out --cluster."
        )


def _input(pricer: BlockPricer, feed: Feed) -> Input:
    value, graph = feed.value, pricer.graph
    shape = window(value.shape, feed.layout, pricer.place).local_shape
    if is_counted_rows(value):
        return Input(feed, shape, math.ceil(shape[0] * counted_share(graph, value)))
    form = planned_mask_form(graph, value) if is_mask(value) else None
    return Input(feed, shape, form.repeated(shape[0]) if isinstance(form, Spans) else form)


def _samples(program: Program, cluster: Cluster) -> Iterator[Sample]:
    pricer = pricer_for(program, cluster)
    patterns = (block.pattern for block in program.graph.blocks)
    for (pattern, block), count in Counter(zip(patterns, program.blocks)).items():
        memory, cost = pricer.memory(pattern, block, False), pricer.block(pattern, block, False)
        weights = [
            pricer.bytes(f.value, f.layout) for f in block.feeds if f.value.kind == "parameter"
        ]
        given = sum(pricer.bytes(f.value, f.layout) for f in block.feeds if not is_mask(f.value))
        copies = min(-(-count // program.mesh.pp), -(-COLD_BYTES // max(memory.kept + given, 1)))
        units, added_s = pricer.units(pattern, block), Counter[int]()
        for at, operand, work in pricer.added_gradients(pattern, block):
            step = block.body[at]
            if isinstance(step, Move) or step.op.node.inputs[operand].kind != "parameter":
                added_s[at] += timed_s(work, cluster)  # type: ignore[assignment]
        case = BlockCase(
            block,
            tuple(_input(pricer, feed) for feed in block.feeds),
            pricer.place,
            pricer.grad_dtype,
            program.micro_batches == 1,
            copies,
        )
        work_s = cost.total_s + cost.hidden_s - cost.forward_exposed_s - cost.backward_exposed_s
        # Weights share one pool, and their gradients, which may be twice as wide, another.
        peak = 3 * max([COLD_BYTES, *weights]) + max(memory.forward_peak, memory.backward_peak)
        peak += copies * (given - sum(weights)) + (copies - 1) * memory.kept
        yield Sample(case, units, added_s, copies * work_s, peak)


def untimed(programs: Iterable[Program], cluster: Cluster, budget_s: float) -> list[Sample]:
    """The blocks with ops that the profile lacks, of each Program whose own fit in what is left."""
    table, chosen, seen = op_table(cluster), list[Sample](), set[tuple[str, str]]()
    for program in programs:
        own, names = [], set(seen)
        for sample in _samples(program, cluster):
            new = {unit[1:3] for unit in sample.units if not table.has(*unit[1:3])} - names
            own += [sample] * bool(new)
            names |= new
        if _LEAST_PASSES * sum(sample.pass_s for sample in chosen + own) <= budget_s:
            chosen, seen = chosen + own, names
    return chosen


class _BlockPickler(cloudpickle.Pickler):
    """Leaves behind the graph, the model's tensors, and all that was derived from a block."""

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, OpOverload):
            return _op_named, (str(thing),)
        if isinstance(thing, torch.nn.Parameter):  # An op may hold a module, for its settings.
            return type(None), ()
        if isinstance(thing, Value) and (thing.node or thing.tensor is not None):
            alone = replace(thing, node=None, tensor=None)
            return Value, tuple(getattr(alone, f.name) for f in dataclasses.fields(Value))
        if isinstance(thing, Node | OpAttr | Call | Move | BlockProgram | Spans):
            own = {field.name: getattr(thing, field.name) for field in dataclasses.fields(thing)}
            return _built, (type(thing), own)
        return super().reducer_override(thing)


def _op_named(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


def _built(kind: type, fields: dict[str, Any]) -> Any:
    return kind(**fields)


def _packed(case: BlockCase) -> bytes | None:
    file = io.BytesIO()
    try:
        _BlockPickler(file).dump(case)
    except (pickle.PicklingError, AttributeError, TypeError, AutoparError):
        return None
    return file.getvalue()


def _unpacked(packed: bytes | None, peak_bytes: int, free_bytes: int) -> BlockCase:
    if packed is None:
        raise AutoparError("one of its ops cannot be sent to another process")
    if peak_bytes > _USABLE_SHARE * free_bytes:
        raise MemoryError(f"it needs {peak_bytes / 2**30:.1f} GiB")
    case: BlockCase = pickle.loads(packed)
    return case


def _on_rank(cases: list[tuple[bytes | None, int]], ranks: int, budget_s: float) -> list[Any]:
    device = start_process_group()
    on_gpu = device.type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else free_host_bytes() // ranks
    loads = [functools.partial(_unpacked, *case, free) for case in cases]
    return time_blocks(loads, device, budget_s)


def time_ops(
    samples: Sequence[Sample], cluster: Cluster, budget_s: float, timeout_s: float | None = None
) -> Timed:
    """On one GPU, or on a node's CPU ranks at once, since those share caches and memory."""
    if not samples:
        return Timed([], [])
    wanted = cluster.devices_per_node if cluster.device_type == "cpu" else 1
    ranks = min(wanted, available_cores())
    cases = [(_packed(sample.case), sample.peak_bytes) for sample in samples]
    left_s = budget_s - sum(sample.pass_s for sample in samples)
    found = run_ranks(
        _on_rank, ranks, cases, ranks, left_s, timeout_s=timeout_s, preload=[__name__]
    )
    seen: dict[tuple[str, str], list[list[float]]] = defaultdict(list)
    left_out = []
    for sample, *results in zip(samples, *found):
        if failures := [one for one in results if isinstance(one, str)]:
            left_out.append(failures[0])
            continue
        for at, unit in enumerate(sample.units):
            seen[unit[1:3]].append(
                [*_seconds(sample, at, results, wanted / ranks), *unit.formula_s]
            )
    points = []
    for (op, operands), rows in seen.items():
        means: Any = tuple(float(f"{statistics.mean(column):.4g}") for column in zip(*rows))
        points.append(OpPoint(op, operands, means[:3], means[3:]))
    return Timed(points, left_out)


def _seconds(sample: Sample, at: int, results: Sequence[Times], crowding: float) -> list[float]:
    seconds = [crowding * statistics.mean(r.get((at, way), 0) for r in results) for way in range(3)]
    added_s = sum(sample.added_s[place] for place in sample.units[at].places)
    seconds[BACKWARD] -= min(added_s, seconds[BACKWARD] / 2)
    return seconds


def with_points(cluster: Cluster, points: Iterable[OpPoint]) -> Cluster:
    """The newer of two times for one op counts."""
    every = {(point.op, point.operands): point for point in (*cluster.ops, *points)}
    return replace(cluster, ops=tuple(every.values()))
