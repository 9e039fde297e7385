"""Computes the values that need no weight: inputs, masks, position tables, label counts.

Every rank has the whole batch, so each computes just the part that a block asks for, in the layout
that it asks for, and nothing is ever communicated.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from autopar.ir.dist_attr import OpAttr, op_attr
from autopar.ir.graph import Graph, Value, ancestors, map_leaves
from autopar.ir.placement import MICRO, Layout, Place, Shard
from autopar.ir.rules.attention import attention_mask, mask_form
from autopar.ir.rules.base import Option
from autopar.runtime import local_ops
from autopar.runtime.codegen import tensors_in
from autopar.runtime.communication import Communicator
from autopar.runtime.moves import bind_steps, run_steps
from autopar.runtime.reshard import reshard_steps

Wanted = tuple[Value, Layout]
_MAX_FORMS = 4096


def _producing(graph: Graph, value: Value, layout: Layout) -> OpAttr:
    """How to run a value's node so that it yields as little beyond `layout` as it can."""
    key = ("hoisted", value, layout)
    if key not in graph.memo:
        node = value.node
        assert node is not None
        chosen: dict[str, Option] = {}
        operand = len(node.inputs) + node.outputs.index(value)
        for axis, shard in layout:
            for option in node.rule.following(operand, shard) if isinstance(shard, Shard) else ():
                if all(option.coexists(other) for other in chosen.values()):
                    chosen[axis] = option
                    break
        graph.memo[key] = op_attr(node, chosen, {})
    return graph.memo[key]


def demands(graph: Graph, value: Value, layout: Layout) -> list[Wanted]:
    """All that must be computed for `value` in `layout`, each after what it needs."""
    key = ("demands", value, layout)
    if key not in graph.memo:
        order: dict[Wanted, None] = {}
        stack = [((value, layout), False)]
        while stack:
            wanted, done = stack.pop()
            if done or wanted[0].node is None:
                order[wanted] = None
            elif wanted not in order:
                op = _producing(graph, *wanted)
                stack += [
                    (wanted, True),
                    *((need, False) for need in zip(op.node.inputs, op.inputs)),
                ]
        graph.memo[key] = list(order)
    return graph.memo[key]


def is_mask(value: Value) -> bool:
    return value.hoisted and value.node is not None and value.node.op is attention_mask


def mask_inputs(graph: Graph, mask: Value) -> list[Value]:
    if ("mask inputs", mask) not in graph.memo:
        graph.memo["mask inputs", mask] = [v for v in ancestors(mask) if v.kind == "input"]
    return graph.memo["mask inputs", mask]


def planned_mask_form(graph: Graph, mask: Value) -> str | None:
    """What a mask comes to on every batch of the example's shape; None if it must stay dense."""
    key = ("mask form", mask)
    if key not in graph.memo:
        graph.memo[key] = None
        steps = ancestors(mask)
        if is_mask(mask) and all(value.node or value.name == "literal" for value in steps):
            # One row tells, and a length just past the usual sliding window.
            env = {n: 1 if n == "b" else min(size, 4100) for n, size in graph.example.items()}
            place, cpu = Place(env, {}, {}), torch.device("cpu")
            known = {value: value.tensor for value in steps}

            def real(leaf: Any) -> Any:
                return known[leaf] if isinstance(leaf, Value) else local_ops.bound(leaf, place, cpu)

            with contextlib.suppress(RuntimeError, IndexError):  # It needs the real sizes.
                for node in dict.fromkeys(value.node for value in steps if value.node):
                    args, kwargs = map_leaves((node.args, node.kwargs), real)
                    known.update(zip(node.outputs, tensors_in(node.op(*args, **kwargs))))
                graph.memo[key] = mask_form(real(mask))
    return graph.memo[key]


class Hoisted:
    def __init__(self, graph: Graph, links: Communicator, device: torch.device) -> None:
        self.graph, self.links, self.device = graph, links, device
        self.source: Callable[[Value], Tensor]
        self.assumed_forms: dict[Value, str | None] = {}  # For fake tensors, which hold no values.
        self._stamp: Any = None
        self._env: Any = None
        self.lasting: dict[Wanted, Any] = {}  # While shapes stay the same.
        self._step: dict[Any, Any] = {}
        self._forms: dict[Any, str | None] = {}
        roots = graph.hoisted_roots
        state = {r: [v for v in ancestors(r) if v.kind in ("buffer", "constant")] for r in roots}
        self._state = list({value for values in state.values() for value in values})
        # A write through `.data` leaves no trace, so what a buffer feeds is computed each step.
        self._fleeting = {
            r for r, values in state.items() if any(v.name != "literal" for v in values)
        }

    def start_step(self, source: Callable[[Value], Tensor], env: dict[str, int]) -> None:
        self.source = source
        stamp = [(id(tensor), tensor._version) for tensor in map(source, self._state)]
        if stamp != self._stamp or len(self._forms) > _MAX_FORMS:
            self._forms.clear()
        if env != self._env:
            self.lasting.clear()
        self._stamp, self._env = stamp, env

    def end_step(self) -> None:
        self._step.clear()
        del self.source

    def get(
        self, value: Value, layout: Layout, place: Place, of_micro_batch: dict[Any, Any]
    ) -> Any:
        cache = self._step if value.has_data or value in self._fleeting else self.lasting
        if any(axis == MICRO for axis, _ in layout):
            cache = of_micro_batch
        if (value, layout) not in cache:
            compute = self._mask if is_mask(value) else self._compute
            cache[value, layout] = compute(value, layout, place)
        return cache[value, layout]

    def _mask(self, mask: Value, layout: Layout, place: Place) -> Any:
        """A mask that hides only the future, or nothing, is replaced by saying so.

        With nothing padded it depends on shapes alone, so it is examined once for each shape.
        """
        if mask in self.assumed_forms:
            return self.assumed_forms[mask] or self._compute(mask, layout, place)
        if not all(map(self._all_ones, mask_inputs(self.graph, mask))):
            return self._compute(mask, layout, place)
        key = (mask, layout, *place.env.items(), place.coordinates[MICRO])
        if self._forms.get(key):
            return self._forms[key]
        dense = self._compute(mask, layout, place)
        if key not in self._forms:
            self._forms[key] = None if is_fake(dense) else mask_form(dense)
        return self._forms[key] or dense

    def _all_ones(self, value: Value) -> bool:
        if value not in self._step:
            tensor = self.source(value)
            self._step[value] = not is_fake(tensor) and bool((tensor == 1).all())
        return self._step[value]

    def _compute(self, root: Value, root_layout: Layout, place: Place) -> Tensor:
        known: dict[Wanted, Tensor] = {}
        for value, layout in demands(self.graph, root, root_layout):
            made: Layout = ()
            if value.node is None:
                tensor = self.source(value)
            else:
                op = _producing(self.graph, value, layout)
                index = op.node.outputs.index(value)
                tensor, made = self._run(op, known, place)[index], op.outputs[index]
            if made != layout:
                steps = bind_steps(reshard_steps(made, layout), value, place, self.links)
                tensor = run_steps(tensor, steps)
            known[value, layout] = tensor.to(self.device, non_blocking=True)
        return known[root, root_layout]

    def _run(self, op: OpAttr, known: dict[Wanted, Tensor], place: Place) -> list[Tensor]:
        node, layouts = op.node, iter(op.inputs)

        def local(leaf: Any) -> Any:
            if isinstance(leaf, Value):
                return known[leaf, next(layouts)]
            return local_ops.bound(leaf, place, self.device)

        args, kwargs = map_leaves((list(node.args), node.kwargs), local)
        if op.options and (at := node.rule.rule.shape_arg) is not None:
            args[at] = local_ops.local_shape_arg(op, place)
        if op.options and (own := local_ops.own_lowering(op)):
            return tensors_in(own(local_ops.part_of(op, place, self.links), *args, **kwargs))
        return tensors_in(node.op(*args, **kwargs))
