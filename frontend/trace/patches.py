"""What is changed in torch while a forward pass is traced, and put back."""

import contextlib
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NoReturn
from unittest import mock

import numpy as np
import torch
from numpy.random import default_rng
from torch import Tensor, nn

from autopar.errors import CaptureError
from autopar.frontend.guards.live_numbers import lifting_functions
from autopar.frontend.guards.python_state import FROZEN_RANDOM
from autopar.frontend.guards.watcher import at_full_speed, without_torchs_hooks
from autopar.frontend.tidy.blocks import layer_paths
from autopar.frontend.trace.assertions import assertion_here
from autopar.frontend.trace.branches import cond_for
from autopar.frontend.trace.functions import watching_autograd
from autopar.frontend.trace.model_state import (
    Invocation,
)
from autopar.frontend.trace.raising_branches import demand_of
from autopar.frontend.trace.tracer import Tracer
from autopar.ir.graph import leaves
from autopar.ir.ops.attention_kernels import in_our_order
from autopar.ir.ops.base import is_capturing, is_traced
from autopar.torch_internals import DispatchKey, FakeTensor, quiet_fake_tensors, without_key

_AUTOGRAD = (
    DispatchKey.AutogradFunctionality,
    DispatchKey.AutogradOther,
    DispatchKey.ADInplaceOrView,
)


@contextlib.contextmanager
def tracing(call: Invocation, tracer: Tracer) -> Iterator[None]:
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
            tracer.require(condition, assertion_here(kind, message and str(message())))

    def truth(tensor: Tensor) -> bool:
        is_unknown = tracer.touched is None and tensor.numel() == 1 and not tracer.knows(tensor)
        if is_unknown and (demand := demand_of(sys._getframe(1))):
            tracer.require(tensor, assertion_here(demand.kind, demand.message), demand.truth)
            return demand.truth
        return Tensor.__bool__(tensor)

    @at_full_speed
    def as_list(tensor: Tensor) -> Any:
        return tracer.read(Tensor.tolist, tensor)

    def as_array(tensor: Tensor, **_: Any) -> Any:
        return np.array(as_list(tensor), str(tensor.dtype).removeprefix("torch."))

    seeds: list[int] = []
    hooks = torch.nn.modules.module
    cond = cond_for(tracer)
    replaced: list[tuple[Any, str, Any]] = [
        # Libraries look at these flags to stay away from shortcuts that read tensors' values.
        (torch.compiler, "_is_compiling_flag", True),
        (torch.compiler, "_is_exporting_flag", True),
        (torch.backends.mha, "_is_fastpath_enabled", False),
        (nn.RNNBase, "_update_flat_weights", _list_weights),
        (nn.RNNBase, "flatten_parameters", lambda self: None),
        (np.random, "default_rng", _only_with_a_seed),
        (torch, "_check_tensor_all_with", check),
        (torch, "cond", cond),
        *((torch, name, _stacking(getattr(torch, name))) for name in ("tensor", "as_tensor")),
        *((owner, "manual_seed", seed) for owner in (torch, torch.random)),
        (FakeTensor, "__bool__", truth),
        (FakeTensor, "tolist", as_list),
        (FakeTensor, "numpy", as_array),
        # It works out symbolic strides in Python, before it reaches the tracer.
        (FakeTensor, "contiguous", at_full_speed(Tensor.contiguous)),
        *((FakeTensor, name, _if_computed(name, answer)) for name, answer in _HISTORY.items()),
    ]
    with contextlib.ExitStack() as scope:
        scope.enter_context(without_torchs_hooks())
        scope.enter_context(hooks.register_module_forward_pre_hook(enter))
        scope.enter_context(hooks.register_module_forward_hook(leave, always_call=True))
        for namespace in _namespaces(call):
            if namespace.get("cond") is torch.cond:
                scope.callback(namespace.update, cond=torch.cond)
                namespace["cond"] = cond
            namespace["len"] = _symbolic_len
            scope.callback(namespace.pop, "len")
        for patch in replaced:
            scope.enter_context(mock.patch.object(*patch))
        if call.live:
            scope.enter_context(lifting_functions())
        scope.enter_context(torch.set_grad_enabled(tracer.trains))
        if tracer.gpu:
            scope.enter_context(tracer.gpu.shown())
        # Autocast would keep the cast of any traced tensor, since each looks like a weight to it.
        scope.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        scope.enter_context(mock.patch.object(torch, "set_autocast_cache_enabled", lambda _: None))
        scope.enter_context(call.precision.autocast(call.device_type))
        scope.enter_context(in_our_order())
        for key in _AUTOGRAD:
            scope.enter_context(without_key(key))
        scope.enter_context(watching_autograd(tracer))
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


def _namespaces(call: Invocation) -> list[dict[str, Any]]:
    """The globals of the files that define the model and its loss."""
    names = {type(module).__module__ for module in call.model.modules()}
    found = [vars(sys.modules[n]) for n in names if n in sys.modules and not n.startswith("torch.")]
    found.append(getattr(call.function, "__globals__", {}))
    return list({id(space): space for space in found if "len" not in space}.values())


def _list_weights(layer: nn.RNNBase) -> None:
    layer._flat_weights = [getattr(layer, name) for name in layer._flat_weights_names]


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    with quiet_fake_tensors(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*(requires_grad=True|were inputs|are None).*")
        yield


class _GradFn:
    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise CaptureError(
            f"it uses grad_fn.{name}, and capture builds no autograd graph. Ask only whether "
            "grad_fn is None, or write a torch.autograd.Function."
        )


# As autograd would have set them, for a tensor that the pass has computed.
_HISTORY = {"grad_fn": _GradFn(), "is_leaf": False, "requires_grad": True}


def _if_computed(name: str, answer: Any) -> property:
    """torch's own shape inference, which runs below the tracer, still gets the truth."""
    truth = getattr(FakeTensor, name)
    set_truth: Callable[[Any, Any], None] = truth.__set__

    def read(tensor: Any) -> Any:
        computed = is_traced(tensor) and tensor.tracked.has_history and is_capturing()
        return answer if computed else truth.__get__(tensor)

    return property(read, set_truth)
