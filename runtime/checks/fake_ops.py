"""What ops do in a dry run: they only yield shapes, quickly, and as the target's kernels would."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar.ir.ops import attention_kernels
from autopar.ir.ops.base import aten
from autopar.runtime.checks.collective_log import CollectiveLog
from autopar.runtime.checks.memory_meter import TensorMemory, tensors_within
from autopar.torch_internals import C, DisableTorchDispatch, FakeTensor, FakeTensorMode

_DEVICE, _ITEM = torch.ops.prim.device.default, aten._local_scalar_dense.default
_CPU, _META = torch.device("cpu"), torch.device("meta")


class _Made(NamedTuple):
    """How to make one result again: new, a view of the operand `base`, or that operand itself."""

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    base: int | None
    offset: int | None  # From the base's; None for the operand itself.


class FakeOps(TensorMemory):
    """Meters memory and logs collectives. Enter it inside `fake_mode`.

    Working out a fake op's result is slow, so `known` remembers it for operands of the same form.
    """

    def __init__(self, fake_mode: FakeTensorMode, known: dict[Any, Any]) -> None:
        super().__init__()
        self.log = CollectiveLog()
        self._known = known
        with fake_mode:
            self._fields = vars(torch.empty(0))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled here, and guarding against it slows every op.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is _DEVICE:
            return _CPU
        if func is _ITEM:  # Only optimizers read a value: their count of steps.
            return 1.0 if args[0].is_floating_point() else 1
        if func.namespace == "c10d":
            self.log.note(func, args)
            work = C._distributed_c10d.FakeWork().boxed()
            return (args[0], work) if len(func._schema.returns) == 2 else work
        operands: list[Tensor] = []
        key = (func, _form(args, operands), _form(list((kwargs or {}).items()), operands))
        if key in self._known:
            return self._remade(self._known[key], operands)
        before = _form(operands, [])
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func.namespace == "aten" and before == _form(operands, []):
            with contextlib.suppress(NotImplementedError):
                self._known[key] = _recipe(result, operands)
        return result

    def _remade(self, recipe: Any, operands: list[Tensor]) -> Any:
        if not isinstance(recipe, _Made):
            return recipe and type(recipe)(self._remade(item, operands) for item in recipe)
        shape, stride, dtype, base, offset = recipe
        if base is not None and offset is None:
            return operands[base]
        with DisableTorchDispatch():
            if base is None:
                meta = torch.empty_strided(shape, stride, dtype=dtype, device=_META)
                self._note(meta.untyped_storage())
            else:
                storage, start = operands[base].untyped_storage(), operands[base].storage_offset()
                meta = torch.empty(0, dtype=dtype, device=_META)
                meta.set_(storage, start + (offset or 0), shape, stride)
            # FakeTensor's constructor would take as long as all the rest.
            fake = Tensor._make_subclass(
                FakeTensor, meta, False, dispatch_device=True, device_for_backend_keys=_CPU
            )
        vars(fake).update(self._fields)
        return fake


def _form(items: Any, operands: list[Tensor]) -> tuple[Any, ...]:
    """All that decides the shapes of an op's results. Its tensors are added to `operands`."""
    form: list[Any] = []
    for item in items:
        if isinstance(item, Tensor):
            operands.append(item)
            form.append((item.shape, item.stride(), item.dtype, type(item)))
        elif isinstance(item, list | tuple):
            form.append(_form(item, operands))
        else:
            form.append((type(item), item))
    return tuple(form)


def _recipe(result: Any, operands: list[Tensor]) -> Any:
    if result is None:
        return None
    if type(result) in (list, tuple):
        return type(result)(_recipe(item, operands) for item in result)
    if not isinstance(result, FakeTensor) or not all(isinstance(t, FakeTensor) for t in operands):
        raise NotImplementedError
    form = (result.shape, result.stride(), result.dtype)
    storage = result.untyped_storage()
    bases = [at for at, operand in enumerate(operands) if operand.untyped_storage() is storage]
    if not bases:
        return _Made(*form, None, 0)
    base = operands[bases[0]]
    if len(bases) > 1 or base.dtype != result.dtype:
        raise NotImplementedError
    offset = None if result is base else int(result.storage_offset() - base.storage_offset())
    return _Made(*form, bases[0], offset)


def _gpu_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout: float, causal: bool, **options: Any
) -> Any:
    (kernel,) = attention_kernels.enabled_kernels()
    if kernel == "math":
        return aten._scaled_dot_product_attention_math(q, k, v, mask, dropout, causal, **options)[0]
    if kernel != "efficient":  # cuDNN's allocates what this one does.
        return aten._scaled_dot_product_flash_attention(q, k, v, dropout, causal)[0]
    bias = None if mask is None else mask.expand(*q.shape[:-1], k.shape[-2])
    trains = any(tensor.requires_grad for tensor in tensors_within((q, k, v, mask)))
    return aten._scaled_dot_product_efficient_attention(q, k, v, bias, trains, dropout, causal)[0]


class _GpuRmsNorm(torch.autograd.Function):
    """Allocates what the fused kernel does."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, x.new_empty(x.shape[:-1], dtype=torch.float32))
        return x.new_empty(x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        x, weight, _ = ctx.saved_tensors
        return x.new_empty(x.shape), torch.empty_like(weight) if ctx.needs_input_grad[1] else None


@contextlib.contextmanager
def gpu_kernels() -> Iterator[None]:
    """Fake CPU tensors take the paths that CUDA tensors would; a CPU build cannot fake those."""
    with (
        mock.patch.object(FakeTensor, "is_cuda", True),
        mock.patch.object(attention_kernels, "has_fast_cudnn", lambda device: False),
        mock.patch.object(attention_kernels, "torch_can_run", lambda *args: True),
        mock.patch.object(F, "scaled_dot_product_attention", _gpu_attention),
        mock.patch.object(F, "rms_norm", lambda x, _, weight, eps: _GpuRmsNorm.apply(x, weight)),
    ):
        yield
