"""Reads a stream as lanes: a fixed number of its shards, which take equal parts of each batch.

The lanes depend on the dataset and the batch size alone. So batches are the same under every plan,
and a rank reads only the lanes that hold its rows.
"""

import copy
import itertools
import math
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from torch.utils import data

from autopar.runtime.data.bookmarks import Lanes
from autopar.runtime.data.seeding import seeding
from autopar.runtime.data.workers import read_in_workers


class Read(NamedTuple):
    """One batch's rows, by lane. A lane that has ended gives too few."""

    rows: dict[int, list[Any]]
    states: Lanes


def is_stream(dataset: Any) -> bool:
    is_indexed = hasattr(dataset, "__getitem__") and isinstance(dataset, Sized)
    return isinstance(dataset, data.IterableDataset) or not is_indexed


def count_lanes(dataset: Any, batch_size: int) -> int:
    shards = getattr(dataset, "num_shards", None) if hasattr(dataset, "shard") else None
    # Shards would each skip or take rows of their own, and so others than the whole does.
    is_sharded = isinstance(shards, int) and not _has_step(dataset, "Skip", "Take", "Step")
    return math.gcd(cast(int, shards), batch_size) if is_sharded else 1


def _has_step(stream: Any, *kinds: str) -> bool:
    """Whether a streaming set of Hugging Face's was made by one of these."""
    fields = getattr(stream, "__dict__", {})
    inner = [fields.get("_ex_iterable"), fields.get("ex_iterable"), *fields.get("ex_iterables", ())]
    is_one = type(stream).__name__.removesuffix("ExamplesIterable") in kinds
    return is_one or any(_has_step(one, *kinds) for one in inner if one is not None)


@dataclass
class LaneReader(data.IterableDataset[Read]):
    dataset: Any
    count: int
    lanes: list[int]  # Those to read.
    width: int  # A lane's rows in a batch.
    seeds: tuple[int, int]
    start: int  # How many rows of each lane have been trained on.
    states: Lanes

    def __iter__(self) -> Iterator[Read]:
        readers = {lane: self._chunks(lane) for lane in self.lanes}
        while True:
            read = {lane: next(reader) for lane, reader in readers.items()}
            states = {lane: state for lane, (_, state) in read.items() if state is not None}
            yield Read({lane: rows for lane, (rows, _) in read.items()}, states)

    def _chunks(self, lane: int) -> Iterator[tuple[list[Any], Any]]:
        source, seeds = self.dataset, (*self.seeds, *[lane] * (self.count > 1))
        if self.count > 1:
            source = source.shard(num_shards=self.count, index=lane)
            if hasattr(source, "set_epoch") and hasattr(self.dataset, "epoch"):
                source.set_epoch(self.dataset.epoch)
        is_stateful = hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
        is_stateful &= not _has_step(source, "BufferShuffled")  # Its state lacks the buffer's rows.
        first = 0
        if is_stateful and self.start and lane in self.states:
            source, first = copy.copy(source), self.start  # Later epochs start from the beginning.
            source.load_state_dict(copy.deepcopy(self.states[lane]))
        with seeding() as seed:
            seed(*seeds)
            stream = iter(source)
        again = range(first, self.start, self.width)  # Without a state, these are read again.
        for at in itertools.chain(again, itertools.count(self.start, self.width)):
            with seeding() as seed:
                seed(*seeds, at)
                wanted = self.width if at >= self.start else min(self.width, self.start - at)
                rows = list(itertools.islice(stream, wanted))
            if at >= self.start:
                yield rows, copy.deepcopy(source.state_dict()) if is_stateful else None

    def in_workers(self, workers: int) -> Iterator[Read]:
        """Each worker has lanes of its own, and takes itself for the only one."""
        parts = [self.lanes[at::workers] for at in range(min(workers, len(self.lanes)))]
        with seeding():
            loaders = [read_in_workers(_with_lanes(self, lanes), 1) for lanes in parts]
        for reads in zip(*loaders):
            rows = {lane: held for read in reads for lane, held in read.rows.items()}
            yield Read(rows, {lane: held for read in reads for lane, held in read.states.items()})


def _with_lanes(reader: LaneReader, lanes: list[int]) -> LaneReader:
    part = copy.copy(reader)
    part.lanes = lanes
    return part
