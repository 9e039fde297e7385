"""Python that decides by the batch or by chance, torch.cond, assertions, and thawing."""

import contextlib
import copy
import inspect
import textwrap
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from exactness import assert_matches_one_process, assert_tensors_match, built, hand_plan
from torch import cond, nn

from autopar.engine import Engine
from autopar.errors import AutoparError, CaptureError
from autopar.frontend.capture import capture
from autopar.runtime.ranks.launch import run_ranks

MICRO = {"gradient_merge.micro_batches": 2}
PLANS = [
    ("dp=2", {}),
    ("dp=2", {"sharding.stage": 1}),
    ("dp=2", {"sharding.stage": 3}),
    ("tp=2", {}),
    ("pp=2", MICRO),
]


class Net(nn.Module):
    def __init__(self, drop=0.0):
        super().__init__()
        self.drop, self.first, self.last = drop, nn.Linear(4, 8), nn.Linear(8, 3)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, x, kept=None):
        x = self.first(x)
        for at, layer in enumerate(self.layers):
            dropped = self.training and torch.rand([]) < self.drop
            if not dropped and (kept is None or at in kept):
                x = x + layer(x).tanh()
        return self.last(x)


def batch_of(seed, rows=6):
    chance = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, 6, (rows,), generator=chance) if seed % 2 else torch.full((rows,), 6)
    return {
        "x": torch.randn(rows, 6, 4, generator=chance),
        "mask": torch.arange(6) < lengths[:, None],
        "y": torch.randint(3, (rows, 6), generator=chance),
    }


def plain(model, batch):
    return F.cross_entropy(model(batch["x"]).flatten(0, 1), batch["y"].flatten())


def if_all(model, batch):
    out = model(batch["x"]).square()
    return out.mean() if batch["mask"].all() else (out * batch["mask"][..., None]).mean() * 2


def max_seqlen(model, batch):
    longest = int(batch["mask"].sum(1).max())
    return model(batch["x"][:, :longest]).square().mean()


def split_by_counts(model, batch):
    tokens = model(batch["x"])[batch["mask"]]
    return sum(row.mean(0).square().sum() for row in tokens.split(batch["mask"].sum(1).tolist()))


def sizes_from_data(model, batch):
    out, lengths = model(batch["x"]), batch["mask"].sum(1)
    classes, counts = batch["y"].unique(return_counts=True)
    repeated = out[:, 0].repeat_interleave(lengths, dim=0)
    written = torch.zeros(len(out), 6, 3)
    written[batch["mask"]] = repeated
    weight = (classes * counts).sum() + F.one_hot(lengths).shape[1] + lengths.numpy().max()
    return (written * out).mean() * weight / 50 + out[torch.where(batch["y"] > 0)].mean()


def with_cond(model, batch):
    h = model.first(batch["x"])

    def roots(h):  # Its gradient is NaN whenever it is not taken.
        return model.last((h.mean() * 20 + 0 * h).sqrt())

    def nested(h):
        return cond(h.max() > 2, lambda h: model.last(h), lambda h: model.last(-h), (h,))

    h = h - h.mean().detach() + (batch["mask"].float().mean() - 0.9)
    return torch.cond(h.mean() > 0, roots, nested, (h,)).square().mean()


def with_windows(model, batch):
    out = model(batch["x"])
    windows = out.as_strided((len(out), 5, 2, 3), (18, 3, 3, 1))
    turned = out.transpose(0, 1).as_strided((4, 2), (5, 7), 2)
    return (windows[:, :, 0] * windows[:, :, 1]).mean() + turned.cumsum(0).square().mean()


def keeps_a_size(model, batch):
    model.length = batch["x"].shape[1]
    return model(batch["x"]).square().sum() / model.length


@contextlib.contextmanager
def eager_cond():
    """The reference takes one branch. torch's own would compile both."""

    def choose(pred, true_fn, false_fn, operands):
        return (true_fn if pred else false_fn)(*operands)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "cond", choose)
        patch.setitem(globals(), "cond", choose)
        yield


TABLES = SimpleNamespace(scale=torch.linspace(1, 2, 3))


def moves_a_table(model, batch):
    TABLES.scale = TABLES.scale.to(batch["x"].device)
    return (model(batch["x"]) * TABLES.scale).square().mean()


def each_is_exact(loss, plans):
    batches = [batch_of(seed) for seed in (0, 1, 2, 3, 1)]
    with eager_cond():
        for mesh, strategy in plans:
            context = hand_plan(built(Net), batches[0], mesh, strategy, loss)
            engine = assert_matches_one_process(Net, batches, context, loss)
    return engine.programs["train"].captures


@pytest.mark.parametrize(
    ("loss", "most_captures"),
    [
        (if_all, 2),
        (max_seqlen, 3),
        (split_by_counts, 3),
        (sizes_from_data, 4),
        (with_cond, 1),
        (moves_a_table, 1),
        (with_windows, 1),
        (keeps_a_size, 1),
    ],
)
def test_decisions_are_one_devices(loss, most_captures):
    plans = [PLANS[2], PLANS[3], ("pp=2", MICRO if loss in (if_all, max_seqlen) else {})]
    assert max(run_ranks(each_is_exact, 2, loss, plans)) <= most_captures


@pytest.mark.gpu
def test_decisions_are_one_devices_on_a_gpu():
    for loss in (sizes_from_data, moves_a_table, with_cond):
        run_ranks(each_is_exact, 2, loss, PLANS[2:3], share_gpus=True)


def reads_other_ranks_rows():
    batches = [batch_of(seed) for seed in range(4)]
    batches[1]["mask"][:3] = True  # Rank 0 alone would take it for unpadded.
    rows = [{k: v[at] for k, v in batch.items()} for batch in batches for at in range(6)]
    for loss in (if_all, split_by_counts):
        context = hand_plan(built(Net), batches[0], "dp=2", None, loss)
        engine, serial = Engine(built(Net), loss, context=context), built(Net)
        ours = [float(engine.forward_backward(batch)) for batch in engine.dataloader(rows, 6)]
        assert ours == pytest.approx([loss(serial, batch).item() for batch in batches], 1e-5)


def test_a_branch_sees_the_rows_that_other_ranks_loaded():
    run_ranks(reads_other_ranks_rows, 2)


def drops_layers():
    patterns, batch = set(), batch_of(0)
    for mesh, strategy in PLANS[2:]:
        context = hand_plan(built(lambda: Net(0.3)), batch, mesh, strategy, plain)
        assert all(weight.blocks for weight in context.weights.values())
        model = built(lambda: Net(0.6))
        serial, engine = built(Net), Engine(model, plain, context=context)
        for _ in range(6):
            engine.forward_backward(batch)
            kept = {at for at in range(4) if model.layers[at].weight.grad is not None}
            F.cross_entropy(serial(batch["x"], kept).flatten(0, 1), batch["y"].flatten()).backward()
            expected = {n: p.grad for n, p in serial.named_parameters() if p.grad is not None}
            if gradients := engine.full_gradients():
                assert_tensors_match(gradients, expected)
            model.zero_grad(), serial.zero_grad()
            patterns.add(frozenset(kept))
            torch.rand(1 + engine.rank)  # The ranks' own generators have no say.
    return patterns


def test_layer_drop_skips_the_same_layers_on_every_rank():
    first, second = run_ranks(drops_layers, 2)
    assert first == second and len(first) >= 3


def test_a_random_number_cannot_serve_python_and_a_tensor():
    def loss(model, batch):
        chance = torch.rand([])
        return plain(model, batch) * (chance if chance < 2 else 1)

    with pytest.raises(CaptureError, match="a random number that a tensor uses too"):
        capture(Net(), loss, batch_of(0))


def test_a_branch_on_an_activation_is_refused_by_its_line():
    def loss(model, batch):
        value = plain(model, batch)
        return value if value > 1 else 2 * value

    with pytest.raises(CaptureError, match=r"depends on the weights(.|\n)*if value > 1"):
        capture(Net(), loss, batch_of(0))


def test_a_first_pass_that_differs_from_later_ones_is_refused():
    def loss(model, batch):
        factor, model.drop = 1 - model.drop, -1.0
        return plain(model, batch) * factor

    with pytest.raises(CaptureError, match=r"first pass sets model\.drop"):
        capture(Net(), loss, batch_of(0))


def test_a_write_that_a_strided_view_would_show_is_refused():
    def loss(model, batch):
        out = model(batch["x"]) * 1
        window = out.as_strided((2, 2), (1, 1))
        out[0] = 0
        return window.sum()

    with pytest.raises(CaptureError, match="as_strided shows twice"):
        capture(Net(), loss, batch_of(0))


def test_an_assertion_with_a_handler_is_refused():
    def check(value):
        with torch.no_grad():
            assert 0 <= value < 100

    def loss(model, batch):
        check(value := plain(model, batch))
        return value

    def forgives(model, batch):
        try:
            return loss(model, batch)
        except AssertionError:
            return plain(model, batch) * 0

    namespace = {"torch": torch}
    exec(textwrap.dedent(inspect.getsource(check)), namespace)  # Without pytest's rewriting.
    check = namespace["check"]
    assert len(capture(Net(), loss, batch_of(0)).assertions) == 2
    with pytest.raises(CaptureError, match="depends on the weights"):
        capture(Net(), forgives, batch_of(0))


class TooLarge(Exception):
    pass


def asserts(model, batch):
    out = model(batch["x"])
    torch._assert_async(~out.isnan().any(), "the output is NaN")
    torch._check_tensor_all_with(ValueError, batch["y"] < 3, lambda: "no such class")
    assert batch["mask"][:, 0].all(), "a row is empty"
    if (out.abs() > 1e6).any():
        print("giving up")
        raise TooLarge(f"the output of shape {out.shape} is too large")
    assert (out.abs() < 1e3).all()
    torch.distributions.Normal(out, 1.0)  # It checks its arguments.
    return out.square().mean()


def assertions_fire():
    warnings.filterwarnings("error", "micro-batches")
    for mesh, strategy in PLANS[2:]:
        context = hand_plan(built(Net), batch_of(0), mesh, strategy, asserts)
        engine = assert_matches_one_process(Net, [batch_of(0), batch_of(1)], context, asserts)
        for key, bad, kind, message in [
            ("x", torch.nan, RuntimeError, r"the output is NaN\n.*test_branches.py"),
            ("x", 1e9, TooLarge, r"is too large\n.*if \(out.abs"),
            ("x", 1e5, AssertionError, r"assert \(out.abs"),
            ("y", 3, ValueError, "no such class"),
            ("mask", False, AutoparError, "a row is empty"),
        ]:
            batch = batch_of(2)
            batch[key][5, 0] = bad
            with pytest.raises(kind, match=message):
                engine.step(batch)
        assert engine.step(batch_of(2)).isfinite() and engine.grad_norm.isfinite()


def test_assertions_on_values_fire_on_every_rank():
    run_ranks(assertions_fire, 2)


def thaws(plans):
    for mesh, strategy in plans:
        serial = built(Net)
        serial.first.requires_grad_(False), serial.layers[3].requires_grad_(False)
        model = copy.deepcopy(serial)
        ours, theirs = (
            torch.optim.Adagrad(m.parameters(), lr=0.05, initial_accumulator_value=0.1)
            for m in (model, serial)
        )
        engine = Engine(model, plain, ours, hand_plan(model, batch_of(0), mesh, strategy, plain))
        for step in range(4):
            for net in (model, serial):
                net.first.weight.requires_grad_(step >= 1)
                net.layers[3].requires_grad_(step >= 2)
            engine.forward_backward(batch_of(step))
            plain(serial, batch_of(step)).backward()
            if step != 1:  # The second thaw meets gradients that are waiting.
                for net in (model, serial):
                    nn.utils.clip_grad_norm_(net.parameters(), 0.1)
                engine.update(), theirs.step(), theirs.zero_grad()
        if state := engine.full_state_dict():
            assert_tensors_match({k: v.cpu() for k, v in state.items()}, serial.state_dict())


def test_a_frozen_layer_can_be_thawed():
    run_ranks(thaws, 2, [*PLANS, ("dp=2", {"sharding.stage": 2})])


@pytest.mark.gpu
def test_a_frozen_layer_can_be_thawed_on_a_gpu():
    run_ranks(thaws, 2, PLANS[1:2], share_gpus=True)
