"""Runs lowered blocks on one device through the executor's own code, and times each of their steps.

A step is timed in its place in its block, so it meets the strides and the cold caches of training.
Weights and inputs are made up, and peers are echoes of this rank.
"""

import contextlib
import functools
import gc
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autopar.costmodel.calibration.bench_kernels import Pool
from autopar.costmodel.calibration.timing import Stopwatch
from autopar.ir.graph import tensors_in
from autopar.ir.ops.base import default_generator
from autopar.ir.ops.spans import Spans
from autopar.ir.placement import Place
from autopar.runtime.execute.block import Deferred, Frame, generate
from autopar.runtime.execute.moves import Collected
from autopar.runtime.lower.partition import BlockProgram, Call, Feed
from autopar.runtime.ranks.routing import RoutingRecord
from autopar.runtime.ranks.transfers import upload

COLD_BYTES = 1 << 26  # Once so much else has been read, a tensor has left the caches.
FORWARD, BACKWARD, WEIGHT_GRAD = range(3)
_MAX_ROUNDS = 40
Times = dict[tuple[int, int], float]  # By the number of a step or compiled run, and direction.


class Input(NamedTuple):
    feed: Feed
    shape: tuple[int, ...]
    given: Any = None  # A mask's form, or a loss's counted rows.


@dataclass(frozen=True)
class BlockCase:
    block: BlockProgram
    inputs: tuple[Input, ...]
    place: Place
    grad_dtype: torch.dtype | None
    is_first: bool  # Whether its weight gradients are a step's first.
    copies: int  # So many run in a row, as a model's layers do.


class _Echo:
    """Stands for a Communicator and for each of its Links. What it fills in is not timed."""

    index = 0

    def __init__(self, watch: Stopwatch) -> None:
        self.watch, self.device, self.routing = watch, watch.device, RoutingRecord()
        self.upload = functools.partial(upload, device=watch.device)

    def __getitem__(self, group: Any) -> "_Echo":
        return self

    def _fill(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> Callable[[], None]:
        with self.watch.within(None):
            for target, source in zip(targets, sources):
                if not source.numel():
                    target.zero_()
                    continue
                for piece in target.view(-1).split(source.numel()):
                    piece.copy_(source.reshape(-1)[: len(piece)])
        return lambda: None

    def all_reduce(self, tensor: Tensor) -> Callable[[], None]:
        return lambda: None

    def all_gather(self, whole: Tensor, part: Tensor) -> Callable[[], None]:
        return self._fill([whole], [part])

    reduce_scatter = all_gather

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = rows.new_empty((sum(received), *rows.shape[1:]))
        self._fill([result], [rows[: sent[0]]])
        return result

    def start_all_to_all(self, *message: Any) -> Callable[[], Tensor]:
        result = self.all_to_all(*message)
        return lambda: result

    def exchange(
        self, sent: Sequence[Tensor], to: int, received: Sequence[Tensor], source: int
    ) -> Callable[[], None]:
        return self._fill(received, sent)


class _Slot(NamedTuple):
    data: Tensor
    trained: bool
    gradient: Callable[[], tuple[Tensor, bool]]


class _TimedFrame(Frame):
    def __init__(self, watch: Stopwatch) -> None:
        generator = default_generator(watch.device)
        anchor = torch.zeros((), device=watch.device, requires_grad=True)
        super().__init__(0, generator, anchor, False, defaultdict(Collected))
        self.watch, self._done, self._seen = watch, 0, set[Any]()

    def ran(self, *results: Any) -> None:
        """Autograd goes through a step's nodes in a row, from one that made its results."""
        watch, backward = self.watch, (self._done, BACKWARD)
        watch.switch(None)
        for node in {t.grad_fn for t in tensors_in(results) if t.grad_fn is not None} - self._seen:
            node.register_prehook(lambda _: watch.switch(backward))
            self._seen.add(node)
        self._done += 1
        watch.switch((self._done, FORWARD))

    def later(self, work: Deferred) -> None:
        with self.watch.within((self.watch.label[0], WEIGHT_GRAD)):
            work()

    def end(self) -> None:
        self.watch.switch(None)
        self._seen.clear()  # Those nodes hold this frame.


class _Bench:
    """What the cases share: a stopwatch, and memory that stands for weights and gradients."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.watch = device, Stopwatch(device)
        self.links: Any = _Echo(self.watch)
        self._pools: dict[tuple[str, torch.dtype], Pool] = {}

    def cold(self, role: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size, key = math.prod(shape), (role, dtype)
        if key not in self._pools or len(self._pools[key].data) < size:
            self._pools.pop(key, None)
            self._pools[key] = Pool(max(size * dtype.itemsize, COLD_BYTES), dtype, self.device)
        return self._pools[key].take(*shape)

    def made_up(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Zero is a valid index into anything, and a single number may be a divisor."""
        if dtype.is_floating_point and shape:
            return self.cold("weights", shape, dtype).clone()
        return torch.full(shape, dtype == torch.bool or not shape, dtype=dtype, device=self.device)


class _Runner:
    def __init__(self, case: BlockCase, bench: _Bench) -> None:
        self.case, self.bench, self.watch, self.host_s = case, bench, bench.watch, 0.0
        body = [
            replace(step, keep="", **{"defer": False} if isinstance(step, Call) else {})  # type: ignore[arg-type]
            for step in case.block.body
        ]
        block = replace(case.block, body=tuple(body))
        self._code = generate(block, bench.links, bench.device, may_compile=True, reports=True)
        self._bound = [bind(case.place) for bind in self._code.binders]
        calls = (step for step in body if isinstance(step, Call) and step.is_product)
        self._in_products = {register for call in calls for register in call.inputs}
        self._lasting = {
            one.feed.register: self._hoisted(one) for one in case.inputs if one.given is not None
        }

    def _hoisted(self, one: Input) -> Any:
        if isinstance(one.given, Spans):
            return replace(one.given, upload=self.bench.links.upload)
        is_count = isinstance(one.given, int)
        return torch.arange(one.given, device=self.bench.device) if is_count else one.given

    def _input(self, one: Input) -> Any:
        (feed, shape, _), bench, value = one, self.bench, one.feed.value
        if feed.register in self._lasting:
            return self._lasting[feed.register]
        if value.kind != "parameter" or not value.dtype.is_floating_point:
            return bench.made_up(shape, value.dtype).requires_grad_(value.requires_grad)
        data = bench.cold("weights", shape, value.dtype).data
        if not feed.direct:
            return data.requires_grad_(value.requires_grad)
        dtype = self.case.grad_dtype or value.dtype
        grad = bench.cold("gradients", shape, dtype) if value.requires_grad else data
        # A table is cleared once a step, which is no part of a micro-batch's time.
        is_fresh = self.case.is_first and feed.register in self._in_products
        return _Slot(data, value.requires_grad, lambda: (grad, is_fresh))

    def _forward(self) -> list[Tensor]:
        frame, feeds = _TimedFrame(self.watch), [*map(self._input, self.case.inputs)]
        self.watch.head_start(self.host_s)
        self.watch.switch((0, FORWARD))
        outputs = self._code.function(frame, self._bound, *feeds)
        frame.end()
        return [*{id(t): t for t in tensors_in(outputs) if t.grad_fn is not None}.values()]

    def run(self) -> Times:
        """One copy's share of a pass through all of them, forward and then backward."""
        case, watch, began = self.case, self.watch, time.perf_counter()
        roots = [self._forward() for _ in range(case.copies)]
        while roots:
            if ends := roots.pop():
                grads = [self.bench.made_up(end.shape, end.dtype) for end in ends]
                watch.head_start(self.host_s)
                torch.autograd.backward(ends, grads)
                watch.switch(None)
        self.host_s = (time.perf_counter() - began) / case.copies / 2
        return {label: total / case.copies for label, total in watch.totals().items()}  # type: ignore[misc]


def _typical(samples: Sequence[float]) -> float:
    """A step adds up its ops' means. A rare long stall would spoil so few samples' own."""
    return float(np.minimum(samples, 2 * np.median(samples)).mean())


@contextlib.contextmanager
def _as_in_a_plan() -> Iterator[None]:
    """A plan has one shape for each compiled run, where here several plans meet."""
    config: Any = torch.compiler.config
    static = config.patch(automatic_dynamic_shapes=False, recompile_limit=256)
    gc.disable()
    try:
        with torch.enable_grad(), static:
            yield
    finally:
        gc.enable()


def time_blocks(
    cases: Sequence[Callable[[], BlockCase]], device: torch.device, budget_s: float
) -> list[Times | str]:
    """For each case its times, or why it did not run. They take turns, so drift meets all alike."""
    bench, runners = _Bench(device), dict[int, _Runner]()
    samples: list[list[Times]] = [[] for _ in cases]
    failures: dict[int, str] = {}

    @contextlib.contextmanager
    def unless_it_fails(at: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # It may lack memory, or need real data, as a user's op may.
            failures[at] = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            runners.pop(at, None)
            bench.watch.totals()

    with _as_in_a_plan():
        for at, load in enumerate(cases):
            with unless_it_fails(at):
                runners[at] = _Runner(load(), bench)
                runners[at].run()  # It picks kernels, compiles, and fills the allocator.
        deadline = time.perf_counter() + budget_s
        for done in range(_MAX_ROUNDS):
            if done and time.perf_counter() > deadline:
                break
            for at, runner in list(runners.items()):
                with unless_it_fails(at):
                    samples[at].append(runner.run())
            gc.collect(0)
    return [
        failures.get(at) or {label: _typical([one[label] for one in own]) for label in own[0]}
        for at, own in enumerate(samples)
    ]
