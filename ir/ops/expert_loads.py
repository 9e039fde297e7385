"""How many rows a rank's experts are expected to get, and so what each stage holds."""

import math
from statistics import NormalDist
from typing import NamedTuple, cast

from autopar.ir.ops.base import Stage
from autopar.ir.ops.cost import OpCost, Site

_INDEX_BYTES = 8


def expected_visitors(tokens: int, choices: int, experts: int, held: int) -> int:
    """The tokens that choose one or more of `held` experts, if all choices are equally likely."""
    choices = min(choices, experts)
    return round(tokens * (1 - math.comb(experts - held, choices) / math.comb(experts, choices)))


def excess_per_spread(experts: int, ranks: int) -> float:
    """How far the busiest rank is above the mean, if the experts' loads are independent.

    The expected largest of several normal draws is by Blom (1958).
    """
    ranks = min(ranks, experts)
    return NormalDist().inv_cdf((ranks - 0.375) / (ranks + 0.25)) * math.sqrt(ranks / experts)


def busiest_load(spread: float, experts: int, ranks: int, choices: int) -> float:
    """Over an even one. At worst a rank gets all rows, or all tokens for each of its experts."""
    worst = experts / max(-(-experts // ranks), choices)
    return max(min(1 + spread * excess_per_spread(experts, ranks), worst), 1)


class Load(NamedTuple):
    """Of one slice of the tokens, on the busiest rank."""

    tokens: int  # Its own.
    visitors: int  # Those that its experts see.
    rows: int  # A visitor is one for each expert here that it chose.
    experts: int
    width: int
    wide: int  # After the first matrix,
    narrow: int  # and before the second.
    imbalance: float

    @classmethod
    def at(cls, site: Site, cost: OpCost) -> "Load":
        """Also sets the sizes of the stage's operands."""
        stage = cast(Stage, site.node)
        (_, width), (tokens, choices), _, up, down = site.shapes[:5]
        tokens, held, ranks = -(-tokens // stage.slices), max(up[0], 1), site.ranks
        experts = cast(int, stage.operands[3].shape[0])
        imbalance = busiest_load(stage.spread, experts, ranks, choices)
        visitors = ranks * expected_visitors(tokens, choices, experts, held)
        load = cls(
            tokens,
            min(round(visitors * imbalance), ranks * tokens),
            round(ranks * tokens * choices * held / experts * imbalance),
            held,
            width,
            math.prod(up[1:]) // width,
            math.prod(down[1:]) // width,
            imbalance,
        )
        elements = {
            "wide rows": load.rows * load.wide,
            "narrow rows": load.rows * load.narrow,
            "visitors": load.visitors * width,
            "shares": load.visitors * choices,
            "on the way": (visitors + load.visitors) * width,
            "order": 4 * load.rows * _INDEX_BYTES,
            "trips": 2 * stage.slices * visitors * _INDEX_BYTES,
            "result": math.prod(site.shapes[-1]),
        }
        own = dict(zip(stage.operands, map(math.prod, site.shapes)))
        cost.sizes = [
            (own[value] if value in own else elements[value.name]) * value.dtype.itemsize
            for value in (*stage.inputs, *stage.outputs)
        ]
        return load
