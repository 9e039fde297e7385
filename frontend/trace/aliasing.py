"""Turns in-place updates, also through views, into nodes that change nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from autopar.errors import CaptureError
from autopar.ir.graph import Node, Value
from autopar.ir.ops.base import aten

Emit = Callable[[Any, tuple[Any, ...], dict[str, Any], tuple[Value, ...]], tuple[Value, ...]]


class Tracked:
    """The Value that a traced tensor holds now. A view follows the tensor that it views."""

    def __init__(self, value: Value, meta: int, parent: "Tracked | None" = None) -> None:
        self.value = value
        self.meta = meta  # Equal for tensors of equal sizes, strides and dtype.
        self.parent = parent
        self.root: Tracked = parent.root if parent else self
        self.version: int = parent.root.version if parent else 0
        self.view = value.node if parent else None
        self.position = self.view.outputs.index(value) if self.view else 0
        self.is_shared = False  # On one device its memory is another tensor's too, but not here.
        self.has_history = False  # On one device, it would have a `grad_fn`.

    def gain_history(self) -> None:
        """By a write in place, which reaches the tensor that it views too."""
        self.has_history = True
        if self.parent and self.view and self.view.op is not aten.detach.default:
            self.parent.gain_history()

    def read(self, emit: Emit) -> Value:
        if self.parent and self.view and self.version != self.root.version:
            view = self.view
            args = (self.parent.read(emit), *view.args[1:])
            self.value = emit(view.op, args, view.kwargs, view.outputs)[self.position]
            self.version = self.root.version
        return self.value

    def write(self, value: Value, emit: Emit) -> None:
        if self.is_shared:
            raise CaptureError(
                "it writes in place to memory that as_strided shows twice. Compute a new tensor."
            )
        if self.parent is None or self.view is None:
            self.value = value
            self.version += 1
            return
        before = self.parent.read(emit)
        if self.view.op in (aten.alias.default, aten.detach.default):
            if self.view.op is aten.detach.default and before.requires_grad:
                raise CaptureError(
                    "the model changes a tensor in place behind autograd's back. "
                    "Compute a new tensor instead."
                )
            self.parent.write(value, emit)
        else:
            op, args = _inverse(self.view, self.position, before, value)
            self.parent.write(emit(op, args, {}, (before,))[0], emit)
        self.value, self.version = value, self.root.version


def _inverse(view: Node, position: int, base: Value, new: Value) -> tuple[Any, tuple[Any, ...]]:
    """The call that gives `base` with `new` in the place of one of its views."""
    rest = view.args[1:]
    if view.op is aten.reshape.default or (
        view.op is aten.expand.default and new.shape == base.shape
    ):
        return aten.reshape.default, (new, list(base.shape))
    if view.op is aten.permute.default:
        return view.op, (new, [list(rest[0]).index(dim) for dim in range(base.ndim)])
    if view.op is aten.slice.Tensor:
        return aten.slice_scatter.default, (base, new, *rest)
    if view.op is aten.select.int:
        return aten.select_scatter.default, (base, new, *rest)
    if view.op is aten.unbind.int:
        return aten.select_scatter.default, (base, new, rest[0], position)
    if view.op is aten.diagonal.default:
        return aten.diagonal_scatter.default, (base, new, *rest)
    if view.op is aten.split_with_sizes.default:
        start = sum(rest[0][:position])
        return aten.slice_scatter.default, (base, new, rest[1], start, start + rest[0][position], 1)
    raise CaptureError(
        f"the model writes in place through a view made by {view.op_name}. Clone the view first."
    )


@dataclass(frozen=True)
class OnCopy:
    """An in-place op that has no out-of-place twin, run on a copy of its first argument."""

    op: Any

    def __call__(self, target: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        copy = target.clone(memory_format=torch.contiguous_format)
        self.op(copy, *args, **kwargs)
        return copy

    @property
    def __name__(self) -> str:
        return str(self.op.__name__)

    @property
    def tags(self) -> Any:
        return self.op.tags


def out_of_place(op: Any) -> Any:
    """The overload that takes the same arguments as an in-place op, and returns the result."""
    name = op._schema.name.partition("::")[2]
    stem = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")

    def signature(overload: Any) -> list[tuple[str, str]]:
        return [(arg.name, str(arg.type)) for arg in overload._schema.arguments]

    for candidate in (stem, f"{stem}_functional") if op.namespace == "aten" else ():
        packet = getattr(aten, candidate, None)
        for overload in [getattr(packet, o) for o in packet.overloads()] if packet else ():
            if not overload._schema.is_mutable and signature(overload) == signature(op):
                return overload
    return None
