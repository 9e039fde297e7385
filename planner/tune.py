"""`autopar.tune`: from a job and a cluster to the plans that a search finds."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autopar.costmodel.hardware.cluster import Cluster
from autopar.costmodel.profiles import load_cluster
from autopar.errors import AutoparError
from autopar.frontend.job import Job
from autopar.ir.plan.strategy import Strategy
from autopar.planner.host_shortage import host_falls_short
from autopar.planner.measure import check_measurable, keep_fastest
from autopar.planner.results.collect import collect, nothing_fits
from autopar.planner.results.result import Result
from autopar.planner.search.run import OnProgress, Search
from autopar.planner.search.score import make_scorer
from autopar.planner.timed_ops import ranked_again
from autopar.planner.trainers.planning import TrainerResult, trainer_scorer
from autopar.planner.trainers.search import TrainerScorer, TrainerSolver

DEFAULT_DRAWS = 48
MAX_TRIALS = 100_000


def tune(
    job: Job,
    cluster: Cluster | str | Path | int | None = None,
    *,
    mesh: Mapping[str, int] | str | None = None,
    strategy: Strategy | Mapping[str, Any] | None = None,
    trainer: str | None = None,
    annotations: Mapping[str, Any] | None = None,
    memory: int | str | None = None,
    host_memory: int | str | None = None,
    trials: int | None = None,
    time_limit: float | None = None,
    seed: int = 0,
    sampler: str = "tpe",
    textbook: bool = True,
    measure: int | None = None,
    study: str | Path | None = None,
    progress: OnProgress | None = None,
) -> Result:
    """Search for the fastest plan that fits, and the front of time against memory.

    `cluster` is a profile, its file, a preset, or a number of ranks on this machine.
    `host_memory` is what one node has, in place of the profile's figure. `study` is
    the file that keeps the trials. `textbook=False` leaves out the column-then-row layouts.
    `measure` runs so many of the best plans on this machine, and keeps the fastest. Ctrl-C ends the
    search with the best plans so far. `trainer`, "torchtitan" or "megatron", keeps to what that
    can run, and gives the result its `settings`.
    """
    started = time.monotonic()
    if sampler not in ("tpe", "random"):
        raise AutoparError(f"unknown sampler {sampler!r}. Use tpe or random.")
    if (trials is not None and not 1 <= trials <= MAX_TRIALS) or (
        time_limit is not None and not time_limit > 0
    ):
        raise AutoparError(f"trials must be from 1 to {MAX_TRIALS:,}, and the time limit above 0.")
    if not isinstance(job, Job):
        raise AutoparError("give a Job: autopar.Job.from_file('model.py'), or Job(model, batch).")
    cluster = load_cluster(None, cluster) if isinstance(cluster, int) else load_cluster(cluster)
    cluster = cluster.with_host_memory(host_memory)
    if trainer is not None and (measure is not None or annotations or not textbook):
        raise AutoparError(
            "another trainer has its own tensor-parallel layout, and autopar cannot run it. "
            "With --for, leave out --measure, --no-textbook and annotations."
        )
    if measure is not None:
        check_measurable(cluster, measure)
    if trainer is None:
        scorer = make_scorer(job, cluster, mesh, strategy, annotations, memory, started)
    else:
        scorer = trainer_scorer(trainer, job, cluster, mesh, strategy, memory, started)
    search = Search(scorer, seed, textbook, time_limit, progress)
    if isinstance(scorer, TrainerScorer):
        search.solver = TrainerSolver(scorer)
    try:
        if sampler == "random":
            search.draw(trials or DEFAULT_DRAWS)
        else:
            search.run(trials, Path(study) if study else None)
            search = search if trainer else ranked_again(search)
            scorer = search.scorer
    except KeyboardInterrupt:
        search.facts |= {"stopped_early": True, "interrupted": True}
        measure = None
    scorer.take_least_risk()
    if scorer.best is None and search.facts.get("interrupted"):
        raise KeyboardInterrupt
    if scorer.best is None:
        raise host_falls_short(scorer) or nothing_fits(scorer)
    search.facts |= {"sampler": sampler, "seed": seed}
    try:
        result = collect(scorer, search.conclusions())
    except KeyboardInterrupt:
        if search.facts.get("interrupted"):
            raise
        result, measure = collect(scorer, search.conclusions() | {"interrupted": True}), None
    if measure:
        keep_fastest(job, result, measure)
    if isinstance(scorer, TrainerScorer):
        return TrainerResult.of(result, scorer.space.trainer)
    return result
