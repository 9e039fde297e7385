"""Notices when a constructor seeds torch, so that lazy draws give what its seed would.

A lazy draw leaves the generator as it is. So each leaves a mark in its state instead, and a state
with no mark must have been set by the constructor. Marks survive `fork_rng`, as true states do.
"""

import contextlib
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from autopar.torch_internals import disable_current_modes

_MARKED = slice(24, 28)  # The first word of the Mersenne twister, which may hold any bits.


@dataclass(eq=False)
class Seeded:
    """One draw's place after the constructor's seed."""

    origin: int  # A checksum of the seeded state.
    previous: "Seeded | None"
    before: torch.Tensor | None  # The generator's state, once the draws before have been made.
    step: Any = None
    after: torch.Tensor | None = None


class Seeds:
    def __init__(self) -> None:
        self._marks: dict[bytes, Seeded | None] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        outer = torch.get_rng_state()
        self._mark(None)
        try:
            yield
        finally:
            if self._marks.get(_state(), True) is None:
                torch.set_rng_state(outer)
            self._marks.clear()

    def next_draw(self) -> Seeded | None:
        """None unless the constructor has set the seed."""
        if not self._marks:
            return None
        with disable_current_modes():
            state = _state()
            if state not in self._marks:
                draw = Seeded(zlib.crc32(state), None, torch.get_rng_state())
            elif previous := self._marks[state]:
                draw = Seeded(previous.origin, previous, None)
            else:
                return None
            self._mark(draw)
        return draw

    def _mark(self, draw: Seeded | None) -> None:
        state = torch.get_rng_state()
        state.numpy()[_MARKED] = list(zlib.crc32(b"%d" % len(self._marks), 1).to_bytes(4))
        torch.set_rng_state(state)
        self._marks[_state()] = draw


def _state() -> bytes:
    return torch.get_rng_state().numpy().tobytes()
