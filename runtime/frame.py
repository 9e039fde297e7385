"""One block's run on one micro-batch: what its generated code calls, and what backward needs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.runtime.moves import BoundStep, Reshard, run_steps
from autopar.runtime.partition import Call, Move
from autopar.runtime.weight_ops import Handle, WeightEmbedding, WeightLinear, Work


class Frame:
    def __init__(self, seed: int, generator: torch.Generator, anchor: Tensor, split: bool) -> None:
        self._seed, self._generator, self._anchor = seed, generator, anchor
        self._split = split  # All weight gradients wait for the schedule's BW action.
        self._kept: dict[int, list[Tensor]] = {}
        self._deferred: list[Work] = []
        self.feeds: list[Any] = []
        self.outputs: Sequence[Tensor] = ()

    @torch.compiler.disable
    def seed(self, op: int, stream: int) -> None:
        """Seeding each random op makes recompute replay it."""
        self._generator.manual_seed(hash((self._seed, op, stream)) & (1 << 63) - 1)

    def later(self, work: Work) -> None:
        self._deferred.append(work) if self._split else work()

    def run_deferred(self) -> None:
        while self._deferred:
            self._deferred.pop(0)()

    def linear(
        self, x: Tensor, weight: Handle, bias: Any, transposed: bool, call: Call, at: int
    ) -> Tensor:
        anchor = self._anchor if weight.trained else None
        later = self._deferred.append if call.defer else self.later
        kept = self._kept.pop(at, None)
        replay = kept is not None
        result: Tensor = WeightLinear.apply(anchor, x, bias, weight, transposed, later, kept)
        if call.keep and not replay:
            shape_only = call.keep == "shape"
            self._kept[at] = [
                result.new_empty(()).expand(result.shape) if shape_only else result.detach()
            ]
        return result

    def embedding(self, table: Handle, ids: Tensor, padding: int, part: Any) -> Tensor:
        anchor = self._anchor if table.trained else None
        return WeightEmbedding.apply(anchor, ids, table, padding, part, self.later)

    @torch.compiler.disable
    def move(
        self, x: Tensor, steps: tuple[list[BoundStep], list[BoundStep]], move: Move, at: int
    ) -> Tensor:
        kept = self._kept.pop(at, None)

        def compute(x: Tensor) -> Tensor:
            return kept[0] if kept else run_steps(x, steps[0], owned=move.owned[0])

        meanwhile = self.run_deferred if move.overlap and not self._split else None
        result: Tensor = Reshard.apply(x, compute, (steps[1], meanwhile, move.owned[1]))
        if move.keep and not kept:
            self._kept[at] = [result.detach()]
        return result
