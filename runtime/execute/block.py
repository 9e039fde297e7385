"""Writes a lowered block as a Python function over local tensors, and runs it in a Frame."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from autopar.ir.graph import Placeholder, Value, tensors_in
from autopar.ir.ops.base import SPLIT_BACKWARDS, Stage
from autopar.ir.placement import Place
from autopar.ir.sizes import Sym
from autopar.runtime.execute.compiled import compiled
from autopar.runtime.execute.moves import (
    BoundStep,
    Collected,
    Reshard,
    bind_steps,
    linked_part,
    run_steps,
)
from autopar.runtime.lower.local import bound, local_shape_arg, own_lowering, random_stream
from autopar.runtime.lower.partition import ABSENT, BlockProgram, Call, CompiledRun, Move
from autopar.runtime.ranks.links import Communicator


@dataclass(frozen=True)
class BlockCode:
    """`function(frame, z, *feeds)`, where `z` holds what `binders` give for the rank's place."""

    source: str
    function: Callable[..., tuple[torch.Tensor, ...]]
    binders: tuple[Callable[[Place], Any], ...]


def generate(
    block: BlockProgram,
    links: Communicator,
    device: torch.device,
    may_compile: bool,
    reports: bool = False,
) -> BlockCode:
    """If it `reports`, it calls `frame.ran` with the results of each step or compiled run."""
    writer, runs = _Writer(links, device, reports), block.runs if may_compile else []
    steps: list[Any] = list(block.body)
    for run in reversed(runs):
        steps[run.places.start : run.places.stop] = [run, *[None] * (len(run.places) - 1)]
    source = writer.function([feed.register for feed in block.feeds], steps, block.outputs, block)
    return BlockCode(source, writer.names["block"], tuple(writer.binders))


def _registers(registers: Sequence[int]) -> str:
    return "".join("None, " if register == ABSENT else f"r{register}, " for register in registers)


class _Writer:
    def __init__(self, links: Communicator, device: torch.device, reports: bool = False) -> None:
        self.links, self.device, self.reports = links, device, reports
        self.names: dict[str, Any] = {"__name__": __name__}
        self.binders: list[Callable[[Place], Any]] = []

    def function(
        self,
        inputs: Sequence[int],
        steps: Sequence[Any],
        outputs: Sequence[int],
        block: BlockProgram,
    ) -> str:
        """Defines `block` among the names. A step is a Call, a Move, a run, or None within one."""
        listed = [(at, step) for at, step in enumerate(steps) if step]
        last_use = {r: at for at, step in listed for r in (*step.outputs, *step.inputs)}
        lines = [f"def block(frame, z, {_registers(inputs)}):"]
        for at, step in listed:
            if isinstance(step, CompiledRun):
                lines.append(self.run(step, block))
            elif isinstance(step, Move):
                lines += self.move(step, at)
            elif step.direct and at in (places := block.summing.get(step.inputs[0], [])):
                name = f"s{step.inputs[0]}"
                lines += [f"{name} = frame.shared(r{step.inputs[0]})"] * (at == places[0])
                lines += self.call(step, at, name) + [f"del {name}"] * (at == places[-1])
            else:
                lines += self.call(step, at)
            lines += [f"frame.ran({_registers(step.outputs)})"] * self.reports
            dead = [f"r{r}" for r, last in last_use.items() if last == at and r not in outputs]
            lines += [f"del {', '.join(dead)}"] if dead else []
        source = "\n    ".join([*lines, f"return ({_registers(outputs)})"])
        exec(compile(source, "<autopar block>", "exec"), self.names)
        return source

    def run(self, run: CompiledRun, block: BlockProgram) -> str:
        """Its registers are numbered anew, so that equal runs are written alike."""
        numbers = defaultdict[int, int](itertools.count().__next__)

        def anew(registers: Sequence[int]) -> tuple[int, ...]:
            return tuple(numbers[register] for register in registers)

        inner, inputs = _RunWriter(self.links, self.device), anew(run.inputs)
        calls = (block.body[at] for at in run.places)
        steps = [replace(c, inputs=anew(c.inputs), outputs=anew(c.outputs)) for c in calls]  # type: ignore[arg-type]
        source = inner.function(inputs, steps, anew(run.outputs), block)
        function = self.constant(compiled(source, inner.names, self.device))
        sizes = self.per_place(lambda place: [bind(place) for bind in inner.binders])
        return f"{_registers(run.outputs)}= {function}(None, {sizes}, {_registers(run.inputs)})"

    def constant(self, thing: Any) -> str:
        name = f"c{len(self.names)}"
        self.names[name] = thing
        return name

    def per_place(self, binder: Callable[[Place], Any]) -> str:
        self.binders.append(binder)
        return f"z[{len(self.binders) - 1}]"

    def move(self, move: Move, at: int) -> list[str]:
        def bind(place: Place) -> tuple[Any, Any]:
            forward = bind_steps(move.forward, move.value, place, self.links)
            return forward, bind_steps(move.backward, move.value, place, self.links)

        arguments = f"r{move.inputs[0]}, {self.per_place(bind)}, {self.constant(move)}, {at}"
        return [f"r{move.outputs[0]} = frame.move({arguments})"]

    def call(self, call: Call, at: int, shared: str = "None") -> list[str]:
        op, node = call.op, call.op.node
        registers = iter(call.inputs)

        def written(tree: Any) -> str:
            if isinstance(tree, Value):
                return f"r{next(registers)}"
            if isinstance(tree, list | tuple):
                items = "".join(f"{written(item)}, " for item in tree)
                return f"[{items}]" if isinstance(tree, list) else f"({items})"
            if isinstance(tree, Sym):
                return self.per_place(lambda place: bound(tree, place, self.device))
            return self.constant(self.device if tree is Placeholder.DEVICE else tree)

        args = [
            self.per_place(lambda place: local_shape_arg(op, place))
            if index == node.rule.rule.shape_arg
            else written(arg)
            for index, arg in enumerate(node.args)
        ]
        args += [f"{name}={written(arg)}" for name, arg in node.kwargs.items()]
        own = own_lowering(op)
        part = self.per_place(lambda place: linked_part(op, place, self.links)) if own else "None"
        function = self.constant(own or getattr(node.op, "__wrapped__", node.op))
        if isinstance(node, Stage) and call.overlap and node.starts and not node.carries:
            args.append("frame.meanwhile")
        if call.keep and not call.direct:
            head = f"{self.constant(call)}, {at}, {function}, {part}"
            text = f"frame.carried({head}, {', '.join(args)})"
        elif call.direct:
            head = f"{self.constant(call)}, {at}, {function}, {part}, {shared}"
            text = f"frame.with_handle({head}, {', '.join(args)})"
        else:
            text = f"{function}({', '.join([part, *args] if own else args)})"
        lines = []
        if node.random:
            stream = self.per_place(lambda place: random_stream(op, place))
            lines.append(f"frame.seed({call.outputs[0]}, {stream})")
        results = _registers(call.outputs)
        returns = getattr(getattr(node.op, "_schema", None), "returns", ())
        if op.whole:
            return [*lines, f"{results.removesuffix(', ')} = {text}"]
        plain = hasattr(node.op, "__wrapped__") and len(call.outputs) == 1
        if plain or [str(r.type) for r in returns] == ["Tensor"]:
            return [*lines, f"r{call.outputs[0]} = {text}"]
        return [*lines, f"{results}= {self.constant(tensors_in)}({text})"]


class _RunWriter(_Writer):
    def call(self, call: Call, at: int, shared: str = "None") -> list[str]:
        """A run's backward would otherwise go through a metric too, with zeros: 0 × inf is NaN."""
        made = zip(call.outputs, call.op.node.outputs)
        idle = [f"r{r}" for r, value in made if r != ABSENT and not value.requires_grad]
        return [*super().call(call, at, shared), *(f"{r} = {r}.detach()" for r in idle)]


Deferred = Callable[[], None]


class _Shared(torch.autograd.Function):
    """The input of several matmuls, which leave the sum of its gradients in `total`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, total: list[Tensor]) -> Tensor:
        ctx.total = total
        ctx.set_materialize_grads(False)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, None]:
        return ctx.total.pop() if ctx.total else None, None


Shared = tuple[Tensor, list[Tensor]] | None


class _WithHandle(torch.autograd.Function):
    """An op that holds its weight's Slot, and writes the gradient straight into the bucket.

    `anchor` needs a gradient, so that backward runs even if no other argument does.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor | None, how: tuple[Any, ...], *args: Any) -> Tensor:
        split, run, ctx.part, ctx.later, ctx.total, kept = how
        ctx.split, ctx.args = split, [None if isinstance(x, Tensor) else x for x in args]
        ctx.saves = split.saves + split.saves_for_weight * (anchor is not None)
        ctx.save_for_backward(*(args[at] for at in ctx.saves))
        at = split.weight
        return kept.pop() if kept else run(*args[:at], args[at].data, *args[at + 1 :])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        args, at, (is_trained, _, *needed) = list(ctx.args), ctx.split.weight, ctx.needs_input_grad
        slot, args[at], needed[at] = args[at], args[at].data, is_trained
        for position, saved in zip(ctx.saves, ctx.saved_tensors):
            args[position] = None if saved is None else saved.detach()
        if ctx.total:
            ctx.split.adds_input_grad(ctx.total[0], grad, *args)
            needed[0] = False
        grads, add_weight_grad = ctx.split.function(grad, needed, ctx.part, *args)
        if ctx.total is not None and needed[0]:
            ctx.total.append(grads.pop(0))
        if is_trained:
            ctx.later(lambda: add_weight_grad(*slot.gradient()))
        return None, None, *map(grads.get, range(len(args)))


class Frame:
    def __init__(
        self,
        seed: int,
        generator: torch.Generator,
        anchor: Tensor,
        split: bool,
        collected: Mapping[int, Collected],
    ) -> None:
        self._collected = collected  # By the register that a move fills.
        self._seed, self._generator, self._anchor = seed, generator, anchor
        self._split = split  # All weight gradients wait for the schedule's BW action.
        self._kept: dict[int, list[Tensor]] = {}
        self._deferred: list[Deferred] = []
        self.feeds: list[Any] = []
        self.outputs: Sequence[Any] = ()

    @property
    def kept(self) -> list[Tensor]:
        """The results that its replay will not compute again."""
        return [tensor for held in self._kept.values() for tensor in held]

    def seed(self, op: int, stream: int) -> None:
        """Seeding each random op makes a first pass and a recompute draw alike."""
        self._generator.manual_seed(hash((self._seed, op, stream)) & (1 << 63) - 1)

    def later(self, work: Deferred) -> None:
        self._deferred.append(work) if self._split else work()

    def meanwhile(self) -> None:
        if not self._split:
            self.run_deferred()

    def run_deferred(self) -> None:
        while self._deferred:
            self._deferred.pop(0)()

    def shared(self, x: Tensor) -> Shared:
        total: list[Tensor] = []
        has_history = x.requires_grad and torch.is_grad_enabled()
        return (_Shared.apply(x, total), total) if has_history else None

    def with_handle(
        self, call: Call, at: int, function: Any, part: Any, shared: Shared, *args: Any
    ) -> Tensor:
        first, total = shared or (args[0], None)
        split, kept = SPLIT_BACKWARDS[call.op.node.op], self._kept.pop(at, None)
        anchor = self._anchor if args[split.weight].trained else None
        later = self._deferred.append if call.defer else self.later
        run = functools.partial(function, part) if part else split.forward or function
        replay = kept is not None
        result: Tensor = _WithHandle.apply(
            anchor, (split, run, part, later, total, kept), first, *args[1:]
        )
        return result if replay else self._keep(call, at, result)

    def carried(self, call: Call, at: int, function: Any, *args: Any) -> Tensor:
        kept = self._kept.pop(at, None)
        result: Tensor = function(*args, kept=kept)
        return self._keep(call, at, result) if kept is None else result

    def _keep(self, call: Call, at: int, result: Tensor) -> Tensor:
        if call.keep:
            shape_only = call.keep == "shape"
            self._kept[at] = [
                result.new_empty(()).expand(result.shape) if shape_only else result.detach()
            ]
        return result

    def move(
        self, x: Tensor, steps: tuple[list[BoundStep], list[BoundStep]], move: Move, at: int
    ) -> Tensor:
        kept = self._kept.pop(at, None)

        collected = self._collected[move.outputs[0]] if move.collects else None

        def compute(x: Tensor) -> Tensor:
            return kept[0] if kept else run_steps(x, steps[0], None, move.owned[0], collected)

        meanwhile = self.meanwhile if move.overlap else None
        result: Tensor = Reshard.apply(x, compute, (steps[1], meanwhile, move.owned[1]))
        if move.keep and not kept:
            self._kept[at] = [result.detach()]
        return result
