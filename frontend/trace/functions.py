"""What a model can do to its own backward pass: custom Functions are kept, hooks are refused."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from autopar.errors import CaptureError
from autopar.frontend.guards.live_numbers import as_symbol
from autopar.frontend.trace.elementwise_probe import is_elementwise
from autopar.frontend.trace.tracer import Tracer
from autopar.ir.graph import Value, leaves, map_leaves
from autopar.ir.ops.base import aten, is_traced
from autopar.ir.ops.custom import UserOp
from autopar.torch_internals import BASE_DATA, SingleLevelFunction


@dataclass(frozen=True)
class CustomFunction(UserOp):
    """A user's autograd.Function as one op, under the autocast that it was called in."""

    autocast: torch.dtype | None
    dtypes: tuple[torch.dtype, ...]  # Of its results. Another device's autocast may give others.
    random: bool
    tags: tuple[torch.Tag, ...]

    def __call__(self, *args: Any) -> Any:
        device = next((x.device.type for x in leaves(args) if isinstance(x, Tensor)), "cpu")
        with torch.autocast(device, self.autocast, enabled=self.autocast is not None):
            result = self.described_by.apply(*self.dense(args))
        dtypes = iter(self.dtypes)
        return map_leaves(result, lambda x: x.to(next(dtypes)) if isinstance(x, Tensor) else x)


def _refuse(what: str, way_out: str) -> Any:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise CaptureError(f"{what} would see only one rank's part of a gradient. {way_out}")

    return refuse


def check_no_hooks(model: nn.Module) -> None:
    way_out = "Remove it, or read gradients with engine.full_gradients()."
    for name, module in model.named_modules():
        if module._backward_hooks or module._backward_pre_hooks:
            _refuse(f"the backward hook on {name or 'the model'}", way_out)()
    for name, parameter in model.named_parameters():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            _refuse(f"the gradient hook on {name}", way_out)()


def _content(value: Value) -> Value:
    while value.node and value.node.op in (aten.detach.default, aten.alias.default):
        value = value.node.inputs[0]
    return value


@contextlib.contextmanager
def watching_autograd(tracer: Tracer) -> Iterator[None]:
    tags: dict[str, tuple[torch.Tag, ...]] = {}

    def run(function: Any, args: tuple[Any, ...]) -> Any:
        return super(SingleLevelFunction, function).apply(*args)

    def apply(function: Any, *args: Any) -> Any:
        if tracer.touched is not None:
            return run(function, args)
        if function is CheckpointFunction:  # Recompute is the plan's business.
            return args[0](*args[2:])
        args = map_leaves(
            args, lambda x: tracer.traced(as_symbol(x))
        )  # A constant may lie on any device.
        with tracer.inside_node() as touched, torch.no_grad():
            dtypes = tuple(x.dtype for x in leaves(run(function, args)) if isinstance(x, Tensor))
        given = {id(leaf) for leaf in leaves(args)}
        for tensor, written, _ in touched:
            lasting = hasattr(tensor, "tracked") or id(tensor) in tracer.stand_ins
            if lasting and (written or id(tensor) not in given):
                raise CaptureError(
                    f"{function.__name__} changes a tensor in place, or uses one that is not "
                    "among its arguments. Pass each tensor in, and return new ones."
                )
        device = tracer.device_type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        random = any(drew for *_, drew in touched)
        forms = [(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves(args)]
        key = repr((id(function), forms))
        if key not in tags:
            tags[key] = (torch.Tag.pointwise,) * is_elementwise(function, args)
        op = CustomFunction(function, autocast, dtypes, random, tags[key])
        return tracer.record_primitive(op, args)

    def set_data(tensor: Tensor, source: Tensor) -> None:
        if not is_traced(tensor) and not is_traced(source):
            BASE_DATA.__set__(tensor, source)
        elif _content(tracer.value_of(source)) is not _content(tracer.value_of(tensor)):
            raise CaptureError(
                "it assigns to a tensor's .data, which no graph records. Write "
                "buffer.copy_(new), or x + (new - x).detach() to keep the gradient of x."
            )

    as_function = "Write it as a torch.autograd.Function, which keeps its backward."
    first_order = "Gradients inside the loss (a gradient penalty) are not supported."
    with (
        mock.patch.object(SingleLevelFunction, "apply", classmethod(apply), create=True),
        mock.patch.object(Tensor, "data", property(BASE_DATA.__get__, set_data)),
        mock.patch.object(Tensor, "register_hook", _refuse("a tensor hook", as_function)),
        mock.patch.object(torch.autograd, "grad", _refuse("torch.autograd.grad", first_order)),
        mock.patch.object(torch.autograd, "backward", _refuse("backward()", first_order)),
    ):
        yield
