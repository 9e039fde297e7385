"""A layer's product is the same whichever library runs it."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from exactness import check_contexts, planner, random_plan
from small_models import gpt2, llama, tokens

from autopar.ir.ops import cpu_product
from autopar.runtime.ranks.launch import run_ranks

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@contextlib.contextmanager
def at_every_size():
    spy = mock.Mock(wraps=cpu_product.onednn_linear)
    forced = {"prefers_onednn": lambda: True, "_LEAST_PRODUCTS": 1, "onednn_linear": spy}
    with mock.patch.multiple(cpu_product, **forced):
        yield spy


@pytest.fixture
def onednn():
    with at_every_size() as spy:
        yield spy


def layouts(*shape):
    yield torch.randn(shape)
    yield torch.randn(shape[::-1]).permute(*range(len(shape))[::-1])
    yield torch.randn(*shape[:-1], 2 * shape[-1])[..., ::2]
    yield torch.randn(torch.Size(shape).numel() + 3)[3:].view(shape)
    yield torch.randn(shape[-1]).expand(shape)


@pytest.mark.parametrize(
    ("rows", "inner", "outer"),
    [((3, 4), 33, 17), ((1,), 8, 9), ((7,), 1, 9), ((7,), 8, 1), ((), 8, 9), ((0,), 8, 9)],
)
def test_every_layout(onednn, rows, inner, outer):
    torch.manual_seed(0)
    operands = layouts(*rows, inner), layouts(outer, inner), [None, *layouts(outer)]
    for x, weight, bias in itertools.product(*operands):
        found = cpu_product.product(x, weight, bias)
        torch.testing.assert_close(found, F.linear(x, weight, bias))
    assert onednn.called == (rows not in [(), (0,)])


def test_changing_lengths_bring_it_few_shapes(onednn):
    for rows in range(512, 2048):
        cpu_product.product(torch.zeros(rows, 2), torch.zeros(2, 2))
    assert onednn.call_count == 8


def test_history_autocast_and_the_switch_are_respected(onednn):
    x, weight = torch.randn(4, 8), torch.randn(6, 8)
    assert cpu_product.product(x.clone().requires_grad_(), weight).grad_fn
    with torch.autocast("cpu", torch.bfloat16):
        assert cpu_product.product(x, weight).dtype == torch.bfloat16
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        cpu_product.product(x, weight)
    assert not onednn.called


def check_with_onednn(*args):
    with at_every_size() as spy:
        check_contexts(*args)
    return spy.called


@pytest.mark.parametrize("build", [llama, gpt2])
def test_random_plans_match_one_process(build):
    batches = [tokens(seed, rows=8, length=8) for seed in range(2)]
    plan = planner(build, batches[0])
    contexts = [random_plan(plan, seed, 2, 4) for seed in range(3)]
    contexts.append(plan("tp=2", {"fused_passes.linear_cross_entropy": True}))
    assert all(run_ranks(check_with_onednn, 2, build, batches, contexts))
