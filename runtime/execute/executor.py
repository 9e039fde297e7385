"""Runs a Program's schedule on one rank."""

import contextlib
import functools
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from autopar.ir.graph import Graph, Value, derived, tensors_in
from autopar.ir.ops.base import default_generator
from autopar.ir.placement import MICRO, PARTIAL, Layout, Place, Shard, window
from autopar.ir.plan.schedules import Action
from autopar.ir.sizes import Env, concrete
from autopar.runtime.execute.block import BlockCode, Frame, generate
from autopar.runtime.execute.hoisted import Hoisted
from autopar.runtime.execute.moves import Collected, bind_steps, run_steps
from autopar.runtime.execute.offload import Movable, Stowed, host_pool
from autopar.runtime.lower.actions import action_table, forwards_of
from autopar.runtime.lower.collectives import own_groups
from autopar.runtime.lower.groups import BACKWARDS, ONWARDS
from autopar.runtime.lower.hoisted.hoisting import inputs_read_whole, is_own_rows
from autopar.runtime.lower.partition import COPYING, BlockProgram, joined_layout, result_layout
from autopar.runtime.lower.passes.pipeline import last_readers
from autopar.runtime.lower.program import Program, Task, result_roles, results_by_block
from autopar.runtime.lower.reshard import reshard_steps
from autopar.runtime.ranks.links import Communicator, Link, Wait
from autopar.runtime.ranks.watchdog import PROGRESS
from autopar.runtime.state.weights import Weights

_MAX_BINDINGS = 8192
_DROPPED = "a batch failed part-way, so all gradients since the last update are dropped."


@dataclass
class _InFlight:
    """One micro-batch in one chunk, from its forward to its last backward action."""

    place: Place
    movable: Movable
    stowed: dict[int, Stowed] = field(default_factory=dict)
    values: dict[Value, Tensor] = field(default_factory=dict)
    grads: dict[Value, Tensor] = field(default_factory=dict)
    arriving_grads: dict[Value, Tensor] = field(default_factory=dict)
    waits: dict[str, list[Wait]] = field(default_factory=dict)
    hoisted: dict[Any, Any] = field(default_factory=dict)
    frames: dict[int, Frame] = field(default_factory=dict)


class Executor:
    def __init__(self, program: Program, weights: Weights, may_compile: bool = True) -> None:
        self.program, self.weights, self.graph = program, weights, program.graph
        self.links, self.device = weights.links, weights.device
        self.stage = self.links.coordinates["pp"]
        self.actions = action_table(program.schedule, program.micro_batches)[self.stage]
        self.links.create(own_groups(program.blocks))
        self.links.prepare_all_to_all(dict.fromkeys(own_groups(program.blocks, staged=True)))
        self.hoisted = Hoisted(self.graph, self.links, self.device)
        held = [at for chunk in program.chunks_on(self.stage) for at in chunk.blocks]
        mine = {every[at] for every in (program.blocks, program.collectors) if every for at in held}
        self.code: dict[BlockProgram, BlockCode] = {
            b: generate(b, self.links, self.device, may_compile) for b in mine
        }
        self.roles = result_roles(self.graph)
        self.trained = {name for name, v in self.graph.parameters.items() if v.requires_grad}
        self.results_of = {
            at: [self.graph.blocks[at].outputs[position] for position, _ in results]
            for at, results in results_by_block(self.graph).items()
        }
        self.split = any(action.kind == "BW" for action in self.actions)
        self.is_random = any(node.random for node in self.graph.nodes())
        self.anchor = torch.zeros((), device=self.device, requires_grad=True)
        self.weight_storages = {s.weights.untyped_storage() for s in weights.states.values()}
        self.host_pool = host_pool(weights)
        self._bindings: OrderedDict[Any, list[Any]] = OrderedDict()
        self.generator = default_generator(self.device)

    @functools.cached_property
    def inputs_read_whole(self) -> list[Value]:
        return inputs_read_whole(self.program)

    def bound(self, block: BlockProgram, place: Place) -> list[Any]:
        key = (block, place.coordinates[MICRO], *place.env.items())
        if key not in self._bindings:
            self._bindings[key] = [bind(place) for bind in self.code[block].binders]
            if len(self._bindings) > _MAX_BINDINGS:
                self._bindings.popitem(last=False)
        return self._bindings[key]


class Run:
    """One batch's way through the schedule: all at once, or its forward and later its backward."""

    def __init__(
        self,
        executor: Executor,
        leaves: list[Any],
        env: dict[str, int],
        seed: int,
        given: Mapping[Value, Tensor] | None = None,
        keep: Collection[Value] = (),
    ) -> None:
        """Where `leaves` hold only this rank's rows, `given` has each of `inputs_read_whole`. It
        may also stand in for buffers. The results in `keep` end up in `parts`.
        """
        self.executor, self.program, self.graph = executor, executor.program, executor.graph
        self.weights, self.links, self.device = executor.weights, executor.links, executor.device
        self.stage, self.keep = executor.stage, keep
        self._leaves, self._env, self._seed, self._given = leaves, env, seed, given or {}
        self._in_flight: dict[tuple[int, int], _InFlight] = {}
        self._sending: dict[str, list[Wait]] = {}
        self.parts: dict[Value, dict[int, Tensor]] = defaultdict(dict)  # By micro-batch.
        self._collected = defaultdict[int, dict[int, Collected]](lambda: defaultdict(Collected))
        self._adding, self._records, self._is_first_pass = False, True, False
        self._loss_gradient: Any = 1.0
        self._seeds: Mapping[Value, Tensor] = {}
        self._reached: Collection[str] = executor.trained
        self._flowing: set[Value] | None = None  # With seeds, the values that get a gradient.

    def play(
        self,
        loss_scale: Tensor | None = None,
        seeds: Mapping[Value, Tensor] | None = None,
        replay: bool = False,
    ) -> dict[Value, Tensor]:
        """The whole schedule. Gradients start from the loss, or from `seeds` for whole results.

        It returns the results that are not kept in parts. The loss is only this rank's share: sum
        it over the world. A `replay` changes no buffer, and returns nothing.
        """
        self._take(seeds)
        return self._play("FB", loss_scale, replay)

    def forward(self, hold: bool, replay: bool = False) -> dict[Value, Tensor]:
        """With `hold`, which needs a Program of one micro-batch, `backward` can follow."""
        self._records = hold
        return self._play("F", None, replay)

    def backward(self, seeds: Mapping[Value, Tensor]) -> None:
        self._take(seeds)
        with self._running():
            self._run_schedule("B")

    def _take(self, seeds: Mapping[Value, Tensor] | None) -> None:
        if seeds is not None:
            self._seeds, self._reached = seeds, _weights_behind(self.graph, frozenset(seeds))
            self._flowing = _behind(self.graph, frozenset(seeds)) if seeds else None

    def _play(self, phases: str, loss_scale: Tensor | None, replay: bool) -> dict[Value, Tensor]:
        executor, targets = self.executor, {t: self.source(t, ()) for t in self.graph.updates}
        if self._records and "B" not in phases and not replay:
            self._read_copies(targets)
        executor.hoisted.start_step(self.source, self._env)
        try:
            with self._running():
                self._start(loss_scale)
                if self.program.collectors:
                    self._run_first_pass()
                self._run_schedule(phases)
                if replay:
                    return {}
                whole = (v for v, role in executor.roles.items() if role != "kept" or v.hoisted)
                results = {value: self._result(value) for value in whole}
                for failures, assertion in self.graph.assertions.items():
                    assertion.check(results[failures])
                updates = [(targets[t], results[v].clone()) for t, v in self.graph.updates.items()]
                for target, content in updates:
                    target.copy_(content)
                return results
        finally:
            executor.hoisted.end_step()

    def _read_copies(self, targets: Mapping[Value, Tensor]) -> None:
        """They change before backward, for which a compiled run may have saved them."""
        self._leaves, self._given = [*self._leaves], {**self._given}
        for value, tensor in targets.items():
            if value.kind == "input":
                self._leaves[int(value.name)] = tensor.clone()
            else:
                self._given[value] = tensor.clone()

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        generator, had_gradients = self.executor.generator, bool(self.weights.with_gradient)
        random_state = generator.get_state() if self.executor.is_random else None
        for name, slot in self.weights.slots.items():
            slot.trained = self.graph.parameters[name].requires_grad
        try:
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                yield
        except BaseException:
            self._in_flight.clear()
            if self._adding:  # Some blocks have added their gradients, and some not.
                self.weights.drop_gradients()
                if had_gradients:
                    warnings.warn(_DROPPED, stacklevel=2)
            raise
        finally:
            if random_state is not None:
                generator.set_state(random_state)

    def source(self, value: Value, layout: Layout) -> Tensor:
        if value.kind != "input":
            held = self._given.get(value, value.tensor)
            return self.weights.model.get_buffer(value.name) if held is None else held
        if value in self._given and not is_own_rows(value, layout, self.program.mesh):
            return self._given[value]
        return self._leaves[int(value.name)].detach()

    def _start(self, loss_scale: Tensor | None) -> None:
        for task in self.program.held(self.program.before, self.stage):
            if task.kind == "scale":
                self._loss_gradient = loss_scale
            else:
                self._on_bucket(task)

    def _run_first_pass(self) -> None:
        self._is_first_pass = True
        self._run_actions(forwards_of(self.executor.actions))
        self._is_first_pass = False
        self._in_flight.clear()

    def _run_actions(self, actions: Iterable[Action]) -> None:
        for kind, chunk, micro in actions:
            flight = self._flight(chunk, micro)
            PROGRESS.count += 1
            if kind.startswith("SEND"):
                self._send(kind, chunk, flight)
            elif kind.startswith("RECV"):
                self._receive(kind, chunk, flight)
            else:
                self._compute(kind, chunk, micro, flight)

    def _run_schedule(self, phases: str) -> None:
        """Each phase keeps the table's order of messages, and so cannot deadlock."""
        actions = self.executor.actions
        self._run_actions(a for a in actions if ("F" if a.kind.endswith("F") else "B") in phases)
        for waits in self._sending.values():
            _wait_for(waits)
        if "B" in phases:
            for task in self.program.held(self.program.after, self.stage):
                self._on_bucket(task)
        if "B" in phases or not self._records:
            self._in_flight.clear()

    def _flight(self, chunk: int, micro: int) -> _InFlight:
        if (chunk, micro) not in self._in_flight:
            place = self.program.place(self._env, self.links.rank, micro)
            self._in_flight[chunk, micro] = _InFlight(place, Movable(self.device))
        return self._in_flight[chunk, micro]

    def _start_adding(self) -> None:
        """Not before the first backward, so that a forward which fails harms no gradient."""
        if not self._adding:
            self._adding, weights = True, self.weights
            weights.with_gradient.update(self._reached)
            for task in self.program.held(self.program.after, self.stage):
                if task.kind == "finish":
                    weights.states[task.target].reopen()

    def _on_bucket(self, task: Task) -> None:
        getattr(self.weights.states[task.target], task.kind)()

    def _compute(self, kind: str, index: int, micro: int, flight: _InFlight) -> None:
        _wait_for(flight.waits.get("RECV_F" if kind == "F" else "RECV_B", []))
        if kind != "F":
            self._start_adding()
            # The others are zeros that stand for no gradient, and 0 × inf would be NaN.
            real, arrived = self._flowing, flight.arriving_grads.items()
            flight.grads.update((v, grad) for v, grad in arrived if real is None or v in real)
            flight.arriving_grads.clear()
        for task in self.program.chunks[index].tasks[kind]:
            if task.kind == "forward":
                self._forward(task.target, flight)
            elif task.kind == "backward":
                self._backward(task.target, flight)
            elif task.kind == "weight_grads":
                if frame := flight.frames.pop(task.target, None):
                    frame.run_deferred()
            elif task.kind in COPYING:
                self._copy(task, flight)
            elif not task.last_only or micro == self.program.micro_batches - 1:
                self._on_bucket(task)
        flight.hoisted.clear()

    def _copy(self, task: Task, flight: _InFlight) -> None:
        kind, index, _ = task
        if index not in flight.frames:  # No backward will follow.
            return
        if kind == "stow":
            groups = flight.movable.take(in_use=flight.values.values())
            flight.stowed[index] = Stowed(groups, self.executor.host_pool)
        elif kind == "unpack":
            flight.stowed.pop(index).unpack()
        else:
            getattr(flight.stowed[index], kind)()

    @contextlib.contextmanager
    def _offloading(self, lowered: BlockProgram, frame: Frame, flight: _InFlight) -> Iterator[None]:
        """Notes what a forward keeps: never a weight, nor a hoisted value, which blocks share."""
        given = [*zip((feed.value for feed in lowered.feeds), frame.feeds)]
        hoisted = tensors_in([feed for value, feed in given if value.hoisted])
        shared = self.executor.weight_storages | {tensor.untyped_storage() for tensor in hoisted}
        with flight.movable.adding_saved(shared):
            yield
        own = [feed for value, feed in given if not value.hoisted and value.kind != "parameter"]
        flight.movable.add([*own, *frame.kept], shared)

    def _forward(self, index: int, flight: _InFlight) -> None:
        block, is_first = self.graph.blocks[index], self._is_first_pass
        lowered = (self.program.collectors if is_first else self.program.blocks)[index]
        frame = Frame(
            hash((self._seed, index)),
            self.executor.generator,
            self.executor.anchor,
            self.executor.split,
            self._collected[index],
        )
        for feed in lowered.feeds:
            value = block.inputs[feed.position]
            if value.hoisted:
                frame.feeds.append(
                    self.executor.hoisted.get(value, feed.layout, flight.place, flight.hoisted)
                )
            elif feed.direct:
                frame.feeds.append(self.weights.slots[value.name])
            else:
                held = (
                    self.weights.slots[value.name].data
                    if value.kind == "parameter"
                    else flight.values[value]
                )
                frame.feeds.append(held.detach().requires_grad_(value.requires_grad))
        trains = (
            self._records and not is_first and any(value.requires_grad for value in block.outputs)
        )
        offloads = trains and lowered.offload
        with (
            torch.set_grad_enabled(trains and lowered.recompute == "none"),
            self._offloading(lowered, frame, flight) if offloads else contextlib.nullcontext(),
        ):
            outputs = self.executor.code[lowered].function(
                frame, self.executor.bound(lowered, flight.place), *frame.feeds
            )
        readers = last_readers(self.graph)
        flight.values.update(
            (v, self._lasting(t))
            for v, t in zip(block.outputs, outputs)
            if v in readers and t is not None
        )
        for value in block.inputs:
            if readers.get(value) == index:
                flight.values.pop(value, None)
        if is_first:
            return
        for value, tensor in zip(
            self.executor.results_of.get(index, ()), outputs[len(block.outputs) :]
        ):
            self._keep_part(value, tensor, flight.place)
        for value, tensor in zip(block.outputs, outputs) if self.keep else ():
            if value in self.keep:
                self._keep_part(value, tensor, flight.place)
        if trains:
            frame.outputs = self._of_use(index, outputs) if lowered.recompute == "none" else ()
            if any(one.offload for one in self.program.blocks[index : index + 2]):
                count = len(block.outputs)  # Their memory can go to the host with their reader's.
                frame.outputs = [*map(_edge, frame.outputs[:count]), *frame.outputs[count:]]
            flight.frames[index] = frame

    def _keep_part(self, value: Value, tensor: Tensor, place: Place) -> None:
        if MICRO not in dict(self.program.layout(value)):  # It is whole, and the latest counts.
            self.parts[value].clear()
        self.parts[value][place.coordinates[MICRO]] = self._lasting(tensor)

    def _of_use(self, index: int, outputs: Sequence[Tensor]) -> Sequence[Any]:
        """A result that nobody has asked for, as logits beside a loss, takes no room."""
        if not self.graph.hands_out:
            return outputs
        values, readers = self.graph.blocks[index].outputs, last_readers(self.graph)
        wanted = (v in readers or v in self.keep or v in self._seeds for v in values)
        return [
            *(t if is_wanted else None for t, is_wanted in zip(outputs, wanted)),
            *outputs[len(values) :],
        ]

    def _own_seed(self, index: int, position: int, place: Place) -> Tensor:
        """Where gradients are partial sums, one rank and one micro-batch bring the whole seed."""
        value = self.graph.blocks[index].outputs[position]
        layout = self.program.resolved[index].outputs[position][1]
        part = window(value.shape, layout, place).take(self._seeds[value])
        own = part.clone(memory_format=torch.contiguous_format)
        return own.zero_() if any(place.coordinates[a] for a, p in layout if p is PARTIAL) else own

    def _lasting(self, output: Tensor) -> Tensor:
        """A view of a weight must outlive its bucket's being freed or updated."""
        is_view = output.untyped_storage() in self.executor.weight_storages
        return output.detach().clone() if is_view else output.detach()

    def _backward(self, index: int, flight: _InFlight) -> None:
        frame = flight.frames.get(index) if self.executor.split else flight.frames.pop(index, None)
        if frame is None:
            return
        block, lowered = self.graph.blocks[index], self.program.blocks[index]
        if lowered.recompute != "none":
            with torch.enable_grad():
                frame.outputs = self._of_use(
                    index,
                    self.executor.code[lowered].function(
                        frame, self.executor.bound(lowered, flight.place), *frame.feeds
                    ),
                )
        grads = [flight.grads.pop(value, None) for value in block.outputs]
        for at, value in enumerate(block.outputs) if self._seeds else ():
            if value in self._seeds:
                seed, later = self._own_seed(index, at, flight.place), grads[at]
                grads[at] = seed if later is None else seed.add_(later)
        for value, tensor in zip(
            self.executor.results_of.get(index, ()), frame.outputs[len(grads) :]
        ):
            # A scale too large for an fp16 loss must overflow, so that the step is skipped.
            is_loss = self.executor.roles[value] == "loss"
            grads.append(torch.ones_like(tensor).mul_(self._loss_gradient) if is_loss else None)
        pairs = [(t, g) for t, g in zip(frame.outputs, grads) if g is not None and _is_root(t)]
        if pairs:
            torch.autograd.backward([t for t, _ in pairs], [g for _, g in pairs])
        for feed, given in zip(lowered.feeds, frame.feeds):
            value = block.inputs[feed.position]
            if feed.direct or not value.requires_grad or given.grad is None:
                continue
            if value.kind == "parameter":
                frame.later(functools.partial(self.weights.slots[value.name].add, given.grad))
            else:
                flight.grads[value] = (
                    given.grad + flight.grads[value] if value in flight.grads else given.grad
                )
        frame.feeds, frame.outputs = [], ()
        if not self.executor.split:
            frame.run_deferred()

    def _message(self, kind: str, index: int) -> tuple[list[Value], Link, int]:
        """The values of a message, its link, and the stage at the other end."""
        chunk = self.program.chunks[index]
        onwards = kind in ("SEND_F", "RECV_B")
        values = chunk.sends if onwards else chunk.receives
        peer = self.program.schedule.homes[index + (1 if onwards else -1)]
        if kind.endswith("F"):
            return list(values), self.links[ONWARDS], peer
        return [value for value in values if value.requires_grad], self.links[BACKWARDS], peer

    def _new(self, value: Value, place: Place) -> Tensor:
        shape = window(value.shape, self.program.layout(value), place).local_shape
        return torch.empty(shape, dtype=value.dtype, device=self.device)

    def _send(self, kind: str, index: int, flight: _InFlight) -> None:
        values, link, peer = self._message(kind, index)
        waits, onwards = self._sending.setdefault(kind, []), kind == "SEND_F"
        _wait_for(waits if peer != self.stage else [])  # So that sent tensors do not pile up.
        held = flight.values if onwards else flight.grads
        tensors = [held.pop(v) if v in held else self._new(v, flight.place).zero_() for v in values]
        if peer == self.stage:
            there = self._flight(index + (1 if onwards else -1), flight.place.coordinates[MICRO])
            (there.values if onwards else there.arriving_grads).update(zip(values, tensors))
        else:
            waits.append(link.send([tensor.contiguous() for tensor in tensors], peer))

    def _receive(self, kind: str, index: int, flight: _InFlight) -> None:
        values, link, peer = self._message(kind, index)
        held = flight.values if kind == "RECV_F" else flight.arriving_grads
        held.update((value, self._new(value, flight.place)) for value in values)
        flight.waits[kind] = [link.receive([held[value] for value in values], peer)]

    def _result(self, value: Value) -> Tensor:
        program, is_loss = self.program, self.executor.roles[value] == "loss"
        if value.hoisted:
            whole = self.executor.hoisted.get(
                value, (), program.place(self._env, self.links.rank), {}
            )
            return whole * (self.links.rank == 0) if is_loss else whole.clone()
        return join(
            program,
            value,
            self.executor.roles[value],
            self.parts[value],
            self._env,
            self.links,
            self.device,
        )


@derived
def _behind(graph: Graph, results: frozenset[Value]) -> set[Value]:
    """The values that a backward pass from `results` reaches."""
    found, stack = set(results), list(results)
    while stack:
        node = stack.pop().node
        new = {value for value in (node.inputs if node else ()) if value.requires_grad} - found
        found |= new
        stack += new
    return found


@derived
def _weights_behind(graph: Graph, results: frozenset[Value]) -> set[str]:
    """Only they get a gradient. One that is zero would still let an optimizer decay the others."""
    found = _behind(graph, results)
    return {name for name, value in graph.parameters.items() if value in found}


def _edge(output: Tensor | None) -> GradientEdge | None:
    return get_gradient_edge(output) if output is not None and output.requires_grad else None


def _is_root(output: Tensor | GradientEdge | None) -> bool:
    return output.requires_grad if isinstance(output, Tensor) else output is not None


def _wait_for(waits: list[Wait]) -> None:
    while waits:
        waits.pop(0)()


def join(
    program: Program,
    value: Value,
    role: str,
    parts: dict[int, Tensor],
    env: Env,
    links: Communicator,
    device: torch.device,
) -> Tensor:
    """`parts` are this rank's, by micro-batch. A loss stays this rank's share."""
    made = program.layout(value)
    layout = dict(made)
    whole = torch.zeros(concrete(value.shape, env), dtype=value.dtype, device=device)
    in_time = layout.get(MICRO)
    if isinstance(in_time, Shard) and parts:
        for micro, part in parts.items():
            place = program.place(env, links.rank, micro)
            window(value.shape, result_layout(role, made), place).put(whole, part)
        rows = joined_layout(role, made)
        steps = bind_steps(reshard_steps(rows, ()), value, place, links)
        whole = run_steps(window(value.shape, rows, place).take(whole), steps).contiguous()
    elif parts:
        tensors = [*parts.values()]
        whole = torch.stack(tensors).sum(0, dtype=value.dtype) if in_time else tensors[-1]
        whole = whole.contiguous()
    if role == "loss":
        others = [axis for axis in program.attrs if axis != MICRO and axis not in layout]
        return torch.zeros_like(whole) if any(links.coordinates[a] for a in others) else whole
    links["pp"].broadcast(whole, program.owner(value))
    return whole
