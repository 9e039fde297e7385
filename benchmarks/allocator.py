"""What torch's CUDA allocator wastes on a plan's real allocations, beside what is predicted.

    python benchmarks/allocator.py [--out results/allocator.json]

A dry run gives each tensor's birth and death. They are replayed under the allocator's rules, with
expandable segments and with fixed ones.
"""

import argparse
import bisect
import json
import math
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

import autopar
from autopar.costmodel.hardware.allocator import PAGE_BYTES
from autopar.costmodel.presets import preset
from autopar.files import write_atomically
from autopar.planner.predict import predict
from autopar.runtime.checks.dry_run import dry_run
from autopar.runtime.checks.memory_meter import TensorMemory

HERE = Path(__file__).resolve().parent
_SMALL_BYTES, _SMALL_PAGE_BYTES, _ROUNDING = 1 << 20, 2 << 20, 512
MICRO, MODE, STAGE = "gradient_merge.micro_batches", "recompute.mode", "sharding.stage"
# The model, the batch's rows and length, the mesh of H100s, and the strategy.
PLANS: list[tuple[str, int, int, dict[str, int], dict[str, Any]]] = [
    ("llama-1b", 32, 2048, {"dp": 8}, {STAGE: 1}),
    ("llama-3-8b", 16, 4096, {"dp": 8}, {STAGE: 3, MICRO: 2}),
    ("llama-3-8b", 8, 8192, {"dp": 8}, {STAGE: 3, MODE: "selective"}),
    ("llama-3-8b", 8, 32768, {"dp": 8}, {STAGE: 3, MODE: "full"}),
    ("llama-3-8b", 8, 4096, {"tp": 2, "pp": 4}, {MICRO: 8}),
    ("llama-3-8b", 8, 1000, {"tp": 4, "pp": 2}, {MICRO: 4, MODE: "selective"}),
    ("mixtral-8x7b", 32, 2048, {"dp": 4, "ep": 8}, {STAGE: 1}),
]


class Pool:
    """Expandable segments: the smallest gap that fits, in pages that go back only whole."""

    def __init__(self, page: int) -> None:
        self.page, self.gaps = page, [(0, 1 << 60)]  # Their starts and ends, in order.
        self.users = Counter[int]()  # Of each page at a tensor's end; the others are its own.
        self.inner_pages = 0

    @property
    def bytes(self) -> int:
        return (len(self.users) + self.inner_pages) * self.page

    def take(self, size: int) -> int:
        fitting = ((end - start, at) for at, (start, end) in enumerate(self.gaps))
        _, at = min(gap for gap in fitting if gap[0] >= size)
        start, end = self.gaps[at]
        self.gaps[at : at + 1] = [(start + size, end)] * (start + size < end)
        self._count(start, size, 1)
        return start

    def give_back(self, start: int, size: int) -> None:
        self._count(start, size, -1)
        at, end = bisect.bisect(self.gaps, (start, start)), start + size
        if self.gaps[at][0] == end:
            end = self.gaps.pop(at)[1]
        if at and self.gaps[at - 1][1] == start:
            start = self.gaps.pop(at := at - 1)[0]
        self.gaps.insert(at, (start, end))

    def _count(self, start: int, size: int, sign: int) -> None:
        first, last = start // self.page, (start + size - 1) // self.page
        self.inner_pages += sign * max(last - first - 1, 0)
        for page in {first, last}:
            self.users[page] += sign
            if not self.users[page]:
                del self.users[page]


class Segments(Pool):
    """Fixed segments. Those that are wholly free go back when a new one would pass `capacity`."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.gaps, self.whole = capacity, [(1 << 60, 1 << 60)], set()
        self.made = 0

    @property
    def bytes(self) -> int:
        return sum(end - start for start, end in self.whole)

    def take(self, size: int) -> int:
        if all(end - start < size for start, end in self.gaps):
            length = PAGE_BYTES if size < PAGE_BYTES // 2 else _rounded(size, _SMALL_PAGE_BYTES)
            if self.bytes + length > self.capacity:
                free = self.whole.intersection(self.gaps)
                self.whole, self.gaps = self.whole - free, [g for g in self.gaps if g not in free]
            self.made += 1
            self.whole.add(segment := (self.made << 40, (self.made << 40) + length))
            bisect.insort(self.gaps, segment)
            if self.bytes > self.capacity:
                raise MemoryError
        return super().take(size)

    def _count(self, start: int, size: int, sign: int) -> None:
        pass


def _rounded(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def peaks(events: list[tuple[int, int]], pool: Pool) -> tuple[int, int]:
    """Of tensors, and of the pool. An event is a storage and its new size."""
    held: dict[int, tuple[int, int]] = {}
    live = most_live = most_mapped = 0
    for storage, size in events:
        if storage in held and held[storage][1] != size:
            live -= held[storage][1]
            pool.give_back(*held.pop(storage))
        if size and storage not in held:
            held[storage], live = (pool.take(size), size), live + size
            most_live, most_mapped = max(most_live, live), max(most_mapped, pool.bytes)
    return most_live, most_mapped


def wastes(events: list[tuple[int, int]]) -> tuple[int, int]:
    """With expandable segments, and with fixed ones. Small tensors have a pool of their own."""
    large = [(key, _rounded(size, _ROUNDING) * (size > _SMALL_BYTES)) for key, size in events]
    live, mapped = peaks(large, Pool(PAGE_BYTES))

    def suffices(capacity: int) -> bool:
        try:
            return bool(peaks(large, Segments(capacity)))
        except MemoryError:
            return False

    capacities = range(live, 2 * live, live // 512)
    return mapped - live, capacities[bisect.bisect(capacities, False, key=suffices)] - live


def replayed(job: autopar.Job, context: Any) -> list[tuple[int, int]]:
    """Each stage's `wastes`."""
    traces: dict[TensorMemory, list[tuple[int, int]]] = {}
    note, drop = TensorMemory._note, TensorMemory._drop

    def noting(meter: TensorMemory, storage: Any) -> None:
        traces.setdefault(meter, []).append((id(storage), storage.nbytes()))
        note(meter, storage)

    def dropping(meter: TensorMemory, key: int) -> None:
        traces[meter].append((key, 0))
        drop(meter, key)

    with mock.patch.multiple(TensorMemory, _note=noting, _drop=dropping):
        dry_run(job, context, every_stage=True)
    return [wastes(list(trace)) for trace in traces.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=HERE.parent / "results" / "allocator.json")
    args, rows = parser.parse_args(), []
    for model, batch, length, mesh, strategy in PLANS:
        job = autopar.Job.from_file(f"hf:{HERE / 'configs' / model}.json", batch, length)
        cluster = preset("h100", math.prod(mesh.values()))
        context = predict(job, cluster, mesh, {"amp.dtype": "bf16", "amp.level": "O2"} | strategy)
        for stage, (paged, fixed) in zip(context.predicted["stages"], replayed(job, context)):
            sizes = {"peak": stage["peak_memory_bytes"]}
            sizes |= {"activations": stage["memory_bytes"]["activations"]}
            sizes |= {"expandable_waste": paged, "fixed_waste": fixed}
            sizes |= {"predicted_waste": stage["wasted_bytes"], "doubt": stage["doubt_bytes"]}
            figures = {f"{name}_gib": round(size / 2**30, 3) for name, size in sizes.items()}
            rows.append({"model": model, "length": length, "mesh": mesh} | figures)
            print(rows[-1], flush=True)
    write_atomically(args.out, json.dumps({"format": 1, "stages": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
