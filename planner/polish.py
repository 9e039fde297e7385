"""Improves a plan one change at a time: dist attrs, cuts, the order of the axes, each toggle."""

from collections.abc import Callable
from dataclasses import replace

from autopar.ir.stages import even_cuts
from autopar.planner.rank_mapping import placements
from autopar.planner.scoring import Candidate, Scored
from autopar.planner.screening import Screen
from autopar.planner.space import LAYERS, LEVEL, MICRO, SCHEDULE, SEQUENCE, TOGGLES, VIRTUAL

# The others change the dist attrs or the cuts, so the screening has gone through them.
_FREE_TOGGLES = [t for t in TOGGLES if t not in (MICRO, LEVEL, SEQUENCE, SCHEDULE, VIRTUAL)]
_MAX_VALUES = 6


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
    for toggle in _FREE_TOGGLES:
        for value in space.values(toggle, mesh, best.candidate.settings)[:_MAX_VALUES]:
            settings = space.settle(mesh, {**best.candidate.settings, toggle: value})
            attempt(best.candidate.changed(settings))
