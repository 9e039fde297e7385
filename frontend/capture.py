"""Captures an unmodified model and its loss as a Graph, without allocating a weight."""

import contextlib
import operator
import warnings
from collections.abc import Collection
from dataclasses import replace
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn

from autopar.errors import AutoparError, CaptureError
from autopar.frontend.guards.graph_difference import first_difference
from autopar.frontend.guards.known_values import UNKNOWN_SIZE, Sources, is_known, mask_inputs
from autopar.frontend.guards.live_numbers import LiveInputs, LiveNumbers, Spot, as_symbol
from autopar.frontend.guards.python_state import FROZEN_RANDOM, global_random_state
from autopar.frontend.guards.signature import (
    CONTENT,
    LeafDims,
    Signature,
    SizePrinter,
    history_of,
    new_symbol,
    snapshot,
    symbol_names,
)
from autopar.frontend.guards.unread import LeafWasRead, Unread
from autopar.frontend.guards.watcher import Watcher
from autopar.frontend.hf.experts import experts_as_one_op
from autopar.frontend.hf.flash import flash_as_torch_attention
from autopar.frontend.hf.fused_head import fused_head_as_torch_ops
from autopar.frontend.hf.prepare import prepare
from autopar.frontend.tidy.blocks import group_into_blocks, layer_paths
from autopar.frontend.tidy.fp8 import is_fp8, with_fp8_products
from autopar.frontend.tidy.normalise import normalise
from autopar.frontend.trace.functions import check_no_hooks
from autopar.frontend.trace.layers.repeats import Repeats
from autopar.frontend.trace.model_state import (
    CarriedTensor,
    Function,
    Invocation,
    Kept,
    Specs,
    fields_of,
    left_on_modules,
    stand_ins,
)
from autopar.frontend.trace.patch_check import check_patches
from autopar.frontend.trace.patches import quiet, tracing
from autopar.frontend.trace.results import flatten_result
from autopar.frontend.trace.selection import keep_every_row
from autopar.frontend.trace.tracer import Tracer
from autopar.frontend.user_code import user_line
from autopar.ir.batch import classes_in, flatten_batch
from autopar.ir.graph import MODES, Graph, Node, Value
from autopar.ir.ops.base import aten
from autopar.ir.plan.precision import Precision
from autopar.torch_internals import FakeTensorMode, GuardOnDataDependentSymNode, ShapeEnv, pytree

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
    varying: LeafDims = frozenset(),
    partial: Collection[int] = (),
    seed: int | None = None,
    live: Collection[Spot | int] = (),
    repeats: Repeats | None = None,
) -> Graph[Signature]:
    """Trace `function(model, batch)`. Its first result is the loss, if `mode` has one.

    The graph is the one that a device of `device_type` runs, whether or not one is at hand.
    `specs` gives the parameters' whole shapes, where the model holds only pieces of them.
    `partial` and `seed` are as in `Sources`. `live` are numbers to take as inputs: places in
    Python's objects, or positions among the batch's leaves. `repeats` may leave layers out.
    A mode that hands out results also gives the modules' new fields, and the leaves written to.
    """
    check_patches(capture)
    check_no_hooks(model)
    specs, leaves = specs or parameter_specs(model), flatten_batch(batch)[0]
    sources = Sources(leaves, dict(model.named_buffers()).get, partial, seed)
    in_batch = {at: leaves[at] for at in live if isinstance(at, int)}
    numbers = LiveNumbers([s for s in live if isinstance(s, Spot)], in_batch) if live else None
    given = numbers.leaves if numbers else {}
    call = Invocation(
        model, function, batch, precision, device_type, mode, specs, sources, numbers, given
    )
    call = replace(call, repeats=repeats)
    with numbers.in_place() if numbers else contextlib.nullcontext():
        try:
            graph = _capture(call, varying)
        except _MasksNeedCounting:
            graph = _capture(replace(call, counts_masks=True), varying)
    if precision.fp8 and graph.trains and not any(map(is_fp8, graph.nodes())):
        warnings.warn(
            "amp.dtype=fp8 changes nothing in this model, which runs in bf16: none of its layers "
            "multiplies by a weight whose widths are both multiples of 16.",
            stacklevel=2,
        )
    return graph


class _MasksNeedCounting(BaseException):
    """A trace failed that kept every row for a mask, though the batch tells which are chosen."""


def _capture(call: Invocation, varying: LeafDims) -> Graph[Signature]:
    leaves = list(call.sources.leaves)
    names = symbol_names(leaves, varying)
    changing = {at for at, dim in varying if dim == CONTENT and at < len(leaves)} - {*call.unread}
    unread = {
        at: Unread(type(leaves[at]))
        for at in changing
        if not isinstance(leaves[at], Tensor | bool | Enum | None)  # `is` could tell these apart.
    }
    while unread:
        try:
            return _settled(replace(call, unread={**call.unread, **unread}), names)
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
    if call.device_type == "cuda" and not torch.cuda.is_available():
        with contextlib.suppress(CaptureError):
            graph = _capture(replace(call, device_type="cpu"), varying)
            warnings.warn(
                f"the model's code for GPUs needs one ({cause}), so it was captured as on a CPU. "
                f"Tune on a machine with a GPU for a true prediction.\n{user_line(failure)}",
                stacklevel=2,
            )
            return graph
    raise CaptureError(
        f"cannot capture the model: {type(failure).__name__}: {cause}\n{user_line(failure)}\n"
        "Check that the loss runs on this batch in plain PyTorch."
        + " If the model does not take the whole batch, define compute_loss(model, batch)."
        * (isinstance(failure, TypeError) and ".forward()" in cause)
    ) from None


def _settled(call: Invocation, symbols: dict[tuple[int, int], str]) -> Graph[Signature]:
    """A first call may fill caches on the model. One that changes Python state again counts."""
    first: tuple[str, Graph] | None = None
    for _ in range(2):
        random_before = global_random_state()
        with Watcher() as watcher:
            graph, kept = _trace(call, symbols, watcher)
        changed = watcher.changes() + watcher.unguarded
        _check_kept(call, symbols, kept)
        if global_random_state() != random_before:
            raise CaptureError(FROZEN_RANDOM)
        if not changed:
            if first and first_difference(first[1], graph):
                raise CaptureError(
                    f"its first pass sets {first[0]}, and computes something else than later "
                    "passes do. Run it once in plain PyTorch first, or keep that flag in a buffer "
                    "and use torch.where."
                )
            graph.signature.python_state = watcher.guards()
            return graph
        if call.live:  # It may have kept a stand-in.
            break
        first = changed[0], graph
    if watcher.unguarded:
        raise CaptureError(watcher.unguarded[0])
    raise CaptureError(
        f"each forward pass changes {changed[0]}, which a graph would freeze. "
        "Keep it in a buffer (register_buffer), or pass it in the batch."
    )


def _objects_in_batch(call: Invocation) -> list[Any]:
    """And the classes of its containers. The signature compares copies of lists and arrays."""
    leaves, spec = flatten_batch(call.batch)
    read = (leaf for at, leaf in enumerate(leaves) if at not in call.unread)
    return [x for x in read if not isinstance(x, Tensor) and snapshot(x) is x] + classes_in(spec)


def _check_kept(call: Invocation, symbols: dict[tuple[int, int], str], kept: list[Kept]) -> None:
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


def _trace(
    call: Invocation, symbols: dict[tuple[int, int], str], watcher: Watcher | None = None
) -> tuple[Graph, list[Kept]]:
    shape_env = ShapeEnv(duck_shape=False)
    fake_mode = FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True)
    fake_mode.cache_enabled = False  # The tracer remembers results itself, at half the cost.
    tracer = Tracer(fake_mode, call.device_type, MODES[call.mode].trains, call.sources)
    tracer.counts_masks = call.counts_masks
    try:
        return _trace_with(tracer, call, symbols, watcher)
    except Exception:
        masks = (selection.mask for selection in tracer.selections.by_mask.values())
        if not call.counts_masks and any(map(is_known, masks)):
            raise _MasksNeedCounting from None
        raise
    finally:
        for method in vars(ShapeEnv).values():  # Their caches would keep each trace's sizes.
            getattr(method, "cache_clear", bool)()


def _trace_with(
    tracer: Tracer, call: Invocation, symbols: dict[tuple[int, int], str], watcher: Watcher | None
) -> tuple[Graph, list[Kept]]:
    fake_mode: Any = tracer.fake_mode
    shape_env = fake_mode.shape_env
    if call.live:
        call.live.begin(shape_env)
    leaves, spec = flatten_batch(call.batch)
    example = {name: leaves[at].shape[dim] for (at, dim), name in symbols.items()}
    sizes = {name: new_symbol(shape_env, name, size) for name, size in example.items()}
    printer = SizePrinter(shape_env, {size.node.expr: name for name, size in sizes.items()})
    with (
        quiet(),
        prepare(call.model),
        experts_as_one_op(call.model),
        flash_as_torch_attention(),
        fused_head_as_torch_ops(),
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
            with (
                call.repeats.skipping(
                    call.model, layer_paths(call.model, call.specs), tracer, watcher
                )
                if call.repeats and watcher
                else contextlib.nullcontext()
            ):
                fields = fields_of(call.model) if MODES[call.mode].hands_out else None
                result = run(call.function, call.model, pytree.tree_unflatten(fakes, spec))
            if fields is not None:
                written = {
                    at: fakes[at] for at, v in inputs.items() if tracer.value_of(fakes[at]) is not v
                }
                result = result, left_on_modules(call.model, fields, tracer), written
            output_leaves, output_spec = flatten_result(result)
            output_leaves = [
                _result(tracer, leaf) if isinstance(leaf, Tensor) else as_symbol(leaf)
                for leaf in output_leaves
            ]
    if watcher:
        watcher.replace_fields(tracer.untraced)
    if call.live:
        printer.name_numbers(call.live.symbols)
        example |= {name: number.node.hint for name, number in call.live.symbols.items()}
    if returned := [leaf for leaf in output_leaves if type(leaf) is Unread]:
        raise LeafWasRead(returned[0])
    outputs = [leaf for leaf in [*output_leaves, *tracer.assertions] if isinstance(leaf, Value)]
    updates, guards = tracer.updates(), tracer.known.guards(printer)
    for value in [*inputs.values(), *(v for node in tracer.nodes for v in node.outputs)]:
        value.shape = tuple(map(printer, value.shape))
    _check_results(call, output_leaves, updates, len(tracer.nodes))
    nodes = [node.rebuilt(printer) for node in tracer.nodes]
    if selections := [(printer(one.count), one) for one in tracer.selections.by_mask.values()]:
        results = [*map(printer, output_leaves), *tracer.assertions, *updates.values()]
        nodes = keep_every_row(nodes, results, selections)
    mode = MODES[call.mode]
    seeded = mode.trains * (len(outputs) if mode.hands_out else 1)
    nodes, replaced = normalise(nodes, [*outputs, *updates.values()], seeded)
    if call.precision.fp8:
        nodes = with_fp8_products(nodes)
    if call.live:
        call.live.inputs.check_uses(nodes)
    outputs = [replaced.get(value, value) for value in outputs]
    used = {value for node in nodes for value in node.inputs}
    if any(value in used or value in outputs for n in tracer.known.drawn for value in n.outputs):
        raise CaptureError(
            "Python reads a random number that a tensor uses too. Draw one for each, or use "
            "torch.where."
        )
    for parameter in parameters.values():
        parameter.requires_grad &= parameter in used
    updates = {target: replaced.get(value, value) for target, value in updates.items()}
    if mode.has_loss and outputs[0] in updates.values():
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
        guards,
        call.live.inputs if call.live else LiveInputs(),
        mask_inputs=mask_inputs(nodes, call.sources),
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
        {replaced.get(count, count): said for count, said in tracer.assertions.items()},
    )
    return graph, kept


def _result(tracer: Tracer, tensor: Tensor) -> Value:
    """A result must come from an op, even if the model returns a weight as it is."""
    return tracer.value_of(tensor * 1 if tracer.value_of(tensor).kind == "parameter" else tensor)


def _copy_of_loss(loss: Value) -> Node:
    """The loss stays a share on each rank, so a buffer that keeps it needs a value of its own."""
    copy = replace(loss, kind="result", name=f"{loss.name}'", requires_grad=False, tensor=None)
    return Node(aten.mul.Tensor, (loss, 1), {}, (copy,))


def _check_results(
    call: Invocation, results: list[Any], updates: dict[Value, Value], size: int
) -> None:
    if size > MAX_NODES:
        raise CaptureError(f"it runs {size:,} ops, and the limit is {MAX_NODES:,}.")
    for target in updates:
        if target.kind == "parameter":
            raise CaptureError(f"its forward pass changes {target.name}. Make it a buffer.")
    if not MODES[call.mode].has_loss:
        return
    loss = results[0] if results else None
    if not isinstance(loss, Value) or any(n != 1 for n in loss.shape):
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Value) else repr(loss)
        raise CaptureError(
            f"the loss is {found}. compute_loss must return one number, as a tensor."
        )
    if MODES[call.mode].trains and not loss.requires_grad:
        raise CaptureError("the loss depends on no trainable parameter. Unfreeze some.")
