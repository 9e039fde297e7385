"""How long ranks wait for the slowest: all do equal work, and meet after each piece of it."""

import time

import numpy as np
import torch
import torch.distributed as dist

from autopar.costmodel.calibration.bench_collectives import largest, mean_s
from autopar.costmodel.calibration.bench_kernels import Pool
from autopar.costmodel.calibration.timing import Stopwatch, busy_matrix
from autopar.costmodel.hardware.measurements import Waiting

_PIECE_S = 4e-3
_WINDOWS = (1, 4, 16, 64)  # In pieces. Ranks that meet more rarely even out their short delays.


class WaitingTrace:
    """Every rank makes the same calls."""

    def __init__(self, device: torch.device, spell_s: float) -> None:
        self.device, self.spell_s = device, spell_s
        self._work_s: list[np.ndarray] = []  # For each spell, by rank and piece.
        self._extra_s: list[float] = []  # What the last to arrive took, over meetings in a row.

    def extend(self) -> None:
        device, world = self.device, dist.get_world_size()
        if world == 1:
            return
        on_gpu, token = device.type == "cuda", torch.zeros(64, device=device)
        x = busy_matrix(2048, torch.float16, device) if on_gpu else torch.randn(256, 256)
        pool, watch = Pool(1 << 26, x.dtype, device), Stopwatch(device, time.perf_counter)

        def work() -> None:
            torch.mm(x, pool.take(*x.shape)).add_(pool.take(*x.shape))

        def meet() -> None:
            dist.all_reduce(token)

        work()
        once_s, meeting_s = largest([mean_s(work, 3, device), mean_s(meet, 2, device)], device)
        calls = max(round(_PIECE_S / once_s), 1)
        pieces = max(int(self.spell_s / (calls * once_s + min(meeting_s, _PIECE_S))), 2)
        in_a_row = max(pieces // 8, 2)
        for at in range(-in_a_row, pieces):
            watch.switch(("work", at))
            for _ in range(calls * (at >= 0)):
                work()
            watch.switch(("meet", at))
            meet()
        totals = watch.totals()
        own = [[totals[kind, at] for at in range(-in_a_row, pieces)] for kind in ("work", "meet")]
        every = [torch.zeros(2, in_a_row + pieces, device=device) for _ in range(world)]
        dist.all_gather(every, torch.tensor(own, device=device))
        work_s, meet_s = np.array(torch.stack(every, 1).tolist())
        # The slowest rank's work, and the usual meeting, account for the rest of a piece's time.
        piece_s = (work_s + meet_s)[:, in_a_row:].mean(0) - work_s[:, in_a_row:].max(0)
        self._work_s.append(work_s[:, in_a_row:])
        self._extra_s.append(float(piece_s.mean() - np.median(meet_s[:, :in_a_row])))

    def waiting(self) -> Waiting | None:
        return waiting_of(self._work_s, self._extra_s) if self._work_s else None


def waiting_of(spells: list[np.ndarray], extra_s: list[float]) -> Waiting:
    """From each spell's times of work, by rank and piece, and what its meetings lost besides."""
    shares = []
    for size in _WINDOWS:
        windows = [
            spell[:, at : at + size].sum(1)
            for spell in spells
            for at in range(spell.shape[1] - size + 1)
        ]
        if windows:
            usual_s, slowest_s = np.mean(windows), np.max(windows, 1).mean()
            shares.append((float(f"{usual_s:.4g}"), round(float(slowest_s / usual_s - 1), 4)))
    wake_s = max(float(f"{np.median(extra_s):.4g}"), 0.0)
    return Waiting(len(spells[0]), wake_s, tuple(shares))
