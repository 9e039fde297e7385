"""A batch as a flat list of leaves, whatever containers hold them."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.torch_internals import pytree


class _Record(dict[str, Any]):
    """The fields of a mapping or an object of a class that pytree does not know."""

    kind: type


def _rebuild(values: Any, context: tuple[type, tuple[str, ...]]) -> Any:
    kind: Any = context[0]
    fields = dict(zip(context[1], values))
    if issubclass(kind, Mapping) and not dataclasses.is_dataclass(kind):
        return kind(fields)
    instance = kind.__new__(kind)
    for key, value in fields.items():
        object.__setattr__(instance, key, value)
    return instance


pytree.register_pytree_node(_Record, lambda r: (list(r.values()), (r.kind, tuple(r))), _rebuild)


def _fields(leaf: Any) -> Mapping[str, Any] | None:
    if isinstance(leaf, Tensor | type | torch.nn.Module):
        return None
    if isinstance(leaf, Mapping):
        return leaf
    if dataclasses.is_dataclass(leaf):
        return {field.name: getattr(leaf, field.name) for field in dataclasses.fields(leaf)}
    fields = getattr(leaf, "__dict__", {})
    return fields if any(isinstance(x, Tensor) for x in pytree.tree_leaves(fields)) else None


def _opened(leaf: Any) -> Any:
    fields = _fields(leaf)
    if fields is None:
        return leaf
    opened = _Record(
        (key, pytree.tree_map(_opened, value, is_leaf=_is_plain_list))
        for key, value in fields.items()
    )
    opened.kind = type(leaf)
    return opened


def _is_plain_list(node: Any) -> bool:
    """Texts or ids, one for each row, are one leaf, so that their number may change."""
    return type(node) in (list, tuple) and {type(item) for item in node} in ({str}, {int})


def flatten_batch(batch: Any) -> tuple[list[Any], pytree.TreeSpec]:
    """A batch's leaves. Mappings, dataclasses and objects that hold tensors are containers too."""
    found, spec = pytree.tree_flatten(batch, _is_plain_list)
    if any(_fields(leaf) is not None for leaf in found):
        opened = pytree.tree_unflatten([_opened(leaf) for leaf in found], spec)
        found, spec = pytree.tree_flatten(opened, _is_plain_list)
    return found, spec


def classes_in(spec: pytree.TreeSpec) -> list[Any]:
    named = [part for part in pytree.tree_leaves(spec.context) if isinstance(part, type)]
    return [spec.type, *named, *(kind for child in spec.children() for kind in classes_in(child))]


def map_tensors(batch: Any, change: Callable[[Tensor], Any]) -> Any:
    leaves, spec = flatten_batch(batch)
    return pytree.tree_unflatten([change(x) if isinstance(x, Tensor) else x for x in leaves], spec)


def common_rows(shapes: Iterable[Sequence[int]]) -> int:
    """A batch's number of rows: the first dim that most of its tensors have."""
    firsts = [shape[0] for shape in shapes if shape]
    return max(firsts, key=firsts.count, default=1)
