"""The Program: all that a training step does. The executor runs it, and the simulator times it."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from autopar.ir.graph import Graph, Value
from autopar.ir.mesh import ProcessMesh
from autopar.ir.placement import MICRO, Layout, Place
from autopar.ir.plan.cuts import Cuts
from autopar.ir.plan.schedules import Schedule
from autopar.ir.plan.strategy import Strategy
from autopar.ir.sharding.dist_attr import DistAttrs, WeightAttr
from autopar.ir.sizes import Env
from autopar.runtime.lower.buckets import Bucket
from autopar.runtime.lower.partition import BlockProgram


class Task(NamedTuple):
    """`forward`, `backward` or `weight_grads` of a block; or, of a bucket:

    `gather` (start to cast and gather its weights), `wait` (for them), `free` (them),
    `reduce` (start to sum its gradients), `settle` (wait for that), `finish` (the last sums),
    `square` (them, for the norm), `publish` (them to the optimizer); or, with no target:

    `scale` (the loss), `total` (the loss and the squares, over all ranks), `unscale` (the norm),
    `clip`, `step` (the optimizer), `rescale` (choose the next loss scale).
    """

    kind: str
    target: int = -1
    last_only: bool = False  # It runs only in the chunk's last micro-batch.

    def __str__(self) -> str:
        return (
            f"{self.kind}({self.target if self.target >= 0 else ''}){' if last' * self.last_only}"
        )


@dataclass(frozen=True)
class Chunk:
    """A run of blocks, which the schedule gives to one stage."""

    blocks: range
    receives: tuple[Value, ...]
    sends: tuple[Value, ...]
    # By the kind of the schedule's action: F, then B, or BX and BW.
    tasks: Mapping[str, tuple[Task, ...]]


@dataclass(frozen=True)
class Program:
    graph: Graph
    mesh: ProcessMesh
    strategy: Strategy
    attrs: DistAttrs
    weights: Mapping[str, WeightAttr]
    cuts: Cuts
    buckets: tuple[Bucket, ...]
    uses: tuple[list[int], ...] = ()  # For each block, the buckets that it reads.
    micro_batches: int = 1
    blocks: tuple[BlockProgram, ...] = ()
    # Each value that leaves a block: its layout, and its gradient's.
    layouts: Mapping[Value, tuple[Layout, Layout]] = field(default_factory=dict)
    chunks: tuple[Chunk, ...] = ()
    before: tuple[Task, ...] = ()  # A stage runs those on the buckets that it holds.
    after: tuple[Task, ...] = ()
    update: tuple[Task, ...] = ()  # Once the gradients of one or more batches are there.

    def __post_init__(self) -> None:
        if not self.uses:
            home = {name: at for at, bucket in enumerate(self.buckets) for name in bucket.offsets}
            uses = tuple(
                sorted({home[v.name] for v in block.inputs if v.kind == "parameter"})
                for block in self.graph.blocks
            )
            object.__setattr__(self, "uses", uses)

    @property
    def degrees(self) -> dict[str, int]:
        return self.mesh.degrees | {MICRO: self.micro_batches}

    @functools.cached_property
    def schedule(self) -> Schedule:
        name = self.strategy.pipeline.schedule
        return Schedule.of(name, self.mesh.pp, len(self.cuts) + 1, self.graph.trains)

    def chunks_on(self, stage: int) -> list[Chunk]:
        return [self.chunks[at] for at in self.schedule.chunks_on(stage)]

    def place(self, env: Env, rank: int | None = None, micro: int = 0) -> Place:
        """Without a rank, the place that holds the largest shards."""
        coordinates = {} if rank is None else self.mesh.coordinates(rank)
        return Place(env, self.degrees, coordinates | {MICRO: micro})

    def owner(self, value: Value) -> int:
        """The stage that computes a value which leaves its block."""
        block = self.graph.producers[value][0]
        return self.schedule.homes[sum(cut <= block for cut in self.cuts)]

    def held(self, tasks: tuple[Task, ...], stage: int) -> Iterator[Task]:
        return (t for t in tasks if t.target < 0 or stage in self.buckets[t.target].holders)

    def __str__(self) -> str:
        lines = [f"{self.mesh}, {self.micro_batches} micro-batches, {self.schedule.name}"]
        for index, chunk in enumerate(self.chunks):
            lines += [f"chunk {index} {k}: {' '.join(map(str, t))}" for k, t in chunk.tasks.items()]
        lines += [
            f"{k}: {' '.join(map(str, vars(self)[k]))}" for k in ("before", "after", "update")
        ]
        for lowered, block in dict(zip(self.blocks[::-1], self.graph.blocks[::-1])).items():
            lines += [f"{block.name}:", *(f"  {line}" for line in lowered.body)]
        return "\n".join(lines)
