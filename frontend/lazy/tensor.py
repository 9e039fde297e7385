"""A CPU tensor with no memory, which records what is done to it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from autopar.errors import AutoparError
from autopar.frontend.lazy.replay import Draw, InitStep, Recording, Store, View, draws_of, replay
from autopar.ir.ops.base import aten
from autopar.torch_internals import (
    BASE_DATA,
    NO_TORCH_FUNCTION,
    disable_current_modes,
    make_wrapper_subclass,
    pytree,
)

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# What these write does not depend on what was there, so earlier writes need no replay.
_OVERWRITES = {aten.normal_, aten.uniform_, aten.zero_, aten.fill_, aten.copy_}
_UNINITIALISED = {aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted}
_UNINITIALISED |= {aten.new_empty, aten.new_empty_strided}
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_CPU = torch.device("cpu")


class LazyTensor(torch.Tensor):
    """Not a FakeTensor, whose views and copies know nothing of where their values came from."""

    _view: View
    _recording: Recording
    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls, view: View, recording: Recording) -> "LazyTensor":
        meta = view.meta
        tensor: LazyTensor = make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=_CPU
        )
        tensor._view, tensor._recording = view, recording
        recording.views.add(view)
        recording.settled = False
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        arguments = (args, kwargs or {})
        first = next(leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, LazyTensor))
        return record(func, arguments, first._recording)

    @property
    def _is_param(self) -> bool:  # How nn.Parameter marks a tensor subclass.
        return self._view.is_parameter

    @_is_param.setter
    def _is_param(self, value: bool) -> None:
        self._view.is_parameter = value

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        source = _as_lazy(value, self._recording)._view
        self._rebind(source.store, source.meta)

    def _rebind(self, store: Store, meta: torch.Tensor) -> None:
        self._view = View(store, meta, self._is_param)
        BASE_DATA.__set__(self, LazyTensor(self._view, self._recording))

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copy: Any = self.detach().clone().requires_grad_(self.requires_grad)
        copy._is_param = self._is_param
        return memo.setdefault(id(self), copy)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise AutoparError(
            "a model built under lazy_init() has no weights to save or send. Build it in each "
            "process, or call autopar.materialize_model on it first."
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"LazyTensor(size={tuple(self.shape)}, dtype={self.dtype})"

    # These read memory without going through the dispatcher, or may be called with it off.
    def tolist(self) -> Any:
        return observe(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return observe(self).numpy()

    def item(self) -> Any:
        return observe(self).item()

    def __float__(self) -> float:
        return float(observe(self))

    def __int__(self) -> int:
        return int(observe(self))

    def __index__(self) -> int:
        return observe(self).__index__()

    def __bool__(self) -> bool:
        return bool(observe(self))


def observe(tensor: LazyTensor) -> torch.Tensor:
    """The values now, for code that looks at them. Later replays agree with what it saw."""
    for draw in draws_of(tensor._view):
        if not (draw.observed or draw.seeded or tensor._recording.open):
            raise AutoparError(
                "this tensor was built under lazy_init(), and has no values yet. "
                "Give the model to an Engine first, or build it without lazy_init()."
            )
        draw.observed = True
    return replay(tensor._view, "", 0)


def from_source(
    read: Callable[[], torch.Tensor], shape: Sequence[int], dtype: torch.dtype, recording: Recording
) -> LazyTensor:
    """A lazy tensor whose values `read` returns, in memory that may then be written to."""
    with disable_current_modes():
        meta = torch.empty(tuple(shape), dtype=dtype, device="meta")
    view = View(Store(meta.untyped_storage()), meta)
    view.store.last_write = InitStep(read, ((), {}), [], {0: view.frozen()})
    return LazyTensor(view, recording)


def record_fill(fill: Callable[..., Any], tensor: LazyTensor, *args: Any, **kwargs: Any) -> None:
    """Record, as one step, a Python function that fills `tensor` with random values."""
    _add_step(fill, ((tensor, *args), kwargs), [tensor], {}, tensor._recording, True, True)


def record(op: Any, arguments: Arguments, recording: Recording) -> Any:
    """Run `op` on shapes alone, and note how to run it again on values."""
    written = _written(op, arguments)
    if not all(isinstance(tensor, LazyTensor) or tensor.is_meta for tensor in written):
        return _run_now(op, arguments)
    leaves, structure = pytree.tree_flatten(arguments)
    leaves = [_as_lazy(x, recording) if _is_real(x) else x for x in leaves]
    arguments = pytree.tree_unflatten(leaves, structure)
    kwargs = arguments[1]
    lazy = {id(x): x for x in leaves if isinstance(x, LazyTensor)}
    metas = {key: tensor._view.meta.detach() for key, tensor in lazy.items()}
    meta_args, meta_kwargs = pytree.tree_unflatten([metas.get(id(x), x) for x in leaves], structure)
    device = kwargs.get("device")
    if device is not None:
        meta_kwargs["device"], kwargs["device"] = torch.device("meta"), _CPU
    if kwargs.get("pin_memory"):
        meta_kwargs["pin_memory"] = kwargs["pin_memory"] = False
    try:
        outputs, output_structure = pytree.tree_flatten(op(*meta_args, **meta_kwargs))
    except RuntimeError as error:
        if written or not (isinstance(error, NotImplementedError) or _NEEDS_VALUES & {*op.tags}):
            raise
        return _run_now(op, arguments)
    if (device is not None and device.type == "meta") or any(t.is_meta for t in written):
        return pytree.tree_unflatten(outputs, output_structure)
    if any(isinstance(x, torch.Tensor) and x.layout != torch.strided for x in outputs):
        return _run_now(op, arguments)

    stores = {tensor._view.store.meta._cdata: tensor._view.store for tensor in lazy.values()}
    in_place = {id(metas[id(tensor)]): tensor for tensor in written}
    results: dict[int, View] = {}
    for position, output in enumerate(outputs):
        if id(output) in in_place:
            outputs[position] = in_place[id(output)]
        elif isinstance(output, torch.Tensor):
            storage = output.untyped_storage()
            if storage._cdata not in stores:
                stores[storage._cdata] = Store(storage)
                results[position] = View(stores[storage._cdata], output)
            outputs[position] = LazyTensor(View(stores[storage._cdata], output), recording)

    packet = op.overloadpacket
    layout_only = torch.Tag.inplace_view in op.tags or packet is aten.set_
    if (results or written) and not layout_only and packet not in _UNINITIALISED:
        random = torch.Tag.nondeterministic_seeded in op.tags
        _add_step(op, arguments, written, results, recording, random, packet in _OVERWRITES)
    for tensor in written:
        meta, old = metas[id(tensor)], tensor._view.meta
        if layout_only or (meta.shape, meta.stride()) != (old.shape, old.stride()):
            tensor._rebind(stores[meta.untyped_storage()._cdata], meta)
    return pytree.tree_unflatten(outputs, output_structure)


def _add_step(
    function: Callable[..., Any],
    arguments: Arguments,
    written: list[Any],
    results: dict[int, View],
    recording: Recording,
    random: bool,
    overwrites: bool,
) -> None:
    read = [leaf._view for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, LazyTensor)]
    if overwrites and read[0].fills_store():
        read = read[1:]
    after = [view.store.last_write for view in read if view.store.last_write]
    generator = arguments[1].get("generator")
    if generator is not None and generator is not torch.default_generator:
        state, random = generator.get_state(), False
        # The user chose these numbers. Only really drawing them leaves the generator right.
        _run_now(function, arguments, blank=written if overwrites else ())
        function = functools.partial(_with_generator, function, state)
    frozen = pytree.tree_map_only(LazyTensor, lambda tensor: tensor._view.frozen(), arguments)
    draw = Draw(next(recording.ordinals), seeded=recording.seeds.next_draw()) if random else None
    step = InitStep(function, frozen, after, results, draw)
    if draw and draw.seeded:
        draw.seeded.step = step
    for view in [*(tensor._view for tensor in written), *results.values()]:
        view.store.last_write = step
    for owner in (recording, *(tensor._recording for tensor in written)):
        owner.settled = False


def _with_generator(
    function: Callable[..., Any], state: torch.Tensor, *args: Any, **kw: Any
) -> Any:
    return function(*args, **kw | {"generator": torch.Generator().set_state(state)})


def _run_now(function: Callable[..., Any], arguments: Arguments, blank: Sequence[Any] = ()) -> Any:
    def real(leaf: Any) -> Any:
        if any(leaf is tensor for tensor in blank):
            return torch.empty_like(leaf._view.meta, device="cpu")
        return observe(leaf) if isinstance(leaf, LazyTensor) else leaf

    with disable_current_modes():
        args, kwargs = pytree.tree_map(real, arguments)
        return function(*args, **kwargs)


def _written(op: Any, arguments: Arguments) -> list[Any]:
    args, kwargs = arguments
    if op is aten.native_batch_norm.default and args[5]:  # Its schema omits the running statistics.
        return [tensor for tensor in args[3:5] if tensor is not None]
    values = [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(op._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _is_real(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not (isinstance(value, LazyTensor) or value.is_meta)


def _as_lazy(tensor: torch.Tensor, recording: Recording) -> LazyTensor:
    if isinstance(tensor, LazyTensor):
        return tensor
    snapshot = tensor.detach().to("cpu", copy=True)  # The caller may go on to change its tensor.
    return from_source(snapshot.clone, tensor.shape, tensor.dtype, recording)
