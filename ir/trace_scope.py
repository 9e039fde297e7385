"""What is changed in the model and in torch while a forward pass is traced, and put back."""

import contextlib
import logging
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from numpy.random import default_rng
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree as pytree

from autopar.ir.aliasing import Tracked
from autopar.ir.assertions import Assertion
from autopar.ir.attention_kernels import in_our_order
from autopar.ir.autograd_hooks import watching_autograd
from autopar.ir.blocks import layer_paths
from autopar.ir.branches import cond_for
from autopar.ir.errors import CaptureError
from autopar.ir.global_hooks import without_torchs_hooks
from autopar.ir.graph import Value, ancestors, leaves
from autopar.ir.history import showing_history
from autopar.ir.known_values import Sources
from autopar.ir.live_numbers import LiveNumbers, lifting_functions
from autopar.ir.precision import Precision
from autopar.ir.primitives import is_traced
from autopar.ir.python_state import FROZEN_RANDOM
from autopar.ir.raising_branches import demand_of
from autopar.ir.reach import public_fields
from autopar.ir.rules.base import aten
from autopar.ir.tracer import Tracer
from autopar.ir.watcher import at_full_speed

Function = Callable[[nn.Module, Any], Any]
Specs = Mapping[str, tuple[tuple[int, ...], torch.dtype]]
_SAME_NUMBERS = {
    *(aten.to.dtype, aten.detach.default, aten.alias.default, aten.clone.default),
    *(aten.slice.Tensor, aten.reshape.default, aten.expand.default),
}
_OVERWRITES = {aten.fill.Scalar, aten.fill.Tensor, aten.zero.default, aten.copy.default}
_Key = torch._C.DispatchKey
_AUTOGRAD = (_Key.AutogradFunctionality, _Key.AutogradOther, _Key.ADInplaceOrView)


class CarriedTensor(CaptureError):
    """A tensor that the first pass made holds state from one step to the next."""


class Kept(NamedTuple):
    """What a pass left among a module's fields."""

    fields: dict[str, Any]
    name: str
    content: Any
    is_constant: bool  # A tensor that depends on no data and no weight, as a cached table does.


@dataclass(frozen=True)
class Call:
    model: nn.Module
    function: Function
    batch: Any
    precision: Precision
    device_type: str
    mode: str
    specs: Specs
    sources: Sources
    live: LiveNumbers | None
    unread: Mapping[int, Any]  # Stand-ins, by position among the batch's leaves.
    counts_masks: bool = False
    kept: Sequence[Kept] = ()


@contextlib.contextmanager
def stand_ins(call: Call, tracer: Tracer) -> Iterator[tuple[dict[str, Value], list[Kept]]]:
    """Put fakes in the place of the model's tensors. Tied weights share one.

    Yields the parameters, and a list that ends up with what else the pass stores on modules.
    """
    kept: list[Kept] = []
    parameters, reals = {}, dict(call.model.named_parameters())
    for name, real in reals.items():
        shape, dtype = call.specs[name]
        dtype = call.precision.weight_dtype(dtype)
        fake = tracer.add_source(shape, dtype, "parameter", name, real.requires_grad)
        fake._is_param = True
        _copy_fields(real, fake)
        tracer.stand_ins[id(real)], parameters[name] = (real, fake), fake.tracked.value
    for name, buffer in call.model.named_buffers():
        fake = tracer.add_source(tuple(buffer.shape), buffer.dtype, "buffer", name, False)
        _copy_fields(buffer, fake)
        tracer.stand_ins[id(buffer)] = buffer, fake
    modules = list(call.model.named_modules())
    tables: list[Any] = [
        table for _, m in modules for table in (m._parameters, m._buffers, vars(m))
    ]
    saved = [dict(table) for table in tables]
    try:
        for _, module in modules:
            for table in (module._parameters, module._buffers):
                table.update(
                    {k: tracer.stand_ins[id(t)][1] for k, t in table.items() if t is not None}
                )
        constants = []
        for table, key, earlier, is_constant in call.kept:
            table[key] = earlier
            if is_constant:
                sizes = [getattr(getattr(n, "node", n), "hint", n) for n in earlier.shape]
                table[key] = tracer.add_source(sizes, earlier.dtype, "buffer", key, False)
                constants.append((table, key, table[key].tracked.value))
        yield parameters, kept
        for table, key, source in constants:
            _check_not_carried(tracer, key, source, table.get(key))
        for name, real in reals.items() if call.mode == "train" else ():
            wanted = tracer.stand_ins[id(real)][1].requires_grad
            # Freezing a weight before its first use gives the same graph in every pass.
            if wanted != real.requires_grad and (wanted or _learns(tracer, parameters[name])):
                raise CaptureError(
                    f"it leaves requires_grad of {name} changed. Set it between steps, or put it "
                    "back before the loss is returned."
                )
        assigned = [
            _assignment(tracer, f"{path}.{key}", old, getattr(module, key, None))
            for (path, module), buffers, fields in zip(modules, saved[1::3], saved[2::3])
            for key, old in [*buffers.items(), *fields.items()]
        ]
        for state, value in filter(None, assigned):  # All are read first: one may feed another.
            state.write(value, tracer.emit)
    finally:
        updated = set(tracer.updates())
        for table, before in zip(tables, saved):
            for key, now in list(table.items()):
                if traced := list(filter(is_traced, pytree.tree_leaves(now))):
                    is_state = isinstance(now, Tensor) and id(before.get(key)) in tracer.stand_ins
                    varies = any(_differs_each_step(t, updated) for t in traced)
                    if not is_state and (varies or isinstance(now, Tensor)):
                        kept.append(Kept(table, key, now, not varies))
                    if key in before:
                        table[key] = before[key]
                    else:
                        del table[key]


def _copy_fields(real: Tensor, fake: Tensor) -> None:
    """A model may keep a setting on a weight, as in `weight.scale = 2`."""
    vars(fake).update(public_fields(real) | vars(fake))


def _check_not_carried(tracer: Tracer, name: str, source: Value, now: Any) -> None:
    """A tensor that the first pass makes may be a cache, but not state that later passes move."""
    latest = tracer.value_of(now) if is_traced(now) else source
    for value in (latest, tracer.updates().get(source, source)):
        while value.node and value.node.op in _SAME_NUMBERS:
            value = value.node.inputs[0]
        overwritten = value.node is not None and value.node.op in _OVERWRITES
        read = value.node.inputs[overwritten:] if value.node else ()
        if any(source in ancestors(operand) for operand in read):
            raise CarriedTensor(
                f"its first pass makes the tensor {name}, and later passes change it. "
                "Make it a buffer (register_buffer) when the module is built."
            )


def _learns(tracer: Tracer, weight: Value) -> bool:
    readers = (node for node in tracer.nodes if weight in node.inputs)
    return any(output.requires_grad for node in readers for output in node.outputs)


def _differs_each_step(tensor: Any, updated: set[Value]) -> bool:
    value = tensor.tracked.value
    if value.has_data or (value.kind == "result" and not value.hoisted):
        return True
    return not updated.isdisjoint(ancestors(value))


def _assignment(tracer: Tracer, name: str, old: Any, new: Any) -> tuple[Tracked, Value] | None:
    """`self.total = self.total + x` updates state just as `self.total += x` does."""
    if not isinstance(new, Tensor) or not is_traced(new) or id(old) not in tracer.stand_ins:
        return None
    stand_in: Any = tracer.stand_ins[id(old)][1]
    if new is stand_in:
        return None
    if new.shape != stand_in.shape:
        raise CaptureError(f"it gives {name} a new shape. Make it large enough from the start.")
    return stand_in.tracked, tracer.value_of(new)


@contextlib.contextmanager
def tracing(call: Call, tracer: Tracer) -> Iterator[None]:
    paths = {id(module): path for path, module in call.model.named_modules()}
    layers, calls = layer_paths(call.model, call.specs), Counter[str]()
    stack: list[tuple[str, str]] = []

    def enter(module: nn.Module, args: Any) -> None:
        stack.append((tracer.module, tracer.unit))
        tracer.module = paths.get(id(module), tracer.module)
        if not tracer.unit and paths.get(id(module)) in layers:
            calls[tracer.module] += 1
            tracer.unit = f"{tracer.module}#{calls[tracer.module]}"

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        tracer.module, tracer.unit = stack.pop()

    def seed(seed: int) -> torch.Generator:
        seeds.append(seed)
        return torch.default_generator

    def check(kind: type[Exception], condition: Tensor, message: Any = None) -> None:
        if tracer.touched is None:
            tracer.require(condition, Assertion.here(kind, message and str(message())))

    def truth(tensor: Tensor) -> bool:
        is_unknown = tracer.touched is None and tensor.numel() == 1 and not tracer.knows(tensor)
        if is_unknown and (demand := demand_of(sys._getframe(1))):
            tracer.require(tensor, Assertion.here(demand.kind, demand.message), demand.truth)
            return demand.truth
        return Tensor.__bool__(tensor)

    @at_full_speed
    def as_list(tensor: Tensor) -> Any:
        return tracer.read(Tensor.tolist, tensor)

    def as_array(tensor: Tensor, **_: Any) -> Any:
        return np.array(as_list(tensor), str(tensor.dtype).removeprefix("torch."))

    seeds: list[int] = []
    hooks = torch.nn.modules.module
    with contextlib.ExitStack() as scope:
        scope.enter_context(without_torchs_hooks())
        scope.enter_context(hooks.register_module_forward_pre_hook(enter))
        scope.enter_context(hooks.register_module_forward_hook(leave, always_call=True))
        # Libraries look at these flags to stay away from shortcuts that read tensors' values.
        scope.enter_context(mock.patch.object(torch.compiler, "_is_compiling_flag", True))
        scope.enter_context(mock.patch.object(torch.compiler, "_is_exporting_flag", True))
        scope.enter_context(mock.patch.object(torch.backends.mha, "_is_fastpath_enabled", False))
        scope.enter_context(mock.patch.object(nn.RNNBase, "_update_flat_weights", _list_weights))
        scope.enter_context(mock.patch.object(nn.RNNBase, "flatten_parameters", lambda self: None))
        scope.enter_context(mock.patch.object(np.random, "default_rng", _only_with_a_seed))
        scope.enter_context(mock.patch.object(torch, "_check_tensor_all_with", check))
        for name in ("tensor", "as_tensor"):
            scope.enter_context(mock.patch.object(torch, name, _stacking(getattr(torch, name))))
        scope.enter_context(mock.patch.object(FakeTensor, "__bool__", truth))
        scope.enter_context(mock.patch.object(FakeTensor, "tolist", as_list))
        scope.enter_context(mock.patch.object(FakeTensor, "numpy", as_array))
        # It works out symbolic strides in Python, before it reaches the tracer.
        contiguous = at_full_speed(Tensor.contiguous)
        scope.enter_context(mock.patch.object(FakeTensor, "contiguous", contiguous))
        cond = cond_for(tracer)
        for namespace in _namespaces(call):
            if namespace.get("cond") is torch.cond:
                scope.callback(namespace.update, cond=torch.cond)
                namespace["cond"] = cond
            namespace["len"] = _symbolic_len
            scope.callback(namespace.pop, "len")
        scope.enter_context(mock.patch.object(torch, "cond", cond))
        if call.live:
            scope.enter_context(lifting_functions())
        scope.enter_context(torch.set_grad_enabled(tracer.trains))
        scope.enter_context(showing_history())
        if tracer.gpu:
            scope.enter_context(tracer.gpu.shown())
        # Autocast would keep the cast of any traced tensor, since each looks like a weight to it.
        scope.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        scope.enter_context(mock.patch.object(torch, "set_autocast_cache_enabled", lambda _: None))
        scope.enter_context(call.precision.autocast(call.device_type))
        scope.enter_context(in_our_order())
        for key in _AUTOGRAD:
            scope.enter_context(torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)))
        scope.enter_context(watching_autograd(tracer))
        scope.enter_context(mock.patch.object(torch, "manual_seed", seed))
        scope.enter_context(mock.patch.object(torch.random, "manual_seed", seed))
        scope.enter_context(tracer)
        yield
    if seeds and any(node.random for node in tracer.nodes):
        raise CaptureError(
            "it calls torch.manual_seed, which would not decide a step's random numbers. "
            "Seed outside the model, or put noise that must repeat in the batch."
        )


def _stacking(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """torch reads a list of single numbers from their memory, which traced tensors lack."""

    def stacked(item: Any) -> Tensor:
        if isinstance(item, list | tuple):
            return torch.stack([stacked(part) for part in item])
        return (item.detach() if isinstance(item, Tensor) else make(item)).reshape(())

    def call(data: Any, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(data, list | tuple) and any(map(is_traced, leaves(data))):
            return stacked(data).to(kwargs.get("dtype", (*args, None)[0]))
        return make(data, *args, **kwargs)

    return call


def _only_with_a_seed(seed: Any = None) -> np.random.Generator:
    if seed is None:
        raise CaptureError(FROZEN_RANDOM)
    return default_rng(seed)


def _symbolic_len(sized: Any) -> Any:
    """Python's own `len` returns an int, which would tie the graph to one batch size."""
    return sized.shape[0] if isinstance(sized, Tensor) and sized.ndim else len(sized)


def _namespaces(call: Call) -> list[dict[str, Any]]:
    """The globals of the files that define the model and its loss."""
    names = {type(module).__module__ for module in call.model.modules()}
    found = [vars(sys.modules[n]) for n in names if n in sys.modules and not n.startswith("torch.")]
    found.append(getattr(call.function, "__globals__", {}))
    return list({id(space): space for space in found if "len" not in space}.values())


def _list_weights(layer: nn.RNNBase) -> None:
    layer._flat_weights = [getattr(layer, name) for name in layer._flat_weights_names]


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Fake tensors log a traceback for each error that they raise."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    with mock.patch.object(logger, "disabled", True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*(requires_grad=True|were inputs|are None).*")
        yield
