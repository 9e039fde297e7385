"""Lower bounds on a step's time, from the simulator's own prices.

Those of `Floors` hold for every plan that fits. The others hold for the plans that `solve` returns.
"""

import functools
import heapq
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from autopar.ir.graph import derived
from autopar.ir.mesh import ProcessMesh
from autopar.ir.plan.schedules import Schedule
from autopar.ir.sharding.data_axes import packed_row
from autopar.planner.search.pricing.lumps import Weights
from autopar.planner.search.pricing.prices import Prices, Stages, Times, in_flight, room
from autopar.planner.search.pricing.shedding import Shedding
from autopar.planner.search.solve import Solver
from autopar.planner.search.space import (
    DEGREE,
    LAYERS,
    MICRO_BATCHES,
    MODE,
    SCHEDULE,
    SEP_METHOD,
    SHAPING,
    STAGE,
    VIRTUAL,
    Offloading,
    Settings,
    Variant,
)

ASSUMPTIONS = (
    "All ops run at the profile's best rates, with no launches. Each mesh adds the collectives of "
    "its cheapest dist attrs, the least bubble of any cuts, and the traffic, update and recompute "
    "of its cheapest sharding that could fit. The bound is that of the best mesh, among plans "
    "that offload, fuse and compile what the winner does."
)
Sharding = tuple[int, int | None]
# A bound for some plans, and what gives closer ones for their parts, if anything does.
Estimate = tuple[float, Callable[[], Iterator["Estimate"]] | None]


class Work(NamedTuple):
    """Of one micro-batch through all blocks."""

    total_s: float
    forward_s: float
    layer_s: float  # Of the quickest layer.
    message_s: float
    first_s: float  # What a first pass adds, if there are several micro-batches.

    @classmethod
    def of(cls, prices: Prices, times: Times) -> "Work":
        layer_s = times.total_s[prices.lowered.is_layer].min()
        sums = (times.total_s.sum(), times.forward_s.sum(), layer_s)
        return cls(*map(float, (*sums, prices.message_s, times.first_s.sum())))


@derived
def priced(prices: Prices) -> Work:
    return Work.of(prices, prices.times("none", False))


def _lost_s(weights: Weights, count: int, overlap: float) -> float:
    """What the weights' collectives take from all stages' compute, even if they are well hidden."""
    return (1 - overlap) * (weights.hideable_s + count * weights.each_s) + weights.finish_s


def _streamed_s(weights: Weights, count: int) -> float:
    return weights.hideable_s + count * (weights.each_s + weights.trips_s) + weights.finish_s


@derived
def _shedding(prices: Prices, base: str, mode: str, split: bool, scale: float) -> Shedding:
    return Shedding(prices, base, mode, split, scale)


class _Pipeline(NamedTuple):
    """Of an average stage."""

    held: float  # Micro-batches.
    sends: float  # In each direction, for one micro-batch.
    waited: float  # The share of all blocks that it waits for,
    split: bool  # or only for their forwards.


class Floors:
    """They need one device's prices, of which a mesh has its share at the least.

    They are for the plans that offload what `offloading` says; by default, only what is pinned.
    """

    def __init__(
        self,
        solver: Solver,
        variant: Variant,
        offloading: Offloading | None = None,
        host_cap: float | None = None,
    ) -> None:
        self.solver, self.space, self.variant = solver, solver.space, variant
        self.offloading = offloading or self.space.offloadings[0]
        self.host_cap = self.space.host_cap if host_cap is None else host_cap
        settings = dict.fromkeys(SHAPING, False) | {MICRO_BATCHES: 1} | variant.toggles
        settings |= {SEP_METHOD: "all_to_all"}
        self.whole = whole = Prices(solver.scorer, ProcessMesh(), settings, None)
        self.work, self.layers = (
            Work.of(whole, whole.best_times()),
            int(whole.lowered.is_layer.sum()),
        )
        kept, spike, _ = whole.bytes("none", False)
        self.kept, self.spike = float(kept.sum()), float(spike[-1])
        # Whatever is recomputed, some stage holds this much of one micro-batch.
        self.largest = float((kept + spike * ~whole.lowered.is_layer).max())
        # What each recompute mode saves at the most, and the least work that a byte of that takes.
        scale = self.work.total_s / priced(whole).total_s
        modes = self.space.values(MODE, whole.mesh, {})
        self.modes = [
            (
                self.kept - float(whole.bytes(mode, False).kept.sum()),
                _cheapest_rate(whole, "none", mode, False) * scale,
            )
            for mode in modes
        ]
        self.sheddings = [_shedding(whole, "none", mode, False, scale) for mode in modes]

    @derived
    def _share(self, mesh: ProcessMesh, count: int) -> float:
        """A rank's part of the batch's activations and work in one micro-batch, over all stages."""
        rows, parts = self.space.rows, mesh.row_parts
        if packed_row(self.space.example_graph):  # Its documents may make even parts.
            rows = parts * count
        return -(-rows // (parts * count)) / rows * parts * mesh.pp / mesh.world_size

    @derived
    def _pipeline(self, schedule: Schedule, count: int) -> _Pipeline:
        held, split = in_flight(schedule, count)
        pp, blocks = schedule.pp, len(self.whole.lowered.places)
        # Cuts may shift work to early stages. With several chunks, the first may be tiny.
        waited = (pp - 1) / pp if schedule.virtual == 1 else max(pp - 3, 0) / blocks
        return _Pipeline(float(held.mean()), len(schedule.links) / pp, waited / 2, split)

    @derived
    def _pipelines(self, pp: int, count: int) -> list[_Pipeline]:
        """For each schedule, the best of what its numbers of chunks give."""
        found, mesh = [], ProcessMesh(pp=pp)
        for name in self.space.values(SCHEDULE, mesh, {}):
            counts = self.space.values(VIRTUAL, mesh, {SCHEDULE: name}) if pp > 1 else [1]
            most = self._pipeline(Schedule(name, pp, max(counts)), count)
            found.append(most._replace(sends=len(Schedule(name, pp, min(counts)).links) / pp))
        return found

    def _away_rates(self, one: Work, share: float, lost_s: float) -> list[float]:
        beside = (one.forward_s + lost_s, one.total_s - one.forward_s + lost_s)
        return [mode.away_rate(share, *beside) for mode in self.sheddings]

    def _step_s(
        self,
        mesh: ProcessMesh,
        count: int,
        one: Work,
        free: float,
        lost_s: float,
        schedule: Schedule | None = None,
        on_host: float = 0.0,
    ) -> float:
        """An average stage has `free` bytes for activations, and loses `lost_s` to its weights.

        Those take `on_host` of the host's memory.
        """
        if on_host > self.host_cap:
            return math.inf
        pp, share, least_s = mesh.pp, self._share(mesh, count), math.inf
        sends_s = 2 * (1 - self.space.cluster.overlap) * one.message_s * count
        pipelines = [self._pipeline(schedule, count)] if schedule else self._pipelines(pp, count)
        rates: list[float] = []
        for held, sends, waited, split in pipelines:
            held *= share / pp
            excess, extra = held * self.kept + share * self.spike / pp - free, 0.0
            if 0 < excess <= held * self.kept and self.offloading.kept:
                rates = rates or self._away_rates(one, share, lost_s * pp / count)
                extras = (
                    mode.seconds(excess / held * share, share, rate)
                    for mode, rate in zip(self.sheddings, rates)
                    if excess - held * mode.saved <= self.host_cap - on_host
                )
                extra = min(extras, default=math.inf)
            elif excess > 0:
                enough = (rate for saved, rate in self.modes if held * saved >= excess)
                extra = min(enough, default=math.inf) * excess / held * share
            wait_s = waited * (one.forward_s if split else one.total_s)
            each_s = one.total_s + extra + one.first_s * (count > 1)
            step_s = count * each_s / pp + wait_s + lost_s + sends_s * sends
            least_s = min(least_s, step_s)
        # Some stage has its share of the layers, rounded up. dX takes as long as a forward.
        return max(
            least_s, count * -(-self.layers // pp) * one.layer_s, 2 * one.forward_s * (pp > 1)
        )

    @derived
    def shared_s(self, mesh: ProcessMesh, count: int, cap: int) -> float:
        """It needs nothing of the mesh but its degrees."""
        share, weights = self._share(mesh, count), self.whole.weights(0, None)
        if share * self.largest > room(self.solver.scorer, mesh, cap):
            return math.inf
        # Sharding can do without a second copy of the weights, which is under half of the state.
        free, one = room(self.solver.scorer, mesh, cap), Work(*(share * s for s in self.work))
        if not self.offloading.state:
            return self._step_s(mesh, count, one, free - weights.bytes / 2 / mesh.world_size, 0.0)
        on_host = self.whole.weights(0, None, True).host_bytes / mesh.world_size
        return self._step_s(mesh, count, one, free, 0.0, None, on_host) + self._trip_s(mesh)

    def _trip_s(self, mesh: ProcessMesh) -> float:
        """The least that an update takes to fetch a rank's share of the offloaded state."""
        on_host = self.whole.weights(0, None, self.offloading.state).host_bytes / mesh.world_size
        return on_host / self.space.cluster.host_memory.bytes_per_s

    @derived
    def with_collectives(self, prices: Prices) -> Work:
        share, (forward_s, backward_s) = self._share(prices.mesh, prices.count), prices.exposed_s
        total_s, own_s, layer_s, _, first_s = (share * seconds for seconds in self.work)
        total_s += forward_s + backward_s
        return Work(total_s, own_s + forward_s, layer_s, prices.message_s, first_s)

    def sharded_s(
        self,
        prices: Prices,
        one: Work,
        shardings: Iterable[Sharding],
        cap: int,
        schedule: Schedule | None = None,
    ) -> float:
        mesh, count, pp = prices.mesh, prices.count, prices.mesh.pp
        free, least_s = prices.room(cap), math.inf
        for sharding in shardings:
            weights = prices.weights(*sharding, self.offloading.state)
            if (weights.bytes + weights.update_scratch) / pp <= free:
                left = free - (weights.bytes + weights.buffers[-1]) / pp
                lost_s = _lost_s(weights, count, self.space.cluster.overlap) / pp
                step_s = max(
                    self._step_s(mesh, count, one, left, lost_s, schedule, weights.host_bytes / pp),
                    _streamed_s(weights, count) / pp,
                )
                least_s = min(least_s, step_s + weights.update_s / pp)
        return float(least_s)

    def of_any_plan(self, cap: int) -> Iterator[Estimate]:
        """The roots for `least_bound_s`."""
        for mesh in self.space.meshes:
            for toggles in self.space.shapings(mesh, self.variant):
                closer = functools.partial(self._of_shaping, mesh, toggles, cap)
                yield self.shared_s(mesh, toggles[MICRO_BATCHES], cap), closer

    def _of_shaping(self, mesh: ProcessMesh, toggles: Settings, cap: int) -> Iterator[Estimate]:
        with self.solver.unless_refused():
            prices = self.solver.prices(mesh, toggles)
            rough = self.with_collectives(prices)
            step_s = self._step_s(mesh, prices.count, rough, prices.room(cap), 0.0)
            for stage in self.space.values(STAGE, mesh, self.offloading.toggles):
                degrees = self.space.values(DEGREE, mesh, {STAGE: stage})
                closer = functools.partial(self._of_degrees, prices, stage, degrees, cap)
                yield step_s + self._trip_s(mesh), closer

    def _of_degrees(
        self, prices: Prices, stage: int, degrees: list[int | None], cap: int
    ) -> Iterator[Estimate]:
        """They come largest first. The others leave no more room, and update no faster."""
        mesh, rough, sharding = prices.mesh, self.with_collectives(prices), (stage, degrees[0])
        closer = functools.partial(self._of_sharding, prices, sharding, cap)
        yield self.sharded_s(prices, rough, [sharding], cap), closer
        if degrees[1:]:
            weights = prices.weights(*sharding, self.offloading.state)
            free, on_host = prices.room(cap) - weights.bytes / mesh.pp, weights.host_bytes / mesh.pp
            step_s = self._step_s(mesh, prices.count, rough, free, 0.0, None, on_host)
            closer = functools.partial(self._of_degrees, prices, stage, degrees[1:], cap)
            yield step_s + weights.update_s / mesh.pp, closer

    def _of_sharding(self, prices: Prices, sharding: Sharding, cap: int) -> Iterator[Estimate]:
        for shaping in self.space.overlaps(prices.mesh, prices.settings):
            with self.solver.unless_refused():
                own = self.solver.prices(prices.mesh, shaping)
                yield self.sharded_s(own, Work.of(own, own.best_times()), [sharding], cap), None


def least_bound_s(floors: Iterable[Floors], cap: int) -> float:
    """Of every plan that fits. Only the lowest estimate is ever looked at more closely."""
    ties = itertools.count()
    heap = [(s, next(ties), closer) for one in floors for s, closer in one.of_any_plan(cap)]
    heapq.heapify(heap)
    while heap:
        bound_s, _, closer = heapq.heappop(heap)
        if closer is None or bound_s == math.inf:
            return bound_s
        for seconds, next_closer in closer():
            heapq.heappush(heap, (max(seconds, bound_s), next(ties), next_closer))
    return math.inf


class _Timeline(NamedTuple):
    stage_s: np.ndarray  # From the step's start, until each stage's last gradient is back.
    path_s: float


@derived
def _timeline(stages: Stages, mode: str) -> _Timeline:
    times, prices, pp = stages.times(mode), stages.prices, stages.schedule.pp
    # A stage waits for the forwards of the chunks before its own, and they wait for its backward.
    waited_s, busy_s = times.forward_s if stages.split else times.total_s, times.total_s
    if prices.count > 1 and times.first_s.any():
        waited_s, busy_s = waited_s - times.forward_s + times.first_s, busy_s + times.first_s
    around = np.cumsum([0, *waited_s])
    sends = np.bincount(np.array(stages.schedule.links, dtype=int).ravel(), minlength=pp)
    each_s = stages.sum(busy_s) + sends * (1 - prices.space.cluster.overlap) * prices.message_s
    one_s = (times.forward_s + times.backward_s if stages.split else times.total_s).sum()
    slowest_s = np.add.reduceat(times.forward_s, stages.bounds[:-1]).max()
    return _Timeline(
        around[stages.bounds[stages.chunks[:, 0]]] + prices.count * each_s,
        one_s + (prices.count - 1) * slowest_s,
    )


@derived
def _cheapest_rate(prices: Prices, base: str, mode: str, split: bool) -> float:
    """The least time that recompute adds for each byte that it saves, in any layer."""
    saved = prices.bytes(base, split).kept - prices.bytes(mode, split).kept
    extra_s = prices.times(mode, split).total_s - prices.times(base, split).total_s
    return float(min(extra_s[saved > 0] / saved[saved > 0], default=0.0))


def _solved_s(stages: Stages, weights: Weights, mode: str, cap: int, offloads: bool) -> float:
    prices, space = stages.prices, stages.prices.space
    base = "none" if space.chooses_layers or LAYERS in space.pinned else mode
    pp, count, overlap = prices.mesh.pp, prices.count, space.cluster.overlap
    timeline, shares = _timeline(stages, base), stages.sum(weights.shares)
    excess = stages.peaks(weights, base) - prices.room(cap)
    stage_s = timeline.stage_s + shares * _lost_s(weights, count, overlap)
    # Nothing within a chunk hides the collectives of the block at which it starts.
    edges = np.minimum(weights.shares[stages.bounds[:-1]], weights.shares[stages.bounds[1:] - 1])
    stage_s += count * overlap * weights.each_s * edges[stages.chunks].sum(axis=1) * (pp > 1)
    step_s = stage_s.max()
    if not prices.lowered.has_one_kind_of_layer:
        # Other cuts may deal these more evenly, though none makes the slowest chunk quicker.
        chunks_s = np.add.reduceat(stages.times("none").total_s, stages.bounds[:-1])
        step_s = max(stage_s.mean(), count * chunks_s.max())
    if excess.max() > 0:  # The cuts may move, so only averages hold for the recompute.
        least = (stages.least_peaks if offloads else stages.peaks)(weights, mode)
        if (least - prices.room(cap)).mean() > 0:
            return math.inf
        needed = np.minimum(excess, stages.sum(stages.kept(base) - stages.kept(mode))).clip(0)
        if not prices.lowered.has_one_kind_of_layer and pp > 1:  # A roomy stage may take them.
            needed = np.full(pp, max(excess.mean(), 0)) * stages.held / stages.held.max()
        extra_s = count * _cheapest_rate(prices, base, mode, stages.split) * needed / stages.held
        if offloads:  # Whatever else a stage waits for may hide copies too.
            times, other_s = stages.times(base), (stage_s - timeline.stage_s).sum() / count
            sides = (
                times.forward_s.sum() + other_s,
                (times.total_s - times.forward_s).sum() + other_s,
            )
            each = max(excess.sum(), 0) / stages.held.max()
            shedding = _shedding(prices, base, mode, stages.split, 1)
            extra_s = count / pp * shedding.seconds(each, 1, shedding.away_rate(1, *sides))
        step_s = max(step_s, (stage_s + extra_s).mean())
    # A gather hides behind one forward at most, and a reduction behind one backward.
    if pp == 1 and not offloads:
        one = priced(prices)
        backward_s = one.total_s - one.forward_s * (mode == "none")
        step_s += max(overlap * weights.gather_s - one.forward_s, 0)
        step_s += max(overlap * (weights.hideable_s - weights.gather_s) - backward_s, 0)
    return max(step_s, timeline.path_s, _streamed_s(weights, count) / pp) + weights.update_s / pp


def best_mode(
    prices: Prices, toggles: Settings, cap: int, without: Collection[str] = ()
) -> tuple[str | None, float]:
    """The recompute mode with the least bound, and that bound. None if none can fit."""
    stages = prices.stages(toggles[SCHEDULE], toggles[VIRTUAL])
    weights, offloads = prices.weights_under(toggles), Offloading.of(toggles).kept
    modes = [mode for mode in prices.space.values(MODE, prices.mesh, {}) if mode not in without]
    if modes[1:] and modes[0] == "none":
        fits = (stages.peaks(weights, "none") <= prices.room(cap)).all()
        modes = modes[:1] if fits else modes[1:]
    bounds = {mode: _solved_s(stages, weights, mode, cap, offloads) for mode in modes}
    bound_s = min(bounds.values(), default=math.inf)
    return min(bounds, key=bounds.__getitem__) if bound_s < math.inf else None, float(bound_s)
