"""Makes a global batch of the shares that ranks have read for themselves."""

import itertools
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from autopar.errors import AutoparError
from autopar.frontend.hf.prepare import pretrained_class
from autopar.ir.batch import flatten_batch, with_items
from autopar.runtime.data.batch import Batch, RowShare
from autopar.runtime.ranks.agreement import Disagreement, agree, checksum
from autopar.runtime.ranks.links import Link, world_link
from autopar.runtime.ranks.transfers import upload

# As transformers' collators pad. A mask hides what the ids are padded with.
_PADDING = {
    **dict.fromkeys(("input_ids", "attention_mask", "token_type_ids", "position_ids"), 0),
    **dict.fromkeys(("decoder_input_ids", "decoder_attention_mask"), 0),
    **dict.fromkeys(("labels", "shift_labels"), -100),
}
_CLEAR, _UNKNOWN, _GUILTY = range(3)
# What has once been no count is a setting, even where a short batch has as many rows.
_CLEARED: WeakKeyDictionary[nn.Module, dict[str, set[int]]] = WeakKeyDictionary()


def own_rows(
    batch: Any,
    share: RowShare,
    device: torch.device,
    model: nn.Module,
    pad: Mapping[str, float] | None = None,
    whole: bool = False,
) -> Batch:
    """Rows are sent only if the shares are not the plan's, or the batch is wanted `whole`."""
    leaves, spec = flatten_batch(batch)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    kinds = ", ".join(f"{t.dtype} of {t.ndim} dims" for t in tensors)
    is_rows = len({t.shape[:1] for t in tensors}) == 1 and tensors[0].ndim > 0
    kinds += f", numbers: {sum(type(leaf) in (int, float) for leaf in leaves)}"
    agree(f"own_rows of {kinds}, by rows: {is_rows}", "All must give shares of one kind.")
    if not is_rows:
        raise AutoparError("each tensor of a share must have its rows in its first dim.")
    world = world_link(device)
    shapes = _all_shapes(tensors, share, world, device)
    longest = [[max(sizes) for sizes in zip(*forms)] for forms in zip(*shapes)]
    is_ragged = any(own[1:] != most[1:] for forms in shapes for own, most in zip(forms, longest))
    if share.parts > 1 and _has_documents(batch, world, device):
        if all(form[0] == 1 and form[1:2] == forms[0][1:2] for forms in shapes for form in forms):
            lengths = [forms[0][1] for forms in shapes]
            return Batch(_as_one_row(batch, lengths, share, world, device), 1)
        if is_ragged:
            raise AutoparError(
                "the shares hold packed rows of different lengths, and a padding mask would join "
                "their documents. Pack each share into one row, or all rows to one length."
            )
    if share.parts > 1:
        cleared = _CLEARED.setdefault(model, {}).setdefault(kinds, set())
        _check_nothing_is_of_the_share(leaves, tensors, cleared, world, device)
    if is_ragged:
        leaves, spec = flatten_batch(_padded(batch, shapes, longest, model, pad))
    counts = [forms[0][0] for forms in shapes]
    spans = [one.rows(sum(counts)) for one in share.all()]
    is_planned = counts == [span.stop - span.start for span in spans]
    if is_planned and not whole and all(isinstance(leaf, Tensor) for leaf in leaves):
        return Batch(spec.unflatten(leaves), sum(counts), share if share.parts > 1 else None)
    everyone: list[Any] = [None] * world.size
    others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    if any(leaf is not None for leaf in others):
        dist.all_gather_object(everyone, (share.index, others))
    theirs = [held for _, held in sorted(dict(filter(None, everyone)).items())]
    joined = [
        _joined(leaf, counts, share, world, device)
        if isinstance(leaf, Tensor)
        else _joined_objects([held[at] for held in theirs] or [leaf], counts)
        for at, leaf in enumerate(leaves)
    ]
    return Batch(spec.unflatten(joined), sum(counts))


def _all_shapes(
    tensors: list[Tensor], share: RowShare, world: Link, device: torch.device
) -> list[list[list[int]]]:
    """For each share its tensors' shapes. Ranks that have one share must have the same."""
    sizes = upload(torch.tensor([n for t in tensors for n in t.shape], device="cpu"), device)
    own = torch.cat([sizes, checksum(tensors, device) % (1 << 40)])
    table = own.new_full((share.parts, 2, len(own)), -(1 << 62))
    table[share.index] = torch.stack([own, -own])
    world.all_reduce(table, dist.ReduceOp.MAX)()
    shapes = []
    for index, (highest, lowest) in enumerate(table.tolist()):
        *spreads, of_floats = map(sum, zip(highest, lowest))
        if any(spreads) or of_floats not in (0, 1, (1 << 40) - 1):
            raise Disagreement(
                f"the ranks whose data_rank is {index} have different rows. Choose a rank's rows "
                "by engine.data_rank, not by its rank, and seed what shuffles them by that too."
            )
        listed = iter(highest)
        shapes.append([[next(listed) for _ in tensor.shape] for tensor in tensors])
    return shapes


def _check_nothing_is_of_the_share(
    leaves: list[Any], tensors: list[Tensor], cleared: set[int], world: Link, device: torch.device
) -> None:
    """A count of a share's rows or tokens, or its rows' numbers, would be wrong for the whole."""
    rows = len(tensors[0])
    sizes = {rows, *(tensor.shape[:2].numel() for tensor in tensors)}
    suspects = dict(enumerate(x for x in leaves if type(x) in (int, float) or _is_vector_of_ids(x)))
    if not (suspects := {at: x for at, x in suspects.items() if at not in cleared}):
        return

    def verdict(leaf: Any) -> int:
        is_vector = isinstance(leaf, Tensor)
        if not (leaf.tolist() == [*range(rows)] if is_vector else leaf in sizes):
            return _CLEAR
        # Two labels, or a factor of 1.0 or 2.0, often look so by chance.
        is_rare = type(leaf) is int or (rows if is_vector else leaf) > 2
        return _GUILTY if is_rare else _UNKNOWN

    verdicts = upload(torch.tensor([*map(verdict, suspects.values())], device="cpu"), device)
    world.all_reduce(verdicts, dist.ReduceOp.MIN)()
    for (at, leaf), found in zip(suspects.items(), verdicts.tolist()):
        if found == _GUILTY:
            what, or_else = (
                f"{leaf}, its number of rows or tokens",
                "a setting, put it on the model",
            )
            if isinstance(leaf, Tensor):
                what, or_else = "0, 1, 2, …, its rows' numbers", "the labels, shuffle the rows"
            raise AutoparError(
                f"each rank's share holds {what}, which would not be true of the joined batch. "
                f"Work that out in the loss, from the batch's tensors. If it is {or_else}."
            )
        if found == _CLEAR:
            cleared.add(at)


def _is_vector_of_ids(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim == 1 and leaf.dtype in (torch.int32, torch.int64)


def _has_documents(batch: Any, world: Link, device: torch.device) -> bool:
    """Whether positions start anew within a row of any share, as transformers reads them."""
    positions = batch.get("position_ids") if isinstance(batch, Mapping) else None
    if not isinstance(positions, Tensor) or batch.get("attention_mask") is not None:
        return False
    restarts = upload((positions.diff() <= 0).any().long(), device)
    world.all_reduce(restarts, dist.ReduceOp.MAX)()
    return bool(restarts)


def _as_one_row(
    batch: Mapping[str, Any], lengths: list[int], share: RowShare, world: Link, device: torch.device
) -> Mapping[str, Any]:
    """As a padding-free collator would have made it of all the documents."""
    tensors = [x for x in flatten_batch(batch)[0] if isinstance(x, Tensor)]
    if len(tensors) != sum(isinstance(item, Tensor) for item in batch.values()):
        raise AutoparError("packed shares cannot be joined. Make each tensor an item of the dict.")
    joined = {
        key: _joined(held[0], lengths, share, world, device)[None]
        if isinstance(held, Tensor)
        else held
        for key, held in batch.items()
    }
    if isinstance(labels := joined.get("labels"), Tensor):  # No share's end predicts the next.
        for start in itertools.accumulate(lengths[:-1]):
            labels[:, start : start + 1] = _PADDING["labels"]
    return with_items(batch, joined)


def _padded(
    batch: Any,
    shapes: list[list[list[int]]],
    longest: list[list[int]],
    model: nn.Module,
    pad: Mapping[str, float] | None,
) -> Any:
    """At the end of each dim. All ranks decide alike whether it can be done."""
    named = dict(batch) if isinstance(batch, Mapping) else {}
    keys = [key for key, held in named.items() if isinstance(held, Tensor)]
    if len(keys) != len(longest):
        raise AutoparError(
            "the shares differ in length. Give them as dicts of tensors, or pad them."
        )
    wanted = dict(zip(keys, longest))
    ragged = [
        key for at, key in enumerate(keys) if any(s[at][1:] != longest[at][1:] for s in shapes)
    ]
    takes_mask = any(isinstance(module, pretrained_class() or ()) for module in model.modules())
    if pad is None and takes_mask and "input_ids" in ragged and "attention_mask" not in named:
        named["attention_mask"], wanted["attention_mask"] = (
            torch.ones_like(named["input_ids"]),
            wanted["input_ids"],
        )
        ragged.append("attention_mask")
    values = (_PADDING if "attention_mask" in named else {}) | dict(pad or {})
    for key in ragged:
        if key not in values:
            raise AutoparError(
                f"the shares differ in the length of {key}, whose padding is not known. Pad them "
                f"alike, or name one that the loss ignores: own_rows(batch, pad={{{key!r}: …}})."
            )
        own = named[key]
        named[key] = own.new_full((len(own), *wanted[key][1:]), values[key])
        named[key][tuple(map(slice, own.shape))] = own
    return with_items(batch, named)


def _joined(
    own: Tensor, counts: list[int], share: RowShare, world: Link, device: torch.device
) -> Tensor:
    """Ranks of one share have the same bytes, so the largest of each byte is that byte."""
    whole = own.new_zeros((sum(counts), *own.shape[1:]), device=device)
    whole.narrow(0, sum(counts[: share.index]), len(own)).copy_(own.detach())
    rows = whole.view(-1).view(torch.uint8)
    world.all_reduce(rows, dist.ReduceOp.MAX)()
    return whole


def _joined_objects(parts: list[Any], counts: list[int]) -> Any:
    """Lists with an item for each row are joined. Anything else is a setting."""
    if all(isinstance(part, list | tuple) and len(part) == n for part, n in zip(parts, counts)):
        return type(parts[0])(item for part in parts for item in part)
    if any(repr(part) != repr(parts[0]) for part in parts):
        raise AutoparError(f"the shares differ in a value that is no tensor of rows: {parts[0]!r}.")
    return parts[0]
