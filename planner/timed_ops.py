"""Times the ops of a search's finalists on this machine, and ranks its plans again by those."""

import contextlib
import hashlib
import math
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import msgspec

from autopar.costmodel.calibration.calibrate import in_job, is_this_machine
from autopar.costmodel.calibration.own_ops import Sample, time_ops, untimed, with_points
from autopar.costmodel.hardware.cluster import Cluster
from autopar.costmodel.hardware.measurements import OpPoint
from autopar.errors import AutoparError, CheckFailed
from autopar.files import cache_dir, write_atomically
from autopar.frontend.job import Job
from autopar.planner.search.run import Search
from autopar.planner.search.score import Scorer, make_scorer
from autopar.planner.search.space import COMPILE, MODE, SPREAD, Candidate
from autopar.runtime.lower.program import Program

T = TypeVar("T")
_TUNE_S, _TUNE_REACH = 3.0, 1.25  # Its budget, and how far behind the winner a finalist may be.
_TUNE_TIMEOUT_S = 30.0
_CALIBRATE_S, _CALIBRATE_REACH = 10.0, 2.0
_FINALISTS, _PLAIN_MESHES = 16, 4
_COMPILED_TOO = 3  # The search tried compiling only on its own winner, which may now be another.


def as_timed(scorer: Scorer, candidate: Candidate, compiled: bool = True) -> Program:
    """Made-up tokens spread evenly over experts, and a replay is only another forward."""
    changes = {MODE: "none", SPREAD: 0.0} | ({} if compiled else {COMPILE: False})
    return scorer.program(candidate.changed(changes))


def _finalists(scorer: Scorer, reach: float) -> list[Candidate]:
    """Each mesh's best comes before any mesh's second."""
    ranked = sorted(scorer.scored.values(), key=scorer.order)
    near = [one for one in ranked if scorer.fits(one) and one.time_s <= reach * ranked[0].time_s]
    firsts = {str(one.candidate.mesh): one for one in reversed(near)}
    ordered = dict.fromkeys([*sorted(firsts.values(), key=scorer.order), *near, ranked[0]])
    return [one.candidate for one in ordered][:_FINALISTS]


def likely_programs(job: Job, cluster: Cluster, pins: Mapping[str, Any]) -> list[Program]:
    """Of the best plans by formula, the best first. `pins` are as `tune` takes them."""
    cluster = replace(cluster, ops=()).with_host_memory(pins.get("host_memory"))
    mesh, strategy, memory = map(pins.get, ("mesh", "strategy", "memory"))
    scorer = make_scorer(job, cluster, mesh, strategy, memory=memory)
    (search := Search(scorer)).run(None, None)
    _add_pruned_meshes(search)
    return [as_timed(scorer, one) for one in _finalists(scorer, _CALIBRATE_REACH)]


def with_ops_of(programs: Sequence[Program], cluster: Cluster, effort: float = 1.0) -> Cluster:
    """The profile with as many of them timed anew as the effort allows, and at least the first."""
    formulas, budget_s = replace(cluster, ops=()), effort * _CALIBRATE_S
    samples = untimed(programs, formulas, budget_s) or untimed(programs[:1], formulas, math.inf)
    points, left_out = time_ops(samples, formulas, budget_s)
    if not points:
        raise CheckFailed(f"none of the job's blocks could be timed here. {left_out[0]}")
    if left_out:
        warnings.warn(
            f"{len(left_out)} of {len(samples)} blocks were not timed, so their ops follow "
            f"similar ones. {left_out[0]}",
            stacklevel=2,
        )
    return with_points(cluster, points)


def ranked_again(search: Search) -> Search:
    """A search for this machine, with its plans priced by timed ops. Any other is left as it is.

    Compiling would take too long, so a compiled run follows the times of its calls.
    """
    scorer, cluster = search.scorer, search.space.cluster
    left_s = search.time_limit - (time.monotonic() - scorer.started)
    if left_s < 3 * _TUNE_S or not is_this_machine(cluster) or in_job():
        return search
    search.phase = "timing ops"
    scorer.on_score()
    _add_pruned_meshes(search)
    programs = (as_timed(scorer, one, compiled=False) for one in _finalists(scorer, _TUNE_REACH))
    if not (points := _cached_points(untimed(programs, cluster, _TUNE_S), cluster)):
        return search
    space = _without_memos(search.space, cluster=with_points(cluster, points))
    timed = _without_memos(scorer, space=space, scored={}, best=None)
    for key, one in scorer.scored.items():
        timed.scored[key] = replace(one, prediction=timed.predict(one.candidate))
    timed.best = min(filter(timed.fits, timed.scored.values()), key=timed.order, default=None)
    for plan in _finalists(timed, _TUNE_REACH)[:_COMPILED_TOO]:
        for compiles in space.values(COMPILE, plan.mesh, {}):
            timed.score(plan.changed({COMPILE: compiles}), timed.scored[plan.key].source)
    again = Search(timed, search.seed, search.solver.textbook)
    again.facts, again.variants = search.facts | {"timed_ops": len(points)}, search.variants
    return again


def _add_pruned_meshes(search: Search) -> None:
    """Those that split the least. Only formulas ruled them out, and timed ops may differ."""
    scorer, tried = (
        search.scorer,
        {str(one.candidate.mesh) for one in search.scorer.scored.values()},
    )
    leader = min(scorer.scored.values(), key=scorer.order)
    for mesh in sorted(search.space.meshes, key=lambda mesh: -mesh.dp)[:_PLAIN_MESHES]:
        if str(mesh) not in tried:
            with search.solver.unless_refused():
                search.solver.solve(mesh, leader.candidate.settings, leader.source)


def _without_memos(thing: T, **changes: Any) -> T:
    """A copy that shares captures, but nothing that was derived from the old prices."""
    twin = object.__new__(type(thing))
    vars(twin).update({k: held for k, held in vars(thing).items() if "." not in k} | changes)
    return twin


def _cached_points(samples: Sequence[Sample], cluster: Cluster) -> list[OpPoint]:
    """The same search then gives the same plan, until the machine is calibrated again."""
    if not samples:
        return []
    names = [unit[1:4] for sample in samples for unit in sample.units]
    digest = hashlib.sha256(repr((cluster.fingerprint, names)).encode()).hexdigest()
    path = cache_dir() / "ops" / f"{digest[:32]}.json"
    with contextlib.suppress(OSError, msgspec.MsgspecError):
        return msgspec.json.decode(path.read_bytes(), type=list[OpPoint])
    try:
        points = time_ops(samples, cluster, _TUNE_S, _TUNE_TIMEOUT_S).points
    except AutoparError as error:  # As when another job has filled the GPU.
        warnings.warn(
            f"the finalists' ops were not timed, so formulas price them: {error}", stacklevel=4
        )
        return []
    with contextlib.suppress(OSError, AutoparError):
        write_atomically(path, msgspec.json.encode(points))
    return points
