"""A global batch of which a rank may hold only its own rows."""

import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar.ir.batch import common_rows, flatten_batch
from autopar.ir.mesh import ROW_AXES, ProcessMesh
from autopar.ir.placement import portion
from autopar.runtime.data.bookmarks import Mark
from autopar.runtime.ranks.links import Communicator
from autopar.runtime.ranks.transfers import upload
from autopar.torch_internals import pytree


class RowShare(NamedTuple):
    degrees: tuple[int, ...]  # Of the axes that split rows.
    coordinates: tuple[int, ...]

    @classmethod
    def of(cls, mesh: ProcessMesh, rank: int) -> "RowShare":
        coordinates = mesh.coordinates(rank)
        return cls(*zip(*((mesh[axis], coordinates[axis]) for axis in ROW_AXES)))

    @property
    def parts(self) -> int:
        return math.prod(self.degrees)

    @property
    def index(self) -> int:  # type: ignore[override]
        """Its place among the shares, in the order of their rows."""
        strides = (math.prod(self.degrees[at + 1 :]) for at in range(len(self.degrees)))
        return sum(at * stride for at, stride in zip(self.coordinates, strides))

    def all(self) -> list["RowShare"]:
        return [RowShare(self.degrees, at) for at in itertools.product(*map(range, self.degrees))]

    def rows(self, total: int) -> slice:
        start = 0
        for degree, index in zip(self.degrees, self.coordinates):
            offset, total = portion(total, degree, index)
            start += offset
        return slice(start, start + total)


@dataclass(frozen=True)
class Batch:
    """What `engine.dataloader` yields, for `step`, `evaluate` or `predict`."""

    data: Any  # The collated rows that this rank has read.
    rows: int  # Of the global batch.
    share: RowShare | None = None  # None if `data` holds all rows.
    witnesses: tuple[Tensor, ...] = ()  # Beside a share: rows that every rank has read.
    mark: Mark | None = None

    def whole_shaped(self) -> Any:
        """The global batch. Other ranks' rows are unset memory."""
        if self.share is None:
            return self.data
        leaves, spec = flatten_batch(self.data)
        wholes = [leaf.new_empty((self.rows, *leaf.shape[1:])) for leaf in leaves]
        for whole, leaf in zip(wholes, leaves):
            whole[self.share.rows(self.rows)] = leaf
        return pytree.tree_unflatten(wholes, spec)


def gather_rows(leaf: Tensor, share: RowShare, links: Communicator) -> Tensor:
    """All rows of a whole-shaped leaf, on the device."""
    spans = [one.rows(len(leaf)) for one in share.all()]
    longest, own = spans[0].stop, leaf[share.rows(len(leaf))]
    grid = leaf.new_empty((*share.degrees, longest, *leaf.shape[1:]), device=links.device)
    grid[share.coordinates][: len(own)] = upload(own, links.device)
    for outer, axis in reversed(list(enumerate(ROW_AXES))):
        whole = grid.view(*share.degrees, -1).view(torch.uint8)[share.coordinates[:outer]]
        if len(whole) > 1:
            links[axis].all_gather(whole, whole[share.coordinates[outer]])()
    parts = grid.flatten(0, len(ROW_AXES) - 1)
    if longest * share.parts == len(leaf):
        return parts.flatten(0, 1)
    held = [
        at * longest + row for at, span in enumerate(spans) for row in range(span.stop - span.start)
    ]
    return parts.flatten(0, 1).index_select(
        0, upload(torch.tensor(held, device="cpu"), links.device)
    )


def describe_batch(batch: Any) -> tuple[str, list[Tensor]]:
    """What all ranks' batches must have in common: words, and the content of some tensors."""
    is_ours = isinstance(batch, Batch)
    leaves, spec = flatten_batch(batch.data if is_ours else batch)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    is_part = is_ours and batch.share is not None
    shapes = ([batch.rows, *t.shape[1:]] if is_part else list(t.shape) for t in tensors)
    kinds = ", ".join(f"{str(t.dtype).removeprefix('torch.')}{s}" for t, s in zip(tensors, shapes))
    keys = f" named {', '.join(map(str, spec.context))}" if spec.type is dict else ""
    mark = batch.mark if is_ours else None
    source = f", from data {mark.key} to epoch and row {mark.position}" if mark else ""
    return kinds + keys + source, list(batch.witnesses) if is_part else tensors


def count_rows(batch: Any) -> int:
    if isinstance(batch, Batch):
        return batch.rows
    return common_rows(x.shape for x in flatten_batch(batch)[0] if isinstance(x, Tensor))


def count_tokens(batch: Batch) -> int | None:
    """The size of the first matrix of integers, padding included; None if there is none."""
    for leaf in flatten_batch(batch.data)[0]:
        if isinstance(leaf, Tensor) and leaf.ndim == 2 and not leaf.is_floating_point():
            return (batch.rows if batch.share else len(leaf)) * leaf.shape[1]
    return None
