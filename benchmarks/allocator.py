"""What torch's CUDA allocator wastes on a plan's real allocations, beside what is predicted.

    python benchmarks/allocator.py [--out results/allocator.json]

A dry run gives each tensor's birth and death. They are replayed under the allocator's rules for
expandable segments: the smallest gap that fits, in pages that can be given back only whole.
"""

import argparse
import bisect
import json
import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from unittest import mock

import autopar
from autopar.costmodel.presets import preset
from autopar.costmodel.simulate.allocator import PAGE_BYTES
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


def wasted_bytes(events: Iterable[tuple[int, int]]) -> int:
    """The peak of pages in use, less that of tensors. An event is a storage and its new size."""
    small, large = Pool(_SMALL_PAGE_BYTES), Pool(PAGE_BYTES)
    held: dict[int, tuple[Pool, int, int]] = {}
    live = most_live = most_mapped = 0
    for storage, size in events:
        size = -(-size // _ROUNDING) * _ROUNDING
        if storage in held and held[storage][2] != size:
            pool, start, before = held.pop(storage)
            pool.give_back(start, before)
            live -= before
        if size and storage not in held:
            pool = small if size <= _SMALL_BYTES else large
            held[storage], live = (pool, pool.take(size), size), live + size
        most_live, most_mapped = max(most_live, live), max(most_mapped, small.bytes + large.bytes)
    return most_mapped - most_live


def replayed(job: autopar.Job, context: Any) -> list[int]:
    """Each stage's waste."""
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
    return [wasted_bytes(list(trace)) for trace in traces.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=HERE.parent / "results" / "allocator.json")
    args, rows = parser.parse_args(), []
    for model, batch, length, mesh, strategy in PLANS:
        job = autopar.Job.from_file(f"hf:{HERE / 'configs' / model}.json", batch, length)
        cluster = preset("h100", math.prod(mesh.values()))
        context = predict(job, cluster, mesh, {"amp.dtype": "bf16", "amp.level": "O2"} | strategy)
        for stage, wasted in zip(context.predicted["stages"], replayed(job, context)):
            sizes = {"peak": stage["peak_memory_bytes"], "replayed_waste": wasted}
            sizes |= {"predicted_waste": stage["wasted_bytes"], "doubt": stage["doubt_bytes"]}
            figures = {f"{name}_gib": round(size / 2**30, 3) for name, size in sizes.items()}
            rows.append({"model": model, "length": length, "mesh": mesh} | figures)
            print(rows[-1], flush=True)
    write_atomically(args.out, json.dumps({"format": 1, "stages": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
