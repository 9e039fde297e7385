"""From a trainer's name to a search for it, and from that search's result to its settings."""

import itertools
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from autopar.costmodel.hardware.cluster import Cluster
from autopar.errors import AutoparError, PlanError, did_you_mean
from autopar.frontend.job import Job
from autopar.ir.mesh import parse_degrees
from autopar.ir.plan.context import DistContext
from autopar.ir.plan.strategy import Strategy
from autopar.planner.results.result import Result
from autopar.planner.search.space import MICRO_BATCHES
from autopar.planner.trainers.decoder import Inexpressible, read_decoder
from autopar.planner.trainers.megatron import Megatron
from autopar.planner.trainers.search import TrainerScorer, TrainerSpace, check_pins
from autopar.planner.trainers.torchtitan import Torchtitan
from autopar.planner.trainers.trainer import Layout, Trainer
from autopar.units import parse_bytes

TRAINERS: dict[str, type[Trainer]] = {kind.name: kind for kind in (Torchtitan, Megatron)}


def trainer_scorer(
    name: str,
    job: Job,
    cluster: Cluster,
    mesh: Any,
    strategy: Any,
    memory: Any = None,
    started: float | None = None,
) -> TrainerScorer:
    if not isinstance(name, str) or name not in TRAINERS:
        hint = did_you_mean(str(name), TRAINERS)
        raise AutoparError(f"unknown trainer {name!r}.{hint} Use {' or '.join(TRAINERS)}.")
    kind, degrees, pins = TRAINERS[name], parse_degrees(mesh), Strategy(strategy)
    cap = cluster.memory_bytes if memory is None else parse_bytes(memory)
    check_pins(kind, pins)
    try:
        decoder, priced = read_decoder(job)
        trainer = kind(decoder, cluster.device)
    except Inexpressible as why:
        raise PlanError(
            f"{kind.title} {kind.version} cannot train {job.name}: {why}. "
            "Leave out --for to plan for autopar's own runtime."
        ) from None
    if cluster.device_type != "cuda":
        raise PlanError(f"{kind.title} trains on GPUs. Name some, as in --cluster 8xh100.")
    return TrainerScorer(TrainerSpace(trainer, priced, cluster, degrees, pins), cap, started)


def layout_of(trainer: Trainer, plan: DistContext) -> Layout:
    count, mesh = plan.strategy[MICRO_BATCHES], plan.mesh
    ends = itertools.accumulate(map(len, plan.stages), initial=-1)  # The embedding is no layer.
    bounds = [min(max(end, 0), trainer.shape.layers) for end in ends]
    layers = [end - start for start, end in itertools.pairwise(bounds)]
    return Layout(mesh, plan.strategy, layers, trainer.decoder.rows // (mesh.row_parts * count))


@dataclass
class TrainerResult(Result):
    trainer: Trainer = field(kw_only=True)

    @classmethod
    def of(cls, result: Result, trainer: Trainer) -> "TrainerResult":
        release = {"name": trainer.name, "title": trainer.title, "version": trainer.version}
        own = {"trainer": release, "attention": [trainer.attention]}
        best, *plans = (
            replace(plan, predicted=plan.predicted | own) for plan in (result.best, *result.pareto)
        )
        facts = {"trainer": release, "notes": [*result.facts["notes"], *trainer.notes()]}
        changes: dict[str, Any] = {"pareto": plans, "best": best, "facts": result.facts | facts}
        return cls(**vars(result) | changes, trainer=trainer)

    @property
    def settings(self) -> list[str]:
        """The winner's, as the trainer's command-line arguments."""
        return self.settings_of(self.best)

    def settings_of(self, plan: DistContext) -> list[str]:
        return self.trainer.settings(layout_of(self.trainer, plan))

    def summary(self, folder: str | Path = ".") -> dict[str, Any]:
        summary = super().summary(folder)
        for entry, plan in zip((summary["best"], *summary["pareto"]), (self.best, *self.pareto)):
            entry["settings"] = self.settings_of(plan)
            entry["launch"] = [_launch_line(self.trainer, plan.rank_mapping, entry["settings"])]
        return summary | {"launch": summary["best"]["launch"]}


def _launch_line(trainer: Trainer, nodes: Sequence[Mapping[str, Any]], settings: list[str]) -> str:
    first, words = nodes[0], [f"{name}={value}" for name, value in trainer.environment.items()]
    words += ["torchrun", "--nproc-per-node", str(len(first["ranks"]))]
    if len(nodes) == 1:
        words += ["--standalone"]
    else:
        words += ["--nnodes", str(len(nodes)), "--node-rank", '"$NODE_RANK"']
        words += ["--master-addr", shlex.quote(first["addr"]), "--master-port", str(first["port"])]
    return " ".join([*words, shlex.join([*trainer.program, *settings])])
