"""The model sees `requires_grad`, `grad_fn` and `is_leaf` as on one device."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autopar.errors import CaptureError
from autopar.frontend.capture import capture
from autopar.ir.batch import flatten_batch


class Negate(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: -x)
    backward = staticmethod(lambda ctx, grad: -grad)


def tensors(model, x):
    hidden = model(x)
    with torch.no_grad():
        still = model(x)
    filled, added = torch.zeros(4, 3), x.clone()
    filled[0] = hidden[0]
    added += hidden
    marked = (x * 2).detach().requires_grad_()
    return {
        "input": x,
        "weight": model.weight,
        "frozen weight": model.bias,
        "from a frozen weight": model.bias * 2,
        "view of a weight": model.weight.T,
        "hidden": hidden,
        "cast": hidden.double(),
        "same cast of a weight": model.weight.float(),
        "detached": hidden.detach(),
        "data": hidden.data,
        "under no_grad": still,
        "after no_grad": still + hidden,
        "comparison": hidden > 0,
        "indices": hidden.argmax(1),
        "zeros_like": torch.zeros_like(hidden),
        "rand_like": torch.rand_like(hidden),
        "new_ones": hidden.new_ones(3),
        "type_as": x.double().type_as(hidden),
        "written through a view": filled,
        "written in place": added,
        "unsqueezed in place": hidden.clone().unsqueeze_(0),
        "marked": marked,
        "from a marked one": marked.sin(),
        "function": Negate.apply(hidden),
        "function of the input": Negate.apply(x),
        "dropout": F.dropout(hidden, 0.5),
        "norm": F.layer_norm(hidden, (3,)),
        "loss": F.cross_entropy(hidden, hidden.argmax(1)),
    }


def histories(model, x):
    found = tensors(model, x)
    seen = {name: (t.requires_grad, t.grad_fn is None, t.is_leaf) for name, t in found.items()}
    return found["loss"], seen | {"enabled": torch.is_grad_enabled()}


@pytest.mark.parametrize("mode", ["train", "evaluate"])
@pytest.mark.parametrize("input_needs_grad", [False, True])
def test_each_tensor_shows_what_it_would_on_one_device(mode, input_needs_grad):
    model, x = nn.Linear(3, 3), torch.ones(4, 3, requires_grad=input_needs_grad)
    model.bias.requires_grad_(False)
    with torch.set_grad_enabled(mode == "train"):
        expected = histories(model, x)[1]
    graph = capture(model, histories, x, mode=mode)
    assert graph.output_spec.unflatten(graph.output_leaves)[1] == expected
    other = x.detach().requires_grad_(not input_needs_grad)
    assert graph.signature.bind(*flatten_batch(other)) is None


def test_a_walk_through_the_autograd_graph_is_refused():
    with pytest.raises(CaptureError, match=r"grad_fn.next_functions[\s\S]*test_history.py"):
        capture(nn.Linear(3, 3), lambda m, x: m(x).grad_fn.next_functions, torch.ones(4, 3))
