"""Global batches from a dataset: the same under every plan, and resumable at any batch."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils import data

from autopar.errors import AutoparError
from autopar.ir.batch import flatten_batch, map_tensors
from autopar.runtime.data.batch import Batch, RowShare
from autopar.runtime.data.bookmarks import Bookmarks, Lanes, Mark, Position, key_of
from autopar.runtime.data.seeding import mixed, seeding
from autopar.runtime.data.streams import LaneReader, Read, count_lanes, is_stream
from autopar.runtime.data.workers import read_in_workers
from autopar.runtime.ranks.agreement import agree
from autopar.runtime.ranks.links import world_link
from autopar.runtime.ranks.process import start_process_group

Collate = Callable[[list[Any]], Any]
_WITNESS_EVERY = 16  # Batches.
_USED = -1  # Among the lanes' states: how many rows of the next read have been trained on.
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
        pin_memory: bool = False,
        own_rows: bool | None = None,
        name: str = "",
        new_data: bool = False,
        join: Callable[[Any], Batch] | None = None,
    ) -> None:
        """`join` makes a global batch of the ranks' shares."""
        self._streams = is_stream(dataset)
        is_readable = not self._streams or hasattr(dataset, "__iter__")
        if isinstance(dataset, data.DataLoader) or not is_readable:
            raise AutoparError(
                f"a {type(dataset).__name__} is not a dataset of rows. Give one that has "
                "__getitem__ and __len__, or __iter__. Ready batches go straight to engine.step."
            )
        if not isinstance(batch_size, int) or batch_size < 1:
            raise AutoparError(f"batch_size is the global number of rows, not {batch_size!r}.")
        if self._streams and shuffle:
            raise AutoparError(
                "an iterable dataset is read in its own order. Drop shuffle, and shuffle within "
                "the dataset, or give it __getitem__ and __len__."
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
        self._join, self._name, self._pins = join, name, pin_memory and torch.cuda.is_available()
        for lanes in {1, count_lanes(dataset, batch_size) if self._streams else 1}:
            bookmarks.opened[self._key_with(lanes)] = new_data

    def _key_with(self, lanes: int) -> str:
        rows = None if self._streams else len(self.dataset)
        return key_of(self._name, rows, self.shuffle, self.seed, lanes)

    @property
    def _lanes(self) -> int:
        """A run that began in one lane goes on in one."""
        is_open = self._streams and self._key_with(1) not in self._bookmarks.trained
        return count_lanes(self.dataset, self.batch_size) if is_open else 1

    @property
    def _key(self) -> str:
        return self._key_with(self._lanes)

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
        for batch, reached, lanes in (self._streamed if self._streams else self._indexed)(
            epoch, row
        ):
            mark = self._bookmarks.yielded[self._key] = Mark(
                self._key, reached, resumed_pass, lanes
            )
            row = reached[1]
            held = map_tensors(batch.data, _pinned) if self._pins else batch.data
            yield dataclasses.replace(batch, data=held, mark=mark)
        self._finished = epoch + 1
        if self._bookmarks.trained.get(self._key) == (epoch, row):  # Nothing was left to read.
            self._bookmarks.trained[self._key] = epoch + 1, 0

    def _indexed(self, epoch: int, row: int) -> Iterator[tuple[Batch, Position, Lanes | None]]:
        total, size = len(self.dataset), self.batch_size
        chance = torch.Generator().manual_seed(mixed(self.seed, epoch))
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
        batches: Iterator[Batch] = (self._read[task] for task in tasks)
        if self.num_workers:
            batches = read_in_workers(self._read, self.num_workers, sampler=tasks, generator=chance)
        ends = itertools.chain(((epoch, start) for start in starts[1:]), [(epoch + 1, 0)])
        return ((batch, end, None) for batch, end in zip(batches, ends))

    def _sharing(self) -> RowShare | None:
        return self._share() if self._own_rows else None

    def _streamed(self, epoch: int, row: int) -> Iterator[tuple[Batch, Position, Lanes | None]]:
        count, size, share = self._lanes, self.batch_size, self._sharing()
        width = size // count
        if share is None or self._join is None or count == 1 or not 1 < share.parts <= size:
            share = None
        own = share.rows(size) if share else slice(0, size)
        lanes = [*range(own.start // width, -(-own.stop // width))]
        states = self._bookmarks.lanes.get(self._key, {})
        reader = LaneReader(
            self.dataset, count, lanes, width, (self.seed, epoch), row // count, states
        )
        spare: list[Any] = []  # Once a lane has ended, several reads make one batch.
        used = states.get(_USED, 0) if row else 0
        for read in reader.in_workers(self.num_workers) if self.num_workers else reader:
            before, is_short = (row, states), any(len(rows) < width for rows in read.rows.values())
            row, states = row + size, read.states | {_USED: 0}
            if share and not _on_any_rank(is_short):
                rows = [one for lane in lanes for one in read.rows[lane]]
                mine = rows[own.start % width :][: own.stop - own.start]
                assert self._join is not None
                yield self._join(self._collated(mine, epoch, row)), (epoch, row), states
                continue
            by_lane = _all_lanes(read) if share else read.rows
            rows = [one for lane in sorted(by_lane) for one in by_lane[lane]]
            spare, used = spare + rows[used:], 0
            row -= size - len(rows) if count == 1 else 0
            if len(spare) >= size or (spare and not rows and not self.drop_last):
                taken, spare = spare[:size], spare[size:]
                # A run that resumes within a read makes it again, and leaves out what was used.
                at, lanes_then = (
                    (before[0], before[1] | {_USED: len(rows) - len(spare)})
                    if spare
                    else (row, states)
                )
                yield Batch(self._collated(taken, epoch, row), len(taken)), (epoch, at), lanes_then
            if not rows:
                return

    def _collated(self, rows: list[Any], epoch: int, row: int) -> Any:
        with seeding() as seed:
            seed(self.seed, epoch, row, 0)
            return self._read.collate(rows)


def _on_any_rank(flag: bool) -> bool:
    agree("the next batch of a stream", "All must take each batch of a stream.", wait=False)
    flags = torch.tensor([int(flag)], device=(device := start_process_group()))
    world_link(device).all_reduce(flags)()
    return bool(flags)


def _all_lanes(read: Read) -> dict[int, list[Any]]:
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, read.rows)
    return {lane: rows for theirs in everyone for lane, rows in theirs.items()}


def _pinned(tensor: Tensor) -> Tensor:
    return tensor.pin_memory() if tensor.is_cpu else tensor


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
        with seeding() as seed:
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
