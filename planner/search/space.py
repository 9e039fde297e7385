"""The search space: which meshes and pass toggles are valid for a job, under the user's pins."""

import functools
import itertools
import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from autopar.costmodel.hardware.cluster import Cluster
from autopar.costmodel.routing_sample import sample_routing
from autopar.costmodel.simulate.compiled import may_compile
from autopar.costmodel.simulate.update.state import OptimizerModel
from autopar.errors import PlanError
from autopar.frontend.capture_cache import cached_capture
from autopar.frontend.job import Job
from autopar.ir.graph import Graph, derived
from autopar.ir.mesh import AXES, WEIGHT_AXES, ProcessMesh
from autopar.ir.ops.base import STAGED
from autopar.ir.ops.fused_loss import linear_cross_entropy, saves_most
from autopar.ir.ops.scaled import without_fp8
from autopar.ir.plan.context import DistContext
from autopar.ir.plan.cuts import Cuts, pinned_cuts
from autopar.ir.plan.precision import Precision
from autopar.ir.plan.schedules import SCHEDULES
from autopar.ir.plan.strategy import FIELDS, Strategy
from autopar.ir.sharding.annotations import pins_of
from autopar.ir.sharding.completion import (
    Choices,
    Pins,
    splits_weight,
    tp_choices,
)
from autopar.ir.sharding.data_axes import packed_row, sequence_inputs, split_rows
from autopar.ir.sharding.dist_attr import AxisAttrs
from autopar.ir.sizes import evaluate
from autopar.runtime.lower.fused_loss import with_fused_losses
from autopar.runtime.lower.hoisted.counted_rows import note_labels
from autopar.runtime.lower.hoisted.documents import divisible_rows
from autopar.runtime.lower.lower import lower
from autopar.runtime.lower.partition import BlockProgram
from autopar.runtime.lower.passes.recompute import recomputed

MICRO_BATCHES, LEVEL, STAGE, DEGREE = (
    "gradient_merge.micro_batches",
    "amp.level",
    "sharding.stage",
    "sharding.degree",
)
MODE, LAYERS = "recompute.mode", "recompute.layers"
OFFLOADS = OFFLOAD_STATE, OFFLOAD_KEPT = "offload.optimizer", "offload.activations"
OFFLOAD_LAYERS = "offload.layers"
SCHEDULE, VIRTUAL = "pipeline.schedule", "pipeline.virtual_stages"
SEQUENCE = "mp_optimization.sequence_parallel"
MATMUL_OVERLAP = "mp_optimization.allreduce_matmul_grad_overlapping"
FUSE, BUCKET_MB = "dp_optimization.fuse_all_reduce_ops", "dp_optimization.fuse_grad_size_in_MB"
FOLD, EP_OVERLAP = "ep_optimization.fold_tp", "ep_optimization.overlap"
SEP_METHOD = "sep_optimization.method"
FUSED_LOSS = "fused_passes.linear_cross_entropy"
COMPILE = "compile.enable"
VARIANT = (LEVEL, FUSED_LOSS, COMPILE)  # They decide the graph, and what its ops cost.
# They decide a rank's ops and shapes.
SHAPING = (MICRO_BATCHES, *VARIANT, SEQUENCE, FOLD, EP_OVERLAP, SEP_METHOD)
_LAYOUT_TOGGLES = (*SHAPING, *OFFLOADS, STAGE, DEGREE, MODE, SCHEDULE, VIRTUAL)
SPREAD = "ep_optimization.load_spread"
_MAX_INNER_RANKS = 64  # Of tp×sep, unless they are pinned or nothing else fills the devices.
_LONG_PART = 2048  # Tokens. While a rank keeps as many of a row, sep may go beyond that.
_MAX_VIRTUAL_STAGES = 8
Settings = Mapping[str, Any]


class Variant(NamedTuple):
    """Which of the job's graphs, and whether its small ops are compiled."""

    level: str
    fuses_loss: bool
    compiles: bool = False

    @classmethod
    def of(cls, settings: Settings) -> "Variant":
        return cls(settings[LEVEL], *(settings.get(name, False) for name in VARIANT[1:]))

    @property
    def toggles(self) -> dict[str, Any]:
        return dict(zip(VARIANT, self))


class Offloading(NamedTuple):
    state: bool = False
    kept: bool = False

    @classmethod
    def of(cls, settings: Settings) -> "Offloading":
        return cls(*(settings.get(toggle, False) for toggle in OFFLOADS))

    @property
    def toggles(self) -> dict[str, bool]:
        return dict(zip(OFFLOADS, self))


@dataclass(frozen=True, eq=False)
class Candidate:
    mesh: ProcessMesh
    settings: Settings
    tp: AxisAttrs | None
    cuts: Cuts

    def changed(self, changes: Settings) -> "Candidate":
        return replace(self, settings={**self.settings, **changes})

    @property
    def key(self) -> tuple[Any, ...]:
        return self.mesh, repr(sorted(self.settings.items())), self.tp, self.cuts


@functools.cache
def divisors(number: int) -> list[int]:
    low = [n for n in range(1, int(number**0.5) + 1) if number % n == 0]
    return sorted({*low, *(number // n for n in low)})


class Space:
    def __init__(
        self,
        job: Job,
        cluster: Cluster,
        degrees: Mapping[str, int],
        strategy: Strategy,
        annotations: Mapping[str, Any] | None = None,
    ) -> None:
        if strategy.amp.dtype == "fp8" and not cluster.device.has_fp8:
            raise without_fp8(cluster.device.model)
        self.job, self.cluster, self.degrees = job, cluster, dict(degrees)
        self.strategy, self.pinned, self.annotations = strategy, strategy.pinned(), annotations
        # Each toggle's valid values depend only on the mesh and on the toggles before it.
        self.toggles = [*_LAYOUT_TOGGLES, *(name for name in FIELDS if FIELDS[name].tried)]
        self.dtypes = {name: p.dtype for name, p in job.model.named_parameters()}
        self.frozen = frozenset(n for n, p in job.model.named_parameters() if not p.requires_grad)
        self.optimizer = OptimizerModel.of(job.optimizer, job.model, Precision.of(strategy.amp))
        self.coupling: str | None = None  # Why micro-batches are not exact, if they are not.
        self._check_product()
        if job.source and not any(module.training for module in job.model.modules()):
            job.model.train()  # As `autopar run` will; from_pretrained leaves a model in eval mode.
        self.graph = functools.cache(self._graph)
        self.pins = functools.cache(self._pins)
        self.first_variant = Variant(*(self.values(t, ProcessMesh(), {})[0] for t in VARIANT))
        self.example_graph = self.graph(self.first_variant)
        self.routing = None if SPREAD in self.pinned else sample_routing(job, self.example_graph)
        if self.routing:
            self.strategy = strategy.updated({SPREAD: self.routing.spread})
        # Whether the search decides how many layers to recompute.
        self.chooses_layers = not {MODE, LAYERS} & self.pinned.keys()
        self.chooses_offloaded = not {OFFLOAD_KEPT, OFFLOAD_LAYERS} & self.pinned.keys()
        self.rows = divisible_rows(self.example_graph)
        # The first offloads only what is pinned.
        self.offloadings = [
            Offloading(*values)
            for values in itertools.product(*(self.values(t, ProcessMesh(), {}) for t in OFFLOADS))
        ]
        # A host of unknown size is trusted only with what is pinned. A CPU's counts as the device.
        is_unknown = not cluster.host_memory.capacity_bytes and any(self.offloadings[0])
        is_free = is_unknown or cluster.device_type != "cuda"
        self.host_cap = math.inf if is_free else cluster.host_memory_bytes

    def _graph(self, variant: Variant) -> Graph:
        if variant.compiles:
            return self.graph(variant._replace(compiles=False))
        if variant.fuses_loss:
            graph = with_fused_losses(self.graph(variant._replace(fuses_loss=False)))
            note_labels(graph, self.job.batch)
            return graph
        precision = Precision.of(self.strategy.updated(variant.toggles).amp)
        return cached_capture(self.job, precision, self.cluster.device_type)

    @functools.cached_property
    def _fusings(self) -> list[bool]:
        """A fused loss is the likelier where it needs no second pass, and the logits are wide."""
        plain = Variant(self.values(LEVEL, ProcessMesh(), {})[0], False)
        if self.pins(plain):  # They may name the logits.
            return [False]
        nodes = self.graph(plain._replace(fuses_loss=True)).nodes()
        fused = [node for node in nodes if node.op is linear_cross_entropy]
        is_likely = all(map(saves_most, fused))
        return [is_likely, not is_likely] if fused else [False]

    @functools.cached_property
    def _compilings(self) -> list[bool]:
        """A GPU spends much of a step on small ops, and a CPU little."""
        if not may_compile(self.cluster):
            return [False]
        graph = self.graph(Variant(*(self.values(t, ProcessMesh(), {})[0] for t in VARIANT[:2])))
        plan = DistContext.of(graph, ProcessMesh(), Strategy({COMPILE: True}), self.dtypes)
        if not any(block.runs for block in lower(graph, plan).blocks):
            return [False]
        return [True, False] if self.cluster.device_type == "cuda" else [False, True]

    def _pins(self, variant: Variant) -> Pins:
        return pins_of(self.graph(variant), self.job.model, self.annotations)

    def choices(self, settings: Settings) -> list[Choices]:
        graph, pins = self.graph(Variant.of(settings)), self.pins(Variant.of(settings))
        return tp_choices(graph, settings[SEQUENCE], pins, fold=settings[FOLD])

    def recomputed(self, block: BlockProgram, mode: str) -> BlockProgram:
        return recomputed(block, mode)

    def mesh(self, degrees: Mapping[str, int]) -> ProcessMesh:
        """Neighbouring positions of the mesh share a node, however the launcher numbers ranks."""
        mesh = ProcessMesh(**degrees)  # type: ignore[arg-type]
        return (
            replace(mesh, ranks=self._scattered)
            if mesh.world_size == len(self._scattered)
            else mesh
        )

    @functools.cached_property
    def _scattered(self) -> tuple[int, ...]:
        ranks = tuple(rank for host in self.cluster.hosts for rank in host.ranks)
        return ranks if ranks != tuple(range(len(ranks))) else ()

    def _check_product(self) -> None:
        devices, product = self.cluster.devices, ProcessMesh(**self.degrees).world_size  # type: ignore[arg-type]
        if devices % product or (len(self.degrees) == len(AXES) and product != devices):
            pins = ",".join(f"{axis}={size}" for axis, size in self.degrees.items())
            raise PlanError(
                f"the mesh {pins} is impossible on {devices} devices: the axes must multiply to "
                f"{devices}. Change the mesh, or use --devices {product}."
            )

    @functools.cached_property
    def limits(self) -> dict[str, tuple[int, str]]:
        """The largest useful degree of each axis but dp, and why."""
        graph = self.example_graph
        nodes = [node for at in graph.patterns for node in graph.blocks[at].nodes]
        experts = [
            evaluate(node.rule.factors[name].size, graph.example)
            for node in nodes
            for name in node.rule.rule.routes
            if name in node.rule.factors
        ]
        lengths = [
            graph.signature.example_shapes[int(value.name)][1] for value in sequence_inputs(graph)
        ]
        widths = [
            evaluate(option.size, graph.example)
            for choices in set(tp_choices(graph, False))
            for node, allowed in zip(choices.block.nodes, choices.allowed)
            for option in allowed
            if option and splits_weight(node, option)
        ]
        virtual = self.strategy.pipeline.virtual_stages
        limits = {axis: (1, "the search does not use it") for axis in AXES if axis != "dp"} | {
            "pp": (
                len(graph.blocks) // virtual,
                f"the model has {len(graph.blocks)} blocks to cut between"
                + f", and each stage needs {virtual} chunks" * (virtual > 1),
            ),
            "sep": (
                max(lengths, default=1),
                f"the batch's longest sequence is {max(lengths, default=1)}",
            ),
            "ep": (
                min(experts, default=1),
                f"the model has {min(experts, default=0)} experts in a layer",
            ),
            "tp": (
                max(widths, default=1),
                f"the widest weight has {max(widths, default=1)} columns",
            ),
        }
        if why := self.optimizer.together:
            limits |= dict.fromkeys((*WEIGHT_AXES, "pp"), (1, why))
            for toggle in (t for t in (STAGE, OFFLOAD_STATE) if self.pinned.get(t)):
                raise PlanError(f"{toggle} is impossible: {why}. Leave it out, or use AdamW.")
        return limits

    @functools.cached_property
    def meshes(self) -> list[ProcessMesh]:
        for axis, size in self.degrees.items():
            is_limited = axis != "dp" and (axis != "tp" or self.optimizer.together)
            if is_limited and size > max(self.limits[axis][0], 1):
                raise PlanError(f"{axis}={size} is impossible: {self.limits[axis][1]}. Lower it.")
        devices, others = self.cluster.devices, [axis for axis in AXES if axis != "dp"]
        sizes = [
            [self.degrees[axis]]
            if axis in self.degrees
            else [n for n in divisors(devices) if n <= max(self.limits[axis][0], 1)]
            for axis in others
        ]
        found = []
        for chosen in itertools.product(*sizes):
            degrees = dict(zip(others, chosen))
            dp, left = divmod(devices, ProcessMesh(**degrees).world_size)  # type: ignore[arg-type]
            if dp and not left and self.degrees.get("dp", dp) == dp:
                found.append(self.mesh(degrees | {"dp": dp}))
        found = [mesh for mesh in found if self._suits_strategy(mesh)]
        if not found:
            reasons = "; ".join(
                f"{axis} is at most {size} ({why})" for axis, (size, why) in self.limits.items()
            )
            raise PlanError(
                f"no mesh of {devices} devices suits this model and these pins: {reasons}. "
                "Pin less."
            )
        # Wishes, each dropped if it leaves nothing: annotations take effect, and no rank is idle.
        rows_split = any(option for options in split_rows(self.example_graph) for option in options)
        micro = self.pinned.get(MICRO_BATCHES, 1)
        for wish in (
            lambda m: m.tp > 1 or not self.pins(self.first_variant),
            lambda m: m.pp > 1 or self.strategy.pipeline.split_spec is None,
            lambda m: m.row_parts * micro <= (self.rows if rows_split else 1),
            lambda m: (
                m.tp * (m.sep if m.sep * _LONG_PART > self.limits["sep"][0] else 1)
                <= _MAX_INNER_RANKS
            ),
        ):
            found = list(filter(wish, found)) or found
        return found

    @functools.cached_property
    def mesh_names(self) -> set[str]:
        return set(map(str, self.meshes))

    def _suits_strategy(self, mesh: ProcessMesh) -> bool:
        spec = self.strategy.pipeline.split_spec
        for layers in (self.strategy[LAYERS], self.strategy[OFFLOAD_LAYERS]):
            if isinstance(layers, list) and len(layers) != mesh.pp and "pp" not in self.degrees:
                return False
        if isinstance(spec, Mapping) and (len(spec) + 1) % mesh.pp and "pp" not in self.degrees:
            return False
        return (
            len(self.degrees) >= len(AXES) - 1
            or mesh.replicas % (self.strategy.sharding.degree or 1) == 0
        )

    def values(self, toggle: str, mesh: ProcessMesh, chosen: Settings) -> list[Any]:
        """A toggle's valid values, the likeliest first."""
        if toggle in self.pinned:
            return [self.pinned[toggle]]
        replicas = mesh.replicas
        if toggle == MICRO_BATCHES:
            rows = 1 if self.coupling else max(self.rows // mesh.row_parts, 1)
            uneven = (
                [1 << power for power in range(rows.bit_length())]
                if len(divisors(rows)) <= 2
                else []
            )
            return sorted({*divisors(rows), *uneven})
        if toggle == LEVEL:
            return ["O2", "O1"] if Precision.of(self.strategy.amp).mixed else ["O1"]
        if toggle == FUSED_LOSS:
            return self._fusings
        if toggle == COMPILE:
            return self._compilings
        if toggle == SEQUENCE:
            return [False, True] if mesh.tp > 1 and sequence_inputs(self.example_graph) else [False]
        if toggle == FOLD:
            can_fold = mesh.tp > 1 and mesh.tp * mesh.ep <= self.limits["ep"][0]
            return [False, True] if can_fold and not self._pins_experts else [False]
        if toggle == EP_OVERLAP:
            return [False, True] if mesh.ep > 1 or (mesh.tp > 1 and chosen[FOLD]) else [False]
        if toggle == SEP_METHOD:
            return ["all_to_all", "ring"][: 1 + (mesh.sep > 1 and self._can_ring)]
        if toggle == OFFLOAD_KEPT and OFFLOAD_LAYERS in self.pinned:
            return [True]
        if toggle in OFFLOADS:  # A CPU rank's memory is the host's.
            is_refused = toggle == OFFLOAD_STATE and self.optimizer.together
            return [False] if is_refused or self.cluster.device_type != "cuda" else [False, True]
        if toggle == STAGE:
            if replicas == 1:  # With nothing to shard, stage 2 still sends gradients to the host.
                return [0, 2] if chosen.get(OFFLOAD_STATE) else [0]
            return [0] if self.optimizer.together else [0, 1, 2, 3]
        if toggle == DEGREE:
            return [None, *(divisors(replicas)[-2:0:-1] if chosen[STAGE] else [])]
        if toggle == MODE:
            return ["none", "selective", "full"][LAYERS in self.pinned :]
        if toggle == SCHEDULE:
            if mesh.pp == 1:
                return ["1f1b"]
            # One that could have several chunks on a stage is of no use with one.
            counts = {name: self._virtual(mesh.pp, name) for name in SCHEDULES}
            return [n for n, c in counts.items() if c and (c != [1] or 2 not in SCHEDULES[n][1])]
        if toggle == VIRTUAL:
            return self._virtual(mesh.pp, chosen[SCHEDULE]) or [SCHEDULES[chosen[SCHEDULE]][1][0]]
        tried = FIELDS[toggle].tried
        assert tried is not None
        return list(tried(mesh, chosen))

    @functools.cached_property
    def _can_ring(self) -> bool:
        """On one machine's CPU ranks a ring runs up to a third slower than it is priced."""
        graph, cluster = self.example_graph, self.cluster
        if (cluster.device_type, cluster.basis, cluster.nodes) == ("cpu", "measured", 1):
            return False
        return any(n.rule.apart_option() for at in graph.patterns for n in graph.blocks[at].nodes)

    @functools.cached_property
    def _pins_experts(self) -> bool:
        """Annotations may say how tp splits them."""
        pins, nodes = self.pins(self.first_variant), self.example_graph.nodes()
        return any(v in pins for node in nodes if node.op in STAGED for v in node.inputs)

    @derived
    def _virtual(self, pp: int, schedule: str) -> list[int]:
        """The numbers of chunks on a stage. One, only where the schedule can have no more."""
        blocks = self.example_graph.blocks
        most = min(len(blocks), sum(block.is_layer for block in blocks) + 2) // pp
        counts = [self.pinned[VIRTUAL]] if VIRTUAL in self.pinned else range(1, max(most, 1) + 1)
        fitting = [n for n in counts[:_MAX_VIRTUAL_STAGES] if n in SCHEDULES[schedule][1]]
        return (fitting[1:] if fitting[:2] == [1, 2] else fitting) if pp > 1 else []

    def shapings(self, mesh: ProcessMesh, variant: Variant) -> list[dict[str, Any]]:
        """The settings of the toggles that decide a rank's ops and their shapes, in one graph.

        Each stands for its `overlaps`, of which it has the one that can hide the most.
        """
        counts, sequences = (self.values(name, mesh, {}) for name in (MICRO_BATCHES, SEQUENCE))
        has_rows = not packed_row(self.example_graph)  # Documents do not divide evenly.
        if mesh.sep > 1 and has_rows and not {"dp", "sep"} & self.degrees.keys():
            # Where a micro-batch's rows divide, dp splits the same tokens with less traffic.
            parts = mesh.row_parts * divisors(mesh.sep)[1]
            counts = [n for n in counts if self.rows % (parts * n) or n == counts[-1]]
        return [
            dict(zip(SHAPING, (count, *variant, sequence, fold, overlap, method)))
            for count, sequence in itertools.product(counts, sequences)
            for fold in self.values(FOLD, mesh, {})
            for overlap in self.values(EP_OVERLAP, mesh, {FOLD: fold})[-1:]
            for method in self.values(SEP_METHOD, mesh, {})
        ]

    def likely_shapings(self, mesh: ProcessMesh, variant: Variant) -> list[dict[str, Any]]:
        """Beside ep, folding sends no more, and then needs tokens split. Moves reach the others."""
        last = {toggle: self.values(toggle, mesh, {})[-1] for toggle in (FOLD, SEQUENCE)}
        return [
            shaping
            for shaping in self.shapings(mesh, variant)
            if last.items() <= shaping.items()
            or not (shaping[FOLD] or (last[FOLD] and mesh.ep > 1))
        ]

    def overlaps(self, mesh: ProcessMesh, shaping: Settings) -> list[dict[str, Any]]:
        return [{**shaping, EP_OVERLAP: on} for on in self.values(EP_OVERLAP, mesh, shaping)]

    @derived
    def shardings(self, mesh: ProcessMesh, offloads: bool) -> list[tuple[int, int | None]]:
        """Each stage over all replicas, and over those of a node. Moves reach the other degrees."""
        in_a_node = self.cluster.devices_per_domain // mesh.tp
        return [
            (stage, degree)
            for stage in self.values(STAGE, mesh, {OFFLOAD_STATE: offloads})
            for at, degree in enumerate(self.values(DEGREE, mesh, {STAGE: stage}))
            if at == 0 or (degree == in_a_node and stage >= 2)
        ]

    def settle(self, mesh: ProcessMesh, wanted: Settings) -> dict[str, Any]:
        """All toggles: those `wanted` where they are valid, else the likeliest values."""
        chosen: dict[str, Any] = {}
        for toggle in self.toggles:
            valid = self.values(toggle, mesh, chosen)
            chosen[toggle] = wanted[toggle] if wanted.get(toggle, ...) in valid else valid[0]
        return chosen


def random_candidate(space: Space, chance: random.Random) -> Candidate:
    """It offloads only what is pinned: nearly all other such plans are far slower."""
    mesh = chance.choice(space.meshes)
    settings: dict[str, Any] = {**space.offloadings[0].toggles}
    for toggle in (toggle for toggle in space.toggles if toggle not in OFFLOADS):
        settings[toggle] = chance.choice(space.values(toggle, mesh, settings))
    graph, stages = space.graph(Variant.of(settings)), mesh.chunks(settings[VIRTUAL])
    cuts = pinned_cuts(graph, space.strategy.pipeline.split_spec, stages)
    if settings[MODE] != "none" and space.chooses_layers:
        settings[LAYERS] = chance.randint(1, -(-len(graph.blocks) // mesh.pp))
    tp = None
    if mesh.tp > 1:
        choices = space.choices(settings)
        drawn = {one: tuple(map(chance.choice, one.allowed)) for one in dict.fromkeys(choices)}
        tp = tuple(drawn[one] for one in choices)
    cuts = cuts or tuple(sorted(chance.sample(range(1, len(graph.blocks)), stages - 1)))
    return Candidate(mesh, settings, tp, cuts)
