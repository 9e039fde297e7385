"""Captures an unmodified model and its loss as a Graph, without allocating a weight."""

import contextlib
import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _pytree as pytree

from autopar.ir import hf
from autopar.ir.autograd_hooks import check_no_hooks, watching_autograd
from autopar.ir.blocks import group_into_blocks, layer_paths
from autopar.ir.errors import AutoparError, CaptureError
from autopar.ir.graph import Graph, Value
from autopar.ir.hf_experts import experts_as_one_op
from autopar.ir.normalise import normalise
from autopar.ir.precision import Precision
from autopar.ir.python_state import PythonState, global_random_state
from autopar.ir.signature import Dims, Signature, SizePrinter, flatten_batch, symbol_names
from autopar.ir.tracer import Tracer
from autopar.ir.user_code import user_line

Function = Callable[[nn.Module, Any], Any]
Specs = Mapping[str, tuple[tuple[int, ...], torch.dtype]]
MAX_NODES = 500_000
_Key = torch._C.DispatchKey
_AUTOGRAD = (_Key.AutogradFunctionality, _Key.AutogradOther, _Key.ADInplaceOrView)


def parameter_specs(model: nn.Module) -> Specs:
    return {name: (tuple(p.shape), p.dtype) for name, p in model.named_parameters()}


def capture(
    model: nn.Module,
    function: Function,
    batch: Any,
    precision: Precision = Precision(),  # noqa: B008
    *,
    mode: str = "train",
    specs: Specs | None = None,
    varying: Dims = frozenset(),
) -> Graph:
    """Trace `function(model, batch)`. Its first result is the loss, unless `mode` is predict.

    `specs` gives the parameters' whole shapes, where the model holds only pieces of them.
    """
    check_no_hooks(model)
    call = _Call(model, function, batch, precision, mode, specs or parameter_specs(model))
    names = symbol_names(flatten_batch(batch)[0], varying)
    rows_only = {dim: name for dim, name in names.items() if name == "b"}
    attempts = [names, *([rows_only] if rows_only != names else []), *([{}] if rows_only else [])]
    for symbols in attempts:
        try:
            return _settled(call, symbols)
        except AutoparError as error:
            if isinstance(error, CaptureError):
                raise CaptureError(
                    f"cannot capture the model: {error}\n{user_line(error)}"
                ) from None
            raise
        except Exception as error:  # Some code fails only on symbolic sizes: try with fewer.
            failure = error
    cause = str(failure).strip().partition("\n")[0]
    raise CaptureError(
        f"cannot capture the model: {type(failure).__name__}: {cause}\n{user_line(failure)}\n"
        "Check that the loss runs on this batch in plain PyTorch, without reading tensors' values."
    ) from None


@dataclass(frozen=True)
class _Call:
    model: nn.Module
    function: Function
    batch: Any
    precision: Precision
    mode: str
    specs: Specs


def _settled(call: _Call, symbols: dict[tuple[int, int], str]) -> Graph:
    """A first call may fill caches on the model. One that changes Python state again counts."""
    for _ in range(2):
        before, random_before = PythonState(call.model, call.function), global_random_state()
        graph = _trace(call, symbols)
        if global_random_state() != random_before:
            raise CaptureError(
                "it draws Python or NumPy random numbers, which a graph would freeze. "
                "Draw them with torch, or put them in the batch."
            )
        changed = before.changed()
        if not changed:
            graph.signature.python_state = before
            return graph
    raise CaptureError(
        f"each forward pass changes {changed[0]}, which a graph would freeze. "
        "Keep it in a buffer (register_buffer), or pass it in the batch."
    )


def _trace(call: _Call, symbols: dict[tuple[int, int], str]) -> Graph:
    from torch._dynamo.source import ConstantSource

    shape_env = ShapeEnv(duck_shape=False)
    fake_mode = FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True)
    fake_mode.cache_enabled = False  # The tracer remembers results itself, at half the cost.
    cuda = torch.cuda.is_available()
    device = torch.device("cuda", torch.cuda.current_device()) if cuda else torch.device("cpu")
    tracer = Tracer(fake_mode, device)
    leaves, spec = flatten_batch(call.batch)
    example = {name: leaves[at].shape[dim] for (at, dim), name in symbols.items()}
    sizes = {
        name: shape_env.create_symintnode(
            shape_env.create_symbol(size, ConstantSource(name), DimDynamic.DYNAMIC), hint=size
        )
        for name, size in example.items()
    }
    printer = SizePrinter(shape_env, {size.node.expr: name for name, size in sizes.items()})  # type: ignore[union-attr]
    with _quiet(), hf.prepare(call.model), experts_as_one_op(call.model), fake_mode:
        fakes, inputs = list(leaves), {}
        for at, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                shape = [sizes.get(symbols.get((at, d), ""), n) for d, n in enumerate(leaf.shape)]
                fakes[at] = tracer.add_source(shape, leaf.dtype, "input", str(at), False)
                inputs[at] = fakes[at].tracked.value
        with _stand_ins(call, tracer) as parameters, _tracing(call, tracer):
            result = call.function(call.model, pytree.tree_unflatten(fakes, spec))
            output_leaves, output_spec = flatten_batch(result)
            output_leaves = [
                _result(tracer, leaf) if isinstance(leaf, Tensor) else leaf
                for leaf in output_leaves
            ]
    outputs = [leaf for leaf in output_leaves if isinstance(leaf, Value)]
    updates = {value: now.value for value, now in tracer.state if now.value is not value}
    for value in [*inputs.values(), *(v for node in tracer.nodes for v in node.outputs)]:
        value.shape = tuple(map(printer, value.shape))
    _check_results(call, output_leaves, updates, len(tracer.nodes))
    nodes = [node.rebuilt(printer) for node in tracer.nodes]
    nodes, replaced = normalise(nodes, [*outputs, *updates.values()], call.mode == "train")
    outputs = [replaced.get(value, value) for value in outputs]
    used = {value for node in nodes for value in node.inputs}
    for parameter in parameters.values():
        parameter.requires_grad &= parameter in used
    updates = {target: replaced.get(value, value) for target, value in updates.items()}
    signature = Signature(
        spec,
        {at: (value.shape, value.dtype) for at, value in inputs.items()},
        {at: leaf for at, leaf in enumerate(leaves) if at not in inputs},
        list(dict.fromkeys(printer.source(guard.expr) for guard in shape_env.guards)),
        example,
        {at: tuple(leaves[at].shape) for at in inputs},
    )
    return Graph(
        signature,
        list(inputs.values()),
        parameters,
        group_into_blocks(nodes, [*outputs, *updates.values()]),
        outputs,
        [replaced.get(x, x) if isinstance(x, Value) else printer(x) for x in output_leaves],
        output_spec,
        updates,
        call.mode,
    )


def _result(tracer: Tracer, tensor: Tensor) -> Value:
    """A result must come from an op, even if the model returns a weight as it is."""
    return tracer.value_of(tensor * 1 if tracer.value_of(tensor).kind == "parameter" else tensor)


def _check_results(call: _Call, results: list[Any], updates: dict[Value, Value], size: int) -> None:
    if size > MAX_NODES:
        raise CaptureError(f"it runs {size:,} ops, and the limit is {MAX_NODES:,}.")
    for target in updates:
        if target.kind == "parameter":
            raise CaptureError(f"its forward pass changes {target.name}. Make it a buffer.")
    if call.mode == "predict":
        return
    loss = results[0] if results else None
    if not isinstance(loss, Value) or any(n != 1 for n in loss.shape):
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Value) else repr(loss)
        raise CaptureError(
            f"the loss is {found}. compute_loss must return one number, as a tensor."
        )
    if call.mode == "train" and not loss.requires_grad:
        raise CaptureError("the loss depends on no trainable parameter. Unfreeze some.")


@contextlib.contextmanager
def _stand_ins(call: _Call, tracer: Tracer) -> Iterator[dict[str, Value]]:
    """Put fakes in the place of the model's tensors. Tied weights share one."""
    parameters = {}
    for name, real in call.model.named_parameters():
        shape, dtype = call.specs[name]
        dtype = call.precision.weight_dtype(dtype)
        fake = tracer.add_source(shape, dtype, "parameter", name, real.requires_grad)
        fake._is_param = True
        tracer.stand_ins[id(real)], parameters[name] = (real, fake), fake.tracked.value
    for name, buffer in call.model.named_buffers():
        fake = tracer.add_source(tuple(buffer.shape), buffer.dtype, "buffer", name, False)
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
        yield parameters
        for (path, module), buffers, fields in zip(modules, saved[1::3], saved[2::3]):
            for key, old in [*buffers.items(), *fields.items()]:
                _note_assignment(tracer, f"{path}.{key}", old, getattr(module, key, None))
    finally:
        for table, before in zip(tables, saved):
            for key, now in list(table.items()):
                if any(hasattr(leaf, "tracked") for leaf in pytree.tree_leaves(now)):
                    if key in before:
                        table[key] = before[key]
                    else:
                        del table[key]


def _note_assignment(tracer: Tracer, name: str, old: Any, new: Any) -> None:
    """`self.total = self.total + x` updates state just as `self.total += x` does."""
    if (
        not isinstance(new, Tensor)
        or not hasattr(new, "tracked")
        or id(old) not in tracer.stand_ins
    ):
        return
    stand_in: Any = tracer.stand_ins[id(old)][1]
    if new is not stand_in:
        if new.shape != stand_in.shape:
            raise CaptureError(f"it gives {name} a new shape. Make it large enough from the start.")
        stand_in.tracked.write(tracer.value_of(new), tracer.emit)


@contextlib.contextmanager
def _tracing(call: _Call, tracer: Tracer) -> Iterator[None]:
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

    hooks = torch.nn.modules.module
    with contextlib.ExitStack() as scope:
        scope.enter_context(hooks.register_module_forward_pre_hook(enter))
        scope.enter_context(hooks.register_module_forward_hook(leave, always_call=True))
        # Libraries look at these flags to stay away from shortcuts that read tensors' values.
        scope.enter_context(mock.patch.object(torch.compiler, "_is_compiling_flag", True))
        scope.enter_context(mock.patch.object(torch.compiler, "_is_exporting_flag", True))
        scope.enter_context(mock.patch.object(torch.backends.mha, "_is_fastpath_enabled", False))
        scope.enter_context(mock.patch.object(nn.RNNBase, "_update_flat_weights", _list_weights))
        scope.enter_context(mock.patch.object(nn.RNNBase, "flatten_parameters", lambda self: None))
        scope.enter_context(torch.enable_grad())
        scope.enter_context(call.precision.autocast(tracer.device.type))
        for key in _AUTOGRAD:
            scope.enter_context(torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)))
        scope.enter_context(watching_autograd(tracer))
        scope.enter_context(tracer)
        yield


def _list_weights(layer: nn.RNNBase) -> None:
    layer._flat_weights = [getattr(layer, name) for name in layer._flat_weights_names]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Fake tensors log a traceback for each error that they raise."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    with mock.patch.object(logger, "disabled", True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*(requires_grad=True|were inputs|are None).*")
        yield
