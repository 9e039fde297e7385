"""What describes a trainer, and the rules that all of them share."""

import abc
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from autopar.costmodel.hardware.device import Device
from autopar.ir.mesh import ProcessMesh
from autopar.ir.ops.cost import OpCost, Site
from autopar.ir.plan.strategy import Strategy
from autopar.planner.search.space import (
    FOLD,
    MICRO_BATCHES,
    SCHEDULE,
    SEP_METHOD,
    SEQUENCE,
    Settings,
)
from autopar.planner.trainers.decoder import Decoder
from autopar.runtime.lower.partition import BlockProgram

MESH = "mesh"
DTYPE, MASTER_GRAD = "amp.dtype", "amp.master_grad"
OVERLAP, SPLIT_SPEC = "dp_optimization.overlap_comm_calc", "pipeline.split_spec"
Flags = dict[str, Any]  # A value of True is a bare flag, and False or None leaves it out.


class Only(NamedTuple):
    values: tuple[Any, ...]
    why: str


class Objection(NamedTuple):
    field: str  # Or MESH. Of the toggles that clash, the last in the search's order.
    why: str


class Layout(NamedTuple):
    """A plan in a trainer's terms."""

    mesh: ProcessMesh
    strategy: Strategy
    layers: Sequence[int]  # Of each chunk.
    micro_rows: int

    @property
    def expert_ranks(self) -> int:
        return self.mesh.ep * (self.mesh.tp if self.strategy[FOLD] else 1)


class Trainer(abc.ABC):
    """One release of a trainer, with the model that it is to train."""

    name: ClassVar[str]
    title: ClassVar[str]
    version: ClassVar[str]
    program: ClassVar[tuple[str, ...]]  # What torchrun starts.
    environment: ClassVar[Mapping[str, str]] = {}
    attention: ClassVar[str]
    # Strategy fields that it has. Any other must keep its default.
    free: ClassVar[tuple[str, ...]]
    only: ClassVar[Mapping[str, Only]]
    defaults: ClassVar[Mapping[str, Any]]  # For fields that are not searched.
    recomputes_some_layers: ClassVar[bool] = False

    def __init__(self, decoder: Decoder, device: Device) -> None:
        """Raises Inexpressible."""
        self.decoder, self.shape, self.device = decoder, decoder.shape, device

    def objections(self, mesh: ProcessMesh, chosen: Settings) -> Iterator[Objection]:
        """Why it cannot run this. `chosen` may lack any toggle."""
        shape, (*_, rows, length) = self.shape, self.decoder
        parts = mesh.tp * (2 * mesh.sep if mesh.sep > 1 else 1)
        if shape.kv_heads % mesh.tp:
            yield Objection(MESH, f"tp must divide the {shape.kv_heads} key-value heads")
        if not shape.experts and shape.ffn_hidden % mesh.tp:
            yield Objection(MESH, f"tp must divide the MLP's width of {shape.ffn_hidden}")
        if length % parts:
            yield Objection(MESH, f"a row's {length} tokens must divide into {parts} equal parts")
        if rows % mesh.row_parts:
            yield Objection(MESH, f"dp × ep must divide the batch's {rows} rows")
        if mesh.pp > shape.layers:
            yield Objection(MESH, f"pp is at most the number of layers, {shape.layers}")
        if shape.experts % (mesh.ep * mesh.tp):
            yield Objection(MESH, f"ep × tp must divide the {shape.experts} experts")
        if mesh.ep > 1 and mesh.sep > 1:
            yield Objection(MESH, "it spreads experts over the sep ranks too, which is not priced")
        count = chosen.get(MICRO_BATCHES)
        if count and rows % (mesh.row_parts * count):
            yield Objection(
                MICRO_BATCHES,
                f"micro-batches are equal, so dp × ep × their number must divide {rows} rows",
            )
        if count and count % mesh.pp and chosen.get(SCHEDULE) == "interleaved":
            yield Objection(SCHEDULE, "interleaving needs micro-batches in multiples of pp")
        for toggle in (SEQUENCE, FOLD) if shape.experts and mesh.tp > 1 else ():
            if chosen.get(toggle) is False:
                yield Objection(
                    toggle, "its tp ranks hold whole experts, and each a part of the sequence"
                )
        heads = shape.kv_heads // mesh.tp
        if heads % mesh.sep and chosen.get(SEP_METHOD) == "all_to_all":
            yield Objection(SEP_METHOD, f"sep must divide a rank's {heads} key-value heads")

    def fewest_layers(self, mesh: ProcessMesh) -> int:
        """In the chunks that hold the embedding and the head."""
        return 0

    def recomputed(self, block: BlockProgram) -> BlockProgram:
        """A recomputed block, with what this trainer keeps of it."""
        return block

    def reprice_block(self, block: BlockProgram, costs: list[OpCost]) -> list[OpCost]:
        """As `reprice`, for what depends on an op's neighbours. Blocks share the given costs."""
        return costs

    @abc.abstractmethod
    def reprice(self, site: Site, cost: OpCost) -> None:
        """Corrects an op's cost where this trainer runs other kernels than autopar does."""

    @abc.abstractmethod
    def flags(self, layout: Layout) -> Flags: ...

    @abc.abstractmethod
    def notes(self) -> Iterator[str]: ...

    def settings(self, layout: Layout) -> list[str]:
        words = []
        for flag, value in self.flags(layout).items():
            if value is not None and value is not False:
                values = value if isinstance(value, list) else [value] * (value is not True)
                words += [flag, *map(str, values)]
        return words
