"""Runs plans for real, each in processes of its own, so that one that fails harms no other."""

import gc
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from autopar.costmodel.hardware.cluster import Cluster
from autopar.errors import AutoparError, CheckFailed
from autopar.frontend.job import Job
from autopar.ir.plan.context import DistContext
from autopar.planner.results.result import Result, entry
from autopar.runtime.checks.memory_meter import measure_peak_bytes
from autopar.runtime.engine import PlannedEngine
from autopar.runtime.lower.groups import WORLD
from autopar.runtime.ranks.launch import run_ranks
from autopar.runtime.ranks.process import usable_gpus

_SECONDS_A_ROUND = 1.0
_MIN_STEPS, _MAX_STEPS = 3, 50
_MAX_SKIPS = 24


def measure_plans(
    job: Job, contexts: Sequence[DistContext], rounds: int = 3, timeout_s: float = 600.0
) -> list[dict[str, Any]]:
    """For each plan `step_time_s` and `peak_memory_bytes`, or `failed`: the cause and traceback.

    The plans take turns, so that a slow spell of the machine falls on all alike. `timeout_s` bounds
    one turn, with its start-up and capture. On CPUs, a compiled plan's memory cannot be measured.
    """
    if rounds < 1 or not timeout_s > 0:
        raise AutoparError(
            f"cannot measure {rounds} rounds within {timeout_s} s each. Make both positive."
        )
    results: list[dict[str, Any]] = [{"round_times_s": []} for _ in contexts]
    library = type(job.model).__module__
    preload = [
        PlannedEngine.__module__,
        *([library] if library.startswith("transformers.") else []),
    ]
    for turn in range(rounds):
        for at, (context, result) in enumerate(zip(contexts, results)):
            if "failed" in result:
                continue
            is_metered = turn == 0 and not context.strategy.compile.enable
            size, arguments = context.mesh.world_size, (job, context, is_metered)
            try:
                ranks = run_ranks(
                    measure_here, size, *arguments, timeout_s=timeout_s, preload=preload
                )
            except AutoparError as error:
                results[at] = {"failed": "\n".join([str(error), *getattr(error, "__notes__", ())])}
                continue
            result["round_times_s"].append(max(seconds for seconds, _ in ranks))
            result["step_time_s"] = statistics.median(result["round_times_s"])
            if most := max(peak for _, peak in ranks):
                result.setdefault("peak_memory_bytes", most)
    return results


def measure_here(job: Job, context: DistContext, with_memory: bool = True) -> tuple[float, int]:
    """On every rank: its seconds for a step, and its tensors' peak bytes."""
    gc.collect()  # Earlier Engines of this process must not count.
    engine = PlannedEngine(job.model.train(), job.compute_loss, job.optimizer, context)
    on_gpu = engine.device.type == "cuda"

    def timed_step() -> float:
        start = time.perf_counter()
        engine.step(job.batch)
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    for _ in range(_MAX_SKIPS):  # An fp16 step has no update until the loss scale has settled.
        timed_step()
        if not engine.step_skipped:
            break
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    slowest = torch.tensor([timed_step()], device=engine.device)
    # All must take as many steps.
    engine.weights.links[WORLD].all_reduce(slowest, dist.ReduceOp.MAX)()
    steps = min(max(int(_SECONDS_A_ROUND / slowest.item()), _MIN_STEPS), _MAX_STEPS)
    seconds = statistics.median(timed_step() for _ in range(steps))
    if on_gpu:
        return seconds, torch.cuda.max_memory_allocated()
    return seconds, measure_peak_bytes(engine, job.batch) if with_memory else 0


def check_measurable(cluster: Cluster, count: int) -> None:
    if not 1 <= count <= 32:
        raise AutoparError(f"--measure takes 1 to 32 plans, not {count}.")
    gpus = usable_gpus()
    if cluster.nodes > 1 or (cluster.device_type == "cuda" and gpus < cluster.devices):
        raise AutoparError(
            f"--measure runs plans on this machine, which is not {cluster.name}. "
            "Leave out --measure, or plan for this machine with --devices."
        )


def keep_fastest(job: Job, result: Result, count: int) -> None:
    plans, remarks = zip(*result.finalists(count))
    measured = measure_plans(job, plans)
    result.facts["measured"] = [
        entry(plan) | {"measured": found} for plan, found in zip(plans, measured)
    ]
    ran = [
        (found["step_time_s"], at) for at, found in enumerate(measured) if not found.get("failed")
    ]
    if not ran:
        raise CheckFailed(
            f"none of the {len(plans)} plans ran. The first failed with:\n{measured[0]['failed']}"
        )
    at = min(ran)[1]
    result.facts |= remarks[at]
    result.facts["why"] = f"The winner was the fastest of {len(ran)} in real runs."
    result.best = replace(plans[at], predicted=plans[at].predicted | {"measured": measured[at]})
