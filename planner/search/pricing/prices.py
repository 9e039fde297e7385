"""The simulator's prices of one mesh's blocks, as arrays for the solver and the bounds."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from autopar.costmodel.hardware.allocator import TENSOR_DOUBT
from autopar.costmodel.hardware.best_rates import at_best_rates
from autopar.costmodel.simulate.block import BlockPricer
from autopar.costmodel.simulate.offload import copies_of
from autopar.ir.graph import Value, derived
from autopar.ir.mesh import ProcessMesh
from autopar.ir.placement import Layout
from autopar.ir.plan.cuts import Cuts, pinned_cuts
from autopar.ir.plan.schedules import Schedule
from autopar.ir.sharding.dist_attr import AxisAttrs
from autopar.planner.search.pricing.cuts import balanced_cuts
from autopar.planner.search.pricing.lumps import Lumps, Weights, lumps_of
from autopar.planner.search.score import BARE, Scorer
from autopar.planner.search.space import (
    DEGREE,
    EP_OVERLAP,
    MICRO_BATCHES,
    SEP_METHOD,
    SHAPING,
    STAGE,
    Candidate,
    Offloading,
    Settings,
    Variant,
)
from autopar.runtime.lower.groups import count_communicators
from autopar.runtime.lower.partition import BlockProgram
from autopar.runtime.lower.passes.gradient_merge import collectors_of
from autopar.runtime.lower.passes.pipeline import crossing
from autopar.runtime.lower.program import Program


class Lowered(NamedTuple):
    """Lowered blocks hold no degrees, so all meshes with the same axes share these."""

    program: Program
    distinct: list[tuple[int, BlockProgram]]  # Each with its pattern.
    places: np.ndarray  # For each block, its place among those.
    is_layer: np.ndarray  # Whether it can be recomputed.
    has_one_kind_of_layer: bool
    collectors: list[tuple[int, BlockProgram]]  # Each block's, if micro-batches need a first pass.


class Times(NamedTuple):
    """For each block, in one micro-batch."""

    forward_s: np.ndarray
    backward_s: np.ndarray  # Without the weight gradients.
    total_s: np.ndarray
    first_s: np.ndarray  # Apart from that: in a first pass, which one micro-batch does without.


class Bytes(NamedTuple):
    kept: np.ndarray
    spike: np.ndarray  # What its backward needs beyond that.
    deferred: np.ndarray  # What then waits for its weight gradients.


class _Same:
    """Dist attrs as a key that is quick to look up."""

    def __init__(self, attrs: AxisAttrs | None) -> None:
        self.attrs = attrs


@derived
def _same(scorer: Scorer, attrs: AxisAttrs | None) -> _Same:
    return _Same(attrs)


@derived
def _lowered(
    scorer: Scorer,
    mesh: ProcessMesh,
    variant: Variant,
    count: int,
    overlap: bool,
    method: str,
    tp: _Same,
) -> Lowered:
    shaping = {MICRO_BATCHES: count, **variant.toggles, EP_OVERLAP: overlap, SEP_METHOD: method}
    settings = scorer.space.settle(mesh, BARE) | BARE | shaping
    program = scorer.program(Candidate(mesh, settings, tp.attrs, ()))
    pairs = [(b.pattern, lowered) for b, lowered in zip(program.graph.blocks, program.blocks)]
    places = {pair: at for at, pair in enumerate(dict.fromkeys(pairs))}
    is_layer = np.array([block.is_layer for block in program.graph.blocks])
    is_layer |= ~is_layer.any()
    at = np.array([places[pair] for pair in pairs])
    is_uniform = len({pattern for pattern, _ in places if is_layer[pattern]}) == 1
    collectors = () if scorer.space.coupling else collectors_of(program.graph, program.blocks)
    first = [(pattern, collector) for (pattern, _), collector in zip(pairs, collectors)]
    return Lowered(program, [*places], at, is_layer, is_uniform, first)


@derived
def _messages(program: Program) -> list[list[tuple[Value, Layout, int]]]:
    """For each kind of cut, how many values of each size and layout cross it."""
    found = []
    for values in map(crossing(program.graph).__getitem__, {*program.kinds} - {0}):
        alike = {(v.shape, v.dtype): v for v in values}
        counts = Counter((alike[v.shape, v.dtype], program.layout(v)) for v in values)
        found.append([(*sent, count) for sent, count in counts.items()])
    return found


class Prices:
    """One mesh under the `SHAPING` toggles and one set of dist attrs. It is priced on first use."""

    def __init__(
        self, scorer: Scorer, mesh: ProcessMesh, settings: Settings, tp: AxisAttrs | None
    ) -> None:
        self.scorer, self.space, self.mesh, self.tp = scorer, scorer.space, mesh, tp
        self.settings = {toggle: settings[toggle] for toggle in SHAPING}
        self.count: int = settings[MICRO_BATCHES]
        self._tp = _same(scorer, tp)

    @functools.cached_property
    def lowered(self) -> Lowered:
        mesh = self.mesh
        degrees = {a: size if a == "sep" else min(size, 2) for a, size in mesh.degrees.items()}
        small = ProcessMesh(**degrees | {"pp": 1})  # type: ignore[arg-type]
        variant = Variant.of(self.settings)
        overlap, method = self.settings[EP_OVERLAP], self.settings[SEP_METHOD]
        return _lowered(self.scorer, small, variant, min(self.count, 2), overlap, method, self._tp)

    @functools.cached_property
    def pricer(self) -> BlockPricer:
        graph, amp = self.lowered.program.graph, self.lowered.program.strategy.amp
        return BlockPricer(graph, self.space.cluster, self.mesh, self.count, amp)

    def _distinct(self, mode: str) -> Iterator[tuple[int, BlockProgram]]:
        for pattern, block in self.lowered.distinct:
            again = mode != "none" and self.lowered.is_layer[pattern]
            yield pattern, self.space.recomputed(block, mode) if again else block

    def _times(self, pricer: BlockPricer, mode: str, split: bool) -> Times:
        costs = (pricer.block(*block, split) for block in self._distinct(mode))
        rows = [(c.forward_s, c.backward_s - c.hidden_s, c.total_s) for c in costs]
        forward_s, backward_s, total_s = np.array(rows)[self.lowered.places].T
        return Times(forward_s, backward_s, total_s, self._first_s(pricer))

    @derived
    def _first_s(self, pricer: BlockPricer) -> np.ndarray:
        collectors = self.lowered.collectors
        seconds = {one: pricer.block(*one, False).forward_s for one in set(collectors)}
        return np.array([seconds[one] for one in collectors] or [0.0] * len(self.lowered.places))

    @derived
    def times(self, mode: str, split: bool) -> Times:
        """`split`: the schedule runs weight gradients as an action of their own."""
        return self._times(self.pricer, mode, split)

    @derived
    def best_times(self) -> Times:
        """At the profile's best rates."""
        program, ideal = self.lowered.program, at_best_rates(self.space.cluster)
        pricer = BlockPricer(program.graph, ideal, self.mesh, self.count, program.strategy.amp)
        return self._times(pricer, "none", False)

    @functools.cached_property
    def exposed_s(self) -> list[float]:
        """What collectives add at the least to a forward pass, and to a backward pass."""
        each = [self.pricer.exposed_s(*block) for block in self.lowered.distinct]
        return (np.bincount(self.lowered.places) @ np.array(each)).tolist()

    @derived
    def bytes(self, mode: str, split: bool) -> Bytes:
        memories = (self.pricer.memory(*block, split) for block in self._distinct(mode))
        rows = [(m.kept, m.backward_peak - m.kept, m.deferred) for m in memories]
        return Bytes(*np.array(rows, dtype=float)[self.lowered.places].T)

    @derived
    def copies(self, mode: str, split: bool) -> np.ndarray:
        """A row for each field of `Copies`: what each block's would be, if it were offloaded."""
        program, places = self.lowered.program, self.lowered.places.tolist()
        rows = [
            copies_of(program, self.pricer, places.index(at), self.pricer.memory(*block, split))
            for at, block in enumerate(self._distinct(mode))
        ]
        return np.array(rows)[places].T * self.lowered.is_layer

    @functools.cached_property
    def message_s(self) -> float:
        """The least that a micro-batch's values take from the first stage to the second."""
        program, mesh = self.lowered.program, self.mesh
        if mesh.pp == 1:
            return 0.0
        return min(
            sum(
                count * self.pricer.traffic.message_s((0, 1), self.pricer.bytes(value, layout))
                for value, layout, count in values
            )
            for values in _messages(program)
        )

    @functools.cached_property
    def _lumps(self) -> Lumps:
        return lumps_of(self.scorer, self.lowered.program, self.mesh.tp, self.mesh.ep)

    def weights(self, stage: int, degree: int | None, offloads: bool = False) -> Weights:
        return self._lumps.weights(self.mesh, stage, degree, offloads)

    def weights_under(self, settings: Settings) -> Weights:
        return self.weights(settings[STAGE], settings[DEGREE], Offloading.of(settings).state)

    @derived
    def room(self, cap: int) -> float:
        """The bytes of tensors that fit under `cap`."""
        return room(self.scorer, self.mesh, cap)

    @derived
    def balanced(self, chunks: int) -> Cuts:
        """The cuts where memory is no concern."""
        graph, spec = self.space.example_graph, self.space.strategy.pipeline.split_spec
        seconds = self.times("none", False).total_s.tolist()
        return pinned_cuts(graph, spec, chunks) or balanced_cuts(seconds, chunks)

    @derived
    def stages(self, schedule: str, virtual: int) -> "Stages":
        return Stages(self, schedule, self.balanced(self.mesh.chunks(virtual)))


@derived
def _outside_bytes(scorer: Scorer, mesh: ProcessMesh) -> int:
    return scorer.space.cluster.outside_bytes(count_communicators(mesh))


def room(scorer: Scorer, mesh: ProcessMesh, cap: float) -> float:
    if scorer.space.cluster.device_type != "cuda":
        return cap
    return (cap - _outside_bytes(scorer, mesh)) / (1 + TENSOR_DOUBT * scorer.is_cautious)


@functools.cache
def in_flight(schedule: Schedule, count: int) -> tuple[np.ndarray, bool]:
    """The micro-batches of each chunk that each stage holds at most, and if backward is split."""
    _, pp, virtual, _ = schedule
    if pp == 1:
        return np.ones(1), False
    short, ends = min(count, 3 * pp), []
    for stage in (0, pp - 1):
        kinds = [action.kind for action in schedule.row(stage, short)]
        most = max(itertools.accumulate({"F": 1, "BW": 0}.get(kind, -1) for kind in kinds))
        ends.append(most / virtual * (count / short if most == short * virtual else 1))
    return np.linspace(ends[0], ends[1], pp), "BW" in kinds


class Stages:
    """Blocks' prices, summed by stage under a schedule and cuts."""

    def __init__(self, prices: Prices, schedule: str, cuts: Cuts) -> None:
        self.prices, self.cuts = prices, cuts
        self.schedule = Schedule.of(schedule, prices.mesh.pp, len(cuts) + 1)
        self.bounds = np.array([0, *cuts, len(prices.lowered.places)])
        self.homes = np.repeat(self.schedule.homes, np.diff(self.bounds))  # Each block's.
        self.held, self.split = in_flight(self.schedule, prices.count)

    def sum(self, of_blocks: np.ndarray) -> np.ndarray:
        return np.bincount(self.homes, of_blocks, self.schedule.pp)

    def times(self, mode: str) -> Times:
        return self.prices.times(mode, self.split)

    @derived
    def kept(self, mode: str) -> np.ndarray:
        """What each block has left at its stage's peak. One that is no layer counts once."""
        kept, _, deferred = self.prices.bytes(mode, self.split)
        held = np.where(self.prices.lowered.is_layer, self.held[self.homes], 1)
        # A stage that waits for fewer backwards keeps as many more for their weight gradients.
        return held * kept + (self.held[0] - self.held[self.homes]) * deferred * self.split

    def spikes(self, weights: Weights, mode: str) -> np.ndarray:
        """A stage's peak comes with the first backward of one of its chunks.

        By then that micro-batch has let go of what the chunk's later blocks kept.
        """
        kept, spikes, _ = self.prices.bytes(mode, self.split)
        held, ends = kept.cumsum(), self.bounds[1:] - 1
        if self.split:  # Gathered weights and whole gradients take turns.
            return (spikes + weights.buffers)[ends][self.chunks].min(axis=1)
        tops = np.maximum.reduceat(held + spikes + weights.buffers, self.bounds[:-1]) - held[ends]
        return tops[self.chunks].min(axis=1)

    @functools.cached_property
    def chunks(self) -> np.ndarray:
        """A row for each stage."""
        return np.argsort(self.schedule.homes, kind="stable").reshape(self.schedule.pp, -1)

    @derived
    def stalls_s(self, mode: str) -> np.ndarray:
        """What each layer's copies would take beyond the next block's forward and backward."""
        times, (_, link_s, own_s) = self.times(mode), self.prices.copies(mode, self.split)
        backward_s = times.backward_s if self.split else times.total_s - times.forward_s
        beside_s = np.roll([times.forward_s, backward_s], -1, axis=1)
        beside_s[:, self.bounds[1:] - 1] = 0
        return (link_s - beside_s).clip(0).sum(axis=0) + 2 * own_s

    @derived
    def peaks(self, weights: Weights, mode: str) -> np.ndarray:
        """Each stage's bytes of tensors, if all layers run in `mode`."""
        working = self.sum(self.kept(mode)) + self.spikes(weights, mode)
        state = weights.bytes * self.sum(weights.shares)
        return np.maximum(np.floor(state + working), self.least_peaks(weights, mode))

    def least_peaks(self, weights: Weights, mode: str) -> np.ndarray:
        """The same, with only one block's activations on the device."""
        shares, (kept, spikes, _) = self.sum(weights.shares), self.prices.bytes(mode, self.split)
        alone = np.maximum.reduceat(np.maximum(kept + spikes, weights.buffers), self.bounds[:-1])
        working = np.maximum(alone[self.chunks].max(axis=1), weights.update_scratch * shares)
        return np.floor(weights.bytes * shares + working)
