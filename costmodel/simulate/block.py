"""One lowered block's time and memory on a cluster. Equal blocks are priced once."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from autopar.costmodel.hardware.cluster import Cluster
from autopar.costmodel.simulate.compiled import with_compiled_runs
from autopar.costmodel.simulate.liveness import BlockMemory, block_memory
from autopar.costmodel.simulate.op import Local, op_cost, paging_s, share_of
from autopar.costmodel.simulate.overlap import exposed_s
from autopar.costmodel.simulate.probe import probes, stage_probe
from autopar.costmodel.simulate.timed import Unit, units_of, with_timings
from autopar.costmodel.simulate.traffic import Traffic, traffic_of
from autopar.costmodel.simulate.waiting import Crowd, waiting_s
from autopar.ir.graph import Graph, Value, derived
from autopar.ir.mesh import TENSOR_AXES, ProcessMesh
from autopar.ir.ops.cost import FUNCTION_CALLS, OpCost, Work
from autopar.ir.placement import CUTS, MICRO, Layout, Shard, fullest_place, window
from autopar.ir.plan.strategy import Amp
from autopar.ir.sharding.data_axes import batch_rows
from autopar.ir.sharding.dist_attr import OpAttr
from autopar.ir.sizes import Shape
from autopar.runtime.lower.collectives import instruction_collectives
from autopar.runtime.lower.groups import Collective, Group
from autopar.runtime.lower.hoisted.documents import planned_env
from autopar.runtime.lower.hoisted.mask_spans import may_have_spans
from autopar.runtime.lower.hoisted.masks import is_mask, planned_mask_form, unsplit_bytes
from autopar.runtime.lower.local import own_factor, part_of
from autopar.runtime.lower.partition import BlockProgram, Call, Move
from autopar.runtime.lower.reshard import LOCAL, Step

_BLOCK_CALLS = 8  # The executor's own work around a block, in launches.


class BlockCost(NamedTuple):
    forward_s: float
    backward_s: float  # With any replay, and without `weight_grads_s`.
    weight_grads_s: float
    forward_exposed_s: float  # The parts of those that wait for collectives.
    backward_exposed_s: float
    hidden_s: float  # What the weight gradients hide of that, if they run within backward.

    @property
    def total_s(self) -> float:
        return self.forward_s + self.backward_s + self.weight_grads_s - self.hidden_s


class _Part:
    """A shape under a layout. Equal ones are one object, which is quick to look up."""

    def __init__(self, shape: Shape, layout: Layout) -> None:
        self.shape, self.layout = shape, layout
        self.axes = [axis for axis, placement in layout if isinstance(placement, Shard)]


_part = functools.lru_cache(1 << 14)(_Part)


@derived
def _operands(step: OpAttr | Move) -> list[_Part]:
    if isinstance(step, Move):
        return [_part(step.value.shape, layout) for layout in (step.source, step.layout)]
    step = step.whole or step
    values = (*step.node.inputs, *step.node.outputs)
    return [_part(v.shape, layout) for v, layout in zip(values, (*step.inputs, *step.outputs))]


class _Known:
    """What is shared by all meshes that give a rank the same shapes."""

    def __init__(self) -> None:
        self.shapes: dict[_Part, tuple[int, ...]] = {}
        self.hoisted: dict[tuple[Value, Layout], int] = {}
        self.ops: dict[tuple[OpAttr, bool], OpCost] = {}
        self.steps: dict[BlockProgram, list[OpCost]] = {}
        self.memory: dict[tuple[BlockProgram, bool], BlockMemory] = {}
        self.exposed: dict[Any, tuple[float, float]] = {}
        self.blocks: dict[Any, BlockCost] = {}


@derived
def _known(graph: Graph, *shapes: Any) -> _Known:
    return _Known()


class _Shared:
    """What all meshes share, by the degrees or local shapes that it depends on."""

    def __init__(self) -> None:
        self.shapes: dict[Any, tuple[int, ...]] = {}
        self.ops: dict[Any, OpCost] = {}
        self.collectives: dict[Any, list[Collective]] = {}


@derived
def _shared(graph: Graph, cluster: Cluster, grad_dtype: torch.dtype | None) -> _Shared:
    return _Shared()


@derived
def block_repricers(graph: Graph) -> list[Callable[[BlockProgram, list[OpCost]], list[OpCost]]]:
    """As `repricers`, for what depends on an op's neighbours."""
    return []


def _splits_apart(op: OpAttr) -> bool:
    return any(option.is_apart for option in op.options.values())


@derived
def _talkers(block: BlockProgram) -> dict[int, Call | Move]:
    """By position, the steps that may send something."""
    return {
        at: step
        for at, step in enumerate(block.body)
        if (
            step.op.node.rule.rule.exchanges and _sends(step, False)[2]
            if isinstance(step, Call)
            else any(s.kind not in LOCAL for s in (*step.forward, *step.backward))
        )
    }


@functools.lru_cache(1 << 14)
def _alike(*_: Any) -> object:
    return object()


@derived
def _sends(step: Call | Move, backward: bool) -> tuple[object, list[_Part], tuple[str, ...]]:
    """One object for all steps that send alike, and the operands and axes that decide how much."""
    if isinstance(step, Call):
        split = own_factor(step.op.options, step.op.node.rule.rule.own)
        node, whole = step.op.node, step.op.whole
        # Stages of one op send alike however it is split, but for these shapes and axes.
        axes = split[1].axes if split else ()
        return (node if whole else step.op, axes, backward), _operands(step.op), axes
    steps = step.backward if backward else step.forward
    axes = tuple(one.axis for one in steps if one.kind not in LOCAL)
    return _alike(step.value.shape, step.value.dtype, steps), _operands(step), axes


@derived
def _distinct_talkers(block: BlockProgram) -> list[tuple[Call | Move, int]]:
    """With how many send alike, as a loss's terms from each layer do."""
    alike = defaultdict(list)
    for step in _talkers(block).values():
        sends = (_sends(step, backward)[0] for backward in (False, True))
        alike[*sends, *_operands(step.op if isinstance(step, Call) else step), step.overlap].append(
            step
        )
    return [(steps[0], len(steps)) for steps in alike.values()]


@derived
def _kinds(move: Move) -> object:
    return _alike(
        move.owned, *(tuple(s.kind for s in steps) for steps in (move.forward, move.backward))
    )


@derived
def _added_gradients(block: BlockProgram) -> list[tuple[int, int]]:
    """Gradients from several readers are added up, and a weight's into its bucket."""
    readers, added = Counter[int](), []
    for at, step in reversed(list(enumerate(block.body))):
        read = step.op.node.inputs if isinstance(step, Call) else (step.value,)
        for operand, (register, value) in enumerate(zip(step.inputs, read)):
            handle = isinstance(step, Call) and step.direct and value.ndim > 1
            if value.requires_grad and not (handle and value.kind == "parameter"):
                if operand == 0 and at in block.summing.get(register, ())[:-1]:
                    continue
                readers[register] += 1
                if readers[register] > 1 or value.kind == "parameter":
                    added.append((at, operand))
    return added


def _total(works: Iterable[Work]) -> Work:
    return Work(*map(sum, zip(*works)))


@derived
def _crosses_dp(block: BlockProgram) -> bool:
    steps = (step for move in block.moves() for step in (*move.forward, *move.backward))
    return any(step.axis == "dp" and step.kind not in LOCAL for step in steps)


class BlockPricer:
    """Prices blocks for one mesh and number of micro-batches, at the example's shapes."""

    def __init__(
        self, graph: Graph, cluster: Cluster, mesh: ProcessMesh, micro_batches: int, amp: Amp
    ) -> None:
        self.graph, self.cluster = graph, cluster
        self.traffic: Traffic = traffic_of(cluster, mesh)
        self.place = fullest_place(planned_env(graph), mesh.degrees | {MICRO: micro_batches})
        self.micro_batches = micro_batches
        self.grad_dtype = torch.float32 if amp.dtype and amp.master_grad else None
        # Parts of a packed row depend on each degree, and not only on their product.
        self._cut = (mesh.dp, mesh.ep, micro_batches) if CUTS in self.place.env else None
        rows = self._cut or -(-batch_rows(graph) // (mesh.row_parts * micro_batches))
        # Meshes that give a rank the same shapes share op costs; on the same links, block costs.
        inner = [axis for axis in TENSOR_AXES if axis != "dp"]
        shapes = (cluster, rows, *(mesh[axis] for axis in inner), self.grad_dtype)
        spread = [self.traffic.placed(Group((axis,))) for axis in inner]
        self._known, self._shared = _known(graph, *shapes), _shared(graph, cluster, self.grad_dtype)
        # Only an op's stages can tell ep from dp.
        self._unrouted = _known(graph, cluster, rows, mesh.tp, mesh.sep, self.grad_dtype)
        self._spread = tuple(spread)
        self._dp = (mesh.dp, self.traffic.placed(Group(("dp",))))
        self._crowd = cluster.waiting and Crowd(mesh.world_size, mesh.pp, micro_batches)

    def _split(self, axes: Iterable[str]) -> tuple[Any, ...]:
        """All that a rank's part along these axes depends on."""
        return self._cut, *map(self.place.degrees.get, axes)

    def _shape(self, part: _Part) -> tuple[int, ...]:
        shapes = self._known.shapes
        if part not in shapes:
            key, shared = (part, self._split(part.axes)), self._shared.shapes
            if key not in shared:
                shared[key] = window(part.shape, part.layout, self.place).local_shape
            shapes[part] = shared[key]
        return shapes[part]

    def bytes(self, value: Value, layout: Layout) -> int:
        return math.prod(self._shape(_part(value.shape, layout))) * value.dtype.itemsize

    def hoisted_bytes(self, value: Value, layout: Layout) -> int:
        key = (value, layout)
        if key not in self._known.hoisted:
            size = self.bytes(value, layout)
            if is_mask(value):
                form = planned_mask_form(self.graph, value)
                size = 0 if form else size
                if not (form and may_have_spans(self.graph, value)):
                    size += unsplit_bytes(self.graph, value, layout, self.place)
            self._known.hoisted[key] = size
        return self._known.hoisted[key]

    def op(self, pattern: int, op: OpAttr, direct: bool) -> OpCost:
        known = (self._known if op.whole else self._unrouted).ops
        if (op, direct) not in known:
            known[op, direct] = self._op(pattern, op, direct)
        return known[op, direct]

    def _op(self, pattern: int, op: OpAttr, direct: bool) -> OpCost:
        shapes = [*map(self._shape, _operands(op))]
        whole = op.whole or op
        routing = own_factor(op.options, whole.node.rule.rule.routes) if op.whole else None
        ranks = math.prod(self.place.degrees[axis] for axis in routing[1].axes) if routing else 1
        part = part_of(op, self.place) if _splits_apart(op) else None
        key = (op.node, direct, ranks, part and (part.offset, part.lengths), *shapes)
        if key not in self._shared.ops:
            graph, share = self.graph, share_of(whole, self.place)
            probe = stage_probe(graph, op.node) if op.whole else probes(graph, pattern)[op.node]
            local = Local(shapes, share, ranks, part)
            self._shared.ops[key] = op_cost(
                graph, op, direct, probe, local, self.cluster, self.grad_dtype
            )
        return self._shared.ops[key]

    def move(self, move: Move) -> OpCost:
        """The local work of a move: the copies around its collectives."""
        width = move.value.dtype.itemsize
        before, after = (math.prod(self._shape(part)) * width for part in _operands(move))
        key = (_kinds(move), before, after)
        if key not in self._shared.ops:
            cost = self._shared.ops[key] = OpCost([before, after])
            cost.forward, cost.views, cost.forward_scratch = self._copies(
                move.forward, before, after, move.owned[0]
            )
            cost.backward, passes, cost.backward_scratch = self._copies(
                move.backward, after, before, move.owned[1]
            )
            cost.passed_grads = frozenset([0] * passes)
        return self._shared.ops[key]

    def _copies(
        self, steps: tuple[Step, ...], before: int, after: int, owned: bool
    ) -> tuple[Work, bool, int]:
        """The work, whether the result is the input's own memory, and the scratch bytes."""
        largest, seconds, in_place, scratch = max(before, after), 0.0, True, 0
        for step in steps:
            if step.kind in ("slice", "mask") or (step.kind == "allreduce" and owned):
                continue
            in_place, owned = False, True
            copy_s = self.cluster.memory_s(2 * largest) + paging_s(self.cluster, largest)
            seconds += copy_s * (2 if step.kind == "alltoall" else 1)
            if step.kind not in ("allreduce", "pad", "collect"):
                scratch = largest * (
                    2 if step.kind != "allgather" and self.cluster.device_type == "cpu" else 1
                )
        return Work(seconds, FUNCTION_CALLS + 3 * len(steps)), in_place, scratch

    def collectives_s(self, instruction: Call | Move, backward: bool) -> float:
        (sends, operands, axes), known = _sends(instruction, backward), self._shared.collectives
        if not axes:
            return 0.0
        shapes = [*map(self._shape, operands)]
        key = (sends, self._split(axes), *shapes)
        if key not in known:
            known[key] = instruction_collectives(instruction, self.place, backward, shapes)
        return sum(map(self.traffic.seconds, known[key]))

    def _waits_s(self, step: Call | Move, cost: OpCost, backward: bool) -> float:
        """For its collectives, but for what its own compute hides."""
        seconds, (share, beside_s) = (
            self.collectives_s(step, backward) * cost.load,
            cost.hiding[backward],
        )
        return seconds - self.cluster.overlap * min(share * seconds, beside_s)

    def _key(self, block: BlockProgram) -> tuple[Any, ...]:
        dp = _crosses_dp(block) and self._dp
        return block, self._spread, dp, self.micro_batches > 1, self._crowd

    def block(self, pattern: int, block: BlockProgram, split: bool) -> BlockCost:
        """`split`: the schedule runs weight gradients as an action of their own."""
        key, known = (*self._key(block), split), self._known.blocks
        if key not in known:
            known[key] = self._price(pattern, block, split)
        return known[key]

    def exposed_s(self, pattern: int, block: BlockProgram) -> tuple[float, float]:
        """The least that collectives add to forward and to backward. No op is priced for it."""
        key, known = self._key(block), self._known.exposed
        if key not in known:
            forward_s = backward_s = 0.0
            for step, count in _distinct_talkers(block):
                in_a_ring = isinstance(step, Call) and _splits_apart(step.op)
                hidden = self.cluster.overlap * (step.overlap or in_a_ring)
                shown = 1 - hidden * isinstance(step, Call)
                forward_s += count * shown * self.collectives_s(step, False)
                backward_s += count * (1 - hidden) * self.collectives_s(step, True)
            known[key] = forward_s, backward_s * self._trains(pattern, block)
        return known[key]

    def memory(self, pattern: int, block: BlockProgram, split: bool) -> BlockMemory:
        known = self._known.memory
        if (block, split) not in known:
            costs = self._steps(pattern, block)
            known[block, split] = block_memory(block, costs, self._trains(pattern, block), split)
        return known[block, split]

    def _trains(self, pattern: int, block: BlockProgram) -> bool:
        outputs = self.graph.blocks[pattern].outputs
        return not block.only_collects and any(value.requires_grad for value in outputs)

    def _by_formula(self, pattern: int, block: BlockProgram) -> list[OpCost]:
        return [
            self.op(pattern, i.op, i.direct) if isinstance(i, Call) else self.move(i)
            for i in block.body
        ]

    def units(self, pattern: int, block: BlockProgram) -> list[Unit]:
        """What can be timed of it."""
        operands = (_operands(i.op if isinstance(i, Call) else i) for i in block.body)
        shapes = [[*map(self._shape, parts)] for parts in operands]
        return units_of(block, shapes, self._by_formula(pattern, block), self.cluster)

    def _steps(self, pattern: int, block: BlockProgram) -> list[OpCost]:
        known = self._known.steps
        if block not in known:
            costs = self._by_formula(pattern, block)
            for reprice in block_repricers(self.graph):
                costs = reprice(block, costs)
            costs = with_compiled_runs(block, costs, self.cluster)
            if self.cluster.ops:
                costs = with_timings(costs, self.units(pattern, block), self.cluster)
            known[block] = costs
        return known[block]

    def added_gradients(self, pattern: int, block: BlockProgram) -> list[tuple[int, int, Work]]:
        """The step and operand of each gradient that is added to another, and that work."""
        costs = self._steps(pattern, block)
        return [
            (at, operand, Work(self.cluster.memory_s(3 * costs[at].sizes[operand]), 2))
            for at, operand in _added_gradients(block)
        ]

    def _waiting_s(self, block: BlockProgram, work_s: float, *sent: dict[int, float]) -> float:
        """For the slowest rank. `sent` are the steps' collectives: forward, and then backward."""
        if not self._crowd:
            return 0.0
        groups = []
        for backward, seconds in enumerate(sent):
            for step in (block.body[at] for at in filter(seconds.__getitem__, seconds)):
                ranks = math.prod(self.place.degrees[a] for a in {*_sends(step, bool(backward))[2]})
                in_a_ring = isinstance(step, Call) and _splits_apart(step.op)
                groups += [ranks] * (ranks + 1 if in_a_ring else 1)  # Its hops, and two swaps.
        return waiting_s(self.cluster, self._crowd, work_s, groups)

    def _price(self, pattern: int, block: BlockProgram, split: bool) -> BlockCost:
        cluster = self.cluster
        costs, body = self._steps(pattern, block), block.body
        own = Work(0, _BLOCK_CALLS + len(block.feeds))
        forward = _total([own, *(cost.forward for cost in costs)])
        talkers = _talkers(block).items()
        sent = {at: self._waits_s(step, costs[at], False) for at, step in talkers}
        forward_exposed = exposed_s(body, [cost.forward for cost in costs], sent, cluster)
        forward_exposed += self._waiting_s(block, forward.seconds(cluster), sent)
        if not self._trains(pattern, block):
            forward_s = forward.plus(Work(forward_exposed)).seconds(cluster)
            return BlockCost(forward_s, 0, 0, forward_exposed, 0, 0)
        returned = {at: self._waits_s(step, costs[at], True) for at, step in talkers}
        works = [own, *(cost.backward for cost in costs)]
        backward_exposed = exposed_s(body, works[1:], returned, cluster, backward=True)
        hidden = 0.0
        if returned and not split:
            later = [cost.weight_grad for cost in costs]
            hidden = backward_exposed - exposed_s(body, works[1:], returned, cluster, True, later)
        works += [work for _, _, work in self.added_gradients(pattern, block)]
        resent: dict[int, float] = {}
        if block.recompute != "none":
            again = [Work(0, FUNCTION_CALLS) if i.keep else c.forward for i, c in zip(body, costs)]
            resent = {at: seconds * (not body[at].keep) for at, seconds in sent.items()}
            works += again
            backward_exposed += exposed_s(body, again, resent, cluster)
        backward, weight_grads = _total(works), _total(cost.weight_grad for cost in costs)
        busy_s = backward.plus(weight_grads).seconds(cluster)
        backward_exposed += self._waiting_s(block, busy_s, resent, returned)
        if cluster.device_type == "cpu" or split:
            backward_s = backward.seconds(cluster) + backward_exposed
            weight_grads_s = weight_grads.seconds(cluster)
        else:  # The host runs ahead during any kernel, collectives included.
            together = backward.plus(weight_grads).plus(Work(backward_exposed)).seconds(cluster)
            weight_grads_s, backward_s = weight_grads.device_s, together - weight_grads.device_s
        return BlockCost(
            forward.plus(Work(forward_exposed)).seconds(cluster),
            backward_s,
            weight_grads_s,
            forward_exposed,
            backward_exposed,
            hidden,
        )
