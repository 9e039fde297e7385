"""One lowered block's time and memory on a cluster. Equal blocks are priced once."""

from collections import Counter
from typing import Any, NamedTuple

import torch

from autopar.costmodel.hardware.cluster import Cluster
from autopar.costmodel.simulate.liveness import BlockMemory, block_memory
from autopar.costmodel.simulate.op import op_cost
from autopar.costmodel.simulate.probe import probes
from autopar.costmodel.simulate.traffic import Traffic, traffic_of
from autopar.ir.graph import Graph, Value, derived
from autopar.ir.mesh import TENSOR_AXES, ProcessMesh
from autopar.ir.ops.cost import FUNCTION_CALLS, OpCost, Work
from autopar.ir.placement import MICRO, Layout, Place
from autopar.ir.plan.strategy import Amp
from autopar.ir.sharding.data_axes import batch_rows
from autopar.ir.sharding.dist_attr import OpAttr
from autopar.runtime.lower.collectives import instruction_collectives
from autopar.runtime.lower.groups import Group
from autopar.runtime.lower.local import local_bytes
from autopar.runtime.lower.masks import is_mask, planned_mask_form, unsplit_bytes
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
    flops: float
    memory: BlockMemory

    @property
    def total_s(self) -> float:
        return self.forward_s + self.backward_s + self.weight_grads_s - self.hidden_s


@derived
def _known(
    graph: Graph, *shapes: Any
) -> tuple[dict[Any, OpCost], dict[tuple[Value, Layout], int], dict[Any, BlockCost]]:
    return {}, {}, {}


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
        self.place = Place(graph.example, mesh.degrees | {MICRO: micro_batches}, {})
        self.micro_batches = micro_batches
        self.grad_dtype = torch.float32 if amp.dtype and amp.master_grad else None
        rows = -(-batch_rows(graph) // (mesh.row_parts * micro_batches))
        # Meshes that give a rank the same shapes share op costs; on the same links, block costs.
        inner = [axis for axis in TENSOR_AXES if axis != "dp"]
        shapes = (cluster, rows, *(mesh[axis] for axis in inner), self.grad_dtype)
        spread = [self.traffic.placed(Group((axis,)))[1:] for axis in inner]
        self._ops, self._hoisted, self._blocks = _known(graph, *shapes)
        self._spread = tuple(spread)
        self._dp = (mesh.dp, self.traffic.placed(Group(("dp",)))[1:])

    def bytes(self, value: Value, layout: Layout) -> int:
        return local_bytes(value, layout, self.place)

    def hoisted_bytes(self, value: Value, layout: Layout) -> int:
        key = (value, layout)
        if key not in self._hoisted:
            size = self.bytes(value, layout)
            if is_mask(value):
                size = 0 if planned_mask_form(self.graph, value) else size
                size += unsplit_bytes(self.graph, value, layout, self.place)
            self._hoisted[key] = size
        return self._hoisted[key]

    def op(self, pattern: int, op: OpAttr, direct: bool) -> OpCost:
        key = (op.node, direct, op.inputs, op.outputs)
        if key not in self._ops:
            probe = probes(self.graph, pattern)[op.node]
            self._ops[key] = op_cost(
                self.graph, op, direct, probe, self.place, self.cluster, self.grad_dtype
            )
        return self._ops[key]

    def move(self, move: Move) -> OpCost:
        """The local work of a move: the copies around its collectives."""
        before, after = self.bytes(move.value, move.source), self.bytes(move.value, move.layout)
        cost = OpCost([before, after])
        cost.forward, cost.views, cost.forward_scratch = self._copies(
            move.forward, before, after, move.owned[0]
        )
        cost.backward, passes, cost.backward_scratch = self._copies(
            move.backward, after, before, move.owned[1]
        )
        cost.passed_grads = frozenset([0] * passes)
        return cost

    def _copies(
        self, steps: tuple[Step, ...], before: int, after: int, owned: bool
    ) -> tuple[Work, bool, int]:
        """The work, whether the result is the input's own memory, and the scratch bytes."""
        largest, seconds, in_place, scratch = max(before, after), 0.0, True, 0
        for step in steps:
            if step.kind in ("slice", "mask") or (step.kind == "allreduce" and owned):
                continue
            in_place, owned = False, True
            seconds += self.cluster.memory_s(2 * largest) * (2 if step.kind == "alltoall" else 1)
            if step.kind not in ("allreduce", "pad"):
                scratch = largest * (
                    2 if step.kind != "allgather" and self.cluster.device_type == "cpu" else 1
                )
        return Work(seconds, FUNCTION_CALLS + 3 * len(steps)), in_place, scratch

    def collectives_s(self, instruction: Call | Move, backward: bool) -> float:
        return sum(
            map(self.traffic.seconds, instruction_collectives(instruction, self.place, backward))
        )

    def block(self, pattern: int, block: BlockProgram, split: bool) -> BlockCost:
        """`split`: the schedule runs weight gradients as an action of their own."""
        key = (block, split, self._spread, _crosses_dp(block) and self._dp, self.micro_batches > 1)
        if key not in self._blocks:
            self._blocks[key] = self._price(pattern, block, split)
        return self._blocks[key]

    def _price(self, pattern: int, block: BlockProgram, split: bool) -> BlockCost:
        cluster = self.cluster
        trains = any(value.requires_grad for value in self.graph.blocks[pattern].outputs)
        costs = [
            self.op(pattern, i.op, i.direct) if isinstance(i, Call) else self.move(i)
            for i in block.body
        ]
        forward = backward = Work(0, _BLOCK_CALLS + len(block.feeds))
        weight_grads, forward_exposed, backward_exposed, hidden, waiting = (
            Work(),
            0.0,
            0.0,
            0.0,
            0.0,
        )
        grad_readers = Counter[int]()
        for step, cost in zip(block.body[::-1], costs[::-1]):
            sent = self.collectives_s(step, backward=False)
            forward, forward_exposed = forward.plus(cost.forward), forward_exposed + sent
            if not trains:
                continue
            if block.recompute != "none":
                backward = backward.plus(Work(0, FUNCTION_CALLS) if step.keep else cost.forward)
                backward_exposed += 0 if step.keep else sent
            returned = self.collectives_s(step, backward=True)
            backward, backward_exposed = backward.plus(cost.backward), backward_exposed + returned
            weight_grads = weight_grads.plus(cost.weight_grad)
            if isinstance(step, Call):
                waiting += cost.weight_grad.device_s * step.defer
            elif step.overlap and not split:
                hidden, waiting = hidden + cluster.overlap * min(returned, waiting), 0.0
            read = step.op.node.inputs if isinstance(step, Call) else (step.value,)
            for register, value, size in zip(step.inputs, read, cost.sizes):
                handle = isinstance(step, Call) and step.direct and value.ndim > 1
                if value.requires_grad and not (handle and value.kind == "parameter"):
                    grad_readers[register] += 1
                    # Gradients from several readers are added up, and a weight's into its bucket.
                    if grad_readers[register] > 1 or value.kind == "parameter":
                        backward = backward.plus(Work(cluster.memory_s(3 * size), 2))
        if cluster.device_type == "cpu" or split:
            backward_s = backward.seconds(cluster) + backward_exposed
            weight_grads_s = weight_grads.seconds(cluster)
        else:  # The host runs ahead during any kernel, collectives included.
            together = backward.plus(weight_grads).plus(Work(backward_exposed)).seconds(cluster)
            weight_grads_s, backward_s = weight_grads.device_s, together - weight_grads.device_s
        return BlockCost(
            forward.plus(Work(forward_exposed)).seconds(cluster),
            backward_s if trains else 0.0,
            weight_grads_s,
            forward_exposed,
            backward_exposed,
            hidden,
            sum(cost.flops for cost in costs),
            block_memory(block, costs, trains, split),
        )
