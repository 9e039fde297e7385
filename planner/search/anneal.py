"""Annealed Metropolis over dist attrs, stage cuts and recompute, scored by the full simulation.

It improves on the relaxation where costs do not add up: the memory cap, overlap, stage balance.
"""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import replace

from autopar.costmodel.hardware.cluster import Cluster
from autopar.ir.mesh import ProcessMesh
from autopar.ir.plan.cuts import even_cuts
from autopar.planner.search.score import Scored, Scorer
from autopar.planner.search.screen import Screen
from autopar.planner.search.space import (
    LAYERS,
    LEVEL,
    MICRO_BATCHES,
    MODE,
    SCHEDULE,
    SEQUENCE,
    VIRTUAL,
    Candidate,
)

_START_TEMPERATURE, _END_TEMPERATURE = 3e-2, 1e-4  # In units of the step time.
_OVER_CAP_PENALTY = 2.0
_MOVES_A_STEP = 12
Proposal = Callable[[Scorer, Candidate, random.Random], Candidate | None]
# These change the dist attrs or the cuts, so the screening has gone through them.
_SCREENED = (MICRO_BATCHES, LEVEL, SEQUENCE, SCHEDULE, VIRTUAL)
_MAX_VALUES = 6


def _change_an_op(scorer: Scorer, candidate: Candidate, chance: random.Random) -> Candidate | None:
    """Give one op another option, and mostly let completion carry it to the op's neighbours."""
    assert candidate.tp is not None
    choices = scorer.space.choices(candidate.settings)
    distinct = list(dict.fromkeys(choices))
    block = chance.choices(distinct, [len(one.allowed) for one in distinct])[0]
    options, at = list(candidate.tp[choices.index(block)]), chance.randrange(len(block.allowed))
    option = chance.choice(block.allowed[at])
    if option is options[at]:
        return None
    before, options[at] = options[at], option
    if chance.random() < 0.7:
        spread = block.flood(at, option or before, {})[0]  # type: ignore[arg-type]
        for other, flooded in spread.items():
            if option is not None:
                options[other] = flooded
            elif options[other] is flooded and None in block.allowed[other]:
                options[other] = None
    changed = tuple(options)
    return replace(
        candidate,
        tp=tuple(changed if one is block else old for one, old in zip(choices, candidate.tp)),
    )


def _move_a_block(scorer: Scorer, candidate: Candidate, chance: random.Random) -> Candidate | None:
    """Take a block from one stage and give one to another, by shifting the cuts between them."""
    cuts = list(candidate.cuts)
    first, last = sorted(chance.choices(range(len(cuts)), k=2))
    step = chance.choice((-1, 1))
    cuts[first : last + 1] = [cut + step for cut in cuts[first : last + 1]]
    bounds = [0, *cuts, len(scorer.space.example_graph.blocks)]
    return (
        replace(candidate, cuts=tuple(cuts))
        if all(a < b for a, b in itertools.pairwise(bounds))
        else None
    )


def _change_recompute(
    scorer: Scorer, candidate: Candidate, chance: random.Random
) -> Candidate | None:
    most = scorer.layer_counts(candidate)
    counts = list(map(min, candidate.settings.get(LAYERS) or most, most))
    step = chance.choice((-1, -1, 1))
    for stage in range(len(counts)) if chance.random() < 0.3 else [chance.randrange(len(counts))]:
        counts[stage] = min(max(counts[stage] + step, 0), most[stage])
    return candidate.changed({LAYERS: counts}) if any(counts) else None


def anneal(
    scorer: Scorer, start: Scored, steps: int, seed: int, stop: Callable[[], bool]
) -> Scored:
    """The best plan that the chain visits."""
    space, candidate = scorer.space, start.candidate
    moves: list[Proposal] = [_change_an_op] * (2 if candidate.tp else 0)
    if candidate.cuts and space.strategy.pipeline.split_spec is None:
        moves += [_move_a_block] * 2
    if candidate.settings[MODE] != "none" and space.chooses_layers:
        moves.append(_change_recompute)

    def energy(scored: Scored) -> float:
        over = max(scored.memory_bytes / scorer.memory_cap - 1, 0)
        return math.log(scored.time_s) + _OVER_CAP_PENALTY * over + 0.01 * (over > 0)

    chance, current, best = random.Random(seed), start, start
    known = len(scorer.scored)
    for move in range(_MOVES_A_STEP * steps if moves else 0):
        # A step is one new simulation, so a small space is walked for longer at no cost.
        step = max(len(scorer.scored) - known, move // _MOVES_A_STEP)
        if step >= steps or stop():
            break
        proposal = chance.choice(moves)(scorer, current.candidate, chance)
        if proposal is None:
            continue
        scored = scorer.score(proposal, "mcmc")
        temperature = _START_TEMPERATURE * (_END_TEMPERATURE / _START_TEMPERATURE) ** (step / steps)
        if energy(scored) - energy(current) <= -temperature * math.log(1 - chance.random()):
            current = scored
        best = min(best, scored, key=scorer.order)
        if step == steps // 2:  # The cold half refines the best plan, wherever the warm half went.
            current = best
    return best


def polish(screen: Screen, best: Scored, stop: Callable[[], bool]) -> None:
    """The scorer keeps all that is tried."""
    scorer, space, mesh = screen.scorer, screen.space, best.candidate.mesh

    def attempt(candidate: Candidate) -> None:
        nonlocal best
        if stop():
            return
        with screen.unless_refused():
            tried = scorer.score(candidate, "polishing")
            # With more room, or with too little, the layers to recompute are counted anew.
            roomier = tried.memory_bytes < 0.99 * best.memory_bytes
            if roomier or (tried.time_s < best.time_s and not scorer.fits(tried)):
                settings = {k: v for k, v in candidate.settings.items() if k != LAYERS}
                refitted = scorer.with_least_recompute(
                    replace(candidate, settings=settings), "polishing"
                )
                tried = min(tried, refitted, key=scorer.order)
            best = min(best, tried, key=scorer.order)

    if not stop() and (relaxed := screen.relaxed(screen.sketch(mesh, best.candidate.settings))):
        attempt(replace(best.candidate, tp=relaxed))
    if best.candidate.cuts and space.strategy.pipeline.split_spec is None:
        cuts = even_cuts(space.example_graph, len(best.candidate.cuts) + 1)
        attempt(replace(best.candidate, cuts=cuts))
    for placed in placements(mesh, space.cluster):
        attempt(replace(best.candidate, mesh=placed))
    for toggle in (toggle for toggle in space.toggles if toggle not in _SCREENED):
        for value in space.values(toggle, mesh, best.candidate.settings)[:_MAX_VALUES]:
            settings = space.settle(mesh, {**best.candidate.settings, toggle: value})
            attempt(best.candidate.changed(settings))


def placements(mesh: ProcessMesh, cluster: Cluster) -> Iterator[ProcessMesh]:
    """The mesh with its axes nested in each other order. Inner axes get the faster links."""
    used = [axis for axis in mesh.order if mesh[axis] > 1]
    if cluster.nodes > 1 or cluster.topology is not None:
        for order in itertools.islice(itertools.permutations(used), 1, None):
            yield replace(mesh, order=(*(axis for axis in mesh.order if axis not in used), *order))
