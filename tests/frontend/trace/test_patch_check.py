"""A torch that ignores one of capture's patches gives an error, never a wrong gradient."""

from unittest import mock

import pytest
import torch
from torch import nn

from autopar.errors import AutoparError
from autopar.frontend.capture import capture
from autopar.frontend.guards import watcher
from autopar.frontend.trace import functions, patch_check
from autopar.runtime.state import update

patch_object = mock.patch.object


def ignoring(ignored):
    def patch(owner, name, *args, **kwargs):
        return mock.MagicMock() if name == ignored else patch_object(owner, name, *args, **kwargs)

    return patch_object(functions.mock.patch, "object", patch)


@pytest.mark.parametrize(
    ("change", "missed"),
    [
        (ignoring("apply"), "a custom backward"),
        (ignoring("data"), "hooks, .data or grad_fn"),
        (ignoring("grad_fn"), "hooks, .data or grad_fn"),
        (patch_object(watcher, "_profiling", mock.MagicMock()), "what Python reads"),
    ],
)
def test_a_patch_that_has_no_effect_stops_capture(change, missed, monkeypatch):
    monkeypatch.setattr(patch_check._progress, "is_due", True)
    arguments = nn.Linear(2, 1), lambda model, x: model(x).sum(), torch.ones(3, 2)
    for _ in range(2):
        with change, pytest.raises(AutoparError, match=f"no longer sees {missed}"):
            capture(*arguments)
    assert capture(*arguments).outputs


def test_a_fused_adam_is_asked_to_clip_only_if_it_listens():
    listens = update._fused_adam_listens.__wrapped__
    assert listens()
    step = torch.optim.Adam.step

    def deaf(optimizer):
        del optimizer.grad_scale
        step(optimizer)

    with patch_object(torch.optim.Adam, "step", deaf):
        assert not listens()
