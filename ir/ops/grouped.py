"""The experts of one rank: tokens sorted by expert, and one grouped matmul for each matrix.

Neither product keeps its rows. They are gathered from the tokens again where dW needs them.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar.ir.ops.attention_kernels import has_fast_cudnn
from autopar.ir.ops.base import SPLIT_BACKWARDS, AddWeightGrad, Gradients, Stage, gradients
from autopar.ir.ops.cost import (
    FP8,
    FUNCTION_CALLS,
    OpCost,
    Site,
    Work,
    dtype_name,
    prices,
    slowdown,
)
from autopar.ir.ops.expert_loads import Load
from autopar.ir.ops.matmul import add_product
from autopar.ir.ops.scaled import Priced
from autopar.ir.ops.scaled_groups import (
    MOST_GROUPS,
    add_fp8_products,
    fp8_product,
    fp8_product_cost,
    fp8_weight_cost,
    has_fp8_kernel,
)
from autopar.ir.placement import portion
from autopar.torch_internals import is_fake

_WAIT_CALLS = 8  # From the end of a wait for a GPU until its next large kernel starts.
_SORT_CALLS = 16


@dataclass(frozen=True)
class Matrices:
    """How to multiply by a stack of them."""

    is_in_out: bool
    fp8: bool = False

    @property
    def flipped(self) -> "Matrices":
        return Matrices(not self.is_in_out, self.fp8)


class Fan(NamedTuple):
    """Rows that each belong to one token."""

    tokens: Tensor  # Each row's.
    by_token: Tensor  # The rows, in the order of their tokens,
    starts: Tensor  # and where each token's begin in that.

    @classmethod
    def of(cls, tokens: Tensor, counts: Tensor) -> "Fan":
        return cls(tokens, tokens.argsort(stable=True), counts.cumsum(0) - counts)

    def spread(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.tokens)

    def summed(self, rows: Tensor, shares: Tensor | None = None) -> Tensor:
        """Unlike `index_add_`, this is repeatable on a GPU, and adds in fp32."""
        if not rows.numel():
            return rows.new_zeros(len(self.starts), rows.shape[1])
        shares = None if shares is None else shares.index_select(0, self.by_token).to(rows.dtype)
        return F.embedding_bag(
            self.by_token, rows, self.starts, mode="sum", per_sample_weights=shares
        )


@dataclass(eq=False)
class Order:
    """A row for each choice of an expert on this rank, sorted by expert."""

    fan: Fan
    choices: Tensor  # Each row's place among all tokens' choices.
    experts: Tensor  # Each row's.
    ends: Tensor  # Of each expert's rows.
    void: Tensor | None  # The rows that count for nothing, if those were not left out.

    @functools.cached_property
    def counts(self) -> list[int]:
        """Without a grouped kernel, the one wait of a layer. A dry run assumes equal loads."""
        if is_fake(self.ends):
            return [
                portion(len(self.choices), len(self.ends), at)[1] for at in range(len(self.ends))
            ]
        ends = self.ends.tolist()
        return [end - start for start, end in zip([0, *ends], ends)]

    def valid(self, of_rows: Tensor) -> Tensor:
        return of_rows if self.void is None else of_rows.masked_fill_(self.void, 0)

    def shares(self, of_choices: Tensor) -> Tensor:
        return self.valid(of_choices.flatten().index_select(0, self.choices))

    def one_hot(self, dtype: torch.dtype) -> Tensor:
        every = torch.arange(len(self.ends), device=self.experts.device)
        return (every.unsqueeze(1) == self.experts).to(dtype)


def sort_choices(ids: Tensor, experts: int, counts: list[int] | None = None) -> Order:
    """The id `experts` chooses none. Unless the host has the `counts` of each expert's rows, it
    cannot leave such rows out, so they go to the last expert with no share.
    """
    flat = ids.flatten().long()
    # Not `bincount`, for which the host waits twice.
    tally = flat.new_zeros(experts + 1).scatter_add_(0, flat, torch.ones_like(flat))
    ends = tally[:experts].cumsum(0, dtype=torch.int32)
    owners, choices = flat.sort(stable=True)
    if counts is None:
        ends[-1:].fill_(len(flat))
        fan = Fan.of(choices // ids.shape[1], flat.new_full(ids.shape[:1], ids.shape[1]))
        return Order(fan, choices, owners.clamp(max=experts - 1), ends, owners == experts)
    owners, choices = owners[: sum(counts)], choices[: sum(counts)]
    fan = Fan.of(choices // ids.shape[1], (ids < experts).sum(1))
    order = Order(fan, choices, owners, ends, None)
    order.counts = counts
    return order


def is_grouped(dtype: torch.dtype, shape: Sequence[int], on_gpu: bool, has_kernel: bool) -> bool:
    """Elsewhere on a GPU torch would loop too, and wait for it in every product."""
    count, *widths = shape
    has_kernel = has_kernel and count < MOST_GROUPS
    supported = dtype == torch.bfloat16 and has_kernel if on_gpu else dtype.itemsize <= 4
    return supported and all(widths) and math.gcd(*widths) * dtype.itemsize % 16 == 0


def _runs_grouped(rows: Tensor, matrices: Tensor) -> bool:
    on_gpu = rows.is_cuda
    has_kernel = on_gpu and (is_fake(rows) or has_fast_cudnn(rows.device))  # The same GPUs have it.
    return len(rows) > 0 and is_grouped(rows.dtype, matrices.shape, on_gpu, has_kernel)


def _grouped_mm(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    if is_fake(left):  # torch's rule for shapes knows only bf16.
        return left.new_empty(*ends.shape[: right.ndim == 2], len(left), right.shape[-1])
    return F.grouped_mm(left, right, offs=ends)


def _product(rows: Tensor, weight: Tensor, order: Order, how: Matrices) -> Tensor:
    if how.fp8:
        return fp8_product(rows, weight, how.is_in_out, order)
    matrices = weight.to(rows.dtype).contiguous()
    matrices = matrices if how.is_in_out else matrices.mT
    if _runs_grouped(rows, matrices):
        return _grouped_mm(rows.contiguous(), matrices, order.ends)
    result = rows.new_empty(len(rows), matrices.shape[2])
    for own, matrix, room in zip(rows.split(order.counts), matrices, result.split(order.counts)):
        torch.mm(own, matrix, out=room)
    return result


def _weight_gradient(
    inputs_and_grads: Callable[[], tuple[Tensor, Tensor]], order: Order, how: Matrices
) -> AddWeightGrad:
    def add(target: Tensor, fresh: bool) -> None:
        left, right = (
            rows.contiguous() for rows in inputs_and_grads()[:: 1 if how.is_in_out else -1]
        )
        if how.fp8:
            add_fp8_products(target, fresh, left, right, order)
            return
        # A CPU's kernel is the loop below, but into new memory.
        if left.is_cuda and _runs_grouped(left, target):
            product = _grouped_mm(left.t(), right, order.ends)
            target.copy_(product) if fresh else target.add_(product)
            return
        for room, a, b in zip(target, left.split(order.counts), right.split(order.counts)):
            add_product(room, fresh, a.t(), b)

    return add


def _add_bias(rows: Tensor, bias: Tensor | None, order: Order) -> Tensor:
    return rows if bias is None else rows.add_(bias.to(rows.dtype).index_select(0, order.experts))


class _Product(torch.autograd.Function):
    """For a weight that is a tensor, not a handle."""

    @staticmethod
    def forward(ctx: Any, op: Any, run: Callable[..., Tensor], *args: Any) -> Tensor:
        ctx.op, ctx.rest = op, args[-2:]
        ctx.save_for_backward(*args[:-2])
        return run(*args)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        needed, args = ctx.needs_input_grad[2:], (*ctx.saved_tensors, *ctx.rest)
        grads, add = SPLIT_BACKWARDS[ctx.op].function(grad, needed, None, *args)
        if needed[1]:
            grads[1] = args[1].new_empty(args[1].shape)
            add(grads[1], True)
        return None, None, *map(grads.get, range(len(args)))


def _up(x: Tensor, weight: Tensor, bias: Any, order: Order, how: Matrices) -> Tensor:
    return _add_bias(_product(order.fan.spread(x), weight, order, how), bias, order)


def experts_up(*args: Any) -> Tensor:
    """From tokens to rows."""
    return _Product.apply(experts_up, _up, *args)


@gradients(experts_up, weight=1, saves_for_weight=(0,), is_product=True)
def _up_gradients(
    grad: Tensor,
    needed: Sequence[bool],
    _: None,
    x: Tensor,
    weight: Tensor,
    __: Any,
    order: Order,
    how: Matrices,
) -> Gradients:
    grads = {}
    if needed[0]:
        grads[0] = order.fan.summed(_product(grad, weight, order, how.flipped))
    if needed[2]:
        grads[2] = order.one_hot(grad.dtype) @ grad
    return grads, _weight_gradient(lambda: (order.fan.spread(x), grad), order, how)


def _down(
    rows: Tensor, weight: Tensor, bias: Any, shares: Tensor, order: Order, how: Matrices
) -> Tensor:
    if how.fp8:  # It rounds the same rows that dW does.
        own = order.shares(shares).to(rows.dtype).unsqueeze(1)
        rows = _product(rows * own, weight, order, how)
        if bias is not None:
            rows += bias.to(rows.dtype).index_select(0, order.experts).mul_(own)
        return order.fan.summed(rows)
    rows = _add_bias(_product(rows, weight, order, how), bias, order)
    return order.fan.summed(rows, order.shares(shares))


def experts_down(*args: Any) -> Tensor:
    """From rows to tokens, each the sum of its rows times their shares."""
    return _Product.apply(experts_down, _down, *args)


@gradients(experts_down, weight=1, saves=(0, 2, 3), is_product=True)
def _down_gradients(
    grad: Tensor,
    needed: Sequence[bool],
    _: None,
    rows: Tensor,
    weight: Tensor,
    bias: Any,
    shares: Tensor,
    order: Order,
    how: Matrices,
) -> Gradients:
    """A share's gradient is found before the matrix, so the rows after that need not be kept."""
    own = order.shares(shares).to(rows.dtype).unsqueeze(1)
    arriving, grads = order.fan.spread(grad), {}
    unshared = _product(arriving, weight, order, how.flipped)
    if needed[2]:
        grads[2] = (order.one_hot(grad.dtype) * own.t()) @ arriving
    if needed[3]:
        of_rows = (unshared * rows).sum(1, dtype=shares.dtype)
        if bias is not None:
            of_rows += arriving.mul_(bias.index_select(0, order.experts)).sum(1, dtype=shares.dtype)
        every = shares.new_zeros(shares.numel())
        grads[3] = every.index_copy_(0, order.choices, order.valid(of_rows)).view(shares.shape)
    if needed[0]:
        grads[0] = unshared.mul_(own)
    return grads, _weight_gradient(lambda: (rows * own, order.fan.spread(grad)), order, how)


def _is_priced_grouped(site: Site, dtype: torch.dtype, *shape: int) -> bool:
    if dtype == FP8:
        return has_fp8_kernel(site, *shape)
    cluster = site.cluster
    return is_grouped(dtype, shape, cluster.device_type == "cuda", cluster.device.has_grouped_mm)


def sorting_cost(site: Site, load: Load) -> Work:
    return site.copies(*[16 * load.rows] * 4).plus(Work(0, _SORT_CALLS))


def waited_for(site: Site, work: Work) -> Work:
    """The host waits for the GPU, and so loses its lead."""
    cluster = site.cluster
    if cluster.device_type != "cuda":
        return work
    return work._replace(device_s=work.seconds(cluster) + _WAIT_CALLS * cluster.launch_s)


def sort_for(ids: Tensor, experts: int, how: Matrices) -> Order:
    """The stage for tokens that stay on their rank. Its price depends on what follows."""
    return sort_choices(ids, experts)


@prices(sort_for, probed=False)
def _sort_cost(site: Site, cost: OpCost) -> None:
    load, stage = Load.at(site, cost), cast(Stage, site.node)
    cost.forward, dtype = sorting_cost(site, load), stage.operands[0].dtype
    shape = load.experts, load.width, load.wide, load.narrow
    if not _is_priced_grouped(site, FP8 if stage.args[2].fp8 else dtype, *shape):
        cost.forward = waited_for(site, cost.forward)


@prices(experts_up, probed=False)
@prices(experts_down, probed=False)
def _product_cost(site: Site, cost: OpCost) -> None:
    load, cluster, node = Load.at(site, cost), site.cluster, site.node
    (x, weight, bias), is_up = node.args[:3], node.op is experts_up
    inner, size, count = load.wide if is_up else load.narrow, x.dtype.itemsize, load.experts
    grouped, each = (
        _is_priced_grouped(site, x.dtype, count, load.width, inner),
        -(-load.rows // count),
    )
    fp8 = node.args[-1].fp8
    is_one_kernel = not fp8 and grouped and cluster.device_type == "cuda"
    batch = count if is_one_kernel else 1

    def matmul(m: int, n: int, k: int, is_of_weight: bool = False) -> Priced:
        if fp8 and is_of_weight:
            return fp8_weight_cost(site, count, k, m, n)
        if fp8:
            return fp8_product_cost(site, count, m, n, k, weight.dtype)
        seconds = cluster.matmul_s(m, n, k, dtype_name(x.dtype), batch) * count / batch
        factor = slowdown(cluster, x.dtype, load.width, inner)
        return Priced(Work(seconds * factor, 3 if batch > 1 else 2 * count), 0)

    outer_bytes, inner_bytes = load.rows * load.width * size, load.rows * inner * size
    matrices = count * load.width * inner * size
    cast_bytes = matrices * (weight.dtype != x.dtype and not fp8)
    around = site.copies(*[cost.sizes[1] + matrices] * bool(cast_bytes)).plus(
        Work(0, FUNCTION_CALLS)
    )
    if bias is not None:
        around = around.plus(site.copies(4 * (inner_bytes if is_up else outer_bytes)))
    spread = site.copies(2 * outer_bytes)
    inwards, inward_scratch = matmul(each, inner, load.width)
    outwards, outward_scratch = matmul(each, load.width, inner)
    inwards, outwards = inwards.plus(spread).plus(around), outwards.plus(around).plus(Work(0, 4))
    if fp8 and not is_up:
        outwards, outward_scratch = (
            outwards.plus(site.copies(2 * inner_bytes)),
            outward_scratch + inner_bytes,
        )
    ahead, back = (inward_scratch, outward_scratch)[:: 1 if is_up else -1]
    outwards = outwards.plus(site.copies(outer_bytes + load.visitors * load.width * size))
    if is_up:
        cost.forward, cost.backward = inwards, outwards if x.requires_grad else around
    else:
        shared = site.copies(3 * inner_bytes, inner_bytes, 2 * inner_bytes).plus(Work(0, 6))
        cost.forward, cost.backward = outwards, inwards.plus(shared)
    cost.forward_scratch = outer_bytes + cast_bytes + ahead
    cost.backward_scratch = outer_bytes + max(cast_bytes, inner_bytes * (not is_up)) + back
    saves_input = weight.requires_grad or not is_up
    cost.saved = frozenset([0] * saves_input + [*range(2, len(node.inputs))])
    if weight.requires_grad:
        wide = (site.grad_dtype or weight.dtype).itemsize
        work, scratch = matmul(inner, load.width, each, is_of_weight=True)
        work = work.plus(spread)
        work = work if is_up else work.plus(site.copies(2 * inner_bytes))
        if is_one_kernel or fp8 or wide != size:
            work = work.plus(site.copies(matrices + 2 * matrices // size * wide))
        cost.backward_scratch = max(
            cost.backward_scratch,
            outer_bytes + inner_bytes * (not is_up) + matrices * is_one_kernel + scratch,
        )
        if site.direct:
            cost.weight_grad = work
        else:
            cost.backward = cost.backward.plus(work)
