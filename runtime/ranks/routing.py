"""How unevenly tokens have gone to the ranks of their experts."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

import torch.distributed as dist

from autopar.ir.ops.expert_loads import busiest_load, excess_per_spread


@dataclass
class RoutingRecord:
    """Rows, summed over layers and micro-batches."""

    spread: float = 0  # As the plan assumes it.
    busiest: float = 0
    priced: float = 0
    even: float = 0  # What the rank with the most experts would get under equal loads,
    per_spread: float = 0  # and how much more predictions give it for each unit of load_spread.

    def note(self, loads: Sequence[int], experts: Sequence[int], choices: int) -> None:
        even = sum(loads) * max(experts) / sum(experts)
        self.busiest += max(loads)
        self.priced += even * busiest_load(self.spread, sum(experts), len(experts), choices)
        self.even += even
        self.per_spread += even * excess_per_spread(sum(experts), len(experts))

    def of_all_ranks(self) -> dict[str, float] | None:
        """The busiest rank's load over an even one. All ranks must call."""
        records: list[tuple[float, ...]] = [()] * dist.get_world_size()
        dist.all_gather_object(records, astuple(self))
        _, busiest, priced, even, per_spread = map(sum, zip(*records))
        if not per_spread:
            return None
        return {
            "seen": busiest / even,
            "priced": priced / even,
            "load_spread": max(busiest - even, 0) / per_spread,
        }
