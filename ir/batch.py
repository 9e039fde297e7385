"""A batch as a flat list of leaves, whatever containers hold them."""

import dataclasses
import functools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Transform

from autopar.errors import CaptureError
from autopar.torch_internals import InverseTransform, pytree

Opens = Callable[[dict[str, Any]], bool]  # Whether to open an object that has these attributes.
# A tokenizer's notes on each token would travel with every batch. Without them `word_ids` raises.
_TOKENIZER_NOTES = {"_encodings": None, "_n_sequences": None}


class _Form(NamedTuple):
    """How to make an object again without its constructor, which may compute or want more."""

    kind: Any
    keys: tuple[Any, ...]  # Of the items, which come first among the values.
    names: tuple[str, ...]  # Of the attributes that follow them.
    mirrors: tuple[str, ...] = ()  # Attributes that are the item of that name.
    blanks: tuple[str, ...] = ()  # A mapping's attributes that are None.
    is_own_dict: bool = False  # As after `self.__dict__ = self`.


class _Record(list[Any]):
    """The items and attributes of an object that pytree does not know, or would cut short."""

    form: _Form


def _base_of(mapping: dict[Any, Any]) -> Any:
    return OrderedDict if isinstance(mapping, OrderedDict) else dict


def _rebuild(values: Iterable[Any], form: _Form) -> Any:
    kind, rest = form.kind, iter(values)
    items = dict(zip(form.keys, rest))
    if kind is torch.Size:
        return kind(items.values())
    if issubclass(kind, tuple):
        instance = tuple.__new__(kind, items.values())
    elif items and not issubclass(kind, dict | list):
        return kind(items)
    else:
        instance = kind.__new__(kind)
    if isinstance(instance, list):
        list.extend(instance, items.values())
    for key, item in items.items() if isinstance(instance, dict) else ():
        _base_of(instance).__setitem__(instance, key, item)
    attributes = dict(zip(form.names, rest)) | dict.fromkeys(form.blanks)
    attributes |= {name: items[name] for name in form.mirrors}
    for name, value in ({"__dict__": instance} if form.is_own_dict else attributes).items():
        object.__setattr__(instance, name, value)
    return instance


pytree.register_pytree_node(_Record, lambda record: (list(record), record.form), _rebuild)


def _attributes(thing: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(thing)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, {})
    found = {**(in_dict or {}), **in_slots}
    if isinstance(thing, defaultdict):
        found["default_factory"] = thing.default_factory
    if isinstance(thing, Transform) and not isinstance(thing, InverseTransform):
        found["_inv"] = None  # A cache that links back to it.
    is_encoding = isinstance(thing, Mapping) and found.keys() >= _TOKENIZER_NOTES.keys()
    return found | _TOKENIZER_NOTES if is_encoding else found


def _holds_tensor(attributes: dict[str, Any]) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(attributes))


def _is_container(leaf: Any, opens: Opens) -> bool:
    kind = type(leaf)  # A stand-in for an unread leaf passes for its class.
    if issubclass(kind, Tensor | type | torch.nn.Module | FunctionType) or _is_plain_list(leaf):
        return False
    if issubclass(kind, dict | torch.Size) or dataclasses.is_dataclass(kind):
        return True
    if issubclass(kind, Mapping | list | tuple):
        items = list(leaf.values() if isinstance(leaf, Mapping) else leaf)
        if any(isinstance(x, Tensor) for x in flatten_batch(items, opens)[0]):
            return True
    return opens(_attributes(leaf))


def _opened(leaf: Any, opens: Opens, within: tuple[int, ...] = ()) -> Any:
    if id(leaf) in within:
        raise CaptureError(
            f"a {type(leaf).__name__} in the batch or the output refers back to itself. "
            "Give its tensors in a dict instead."
        )
    if not _is_container(leaf, opens):
        return leaf
    attributes, items = _attributes(leaf), dict[Any, Any]()
    if isinstance(leaf, list | tuple):
        items = dict(enumerate(leaf))
    elif isinstance(leaf, dict):
        items = dict(_base_of(leaf).items(leaf))
    elif isinstance(leaf, Mapping) and not attributes:  # Another keeps its items in those.
        items = dict(leaf)
    mirrors = tuple(n for n, held in attributes.items() if n in items and items[n] is held)
    own = {name: held for name, held in attributes.items() if name not in mirrors}
    blanks = tuple(n for n, held in own.items() if held is None and isinstance(leaf, Mapping))
    names = tuple(name for name in own if name not in blanks)
    values = [*items.values(), *(own[name] for name in names)]
    inner = functools.partial(_opened, opens=opens, within=(*within, id(leaf)))
    opened = _Record(pytree.tree_map(inner, value, is_leaf=_is_whole) for value in values)
    is_own_dict = isinstance(leaf, dict) and type(leaf).__dictoffset__ != 0 and vars(leaf) is leaf
    opened.form = _Form(type(leaf), tuple(items), names, mirrors, blanks, is_own_dict)
    return opened


def _is_whole(node: Any) -> bool:
    """Whether pytree must leave it. It would drop what was set on a model's output, for one."""
    if isinstance(node, Tensor) or type(node) in (dict, list, tuple, _Record):
        return _is_plain_list(node)
    if type(node) is torch.Size:  # It would come back as a tuple.
        return True
    if dataclasses.is_dataclass(type(node)):
        return bool(_attributes(node).keys() - {field.name for field in dataclasses.fields(node)})
    return (type(node) is OrderedDict or issubclass(type(node), tuple)) and bool(_attributes(node))


def _is_plain_list(node: Any) -> bool:
    """Texts or ids, one for each row, are one leaf, so that their number may change."""
    return type(node) in (list, tuple) and {type(item) for item in node} in ({str}, {int})


def flatten_batch(batch: Any, opens: Opens = _holds_tensor) -> tuple[list[Any], pytree.TreeSpec]:
    """A batch's leaves. Mappings, dataclasses and objects that hold tensors are containers too."""
    found, spec = pytree.tree_flatten(batch, _is_whole)
    if any(_is_container(leaf, opens) for leaf in found):
        opened = pytree.tree_unflatten([_opened(leaf, opens) for leaf in found], spec)
        found, spec = pytree.tree_flatten(opened, _is_whole)
    return found, spec


def objects_in(batch: Any) -> Iterator[Any]:
    """Those that `flatten_batch` opens for their attributes."""
    for leaf in pytree.tree_leaves(batch, _is_whole):
        if _is_container(leaf, _holds_tensor):
            yield leaf
            yield from objects_in(_attributes(leaf))


def classes_in(spec: pytree.TreeSpec) -> list[Any]:
    named = [part for part in pytree.tree_leaves(spec.context) if isinstance(part, type)]
    return [spec.type, *named, *(kind for child in spec.children() for kind in classes_in(child))]


def map_tensors(batch: Any, change: Callable[[Tensor], Any]) -> Any:
    leaves, spec = flatten_batch(batch)
    return pytree.tree_unflatten([change(x) if isinstance(x, Tensor) else x for x in leaves], spec)


def with_items(batch: Mapping[str, Any], items: dict[str, Any]) -> Mapping[str, Any]:
    """A copy that keeps the batch's class and attributes, if that can be written to."""
    if not isinstance(batch, MutableMapping):
        return items
    copy: MutableMapping[str, Any] = map_tensors(batch, lambda tensor: tensor)
    for key, item in items.items():
        copy[key] = item
    return copy


def common_rows(shapes: Iterable[Sequence[int]]) -> int:
    """A batch's number of rows: the first dim that most of its tensors have."""
    firsts = [shape[0] for shape in shapes if shape]
    return max(firsts, key=firsts.count, default=1)
