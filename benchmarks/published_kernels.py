"""The prices of kernels that other trainers have and autopar lacks, from what those kernels move.

The Program is autopar's own. Only the costs of some of its ops are replaced.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

from autopar.costmodel.simulate.block import BlockPricer
from autopar.ir.ops.attention import attention
from autopar.ir.ops.cost import FUNCTION_CALLS, PRICERS, Hiding, OpCost, Site, Work, slowdown
from autopar.ir.ops.dispatch import combine, dispatch, give_back, receive
from autopar.ir.ops.expert_loads import Load, expected_visitors
from autopar.ir.ops.fp8_linear import fp8_linear
from autopar.ir.ops.grouped import experts_down, experts_up
from autopar.ir.ops.losses import cross_entropy
from autopar.ir.ops.matmul import linear
from autopar.runtime.lower.partition import BlockProgram, Call, Move

_OWN = PRICERS.copy()
_CAST_BYTES = 4  # To fp8: one read of bf16, and a write each for rows and for columns.


class Trainer(NamedTuple):
    transformer_engine: bool = False
    sequence_parallel: bool = False
    fp8: bool = False  # With casts that are fused, and with inputs that are gathered in fp8.
    overlaps_tp: bool = False  # Each of tp's collectives runs in pieces, beside its matmul.
    loss_in_place: bool = False
    sends_to: str = "rank"  # A token travels once to each "expert", "rank" or, in DeepEP, "node".
    replays: str = ""  # Megatron's selective recompute: "core_attn" or "mla_up_proj".

    @property
    def hides_input_grad(self) -> bool:
        return self.transformer_engine or self.overlaps_tp


def _products(site: Site, cost: OpCost, fp8: bool, m: int, n: int, k: int, count: int = 1) -> None:
    """Weights are cast once a step, and dW is added within its matmul."""
    cluster, x = site.cluster, site.node.inputs[0]

    def product(*shape: int) -> Work:
        seconds = cluster.matmul_s(*shape, "fp8" if fp8 else "bf16", count)
        return Work(seconds * slowdown(cluster, x.dtype, n, k), FUNCTION_CALLS + count)

    cost.forward = product(m, n, k).plus(site.copies(*[_CAST_BYTES * count * m * k] * fp8))
    cost.backward = product(m, k, n).plus(site.copies(*[_CAST_BYTES * count * m * n] * fp8))
    adding_s = cluster.memory_s(2 * count * n * k * (site.grad_dtype or x.dtype).itemsize)
    cost.weight_grad = Work(max(product(n, k, m).device_s, adding_s), count)
    cost.forward_scratch, cost.backward_scratch = 0, 2 * n * k  # A stand-in for autograd's dW.
    if fp8:
        cost.saved, cost.saved_bytes = cost.saved - {0}, count * m * k


def _linear(trainer: Trainer, site: Site, cost: OpCost) -> None:
    _OWN[linear](site, cost)
    m, k, n = math.prod(site.shapes[0][:-1]), site.shapes[0][-1], site.shapes[-1][-1]
    _products(site, cost, site.node.op is fp8_linear, m, n, k)
    ranks = round(site.node.outputs[0].shape[-1] / n)
    if trainer.transformer_engine and trainer.sequence_parallel and ranks > 1:
        # It keeps its part of the input, and gathers again for dW.
        whole = cost.saved_bytes or cost.sizes[0]
        cost.saved, cost.saved_bytes = cost.saved - {0}, whole // ranks
        cost.backward_scratch += whole
    if trainer.replays == "mla_up_proj" and site.node.module.endswith("_up"):
        cost.backward = cost.backward.plus(cost.forward)


def _experts(trainer: Trainer, site: Site, cost: OpCost) -> None:
    """Rows are copied into the experts' order and back, and the copies are kept."""
    _OWN[site.node.op](site, cost)
    load, is_up = Load.at(site, cost), site.node.op is experts_up
    n, k = (load.wide, load.width) if is_up else (load.width, load.narrow)
    _products(site, cost, trainer.fp8, -(-load.rows // load.experts), n, k, load.experts)
    rows = 2 * load.rows * load.width
    cost.forward, cost.backward = (
        work.plus(site.copies(2 * rows)) for work in (cost.forward, cost.backward)
    )
    cost.forward_scratch, cost.backward_scratch = rows * (not is_up), cost.backward_scratch + rows
    if is_up and not trainer.fp8:
        cost.saved, cost.saved_bytes = cost.saved - {0}, rows


def _sending(trainer: Trainer, site: Site, cost: OpCost) -> None:
    _OWN[site.node.op](site, cost)
    load, (_, ids, _, up, *_) = Load.at(site, cost), site.node.operands
    nodes = site.ranks // site.cluster.devices_per_domain
    if trainer.sends_to == "expert":  # Where tp splits the experts, each rank sends its part.
        cost.load *= load.rows / load.visitors * load.wide / up.shape[1]
    elif nodes > 1:
        experts = up.shape[0]
        trips = nodes * expected_visitors(load.tokens, ids.shape[1], experts, experts // nodes)
        cost.load *= trips / load.visitors


def _attention(trainer: Trainer, site: Site, cost: OpCost) -> None:
    _OWN[attention](site, cost)
    if share := sum(one.share for one in cost.hiding) / 2:
        # A ring's tokens are loaded in their balanced order, so only its hops remain.
        cost.load, cost.hiding = share, tuple(Hiding(1, one.beside_s) for one in cost.hiding)
    if trainer.replays == "core_attn":
        cost.backward = cost.backward.plus(cost.forward)
    if trainer.replays == "mla_up_proj":
        cost.saved -= {0, 1, 2}
        cost.backward_scratch += sum(cost.sizes[:3])


def _loss_in_place(site: Site, cost: OpCost) -> None:
    """Forward writes the gradient over the logits."""
    logits = cost.sizes[0]
    cost.forward, cost.backward = site.copies(3 * logits), site.copies(2 * logits)
    cost.saved, cost.saved_bytes = frozenset(), logits
    cost.forward_scratch, cost.backward_scratch = -logits, 0


def _kinds(step: Call | Move, backward: bool) -> set[str]:
    """Of its collectives along tp."""
    steps = (step.backward if backward else step.forward) if isinstance(step, Move) else ()
    return {one.kind for one in steps if one.axis == "tp"} & {"allgather", "reduce_scatter"}


class _Pricer(BlockPricer):
    trainer: Trainer

    def collectives_s(self, instruction: Call | Move, backward: bool) -> float:
        seconds = super().collectives_s(instruction, backward)
        kinds, gather = _kinds(instruction, backward), 0.5 if self.trainer.fp8 else 1.0
        if "allgather" in kinds:
            return seconds * gather
        gathers_again = bool(kinds) and backward and self.trainer.transformer_engine
        return seconds * (1 + gather * gathers_again)

    def _steps(self, pattern: int, block: BlockProgram) -> list[OpCost]:
        costs, trainer = list(super()._steps(pattern, block)), self.trainer
        for at, step in enumerate(block.body):
            if not _kinds(step, False):
                continue
            beside = [
                cost
                for cost, call in zip(costs, block.body)
                if isinstance(call, Call) and call.is_product
                if call.inputs[0] in step.outputs or call.outputs[0] in step.inputs
            ]
            forward_s = sum(cost.forward.device_s for cost in beside) * trainer.overlaps_tp
            backward_s = sum(cost.backward.device_s for cost in beside) * trainer.overlaps_tp
            if "allgather" in _kinds(step, False) and trainer.hides_input_grad:
                backward_s = sum(cost.backward.plus(cost.weight_grad).device_s for cost in beside)
            costs[at] = replace(costs[at], hiding=(Hiding(1, forward_s), Hiding(1, backward_s)))
            if trainer.transformer_engine:  # The sequence is its outermost dim: nothing is copied.
                idle = Work(0, costs[at].forward.calls)
                costs[at] = replace(costs[at], forward=idle, backward=idle, forward_scratch=0)
        return costs


@contextlib.contextmanager
def priced_as(trainer: Trainer) -> Iterator[type[BlockPricer]]:
    """Prices are remembered by cluster, so each Trainer needs one of its own."""
    forms = {fp8_linear: _linear} if trainer.fp8 else {}
    if trainer.transformer_engine:
        forms |= {linear: _linear, attention: _attention}
        forms |= {experts_up: _experts, experts_down: _experts}
    if trainer.sends_to != "rank":
        forms |= dict.fromkeys((dispatch, receive, give_back, combine), _sending)
    pricers = {op: functools.partial(pricer, trainer) for op, pricer in forms.items()}
    if trainer.loss_in_place:
        pricers[cross_entropy] = _loss_in_place
    with mock.patch.dict(PRICERS, pricers):
        yield type("Pricer", (_Pricer,), {"trainer": trainer})
