"""The record of how lazy tensors were initialised, and its replay on real memory.

Writes are recorded against storages, and views are only layouts over them. So replaying the steps
that a storage depends on, in their first order, reproduces every write through every view.
"""

import contextlib
import gc
import hashlib
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from autopar.frontend.lazy.seeds import Seeded, Seeds
from autopar.torch_internals import DisableTorchFunction, disable_current_modes, neg_view, pytree

_clock = itertools.count()


@dataclass(eq=False)
class Store:
    """One storage."""

    meta: torch.UntypedStorage
    last_write: "InitStep | None" = None


@dataclass(eq=False)
class View:
    """A layout over a Store. `meta` is never changed in place."""

    store: Store
    meta: torch.Tensor
    is_parameter: bool = False

    def frozen(self) -> "View":
        """A copy for a InitStep to hold, which does not count as a living tensor."""
        return View(self.store, self.meta)

    def over(self, storage: torch.UntypedStorage) -> torch.Tensor:
        meta = self.meta
        tensor = torch.empty(0, dtype=meta.dtype, device="cpu")
        tensor.set_(storage, meta.storage_offset(), meta.shape, meta.stride())
        tensor = tensor.conj() if meta.is_conj() else tensor
        return neg_view(tensor) if meta.is_neg() else tensor

    def fills_store(self) -> bool:
        return _is_dense(self.meta) and self.meta.nbytes == self.store.meta.nbytes()


@dataclass(eq=False)
class Draw:
    """The randomness of one step. By default the name of the tensor being built seeds it."""

    ordinal: int
    shared: bool = False  # Several tensors depend on it, and must agree: the ordinal seeds it.
    observed: bool = False  # Python has seen its values, so not even the seed may change them.
    seeded: Seeded | None = None  # The constructor's own seed decides, and nothing else.


@dataclass(eq=False)
class InitStep:
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]  # With Views in place of tensors.
    after: list["InitStep"]
    results: dict[int, View]  # The new storages, by position among the flattened outputs.
    draw: Draw | None = None
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    time: int = field(default_factory=lambda: next(_clock))

    def stores(self) -> list[Store]:
        views = [*pytree.tree_leaves(self.arguments), *self.results.values()]
        return [view.store for view in views if isinstance(view, View)]


class Recording:
    """The tensors of one `lazy_init` block, and those made from them later."""

    def __init__(self) -> None:
        self.open = True
        self.settled = False
        self.views: weakref.WeakSet[View] = weakref.WeakSet()
        self.ordinals = itertools.count()
        self.seeds = Seeds()

    def settle(self) -> None:
        """Find the draws that several tensors depend on, such as a weight and its copy.

        After the block only parameters count: ranks may well differ in what else they compute.
        """
        if not self.settled and self._newly_shared():
            gc.collect()  # Whether garbage is still around must not decide any weights.
            for draw in self._newly_shared():
                draw.shared = True
        self.settled = True

    def _newly_shared(self) -> list[Draw]:
        views = [view for view in self.views if self.open or view.is_parameter]
        users = Counter(draw for view in views for draw in draws_of(view))
        return [draw for draw, count in users.items() if count > 1 and not draw.shared]


def history(last: InitStep | None) -> list[InitStep]:
    steps: set[InitStep] = set()
    pending = [last] if last else []
    while pending:
        if (step := pending.pop()) not in steps:
            steps.add(step)
            pending += step.after
    return sorted(steps, key=lambda step: step.time)


def draws_of(view: View) -> list[Draw]:
    return [step.draw for step in history(view.store.last_write) if step.draw]


@contextlib.contextmanager
def real_execution() -> Iterator[None]:
    """Run ops on real memory, whatever modes are active, and leave global state as it was."""
    dtype = torch.get_default_dtype()
    with (
        disable_current_modes(),
        DisableTorchFunction(),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
        torch.no_grad(),
    ):
        try:
            yield
        finally:
            torch.set_default_dtype(dtype)


def replay(view: View, name: str, seed: int) -> torch.Tensor:
    steps = history(view.store.last_write)
    for step in steps:
        if step.draw and step.draw.seeded:
            _draw_up_to(step.draw.seeded)
    return _replayed(steps, view, name, seed)


def _draw_up_to(draw: Seeded) -> None:
    """Only making the draws before it tells where the generator then stands. Each is made once."""
    unknown = [draw]
    while unknown[-1].before is None and unknown[-1].previous:
        unknown.append(unknown[-1].previous)
    for earlier, later in itertools.pairwise(reversed(unknown)):
        if earlier.after is None:
            _replayed(history(earlier.step), None, "", 0)
        later.before = earlier.after


def _replayed(steps: list[InitStep], view: View | None, name: str, seed: int) -> Any:
    last_use = {store: step for step in steps for store in step.stores()}
    memory: dict[Store, torch.UntypedStorage] = {}
    private_draws = itertools.count()

    def real(wanted: View) -> torch.Tensor:
        if wanted.store not in memory:  # Zeros, so that even what is never written is repeatable.
            zeros = torch.zeros(wanted.store.meta.nbytes(), dtype=torch.uint8, device="cpu")
            memory[wanted.store] = zeros.untyped_storage()
        return wanted.over(memory[wanted.store])

    def run(step: InitStep) -> None:
        args, kwargs = pytree.tree_map_only(View, real, step.arguments)
        outputs = pytree.tree_leaves(step.function(*args, **kwargs))
        for position, result in step.results.items():
            if _same_layout(outputs[position], result):
                memory[result.store] = outputs[position].untyped_storage()
            else:
                real(result).copy_(outputs[position])

    with real_execution():
        for step in steps:
            seeded = step.draw.seeded if step.draw else None
            if seeded:
                assert seeded.before is not None
                torch.set_rng_state(seeded.before)
            elif draw := step.draw:
                key: Any = draw.ordinal if draw.shared else (name, next(private_draws))
                _seed(draw.ordinal if draw.observed else (seed, key))
            torch.set_default_dtype(step.default_dtype)
            run(step)
            if seeded:
                seeded.after = torch.get_rng_state()
            for store in step.stores():
                if last_use[store] is step and not (view and store is view.store):
                    memory.pop(store, None)
        if view is None:
            return None
        tensor = real(view).resolve_conj().resolve_neg()
        return tensor if view.fills_store() else tensor.clone()


def _seed(key: object) -> None:
    digest = hashlib.sha256(repr(key).encode()).digest()
    torch.default_generator.manual_seed(int.from_bytes(digest[:7]))


def _is_dense(tensor: torch.Tensor) -> bool:
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.is_contiguous() or tensor.permute(order).is_contiguous()


def _same_layout(tensor: torch.Tensor, view: View) -> bool:
    def layout(of: torch.Tensor) -> tuple[Any, ...]:
        return of.dtype, of.shape, of.stride(), of.storage_offset(), of.is_conj()

    same_size = tensor.untyped_storage().nbytes() == view.store.meta.nbytes()
    return same_size and layout(tensor) == layout(view.meta)
