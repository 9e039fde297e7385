"""A mixture of experts as one op. Tokens travel to their experts, and none is dropped."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar.ir.graph import Node, Value, derived
from autopar.ir.ops.base import TRANSFER, Stage, is_traced, primitive, rule, staged
from autopar.ir.ops.cost import UNPROBED, OpCost, Site, prices
from autopar.ir.ops.dispatch import combine, dispatch, give_back, plan_trips, receive
from autopar.ir.ops.expert_loads import Load
from autopar.ir.ops.grouped import Matrices, experts_down, experts_up, sort_for
from autopar.ir.rules import Rule
from autopar.ir.sizes import quotient


@dataclass(frozen=True)
class ExpertForm:
    """How one expert computes: `down(activate(up(x)))`."""

    activate: Callable[[Tensor], Tensor]
    transposed: bool  # The matrices are [in, out].
    splittable: bool  # `activate` works on any columns that are taken alike from each half.
    interleaved: bool = False  # The halves are the even and the odd columns.
    fp8: bool = False  # A plan runs the products so.


@primitive
def experts(x: Tensor, ids: Tensor, shares: Tensor, form: ExpertForm, *matrices: Any) -> Tensor:
    """Row t is the sum over k of shares[t, k] * expert ids[t, k](x[t]).

    `matrices` are up, down and their biases (or None), each stacked by expert. The id after the
    last adds nothing, as in transformers. This is the definition: a plan runs the stages below.
    """
    if is_traced(x):
        return torch.empty_like(x)
    result = torch.zeros_like(x)
    for expert in range(len(matrices[0])):
        up, down, *biases = (None if m is None else m[expert].to(x.dtype) for m in matrices)
        first, second = (w.t() if form.transposed else w for w in (up, down))  # type: ignore[union-attr]
        tokens, choices = torch.where(ids == expert)
        own = shares[tokens, choices, None].to(x.dtype)
        # The shares come before the second matrix, where they decide how fp8 rounds.
        rows = F.linear(form.activate(F.linear(x[tokens], first, biases[0])) * own, second)  # type: ignore[arg-type]
        rows = rows if biases[1] is None else rows + biases[1] * own
        result = result.index_add(0, tokens, rows.to(x.dtype))
    return result


UNPROBED.add(experts)


@rule(experts)
def experts_rule(x: Value, ids: Value, shares: Value, form: ExpertForm, *matrices: Any) -> Rule:
    up, down, up_bias, down_bias = matrices
    hidden = down.shape[1 if form.transposed else 2]
    halves = quotient(up.shape[2 if form.transposed else 1], hidden)
    paired = "(f _g)" if form.interleaved else "(_g f)"
    wide, narrow = (paired, "f") if form.splittable and halves else ("_", "_")
    terms = ["t _", "t _", "t _"]
    terms += (
        [f"e _ {wide}", f"e {narrow} _"] if form.transposed else [f"e {wide} _", f"e _ {narrow}"]
    )
    terms += [f"e {wide}"] * (up_bias is not None) + ["e _"] * (down_bias is not None)
    return Rule(
        f"{', '.join(terms)} -> t _",
        sums="f",
        addends=(len(terms) - 1,) if down_bias is not None else (),
        routes={"e": "t"},
    )


def activate(rows: Tensor, form: ExpertForm) -> Tensor:
    return form.activate(rows)


@prices(activate)
def _activation_cost(site: Site, cost: OpCost) -> None:
    """It is probed on a row for each token."""
    times = Load.at(site, cost).rows / max(site.shapes[0][0], 1)
    cost.forward, cost.backward = (
        work._replace(device_s=work.device_s * times) for work in (cost.forward, cost.backward)
    )
    cost.saved_bytes, cost.forward_scratch, cost.backward_scratch = (
        round(size * times)
        for size in (cost.saved_bytes, cost.forward_scratch, cost.backward_scratch)
    )


@staged(experts, weights=(3, 4))
@derived
def _stages(node: Node, is_routed: bool, slices: int, spread: float) -> list[Stage]:
    # One value may be two operands, in different layouts.
    args: list[Any] = [replace(arg) if isinstance(arg, Value) else arg for arg in node.args]
    x, ids, shares, form, up, down, up_bias, down_bias = args
    operands = tuple(arg for arg in args if isinstance(arg, Value))
    stored = Matrices(form.transposed, form.fp8)
    stages: list[Stage] = []

    def made(name: str, like: Value = x, width: Any = 1, kind: str = "result") -> Value:
        return Value((x.shape[0], width), like.dtype, kind, name, hoisted=False, has_data=True)

    def run(op: Any, args: tuple[Any, ...], *outputs: Value, carries: bool = False) -> Any:
        how: Any = {"operands": operands, "slices": slices, "spread": spread, "carries": carries}
        stages.append(stage := Stage(op, args, {}, outputs, node.module, node.unit, **how))
        learns = node.outputs[0].requires_grad and any(v.requires_grad for v in stage.inputs)
        for value in outputs:
            value.requires_grad = learns and value.dtype.is_floating_point
        return outputs if len(outputs) > 1 else outputs[0]

    def plain(name: str) -> Value:
        return Value((), torch.uint8, name=name, hoisted=False)

    def here(tokens: Value, shares: Value, order: Value, name: str) -> Value:
        wide = made("wide rows", width=up.shape[2 if form.transposed else 1])
        rows = run(experts_up, (tokens, up, up_bias, order, stored), wide)
        rows = run(activate, (rows, form), made("narrow rows"))
        return run(experts_down, (rows, down, down_bias, shares, order, stored), made(name))

    if not is_routed:
        here(x, shares, run(sort_for, (ids, up.shape[0], stored), plain("order")), "result")
        return stages
    trips = run(plan_trips, (ids, slices), plain("trips"))
    outward, homeward = ([made("on the way", kind=TRANSFER) for _ in range(slices)] for _ in "ab")
    run(dispatch, (x, ids, shares, trips), *outward)
    for at in range(slices):
        arrived = made("visitors"), made("shares", shares), plain("order")
        run(receive, (outward[at], trips, at), *arrived)
        run(give_back, (here(*arrived, "visitors"), trips, at), homeward[at], carries=True)
    run(combine, (trips, *homeward), made("result"), carries=True)
    return stages
