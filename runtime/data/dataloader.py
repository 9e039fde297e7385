"""Global batches from a dataset: the same under every plan, and resumable at any batch."""

import contextlib
import dataclasses
import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from autopar.errors import AutoparError
from autopar.ir.batch import flatten_batch
from autopar.runtime.data.batch import Batch, RowShare
from autopar.runtime.data.bookmarks import Bookmarks, Mark, Position, key_of
from autopar.runtime.ranks.termination import held_back, obey_only_parent

Collate = Callable[[list[Any]], Any]
_WITNESS_EVERY = 16  # Batches.
_PASSES = itertools.count()


class DataLoader:
    """Each pass over it is one epoch. After `engine.load` it goes on where training stopped."""

    def __init__(
        self,
        bookmarks: Bookmarks,
        share: Callable[[], RowShare | None],
        dataset: Any,
        batch_size: int,
        collate_fn: Collate | None = None,
        *,
        shuffle: bool = False,
        drop_last: bool = False,
        seed: int = 0,
        num_workers: int = 0,
        own_rows: bool | None = None,
        name: str = "",
        new_data: bool = False,
    ) -> None:
        indexed = hasattr(dataset, "__getitem__") and isinstance(dataset, Sized)
        self._streams = isinstance(dataset, data.IterableDataset) or not indexed
        if isinstance(dataset, data.DataLoader) or not (indexed or hasattr(dataset, "__iter__")):
            raise AutoparError(
                f"a {type(dataset).__name__} is not a dataset of rows. Give one that has "
                "__getitem__ and __len__, or __iter__. Ready batches go straight to engine.step."
            )
        if not isinstance(batch_size, int) or batch_size < 1:
            raise AutoparError(f"batch_size is the global number of rows, not {batch_size!r}.")
        if self._streams and (shuffle or num_workers):
            raise AutoparError(
                "an iterable dataset is read in its own order, by the rank itself. "
                "Drop shuffle and num_workers, or give it __getitem__ and __len__."
            )
        self.dataset, self.batch_size, self.shuffle, self.seed = dataset, batch_size, shuffle, seed
        self.drop_last, self.num_workers = drop_last, num_workers
        if not self._streams and not len(self):
            raise AutoparError(
                f"the dataset's {len(dataset)} rows give no batch of {batch_size}. "
                "Add rows, or lower the batch size."
            )
        # Padding to the longest row, or mixing rows, needs them all.
        self._own_rows = collate_fn is None if own_rows is None else own_rows
        self._read = _Read(dataset, collate_fn or _default_collate, seed)
        self._bookmarks, self._share, self._finished = bookmarks, share, 0
        self._key = key_of(name, None if self._streams else len(dataset), shuffle, seed)
        bookmarks.opened[self._key] = new_data

    def __len__(self) -> int:
        whole, rest = divmod(len(self.dataset), self.batch_size)
        return whole + bool(rest and not self.drop_last)

    @property
    def position(self) -> Position:
        """Where the next pass starts."""
        epoch, row = self._bookmarks.trained.get(self._key, (0, 0))
        if self._key in self._bookmarks.resuming:
            return epoch, row
        return max(epoch + bool(row), self._finished), 0

    @property
    def epoch(self) -> int:
        return self.position[0]

    def __iter__(self) -> Iterator[Batch]:
        epoch, row = self.position
        resumed_pass = next(_PASSES) if self._key in self._bookmarks.resuming else None
        for batch, last in (self._streamed if self._streams else self._indexed)(epoch, row):
            row += batch.rows
            reached = self._bookmarks.yielded[self._key] = (epoch + 1, 0) if last else (epoch, row)
            yield dataclasses.replace(batch, mark=Mark(self._key, reached, resumed_pass))
        self._finished = epoch + 1
        if self._bookmarks.trained.get(self._key) == (epoch, row):  # Nothing was left to read.
            self._bookmarks.trained[self._key] = epoch + 1, 0

    def _indexed(self, epoch: int, row: int) -> Iterator[tuple[Batch, bool]]:
        total, size = len(self.dataset), self.batch_size
        chance = torch.Generator().manual_seed(_mixed(self.seed, epoch))
        order = (
            torch.randperm(total, generator=chance, device="cpu").numpy()
            if self.shuffle
            else range(total)
        )
        starts = range(row, total - size + 1 if self.drop_last else total, size)
        tasks = (
            _Task(epoch, list(map(int, order[start : start + size])), self._sharing(), at)
            for at, start in enumerate(starts)
        )
        batches: Any = map(self._read.__getitem__, tasks)
        if self.num_workers:
            batches = data.DataLoader(
                self._read,
                batch_size=None,
                sampler=tasks,
                num_workers=self.num_workers,
                collate_fn=_unchanged,
                generator=chance,
                worker_init_fn=obey_only_parent,
            )
            with held_back():
                batches = iter(batches)
        return ((batch, at == len(starts) - 1) for at, batch in enumerate(batches))

    def _sharing(self) -> RowShare | None:
        return self._share() if self._own_rows else None

    def _streamed(self, epoch: int, row: int) -> Iterator[tuple[Batch, bool]]:
        """Every rank reads the whole stream, and a resumed one reads up to where it stopped."""
        with _seeding() as seed:
            seed(self.seed, epoch)
            stream = iter(self.dataset)
        for start in itertools.count(0, self.batch_size):
            with _seeding() as seed:
                seed(self.seed, epoch, start)
                rows = list(itertools.islice(stream, self.batch_size))
                if len(rows) < (self.batch_size if self.drop_last else 1):
                    return
                if not (rows := rows[max(row - start, 0) :]):
                    continue
                batch = Batch(self._read.collate(rows), len(rows))
            yield batch, False


class _Task(NamedTuple):
    epoch: int
    indices: list[int]
    share: RowShare | None
    number: int


@dataclass
class _Read(data.Dataset[Batch]):
    """Each row's random numbers follow from its index, so all ranks augment it alike."""

    dataset: Any
    collate: Collate
    seed: int

    def __getitem__(self, task: _Task) -> Batch:
        rows, share = len(task.indices), task.share
        if share is not None and 1 < share.parts <= rows:
            own = task.indices[share.rows(rows)]
            content = self._collated(task, own)
            leaves = flatten_batch(content)[0]
            if all(isinstance(x, Tensor) and x.shape[:1] == (len(own),) for x in leaves):
                return Batch(content, rows, share, self._witnesses(task, own, leaves))
        return Batch(self._collated(task, task.indices), rows)

    def _witnesses(self, task: _Task, own: list[int], leaves: list[Tensor]) -> tuple[Tensor, ...]:
        """Now and then the first and the last row, to show that all ranks have one dataset."""
        found: list[Tensor] = []
        for index in () if task.number % _WITNESS_EVERY else (task.indices[0], task.indices[-1]):
            if index in own and self.collate is _default_collate:
                found += [leaf[own.index(index)] for leaf in leaves]
            else:
                found += flatten_batch(self._collated(task, [index]))[0]
        return tuple(found)

    def _collated(self, task: _Task, indices: list[int]) -> Any:
        with _seeding() as seed:
            rows = []
            for index in indices:
                seed(self.seed, task.epoch, index)
                rows.append(self.dataset[index])
            seed(self.seed, task.epoch, task.indices[0], 0)
            return self.collate(rows)


def _default_collate(rows: list[Any]) -> Any:
    try:
        return data.default_collate(rows)
    except (RuntimeError, TypeError) as error:
        raise AutoparError(
            f"cannot stack the dataset's rows: {error}. Give a collate_fn that pads them."
        ) from None


def _unchanged(batch: Any) -> Any:
    return batch


def _mixed(*numbers: int) -> int:
    return hash(numbers) & (1 << 63) - 1


def _seed_all(*numbers: int) -> None:
    seed = _mixed(*numbers)
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed >> 31)


@contextlib.contextmanager
def _seeding() -> Iterator[Callable[..., None]]:
    """Yields a function that seeds the global generators, and puts them back afterwards."""
    with contextlib.ExitStack() as restore:
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        restore.callback(random.setstate, random.getstate())
        restore.callback(functools.partial(np.random.set_state, np.random.get_state()))
        yield _seed_all
