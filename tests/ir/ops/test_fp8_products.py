"""The casts and products of fp8, and which of a model's products get them."""

import pytest
import torch
import torch.nn.functional as F
from small_models import llama, mixtral, tokens
from torch import nn

from autopar import Job, Strategy
from autopar.costmodel.presets import preset
from autopar.errors import PlanError
from autopar.frontend.capture import capture
from autopar.frontend.job import default_loss
from autopar.ir.ops import scaled
from autopar.ir.ops.fp8_linear import fp8_linear
from autopar.ir.ops.scaled import scaled_product, to_fp8
from autopar.ir.plan.precision import Precision
from autopar.planner.predict import predict
from autopar.runtime.checks.fp8_reference import fp8_weights

FP8 = Precision.of(Strategy({"amp.dtype": "fp8"}).amp)


def rounded(x, transpose=False):
    values, scales = to_fp8(x, transpose)
    return values.double() * scales


def to_four_bits(x):
    mantissa, exponent = torch.frexp(x.bfloat16().double())
    return torch.ldexp((mantissa * 16).round() / 16, exponent)


def test_an_element_rounds_alike_wherever_its_row_is_cut():
    torch.manual_seed(0)
    x = torch.randn(24, 200) * torch.logspace(-20, 20, 24)[:, None] * torch.logspace(-5, 0, 200)
    largest = x.bfloat16().double().abs().amax(1, keepdim=True)
    is_large = x.abs() >= largest * 2**-13
    assert 0.5 < is_large.float().mean() < 0.9
    for cuts in ([], [100], [1, 37, 199]):
        ours = torch.cat([rounded(part) for part in x.tensor_split(cuts, 1)], 1)
        assert torch.equal(ours[is_large], to_four_bits(x)[is_large])
        assert ((ours - x.bfloat16()).abs() <= largest * 2**-17)[~is_large].all()
    assert torch.equal(rounded(x.t(), transpose=True), rounded(x))


def test_zeros_stay_and_an_overflow_shows():
    x = torch.ones(4, 16)
    x[0], x[1, 3], x[2, 5] = 0, torch.inf, torch.nan
    result = scaled_product(to_fp8(x), to_fp8(torch.ones(2, 16)))
    assert result[[0, 3], 0].tolist() == [0, 16] and result[1:3].isnan().all()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [0, 7])
def test_all_three_products_round_both_factors(transposed, rows):
    torch.manual_seed(0)
    x, bias, grad = (torch.randn(n).bfloat16() for n in [(2, rows, 24), (40,), (2, rows, 40)])
    weight = torch.randn(40, 24)
    stored = (weight.t() if transposed else weight).contiguous()
    leaves = [leaf.requires_grad_() for leaf in (x, stored, bias)]
    result = fp8_linear(*leaves, transposed)
    dx, dw, dbias = torch.autograd.grad(result, leaves, grad)
    a, w, g = (to_four_bits(t.detach()) for t in (x, weight, grad))
    expected = a @ w.t() + bias, g @ w, g.flatten(0, 1).t() @ a.flatten(0, 1), grad.sum((0, 1))
    for ours, theirs in zip((result, dx, dw.t() if transposed else dw, dbias), expected):
        torch.testing.assert_close(ours.double(), theirs.double(), rtol=2**-8, atol=1e-3)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="a CPU had no scale for each row")
def test_torchs_own_kernel_agrees():
    torch.manual_seed(0)
    a, b = (to_fp8(torch.randn(n, 32) * torch.logspace(-2, 2, n)[:, None]) for n in (5, 16))
    by_row = F.ScalingType.RowWise
    theirs = F.scaled_mm(a.values, b.values.t(), a.scales, by_row, b.scales.view(1, -1), by_row)
    torch.testing.assert_close(scaled_product(a, b), theirs)


@pytest.mark.slow
@pytest.mark.parametrize("cast", [scaled._cast_rows, scaled._cast_columns])
def test_compiled_casts_give_the_same_bits_and_stop_compiling(cast):
    def check(*shape):
        x = (torch.randn(shape) * torch.logspace(-6, 2, shape[-1])).bfloat16()
        (ours, our_scales), (values, scales) = scaled.fused(cast)(x), cast(x)
        assert torch.equal(ours.view(torch.uint8), values.view(torch.uint8))
        assert ours.is_contiguous() and torch.equal(our_scales, scales)

    check(40, 48), check(3, 32, 48)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(77, 64), check(64, 64), check(5, 16, 96)


def chosen(model, batch, loss=default_loss):
    return fp8_weights(capture(model, loss, batch, FP8))


def test_layers_change_but_not_routers_tables_or_the_head():
    kinds = {name.split(".", 3)[3] for name in chosen(mixtral(), tokens())}
    attention = {f"self_attn.{n}_proj.weight" for n in "qkvo"}
    assert kinds == attention | {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}


class Choosing(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.router, self.tied = (nn.Linear(16, 16) for _ in range(3))
        self.odd = nn.Linear(16, 24)

    def forward(self, x):
        x = self.tied(self.first(x))
        return x * self.router(x).softmax(-1).topk(1).values + self.odd(x)[:, :16]


def test_routers_odd_widths_and_weights_that_are_used_outside_stay():
    def loss(model, x):
        return F.linear(model(x), model[1].tied.weight).sum()

    model = nn.Sequential(Choosing(), Choosing())
    expected = {"0.first.weight", "0.tied.weight", "1.first.weight"}
    assert chosen(model, torch.ones(4, 16), loss) == expected


def test_a_model_that_fp8_leaves_alone_says_so():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    with pytest.warns(UserWarning, match="changes nothing in this model"):
        assert not chosen(model, torch.ones(4, 8), lambda model, x: model(x).sum())


def test_a_preset_without_fp8_refuses():
    with pytest.raises(PlanError, match=r"A100 .* has none\. Use --precision bf16"):
        predict(Job(llama(), tokens()), preset("a100", 1), None, {"amp.dtype": "fp8"})


def test_wide_layers_are_predicted_faster_and_mfu_is_of_the_fp8_peak():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(8192, 8192, bias=False) for _ in range(4)))
    job = Job(model, torch.empty(1, 8192).expand(16384, -1), lambda model, x: model(x).sum())
    cluster = preset("h100", 1)
    half, low = (
        predict(job, cluster, None, {"amp": {"dtype": dtype, "level": "O2"}}).predicted
        for dtype in ("bf16", "fp8")
    )
    assert 1.1 < half["step_time_s"] / low["step_time_s"] < 2
    flops = 2 * 16384 * 8192**2 * 11
    assert low["mfu"] == pytest.approx(flops / low["step_time_s"] / cluster.peak_flops("fp8"))
    assert cluster.peak_flops("fp8") > 1.9 * cluster.peak_flops("bf16")
