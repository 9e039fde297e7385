"""Records the ops that a forward pass runs on fake tensors.

Autograd is switched off underneath, so ops arrive whole (`linear`, not its decomposition), with
autocast's casts already explicit. Shape inference is remembered by op and operand shapes, so a
repeated layer costs little more than its Python.
"""

import contextlib
import functools
import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from autopar.errors import CaptureError
from autopar.frontend.guards.known_values import (
    READS_VALUES,
    UNKNOWN_SIZE,
    KnownValues,
    Sized,
    Sources,
    forms_of,
    is_known,
)
from autopar.frontend.guards.unread import LeafWasRead, Unread
from autopar.frontend.guards.watcher import at_full_speed
from autopar.frontend.trace.aliasing import OnCopy, Tracked, out_of_place
from autopar.frontend.trace.assertions import assertion_here, elements_of
from autopar.frontend.trace.cuda_view import CudaView
from autopar.frontend.trace.selection import Selections
from autopar.ir.graph import Assertion, Node, Placeholder, Value, leaves, map_leaves
from autopar.ir.ops.base import REWRITES, Keep, aten
from autopar.ir.ops.copies import strided_copy
from autopar.ir.ops.custom import LibraryOp
from autopar.ir.rules import RULES, is_pointwise
from autopar.ir.sizes import SYMBOLIC
from autopar.torch_internals import (
    DispatchKey,
    FakeTensor,
    FakeTensorMode,
    OpOverload,
    TorchDispatchMode,
    enable_python_dispatcher,
    in_kernel_invocation_manager,
)

_CHECKS = {"_assert_scalar", "_assert_tensor_metadata", "record_stream"}
_READS_STRIDES = {"as_strided_", "set_", "resize_", "resize_as_"}
_SHAPE_ONLY = re.compile("^new_|_like$")
_COMPOSITE = DispatchKey.CompositeImplicitAutograd
_HOST = torch.device("cpu")


class Use(NamedTuple):
    tensor: Tensor | None
    written: bool
    random: bool


@functools.cache
def _schema(op: Any) -> tuple[str, list[Any], list[int], bool]:
    """The op's name, its positional arguments, those that it writes, and if it returns tensors."""
    schema = op._schema
    writes = [i for i, a in enumerate(schema.arguments) if a.alias_info and a.alias_info.is_write]
    makes_tensors = any("Tensor" in str(result.type) for result in schema.returns)
    positional = [argument for argument in schema.arguments if not argument.kwarg_only]
    return schema.name.partition("::")[2], positional, writes, makes_tensors


def _decomposes(op: Any, gpu: CudaView | None) -> bool:
    """Whether the op is captured as those that torch runs for it, which autocast may widen."""
    if op in REWRITES or op in RULES or (is_pointwise(op) and not (gpu and gpu.autocasts)):
        return False
    _, _, writes, makes_tensors = _schema(op)
    return makes_tensors and not writes and op.has_kernel_for_dispatch_key(_COMPOSITE)


def _passes_on_gradient(op: Any, arguments: Any) -> bool:
    """Whether autograd, if it is on, records the op. Some take only their operand's shape."""
    if op is aten.detach.default:
        return False
    if isinstance(op, OpOverload) and _SHAPE_ONLY.search(_schema(op)[0]):
        return False
    tensors: list[Any] = [leaf for leaf in leaves(arguments) if isinstance(leaf, Tensor)]
    return any(tensor.tracked.has_history or tensor.requires_grad for tensor in tensors)


def _sizes_from_content(op: Any, kwargs: dict[str, Any]) -> bool:
    if op is aten.one_hot.default:  # Its rewrite has given it a width.
        return False
    return torch.Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None


def _on_host(leaf: Any) -> Any:
    return _HOST if isinstance(leaf, torch.device) else leaf


class Tracer(TorchDispatchMode):
    def __init__(
        self, fake_mode: FakeTensorMode, device_type: str, trains: bool, sources: Sources
    ) -> None:
        super().__init__()
        self.fake_mode, self.device_type = fake_mode, device_type
        self.trains = trains
        self.gpu = CudaView() if device_type == "cuda" else None
        self.nodes: list[Node] = []
        self.module = self.unit = ""
        self.stand_ins: dict[int, tuple[Tensor, Tensor]] = {}  # By the id of a real tensor.
        self.state: list[tuple[Value, Tracked]] = []  # What lives on after the step.
        self.touched: list[Use] | None = None  # While inside one opaque node.
        self.selections = Selections(fake_mode.shape_env)
        self.known = KnownValues(sources)
        self.counts_masks = False  # A guard fixes how many elements a known mask chooses.
        self.assertions: dict[Value, Assertion] = {}
        self.gate: Callable[[Value], Value] | None = None  # For what gradients flow back to.
        self.made: list[weakref.ref[Tensor]] | None = None  # To tell which outlive a layer.
        self._metas: dict[Any, int] = {}
        self._inferred: dict[Any, Any] = {}

    def add_source(self, sizes: Any, dtype: torch.dtype, kind: str, name: str, grad: bool) -> Any:
        key = ("source", self._key(sizes), dtype)
        if key not in self._inferred:
            with self.inside_node():
                self._inferred[key] = torch.empty(sizes, dtype=dtype, device=_HOST)
        model = self._inferred[key]
        value = Value(tuple(sizes), dtype, kind, name, None, grad, kind != "parameter")
        value.has_data = kind == "input"
        fake = self.new_fake(model, Tracked(value, self._meta(model)))
        fake.requires_grad = grad
        if kind != "input":
            self.state.append((value, fake.tracked))
        return fake

    def value_of(self, tensor: Tensor) -> Value:
        return self.traced(tensor).tracked.read(self.emit)

    def updates(self) -> dict[Value, Value]:
        """The state that the pass has changed, and what it holds now."""
        return {value: now.value for value, now in self.state if now.value is not value}

    def emit(self, op: Any, args: Any, kwargs: Any, like: Any) -> tuple[Value, ...]:
        """Add a node whose outputs have the shapes and dtypes of `like`."""
        outputs = tuple(Value(tuple(model.shape), model.dtype) for model in like)
        random = getattr(op, "random", torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()))
        random = random(*args) if callable(random) else random
        node = Node(op, args, kwargs, outputs, self.module, self.unit, random)
        differentiable = op is not aten.detach.default and any(v.requires_grad for v in node.inputs)
        for output in outputs:
            floating = output.dtype.is_floating_point or output.dtype.is_complex
            output.requires_grad = differentiable and floating
            output.hoisted = not random and all(source.hoisted for source in node.inputs)
            output.has_data = any(source.has_data for source in node.inputs)
        self.nodes.append(node)
        return outputs

    def read(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        """`op` on the real content of tensors that depend on no weight."""
        given = map_leaves(
            (args, kwargs), lambda x: self.value_of(x) if isinstance(x, Tensor) else x
        )
        return self.known.read(op, *given)

    def knows(self, arguments: Any) -> bool:
        return all(is_known(self.value_of(x)) for x in leaves(arguments) if isinstance(x, Tensor))

    def require(self, condition: Tensor, assertion: Assertion, wanted: bool = True) -> None:
        elements, wanted = elements_of(self.value_of(condition), wanted)
        fails = aten.eq.Scalar if wanted else aten.ne.Scalar
        (failing,) = self.emit(fails, (elements, 0), {}, [Value(elements.shape, torch.bool)])
        (count,) = self.emit(aten.sum.default, (failing,), {}, [Value((), torch.int64)])
        self.assertions[count] = assertion

    def record_primitive(self, op: Any, args: tuple[Any, ...]) -> Any:
        if self.touched is not None:
            return getattr(op, "__wrapped__", op)(*args)
        with self.inside_node():
            return self.record(op, args, {})

    @contextlib.contextmanager
    def inside_node(self) -> Iterator[list[Use]]:
        """Run ops without recording them. Yields the uses that they make of tensors."""
        outer, self.touched = self.touched, []
        try:
            yield self.touched
        finally:
            self.touched = outer

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, gpu = kwargs or {}, self.gpu
        if op is torch.ops.prim.device.default:
            return gpu.device if gpu and gpu.casting else op(*args)
        if gpu is None:
            return self._dispatch(op, args, kwargs)
        if gpu.casts(op):
            if self.touched is None:  # A constant is cast too, wherever it lies now.
                args, kwargs = map_leaves((args, kwargs), self.traced)
            with self:
                return gpu.cast_and_call(op, args, kwargs)
        if self.touched is not None:
            args, kwargs = map_leaves((args, kwargs), _on_host)
        with gpu.below_autocast(enabled=_decomposes(op, gpu)):
            return self._dispatch(op, args, kwargs)

    def _dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, positional, writes, makes_tensors = _schema(op)
        if self.touched is not None:
            written = leaves([args[i] for i in writes if i < len(args)])
            used: list[Any] = [leaf for leaf in leaves(args) if isinstance(leaf, Tensor)]
            random = torch.Tag.nondeterministic_seeded in op.tags
            self.touched += [Use(t, any(t is w for w in written), random) for t in used or [None]]
            return op(*args, **kwargs)
        if name in _CHECKS:
            return None
        if op in READS_VALUES:
            return self.read(op, *args, **kwargs)
        if name == "_assert_async":
            return self.require(args[0], assertion_here(RuntimeError, (*args, None)[1]))
        if name in _READS_STRIDES:
            raise CaptureError(f"{name} depends on a tensor's memory, which a plan rearranges.")
        if name == "as_strided":
            with self:
                return self._strided(self.traced(args[0]), *args[1:], **kwargs)
        if not makes_tensors and not writes:
            return op(*args, **kwargs)
        args = (*args, *(kwargs.pop(a.name, a.default_value) for a in positional[len(args) :]))
        if writes:
            return self._mutate(op, args, kwargs)
        if name == "lift_fresh":
            with self:
                return aten.clone.default(self.traced(args[0], literal=True))
        if op in REWRITES:
            with self:
                result = REWRITES[op](*map_leaves(args, self.traced), **kwargs)
            if isinstance(result, Keep):
                return self.record(result.op or op, result.args, {} if result.op else kwargs)
            if result is not NotImplemented:
                return result
        elif _decomposes(op, self.gpu):
            with self:
                return op.decompose(*args, **kwargs)
        if op.namespace != "aten":
            op = LibraryOp(op)
        elif _sizes_from_content(op, kwargs) and self.knows(args):
            op = Sized(op, self.read(forms_of, op, *args, **kwargs))
        return self.record(op, args, kwargs)

    def record(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if kwargs.get("generator") is not None:
            raise CaptureError("the model draws from a torch.Generator. Use the default one.")
        if "device" in kwargs or "pin_memory" in kwargs:
            kept = {k: v for k, v in kwargs.items() if k not in ("pin_memory", "layout")}
            kwargs = kept | {"device": _HOST}
        args, kwargs = map_leaves((args, kwargs), self.traced)
        key = (op, self._key((args, tuple(kwargs.items()))))
        if key not in self._inferred:
            self._inferred[key] = self._infer(op, args, kwargs)
        result, models, metas, views = self._inferred[key]
        values, named_values = map_leaves((args, kwargs), self._argument)
        outputs = self.emit(op, values, named_values, models)
        fakes = [
            self.new_fake(model, Tracked(value, meta, args[0].tracked if is_view else None))
            for model, value, meta, is_view in zip(models, outputs, metas, views)
        ]
        if _passes_on_gradient(op, (args, kwargs)):
            for fake, is_view in zip(fakes, views):
                if fake.dtype.is_floating_point or fake.dtype.is_complex:
                    fake.tracked.has_history = torch.is_grad_enabled()
                    fake.requires_grad = is_view or torch.is_grad_enabled()
        made = iter(fakes)
        return map_leaves(result, lambda leaf: next(made) if isinstance(leaf, Tensor) else leaf)

    def _infer(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        no_autocast = torch.autocast(self.device_type, enabled=False)
        with self.inside_node(), enable_python_dispatcher(), torch.no_grad(), no_autocast:
            result = op(*args, **kwargs)
        models = [leaf for leaf in leaves(result) if isinstance(leaf, Tensor)]
        if not all(self.selections.explain(size) for model in models for size in model.shape):
            raise CaptureError(UNKNOWN_SIZE)
        viewable = getattr(op, "is_view", False) and isinstance(args[0], Tensor)
        storage = args[0].untyped_storage()._cdata if viewable else None
        views = [model.untyped_storage()._cdata == storage for model in models]
        return result, models, [self._meta(model) for model in models], views

    def _mutate(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, _, writes, _ = _schema(op)
        target = kwargs.pop("out", None)
        if target is None and (writes != [0] or not isinstance(args[0], Tensor)):
            raise CaptureError(
                f"{name} changes several tensors in place. Use a form that does not."
            )
        twin = op.overloadpacket if target is not None else out_of_place(op)
        original = args[0] if target is None else target
        target = self.traced(original)
        if torch.Tag.inplace_view in op.tags:  # As unsqueeze_: the same object, seen another way.
            with self:
                before = self.new_fake(target, target.tracked)
                before.requires_grad = target.requires_grad
                target.tracked = twin(before, *args[1:]).tracked
            with self.inside_node():
                op(target, *args[1:])
            return original
        if self.value_of(target).requires_grad and self._under_no_grad():
            raise CaptureError(
                "the model changes a weight or an activation in place under no_grad. "
                "Compute a new tensor, or make the change between steps."
            )
        with self:
            result = twin(*args, **kwargs) if twin else self._record_on_copy(op, args, kwargs)
            result = result.to(target.dtype)
        if result.ndim != target.ndim:
            raise CaptureError(f"{name} resizes its output. Use the tensor that the op returns.")
        value = self.value_of(result)
        target.tracked.write(value, self.emit)
        if self.traced(result).tracked.has_history:
            target.requires_grad = True
            target.tracked.gain_history()
        return original

    def _strided(self, x: Any, *args: Any, **kwargs: Any) -> Tensor:
        copy: Any = strided_copy(x, *args, **kwargs)
        x.tracked.root.is_shared = copy.tracked.root.is_shared = True
        return copy

    def _record_on_copy(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with self.inside_node():
            return self.record(OnCopy(op), args, kwargs)

    def traced(self, leaf: Any, literal: bool = False) -> Any:
        """The traced tensor for `leaf`; one from outside becomes a constant."""
        if not isinstance(leaf, Tensor):
            return leaf
        if isinstance(leaf, FakeTensor) and hasattr(leaf, "tracked"):
            if leaf.fake_mode is not self.fake_mode:
                raise CaptureError(
                    "it reads a tensor that the step before left on a module, or in an argument "
                    "such as a cache. Keep it in a buffer of a fixed shape (register_buffer), or "
                    "pass it in the batch."
                )
            return leaf
        if id(leaf) not in self.stand_ins:
            if leaf.requires_grad:
                raise CaptureError(
                    "the loss uses a trainable tensor that is not a parameter of the model. "
                    "Register it on the model, as an nn.Parameter."
                )
            if isinstance(leaf, FakeTensor) and leaf.fake_mode is self.fake_mode:
                raise CaptureError("a tensor was made in a way that capture cannot follow.")
            name = "literal" if literal else f"constant{len(self.stand_ins)}"
            fake = self.add_source(tuple(leaf.shape), leaf.dtype, "constant", name, False)
            fake.tracked.value.tensor = leaf
            self.stand_ins[id(leaf)] = leaf, fake
        return self.stand_ins[id(leaf)][1]

    def untraced(self, was: Any, now: Any) -> Any:
        """What a pass has stored: a table that it only moved is itself, and a size is a number."""
        if type(now) is FakeTensor and now.fake_mode is self.fake_mode and hasattr(now, "tracked"):
            value = self.value_of(now)
            while value.node and value.node.op in (aten.alias.default, aten.clone.default):
                value = value.node.inputs[0]
            return was if was is not None and value.tensor is was else now
        for leaf in leaves(now) if type(now) in (Unread, list, tuple, dict) else ():
            if type(leaf) is Unread:
                raise LeafWasRead(leaf)
        parts = now if type(now) in (list, tuple, torch.Size) else [now]
        if not any(type(part) is torch.SymInt and part.node.has_hint() for part in parts):
            return now
        fixed = [int(part) if type(part) is torch.SymInt else part for part in parts]
        return type(now)(fixed) if parts is now else fixed[0]

    def _argument(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.device):
            return Placeholder.DEVICE
        if not isinstance(leaf, Tensor):
            return leaf
        value = self.value_of(leaf)
        frozen_for_now = value.kind == "parameter" and not leaf.requires_grad
        if value.requires_grad and (frozen_for_now or self._under_no_grad()):
            return self.emit(aten.detach.default, (value,), {}, (value,))[0]
        return self.gate(value) if self.gate and value.requires_grad else value

    def _under_no_grad(self) -> bool:
        """A pass that does not train is wholly so, and keeps the ops of one that does."""
        return self.trains and not torch.is_grad_enabled()

    def _key(self, tree: Any) -> Any:
        if isinstance(tree, list | tuple):
            return tuple([self._key(item) for item in tree])
        if isinstance(tree, Tensor):
            return Tensor, cast(Any, tree).tracked.meta
        if isinstance(tree, SYMBOLIC):
            return tree.node._expr
        return (type(tree), tree) if getattr(tree, "__hash__", None) else object()

    def _meta(self, fake: Tensor) -> int:
        key = self._key((fake.shape, fake.stride(), fake.dtype))
        return self._metas.setdefault(key, len(self._metas))

    def new_fake(self, model: Tensor, tracked: Tracked) -> Any:
        with in_kernel_invocation_manager(self.fake_mode):
            fake: Any = FakeTensor(self.fake_mode, model, _HOST)
        fake.tracked, fake.requires_grad = tracked, False
        if self.made is not None:
            self.made.append(weakref.ref(fake))
        return fake


# Not as a decorator, so that it also covers the wrapper that torch puts around the method.
Tracer.__torch_dispatch__ = at_full_speed(Tracer.__torch_dispatch__)  # type: ignore[method-assign]
