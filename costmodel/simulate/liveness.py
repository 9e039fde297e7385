"""Liveness within one lowered block: what forward keeps, and how high each direction climbs."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from autopar.ir.graph import derived
from autopar.ir.ops.base import Stage
from autopar.ir.ops.cost import OpCost
from autopar.runtime.lower.partition import BlockProgram, Call, Move


class BlockMemory(NamedTuple):
    """Bytes, counted from what was live before the block's forward pass."""

    kept: int  # Until its backward pass; its outputs are part of it.
    forward_peak: int
    backward_peak: int
    deferred: int  # Between the input gradients and the weight gradients, where those are apart.
    tensors: int  # How many buffers `kept` is in.
    largest: int  # Of the buffers that it makes.


class _Slots(NamedTuple):
    """An OpCost without its numbers: each size is a place in the list of a block's sizes."""

    sizes: Sequence[int]
    saved_bytes: int
    forward_scratch: int
    backward_scratch: int
    views: bool
    saved: frozenset[int]
    passed_grads: frozenset[int]
    recycled_grads: frozenset[int]
    has_weight_grad: bool


class _Heap:
    """Buffers, by number, that live while something refers to them. It notes what happens to them,
    so that the same history serves all shapes."""

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self.users = Counter[int]()
        self.events = [(0, 0)]  # A size, and whether it comes or goes.
        self.touches = [(0, 0)]  # The last event before it, and the size of its scratch.

    def new(self, size: int) -> int:
        self.sizes.append(size)
        self.events.append((size, 1))
        return self.hold(len(self.sizes) - 1)

    def hold(self, buffer: int) -> int:
        self.users[buffer] += 1
        return buffer

    def drop(self, buffer: int) -> None:
        self.users[buffer] -= 1
        if not self.users[buffer]:
            self.events.append((self.sizes[buffer], -1))

    def touch(self, scratch: int = 0) -> None:
        self.touches.append((len(self.events) - 1, scratch))

    def history(self) -> "_History":
        """Up to now. The next one has only later peaks."""
        touches, self.touches = self.touches, [(0, 0)]
        return _History(*np.array(self.events).T, *np.array(touches).T)


class _History(NamedTuple):
    sizes: np.ndarray
    signs: np.ndarray
    moments: np.ndarray
    scratch: np.ndarray

    def end_and_peak(self, sizes: np.ndarray) -> tuple[int, int]:
        live = (sizes[self.sizes] * self.signs).cumsum()
        return int(live[-1]), int((live[self.moments] + sizes[self.scratch]).max())


def block_memory(
    block: BlockProgram, costs: Sequence[OpCost], trains: bool, split: bool
) -> BlockMemory:
    """`split`: weight gradients wait for their own action, and their operands with them."""
    sizes = np.array([0, *itertools.chain.from_iterable([cost.all_sizes for cost in costs])])
    forward, backward, deferred = _histories(block, trains, split, *[cost.flow for cost in costs])
    climb = backward.end_and_peak(sizes)[1]
    count = int(forward.signs @ (sizes[forward.sizes] > 0))
    largest = int(max(sizes[history.sizes].max() for history in (forward, backward)))
    put_off = int(sizes[deferred].sum())
    return BlockMemory(*forward.end_and_peak(sizes), climb, put_off, count, largest)


@derived
def _histories(
    block: BlockProgram, trains: bool, split: bool, *flows: Any
) -> tuple[_History, _History, list[int]]:
    costs, start = [], 1
    for step, flow in zip(block.body, flows):
        end = start + len(step.inputs) + len(step.outputs)
        costs.append(_Slots(range(start, end), end, end + 1, end + 2, *flow))
        start = end + 3
    heap, arriving = _Heap(), []
    kept_results: dict[int, int] = {}
    if block.recompute != "none" or not trains:
        _, kept_results = _forward(block, costs, heap, saving=False, replayed={})
        forward = heap.history()
        if not trains:
            return forward, heap.history(), []
        # The next block's backward has let go of the outputs by now.
        heap = _Heap()
        kept_results = {at: heap.new(size) for at, size in kept_results.items()}
        made = (cost for cost, i in zip(costs, block.body) if i.outputs[0] in block.outputs)
        arriving = [heap.new(cost.sizes[-1]) for cost in made]  # Their gradients, in the replay.
    saved, _ = _forward(block, costs, heap, saving=True, replayed=kept_results)
    if block.recompute == "none":
        forward = heap.history()
    for buffer in arriving:
        heap.drop(buffer)
    deferred = _backward(block, costs, heap, saved, split)
    return forward, heap.history(), deferred


def _forward(
    block: BlockProgram,
    costs: Sequence[_Slots],
    heap: _Heap,
    saving: bool,
    replayed: dict[int, int],
) -> tuple[list[list[int]], dict[int, int]]:
    """Returns the buffers that each op saves, and the sizes of the results that are kept."""
    buffers = {feed.register: heap.hold(heap.new(0)) for feed in block.feeds}
    last_use = {r: at for at, step in enumerate(block.body) for r in (*step.outputs, *step.inputs)}
    saved, kept = [], {}
    for at, (step, cost) in enumerate(zip(block.body, costs)):
        for register, size in zip(step.outputs, cost.sizes[len(step.inputs) :]):
            if at in replayed:
                buffers[register] = replayed[at]
            elif cost.views:
                buffers[register] = heap.hold(buffers[step.inputs[0]])
            else:
                buffers[register] = heap.new(size * (not saving or step.keep != "shape"))
        operands = (*step.inputs, *step.outputs)
        held = [heap.new(cost.saved_bytes), *(heap.hold(buffers[operands[i]]) for i in cost.saved)]
        heap.touch(cost.forward_scratch)
        saved.append(held)
        for buffer in () if saving else held:
            heap.drop(buffer)
        if step.keep == "result" and not saving:
            kept[at] = heap.sizes[heap.hold(buffers[step.outputs[0]])]
        for register in set(operands):
            if last_use[register] == at and register not in block.outputs:
                heap.drop(buffers[register])
    return saved, kept


def _runs_deferred(step: Call | Move) -> bool:
    node = step.op.node if isinstance(step, Call) else None
    return step.overlap and (not isinstance(node, Stage) or bool(node.starts and not node.carries))


def _backward(
    block: BlockProgram,
    costs: Sequence[_Slots],
    heap: _Heap,
    saved: list[list[int]],
    split: bool,
) -> list[int]:
    grads: dict[int, int] = {}
    for step, cost in zip(block.body, costs):
        made = step.op.node.outputs if isinstance(step, Call) else (step.value,)
        for register, value, size in zip(step.outputs, made, cost.sizes[len(step.inputs) :]):
            if register in block.outputs and value.requires_grad:
                grads[register] = heap.hold(heap.new(size))  # The executor holds these throughout.
    deferred: list[int] = []
    for at, (step, cost, held) in reversed(list(enumerate(zip(block.body, costs, saved)))):
        arriving = [grads.pop(register) for register in step.outputs if register in grads]
        read = step.op.node.inputs if isinstance(step, Call) else (step.value,)
        direct = isinstance(step, Call) and step.direct
        leaving = []
        for index, (register, value) in enumerate(zip(step.inputs, read) if arriving else ()):
            if not value.requires_grad or (direct and value.kind == "parameter" and value.ndim > 1):
                continue
            if index == 0 and register in grads and at in block.summing.get(register, ())[:-1]:
                continue
            if index in cost.passed_grads:
                leaving.append((register, heap.hold(arriving[0])))
            elif index in cost.recycled_grads:
                leaving.append((register, heap.hold(held[0])))
            else:
                leaving.append((register, heap.new(cost.sizes[index])))
        heap.touch(cost.backward_scratch if arriving else 0)
        if isinstance(step, Call) and cost.has_weight_grad and (split or step.defer):
            deferred += [heap.hold(buffer) for buffer in (*held, *arriving)]
        elif _runs_deferred(step) and not split:
            held, deferred = held + deferred, []
        for buffer in (*held, *arriving):
            heap.drop(buffer)
        for register, buffer in leaving:
            if register not in grads:
                grads[register] = buffer
                continue
            # Autograd adds in place into a gradient that nothing else refers to.
            parts = sorted((grads[register], buffer), key=heap.users.__getitem__)
            free = heap.users[parts[0]] == 1
            grads[register] = heap.hold(parts[0]) if free else heap.new(heap.sizes[buffer])
            heap.touch()
            for part in parts:
                heap.drop(part)
    return [heap.sizes[buffer] for buffer in set(deferred)]
