"""Where the trainers' kernels cost other than autopar's: each function corrects one op's price."""

from dataclasses import replace
from typing import Any, cast

from autopar.costmodel.hardware.device import Device
from autopar.ir.ops.attention import attention, rotary
from autopar.ir.ops.base import Stage, aten
from autopar.ir.ops.cost import Hiding, OpCost, Site, Work
from autopar.ir.ops.dispatch import combine, dispatch, give_back, receive
from autopar.ir.ops.expert_loads import Load
from autopar.ir.ops.experts import activate
from autopar.ir.ops.grouped import experts_down, experts_up
from autopar.ir.ops.matmul import linear
from autopar.runtime.lower.partition import BlockProgram, Call, Move

# Of FlashAttention 2's rate, forward and backward, by PyTorch's announcement of FlexAttention.
_FLEX_RATES = 0.9, 0.85


def _times(work: Work, factor: float) -> Work:
    return work._replace(device_s=work.device_s * factor)


def _load(site: Site) -> Load:
    return Load.at(site, OpCost([]))


def _is_silu(node: Any) -> bool:
    return node is not None and node.op is aten.silu.default


def fused_swiglu(site: Site, cost: OpCost) -> None:
    """One kernel each way, which keeps only the two halves."""
    node = site.node
    if _is_silu(node):
        cost.forward = cost.backward = Work()
        cost.views, cost.saved, cost.passed_grads = True, frozenset(), frozenset([0])
    elif node.op is activate or any(_is_silu(value.node) for value in node.inputs):
        cost.forward, cost.backward = (site.copies(n * cost.sizes[-1]) for n in (3, 5))
        cost.saved, cost.saved_bytes = frozenset(range(len(node.inputs))), 0
        cost.forward_scratch = cost.backward_scratch = 0


def fused_rotary(site: Site, cost: OpCost) -> None:
    if site.node.op is rotary:
        cost.forward = cost.backward = site.copies(2 * cost.sizes[0])
        cost.forward_scratch = cost.backward_scratch = 0


def rotary_in_fp32(site: Site, cost: OpCost) -> None:
    """A cast up, a product, and a cast down."""
    if site.node.op is rotary:
        size = cost.sizes[0]
        cost.forward = cost.backward = site.copies(3 * size, 4 * size, 3 * size)
        cost.forward_scratch = cost.backward_scratch = 4 * size


def separate_accumulation(site: Site, cost: OpCost) -> None:
    """Autograd makes dW in half precision, and FSDP then copies it to its fp32 buffer."""
    if site.node.op is linear and site.direct:
        cost.weight_grad = cost.weight_grad.plus(site.copies(3 * cost.sizes[1]))


def flex_attention(site: Site, cost: OpCost, device: Device) -> None:
    """On parts of a sequence it first gathers all keys and values, and keeps them."""
    if site.node.op is not attention:
        return
    cost.forward, cost.backward = (
        _times(work, device.flash_slowdown / rate)
        for work, rate in zip((cost.forward, cost.backward), _FLEX_RATES)
    )
    if site.part and (ranks := len(site.part.lengths)) > 1:
        gathered = ranks * sum(cost.sizes[1:3])
        cost.hiding = Hiding(), Hiding()
        cost.saved_bytes += gathered
        cost.backward_scratch += gathered


def a_row_for_each_choice(site: Site, cost: OpCost) -> None:
    """A token is copied for each of its experts before it travels, and the copies are kept."""
    node = site.node
    if node.op not in (dispatch, receive, experts_up, experts_down, give_back, combine):
        return
    load, values = _load(site), (*node.inputs, *node.outputs)
    copies = load.rows / max(load.visitors, 1)
    for at, value in enumerate(values):
        if value not in cast(Stage, node).operands and value.name in ("visitors", "on the way"):
            cost.sizes[at] = round(cost.sizes[at] * copies)
    if node.op in (dispatch, combine):
        cost.forward, cost.backward = _times(cost.forward, copies), _times(cost.backward, copies)
    if node.op not in (experts_up, experts_down):
        cost.load *= copies
    elif node.op is experts_up and site.ranks == 1:
        cost.saved_bytes += load.rows * load.width * values[0].dtype.itemsize


def shares_after_the_experts(site: Site, cost: OpCost) -> None:
    """The experts' results are weighted in fp32, and kept for the shares' gradient."""
    if site.node.op is experts_down:
        load = _load(site)
        wide = 4 * load.rows * load.width
        weighting = site.copies(1.5 * wide, 2 * wide, 1.5 * wide)
        cost.forward, cost.backward = cost.forward.plus(weighting), cost.backward.plus(weighting)
        cost.saved_bytes += wide


def sequence_first(block: BlockProgram, costs: list[OpCost]) -> list[OpCost]:
    """Megatron's sequence parallelism. With the sequence outermost, its collectives copy nothing.

    Matmuls keep a rank's part of their input, and gather it again beside their backward.
    """
    costs = list(costs)
    for at, move in enumerate(block.body):
        kinds = {s.kind for s in move.forward if s.axis == "tp"} if isinstance(move, Move) else ()
        if "allgather" in kinds or "reduce_scatter" in kinds:
            idle = _times(costs[at].forward, 0)
            costs[at] = replace(costs[at], forward=idle, backward=idle, forward_scratch=0)
        for place, call in enumerate(block.body) if "allgather" in kinds else ():
            cost = costs[place]
            if isinstance(call, Call) and call.inputs[0] in move.outputs and 0 in cost.saved:
                scratch = cost.backward_scratch + cost.sizes[0]
                costs[place] = replace(cost, saved=cost.saved - {0}, backward_scratch=scratch)
                costs[at].saved = frozenset([0])
    return costs
