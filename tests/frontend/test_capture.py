"""What capture refuses, and that it says where. An export would get most of it silently wrong."""

import itertools
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autopar.errors import AutoparError, CaptureError
from autopar.frontend.capture import capture
from autopar.ir.batch import flatten_batch
from autopar.ir.graph import ancestors
from autopar.ir.ops.custom import register_rule
from autopar.ir.rules import RULES, Rule

CALLS = 0


def captured(loss, batch=None, model=None):
    return capture(model or nn.Linear(3, 3), loss, torch.ones(4, 3) if batch is None else batch)


def branches(model, x):
    if model(x).sum() > 0:
        return model(x).sum()
    return model(x).mean()


def hooks_a_tensor(model, x):
    y = model(x)
    y.register_hook(lambda grad: -grad)
    return y.sum()


def counts_on_the_model(model, x):
    model.calls = getattr(model, "calls", 0) + 1
    return model(x).sum() * model.calls


def counts_in_a_global(model, x):
    global CALLS
    CALLS += 1
    return model(x).sum() * CALLS


def counts_in_an_iterator(model, x, steps=itertools.count(1)):  # noqa: B008
    return model(x).sum() * next(steps)


def counts_in_a_default(model, x, seen=[]):  # noqa: B006
    seen.append(1)
    return model(x).sum() * len(seen)


def remembers_a_tensor(model, x):
    y = model(x) + getattr(model, "previous", 0)
    model.previous = y.detach()
    return y.sum()


def drops_a_layer(model, x):
    return (x if torch.rand([]) < model.bias[0] else model(x)).sum()


def penalises_gradients(model, x):
    return torch.autograd.grad(model(x).sum(), model.weight, create_graph=True)[0].sum()


def branches_on_a_count(model, x):
    chosen = model(x)[model(x)[:, 0] > 0]
    return chosen.mean() if len(chosen) else model(x).sum() * 0


def assigns_data(pick):
    def loss(model, x):
        tensor = pick(model, x)
        tensor.data = tensor.data.sign()
        return model(x).sum() + tensor.sum()

    return loss


def counts_in_a_new_tensor(model, x):
    model.calls = getattr(model, "calls", torch.zeros(())) + 1
    return model(x).sum() * model.calls


def counts_in_place(model, x):
    if not hasattr(model, "calls"):
        model.calls = torch.zeros(())
    return model(x).sum() * model.calls.add_(1)


def repeats_its_noise(model, x):
    torch.manual_seed(1)
    return model(x + torch.randn(3)).sum()


CONSTANT = torch.ones(3)
RANDOM = random.Random(0)
GENERATOR = np.random.default_rng(0)
REFUSED = {
    "a branch on data": (branches, r"reads a tensor's value[\s\S]*test_capture.py:\d+: if model"),
    "item": (lambda m, x: m(x).sum() / m(x).sum().item(), "reads a tensor's value"),
    "tolist": (lambda m, x: m(x).sum() * m(x).tolist()[0][0], "reads a tensor's value"),
    "numpy": (lambda m, x: m(x).sum() * m(x).detach().numpy().sum(), "reads a tensor's value"),
    "a tensor hook": (hooks_a_tensor, r"a tensor hook[\s\S]*y.register_hook"),
    "a counter on the model": (counts_on_the_model, "changes model.calls"),
    "a global counter": (counts_in_a_global, "changes CALLS"),
    "a remembered tensor": (remembers_a_tensor, r"the step before left[\s\S]*previous"),
    "an iterator": (counts_in_an_iterator, "changes steps"),
    "a default argument": (counts_in_a_default, "changes seen"),
    "Python random": (lambda m, x: m(x).sum() * random.random(), "random numbers"),
    "NumPy random": (lambda m, x: m(x).sum() * np.random.rand(), "random numbers"),
    "a Python generator": (lambda m, x: m(x).sum() * RANDOM.random(), "changes RANDOM"),
    "a NumPy generator": (lambda m, x: m(x).sum() * GENERATOR.random(), "changes GENERATOR"),
    "a fresh generator": (lambda m, x: m(x).sum() * np.random.default_rng().random(), "random"),
    "a counter made on first use": (counts_in_a_new_tensor, "makes the tensor calls"),
    "a counter changed in place": (counts_in_place, "makes the tensor calls"),
    "a seed": (repeats_its_noise, "torch.manual_seed"),
    "a drop that the weights decide": (drops_a_layer, r"depends on the weights[\s\S]*torch.rand"),
    "an activation's data": (assigns_data(lambda m, x: m(x)), r"\.data[\s\S]*tensor.data ="),
    "a weight's data": (assigns_data(lambda m, x: m.weight), r"a tensor's \.data"),
    "a constant's data": (assigns_data(lambda m, x: CONSTANT), r"a tensor's \.data"),
    "a weight left frozen": (
        lambda m, x: m(x).sum() + m.bias.requires_grad_(False).sum(),
        "requires_grad of bias",
    ),
    "a gradient penalty": (penalises_gradients, "gradient penalty"),
    "nonzero": (lambda m, x: m(x)[m(x)[:, 0].nonzero()].sum(), r"a size depends[\s\S]*nonzero"),
    "one_hot without a width": (
        lambda m, x: (m(x) * F.one_hot(m(x)[:, 0].long())).sum(),
        "depends on the weights",
    ),
    "a branch on a count": (branches_on_a_count, r"a size depends[\s\S]*len\(chosen\)"),
    "chosen rows that meet": (
        lambda m, x: m(x)[m(x)[:, 0] > 0].softmax(0).sum(),
        r"size depends[\s\S]*softmax",
    ),
    "rows of two masks": (
        lambda m, x: (m(x)[m(x)[:, 0] > 0] * x[m(x)[:, 1] > 0]).sum(),
        "a size depends",
    ),
    "chosen rows beside all": (lambda m, x: (m(x)[m(x)[:, 0] > 0] * x).sum(), "a size depends"),
    "the first chosen row": (lambda m, x: m(x)[m(x)[:, 0] > 0][0].sum(), "a size depends"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_name_their_cause(name):
    loss, message = REFUSED[name]
    with pytest.raises(CaptureError, match=message):
        captured(loss)


def test_hooks_on_gradients_are_refused_by_name():
    model = nn.Sequential(nn.Linear(3, 3))
    with model[0].weight.register_hook(torch.neg), pytest.raises(CaptureError, match=r"0\.weight"):
        captured(lambda m, x: m(x).sum(), model=model)
    model[0].register_full_backward_hook(print)
    with pytest.raises(CaptureError, match="backward hook on 0"):
        captured(lambda m, x: m(x).sum(), model=model)


def test_layer_drop_at_zero_is_no_branch():
    graph = captured(lambda m, x: (x if torch.rand([]) < 0.0 else m(x)).sum())
    assert [node.op_name for node in graph.nodes()] == ["linear", "sum"]


def starts_from_the_first_batch(model, x):
    model.centre.copy_((model.centre + x.mean(0)) / 2 if model.ready else x.mean(0))
    model.ready = True
    return model(x - model.centre).sum()


def keeps_where_a_buffer_started(model, x):
    if getattr(model, "start", None) is None:
        model.start = model.centre.clone()
    return model(x - model.centre.add_(1) + model.start).sum()


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (starts_from_the_first_batch, "first pass sets model.ready"),
        (keeps_where_a_buffer_started, "the step before left"),
    ],
)
def test_a_first_pass_that_differs_from_the_next_is_refused(loss, message):
    model = nn.Linear(3, 3)
    model.centre, model.ready = nn.Buffer(torch.zeros(3)), False
    with pytest.raises(CaptureError, match=message):
        captured(loss, model=model)


def test_data_may_be_assigned_what_it_already_holds():
    def loss(model, x):
        model.weight.data = model.weight.data.to(x.dtype)
        return model(x).sum()

    assert [node.op_name for node in captured(loss).nodes()] == ["linear", "sum"]


def test_a_tensor_may_be_left_on_a_module_if_the_next_step_replaces_it():
    def loss(model, x):
        model.latest = model(x)
        return model.latest.sum()

    model = nn.Linear(3, 3)
    assert [node.op_name for node in captured(loss, model=model).nodes()] == ["linear", "sum"]
    assert not hasattr(model, "latest")


def test_a_table_may_be_cached_on_first_use():
    def loss(model, x):
        if getattr(model, "table", None) is None or len(model.table) < len(x):
            model.table = torch.arange(len(x)).unsqueeze(1)
        model.table = model.table.to(x.device, x.dtype)
        return model(x + model.table[: len(x)]).sum()

    graph = captured(loss)
    made = [value.node for root in graph.hoisted_roots for value in ancestors(root) if value.node]
    assert any("arange" in node.op_name for node in made)


def reads_its_cache(model, x):
    if getattr(model, "table", None) is None or model.table[-1] < 2:
        model.table = torch.arange(3.0)
    return model(x + model.table).sum()


def reshapes_its_cache(model, x):
    model.table = getattr(model, "table", torch.arange(3.0)).view(1, -1)
    return model(x + model.table).sum()


def overwrites_its_scratch(model, x):
    if not hasattr(model, "scratch"):
        model.scratch = torch.zeros(3)
    return model(x + model.scratch.fill_(2)).sum()


@pytest.mark.parametrize("loss", [reads_its_cache, reshapes_its_cache, overwrites_its_scratch])
def test_a_cache_that_carries_nothing_over_is_captured(loss):
    assert [node.op_name for node in captured(loss).nodes()] == ["linear", "sum"]


def zero_where_negative(grad, x):
    grad = grad.clone()
    grad[x < 0] = 0
    return grad


@pytest.mark.parametrize(
    ("forward", "backward", "splits"),
    [
        (lambda x: x.view_as(x), lambda grad, x: -grad, True),
        (torch.sign, zero_where_negative, True),
        (lambda x: x - x.mean(0), lambda grad, x: grad, False),
        (torch.sign, lambda grad, x: grad / grad.norm(), False),
        (torch.sign, lambda grad, x: grad / x.shape[-1], False),
        (torch.sign, lambda grad, x: grad / len(x), False),
        (torch.sign, lambda grad, x: grad * torch.tensor([1.0, 2.0, 3.0]), False),
    ],
)
def test_only_a_function_of_single_elements_splits_without_a_rule(forward, backward, splits):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    _, node, _ = captured(lambda m, x: Custom.apply(m(x)).sum()).nodes()
    assert node.rule.known == splits


def test_len_does_not_fix_the_number_of_rows():
    signature = captured(lambda m, x: m(x).sum() / len(x)).signature
    assert signature.bind(*flatten_batch(torch.ones(7, 3))) == {"b": 7}
    assert "len" not in globals()


def test_a_changed_setting_needs_a_new_capture():
    model = nn.Linear(3, 3)
    model.settings = types.SimpleNamespace(scale=2.0)
    signature = captured(lambda m, x: m(x).sum() * m.settings.scale, model=model).signature
    assert signature.bind(*flatten_batch(torch.ones(4, 3))) == {"b": 4}
    model.settings.scale = 3.0
    assert signature.bind(*flatten_batch(torch.ones(4, 3))) is None


def test_a_list_that_is_filled_again_needs_a_new_capture():
    batch = {"x": torch.ones(4, 3), "scales": [1, 2]}
    signature = captured(lambda m, b: m(b["x"]).sum() * b["scales"][0], batch).signature
    batch["scales"][0] = 5
    assert signature.bind(*flatten_batch(batch)) is None


def test_an_object_in_the_batch_that_changes_needs_a_new_capture():
    batch = (torch.ones(4, 3), types.SimpleNamespace(scale=2.0))
    signature = captured(lambda m, b: m(b[0]).sum() * b[1].scale, batch).signature
    assert signature.bind(*flatten_batch(batch)) == {"b": 4}
    batch[1].scale = 3.0
    assert signature.bind(*flatten_batch(batch)) is None


def test_a_mistake_in_the_model_is_reported_with_its_line():
    with pytest.raises(CaptureError, match=r"test_capture.py:\d+: .*m\(x.T\)"):
        captured(lambda m, x: m(x.T).sum())


class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


@pytest.mark.parametrize(
    ("op", "rule", "sums", "message"),
    [
        (F.relu, "... -> ...", "", "plain Python function needs no rule"),
        (Double, "b d", "", "needs one '->'"),
        (Double, "b d -> b d", "d", "sums over 'd'"),
        (Double, 3, "", "Give a string or a Rule"),
    ],
)
def test_a_bad_rule_is_refused(op, rule, sums, message):
    with pytest.raises(AutoparError, match=message):
        register_rule(op, rule, sums=sums)
    assert op not in RULES


def test_a_rule_can_be_a_function_of_the_arguments(monkeypatch):
    monkeypatch.setitem(RULES, Double, None)

    @register_rule(Double)
    def describe(x):
        return Rule("b _ -> b _") if x.ndim == 2 else None

    graph = captured(lambda m, x: Double.apply(Double.apply(m(x)).sum(1)).sum())
    rules = [node.rule for node in graph.nodes() if node.op_name == "Double"]
    assert [list(rule.factors) for rule in rules] == [["b"], []]
