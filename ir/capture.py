"""Captures an unmodified model and its loss as a Graph, without allocating a weight."""

import contextlib
import operator
import warnings
from dataclasses import replace
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.utils import _pytree as pytree

from autopar.ir import hf
from autopar.ir.autograd_hooks import check_no_hooks
from autopar.ir.blocks import group_into_blocks
from autopar.ir.errors import AutoparError, CaptureError
from autopar.ir.graph import Graph, Node, Value, ancestors
from autopar.ir.hf_experts import experts_as_one_op
from autopar.ir.hf_flash import flash_as_torch_attention
from autopar.ir.normalise import normalise
from autopar.ir.precision import Precision
from autopar.ir.python_state import FROZEN_RANDOM, global_random_state
from autopar.ir.rules.base import aten
from autopar.ir.selection import UNKNOWN_SIZE, keep_every_row
from autopar.ir.signature import (
    CONTENT,
    Dims,
    Signature,
    SizePrinter,
    classes_in,
    flatten_batch,
    history_of,
    new_symbol,
    snapshot,
    symbol_names,
)
from autopar.ir.trace_scope import (
    Call,
    CarriedTensor,
    Function,
    Kept,
    Specs,
    quiet,
    stand_ins,
    tracing,
)
from autopar.ir.tracer import Tracer
from autopar.ir.unread import LeafWasRead, Unread
from autopar.ir.user_code import user_line
from autopar.ir.watcher import Watcher

__all__ = ["Function", "Specs", "capture", "parameter_specs"]

MAX_NODES = 500_000


def parameter_specs(model: nn.Module) -> Specs:
    return {name: (tuple(p.shape), p.dtype) for name, p in model.named_parameters()}


def capture(
    model: nn.Module,
    function: Function,
    batch: Any,
    precision: Precision = Precision(),  # noqa: B008
    *,
    device_type: str = "cpu",
    mode: str = "train",
    specs: Specs | None = None,
    varying: Dims = frozenset(),
) -> Graph:
    """Trace `function(model, batch)`. Its first result is the loss, unless `mode` is predict.

    The graph is the one that a device of `device_type` runs, whether or not one is at hand.
    `specs` gives the parameters' whole shapes, where the model holds only pieces of them.
    """
    check_no_hooks(model)
    specs = specs or parameter_specs(model)
    call = Call(model, function, batch, precision, device_type, mode, specs, {})
    leaves = flatten_batch(batch)[0]
    names = symbol_names(leaves, varying)
    changing = [at for at, dim in varying if dim == CONTENT and at < len(leaves)]
    unread = {
        at: Unread(type(leaves[at]))
        for at in changing
        if not isinstance(leaves[at], Tensor | bool | Enum | None)  # `is` could tell these apart.
    }
    while unread:
        try:
            return _settled(replace(call, unread=unread), names)
        except LeafWasRead as read:
            unread = {at: leaf for at, leaf in unread.items() if leaf is not read.args[0]}
        except Exception:  # Compiled code rejects a stand-in by its type.
            break
    rows_only = {dim: name for dim, name in names.items() if name == "b"}
    attempts = [names, *([rows_only] if rows_only != names else []), *([{}] if rows_only else [])]
    for symbols in attempts:
        try:
            return _settled(call, symbols)
        except (CaptureError, GuardOnDataDependentSymNode) as error:
            reason = error if isinstance(error, CaptureError) else UNKNOWN_SIZE
            message = f"cannot capture the model: {reason}\n{user_line(error)}"
            raise CaptureError(message.rstrip()) from None
        except AutoparError:
            raise
        except Exception as error:  # Some code fails only on symbolic sizes: try with fewer.
            failure = error
    cause = str(failure).strip().partition("\n")[0]
    if device_type == "cuda" and not torch.cuda.is_available():
        with contextlib.suppress(CaptureError):
            graph = capture(
                model, function, batch, precision, mode=mode, specs=specs, varying=varying
            )
            warnings.warn(
                f"the model's code for GPUs needs one ({cause}), so it was captured as on a CPU. "
                f"Tune on a machine with a GPU for a true prediction.\n{user_line(failure)}",
                stacklevel=2,
            )
            return graph
    raise CaptureError(
        f"cannot capture the model: {type(failure).__name__}: {cause}\n{user_line(failure)}\n"
        "Check that the loss runs on this batch in plain PyTorch, without reading tensors' values."
    ) from None


def _settled(call: Call, symbols: dict[tuple[int, int], str]) -> Graph:
    """A first call may fill caches on the model. One that changes Python state again counts."""
    first: tuple[str, dict[Any, list[str]]] | None = None
    for _ in range(2):
        random_before = global_random_state()
        with Watcher() as watcher:
            graph, kept = _trace(call, symbols, watcher)
        changed = watcher.changes() + watcher.unguarded
        _check_kept(call, symbols, kept)
        if global_random_state() != random_before:
            raise CaptureError(FROZEN_RANDOM)
        if not changed:
            if first and first[1] != _writes(graph):
                raise CaptureError(
                    f"its first pass sets {first[0]}, and writes its buffers otherwise than later "
                    "passes do. Run it once in plain PyTorch first, or keep that flag in a buffer "
                    "and use torch.where."
                )
            graph.signature.python_state = watcher.guards()
            return graph
        first = changed[0], _writes(graph)
    if watcher.unguarded:
        raise CaptureError(watcher.unguarded[0])
    raise CaptureError(
        f"each forward pass changes {changed[0]}, which a graph would freeze. "
        "Keep it in a buffer (register_buffer), or pass it in the batch."
    )


def _objects_in_batch(call: Call) -> list[Any]:
    """And the classes of its containers. The signature compares copies of lists and arrays."""
    leaves, spec = flatten_batch(call.batch)
    read = (leaf for at, leaf in enumerate(leaves) if at not in call.unread)
    return [x for x in read if not isinstance(x, Tensor) and snapshot(x) is x] + classes_in(spec)


def _check_kept(call: Call, symbols: dict[tuple[int, int], str], kept: list[Kept]) -> None:
    """Tracing with what a pass left in place shows what the next step would do with it."""
    if varying := [one for one in kept if not one.is_constant]:
        _trace(replace(call, kept=varying), symbols)
    if constants := [one for one in kept if one.is_constant]:
        try:
            _trace(replace(call, kept=constants), symbols)
        except CarriedTensor:
            raise
        except Exception:  # Python may read a cache's values, which its stand-in lacks.
            return


def _writes(graph: Graph) -> dict[Any, list[str]]:
    """For each tensor that a step changes, the ops that lead to its new content."""
    return {
        target.name if target.tensor is None else id(target.tensor): [
            value.node.op_name for value in ancestors(content) if value.node
        ]
        for target, content in graph.updates.items()
    }


def _trace(
    call: Call, symbols: dict[tuple[int, int], str], watcher: Watcher | None = None
) -> tuple[Graph, list[Kept]]:
    shape_env = ShapeEnv(duck_shape=False)
    fake_mode = FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True)
    fake_mode.cache_enabled = False  # The tracer remembers results itself, at half the cost.
    tracer = Tracer(fake_mode, call.device_type, call.mode == "train")
    leaves, spec = flatten_batch(call.batch)
    example = {name: leaves[at].shape[dim] for (at, dim), name in symbols.items()}
    sizes = {name: new_symbol(shape_env, name, size) for name, size in example.items()}
    printer = SizePrinter(shape_env, {size.node.expr: name for name, size in sizes.items()})
    with (
        quiet(),
        hf.prepare(call.model),
        experts_as_one_op(call.model),
        flash_as_torch_attention(),
        fake_mode,
    ):
        run: Any = watcher.run if watcher else operator.call
        if watcher:
            watcher.watch(call.model, call.function, _objects_in_batch(call))
        fakes: list[Any] = [call.unread.get(at, leaf) for at, leaf in enumerate(leaves)]
        inputs = {}
        for at, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                shape = [sizes.get(symbols.get((at, d), ""), n) for d, n in enumerate(leaf.shape)]
                fakes[at] = tracer.add_source(shape, leaf.dtype, "input", str(at), False)
                fakes[at].requires_grad = leaf.requires_grad
                fakes[at].tracked.has_history = not leaf.is_leaf
                inputs[at] = fakes[at].tracked.value
        with stand_ins(call, tracer) as (parameters, kept), tracing(call, tracer):
            result = run(call.function, call.model, pytree.tree_unflatten(fakes, spec))
            output_leaves, output_spec = flatten_batch(result)
            output_leaves = [
                _result(tracer, leaf) if isinstance(leaf, Tensor) else leaf
                for leaf in output_leaves
            ]
    if returned := [leaf for leaf in output_leaves if type(leaf) is Unread]:
        raise LeafWasRead(returned[0])
    outputs = [leaf for leaf in output_leaves if isinstance(leaf, Value)]
    updates = tracer.updates()
    for value in [*inputs.values(), *(v for node in tracer.nodes for v in node.outputs)]:
        value.shape = tuple(map(printer, value.shape))
    _check_results(call, output_leaves, updates, len(tracer.nodes))
    nodes = [node.rebuilt(printer) for node in tracer.nodes]
    if selections := [(printer(one.count), one) for one in tracer.selections.by_mask.values()]:
        nodes = keep_every_row(nodes, [*map(printer, output_leaves), *updates.values()], selections)
    nodes, replaced = normalise(nodes, [*outputs, *updates.values()], call.mode == "train")
    outputs = [replaced.get(value, value) for value in outputs]
    used = {value for node in nodes for value in node.inputs}
    for parameter in parameters.values():
        parameter.requires_grad &= parameter in used
    updates = {target: replaced.get(value, value) for target, value in updates.items()}
    if call.mode != "predict" and outputs[0] in updates.values():
        nodes.append(_copy_of_loss(outputs[0]))
        updates = {t: nodes[-1].outputs[0] if v is outputs[0] else v for t, v in updates.items()}
    signature = Signature(
        spec,
        {at: (value.shape, value.dtype) for at, value in inputs.items()},
        {at: snapshot(x) for at, x in enumerate(leaves) if at not in {*inputs, *call.unread}},
        list(dict.fromkeys(printer.source(guard.expr) for guard in shape_env.guards)),
        example,
        {at: tuple(leaves[at].shape) for at in inputs},
        {at: type(leaves[at]) for at in call.unread},
        {at: history_of(leaves[at]) for at in inputs},
    )
    graph = Graph(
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
    return graph, kept


def _result(tracer: Tracer, tensor: Tensor) -> Value:
    """A result must come from an op, even if the model returns a weight as it is."""
    return tracer.value_of(tensor * 1 if tracer.value_of(tensor).kind == "parameter" else tensor)


def _copy_of_loss(loss: Value) -> Node:
    """The loss stays a share on each rank, so a buffer that keeps it needs a value of its own."""
    copy = replace(loss, kind="result", name=f"{loss.name}'", requires_grad=False, tensor=None)
    return Node(aten.mul.Tensor, (loss, 1), {}, (copy,))


def _check_results(call: Call, results: list[Any], updates: dict[Value, Value], size: int) -> None:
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
