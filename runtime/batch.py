"""A global batch of which a rank may hold only its own rows."""

import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from autopar.ir.graph import Value
from autopar.ir.mesh import ProcessMesh
from autopar.ir.placement import Layout, Shard, chunk
from autopar.ir.signature import common_rows, flatten_batch
from autopar.runtime.communication import Communicator, Group
from autopar.runtime.executor import Executor
from autopar.runtime.hoisted import demands, is_mask, mask_inputs

ROW_GROUP = Group(("dp", "ep"))  # The axes that split rows, outermost first.
_SAMPLED = 256


class RowShare(NamedTuple):
    dp: int
    ep: int
    at: int  # This rank's index in ROW_GROUP.

    @classmethod
    def of(cls, mesh: ProcessMesh, rank: int) -> "RowShare":
        return cls(mesh.dp, mesh.ep, ROW_GROUP.index(mesh, rank))

    @property
    def parts(self) -> int:
        return self.dp * self.ep

    def rows(self, total: int) -> slice:
        start, length = chunk(total, self.dp, self.at // self.ep)
        offset, length = chunk(length, self.ep, self.at % self.ep)
        return slice(start + offset, start + offset + length)


@dataclass(frozen=True)
class Batch:
    """What `engine.dataloader` yields, for `step`, `evaluate` or `predict`."""

    data: Any  # The collated rows that this rank has read.
    rows: int  # Of the global batch.
    share: RowShare | None = None  # None if `data` holds all rows.

    def whole_shaped(self) -> Any:
        """The global batch. Other ranks' rows are unset memory until `gather_rows` fills them."""
        if self.share is None:
            return self.data
        leaves, spec = flatten_batch(self.data)
        wholes = [leaf.new_empty((self.rows, *leaf.shape[1:])) for leaf in leaves]
        for whole, leaf in zip(wholes, leaves):
            whole[self.share.rows(self.rows)] = leaf
        return pytree.tree_unflatten(wholes, spec)


def gather_rows(leaf: Tensor, share: RowShare, links: Communicator, device: torch.device) -> None:
    """Fill in the other ranks' rows of a whole-shaped leaf."""
    links.create([ROW_GROUP])
    spans = [share._replace(at=at).rows(len(leaf)) for at in range(share.parts)]
    as_bytes = leaf.view(len(leaf), -1).view(torch.uint8)
    parts = as_bytes.new_empty((share.parts, spans[0].stop, as_bytes.shape[1]), device=device)
    own = as_bytes[spans[share.at]]
    parts[share.at, : len(own)] = own
    links[ROW_GROUP].all_gather(parts, parts[share.at])()
    for span, part in zip(spans, parts):
        as_bytes[span] = part[: span.stop - span.start]


def needed_whole(executor: Executor) -> list[int]:
    """The leaves of which a rank reads more than its own rows, such as labels for their count."""
    program, graph = executor.program, executor.graph
    if "needed whole" in graph.memo:  # A graph has one executor.
        return graph.memo["needed whole"]
    axes = [axis for axis in ROW_GROUP.axes if program.mesh[axis] > 1]
    roots: set[tuple[Value, Layout]] = {(value, ()) for value in graph.results if value.hoisted}
    for block, lowered in zip(graph.blocks, program.blocks):
        fed = ((block.inputs[feed.place], feed.layout) for feed in lowered.feeds)
        roots.update(pair for pair in fed if pair[0].hoisted)
    whole = {source for value, _ in roots if is_mask(value) for source in mask_inputs(graph, value)}
    for root in roots:
        for value, layout in demands(graph, *root):
            if value.kind == "input":
                by_rows = Shard(0, 1, value.shape[0])
                if any(dict(layout).get(axis) != by_rows for axis in axes):
                    whole.add(value)
    found = graph.memo["needed whole"] = sorted(int(value.name) for value in whole)
    return found


def describe_batch(batch: Any, with_content: bool) -> str:
    """What all ranks' batches must have in common."""
    leaves, spec = flatten_batch(batch)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    kinds = ", ".join(f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in tensors)
    keys = f" named {', '.join(map(str, spec.context))}" if spec.type is dict else ""
    return f"{kinds}{keys}" + (f", with checksum {_checksum(tensors):08x}" if with_content else "")


def _checksum(tensors: list[Tensor]) -> int:
    checksum = 0
    for tensor in tensors:
        flat = tensor.detach().flatten()
        sample = flat[:: len(flat) // _SAMPLED + 1].cpu()
        if sample.is_floating_point():  # Machines may differ in the last bits.
            sample = sample.bfloat16()
        checksum = zlib.crc32(repr(sample.tolist()).encode(), checksum)
    return checksum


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
