"""Whatever holds a batch or a model's output comes back whole from its leaves."""

import collections
import dataclasses
import types
from collections.abc import Mapping

import pytest
import torch
import torch.nn.functional as F
from exactness import assert_matches_one_process, built, hand_plan
from torch import nn
from transformers import BatchEncoding
from transformers.modeling_outputs import CausalLMOutput

from autopar.errors import CaptureError
from autopar.ir.batch import flatten_batch, map_tensors, with_items
from autopar.runtime.ranks.launch import run_ranks


@dataclasses.dataclass
class Derived:
    x: torch.Tensor
    weight = None

    def __post_init__(self):
        self.weight = self.x.sum(-1).abs()


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor
    weight: torch.Tensor


class Tempered(dict):
    def __init__(self, items, weight=1.0):
        super().__init__(items)
        self.weight = weight


class Doubling(collections.UserDict):
    def __setitem__(self, key, item):
        super().__setitem__(key, 2 * item)


class Dotted(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class Looked(dict):
    __getattr__ = dict.__getitem__


class View(Mapping):
    def __init__(self, inner):
        self.inner = inner

    def __getitem__(self, key):
        return self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


class Rows(list):
    pass


class Pair(collections.namedtuple("Pair", "x")):
    pass


class Counting(collections.defaultdict):
    pass


def weighted(holder, weight):
    holder.weight = weight
    return holder


# Each gives a holder, and how to read it.
HOLDERS = {
    "derived": (lambda x, w: Derived(x), lambda b: (b.x, b.weight)),
    "frozen": (Frozen, lambda b: (b.x, b.weight)),
    "tempered": (lambda x, w: Tempered({"x": x}, w), lambda b: (b["x"], b.weight)),
    "doubling": (lambda x, w: weighted(Doubling(x=x), w), lambda b: (b["x"], b.weight)),
    "dotted": (lambda x, w: Dotted(x=x, weight=w), lambda b: (b.x, b["weight"])),
    "view": (lambda x, w: View(Doubling(x=x, weight=w)), lambda b: (b["x"], b["weight"])),
    "list": (lambda x, w: weighted(Rows([x]), w), lambda b: (b[0], b.weight)),
    "pair": (lambda x, w: weighted(Pair(x), w), lambda b: (b.x, b.weight)),
    "output": (lambda x, w: weighted(CausalLMOutput(logits=x), w), lambda b: (b[0], b.weight)),
    "ordered": (
        lambda x, w: weighted(collections.OrderedDict(x=x), w),
        lambda b: (b["x"], b.weight),
    ),
    "encoding": (lambda x, w: weighted(BatchEncoding({"x": x}), w), lambda b: (b.x, b.weight)),
}
UNPICKLED = {
    "looked": (lambda x, w: Looked(x=x, weight=w), lambda b: (b.x, b.weight)),
    "proxy": (lambda x, w: types.MappingProxyType({"x": x, "w": w}), lambda b: (b["x"], b["w"])),
    "default": (lambda x, w: Counting(int, x=x, w=w), lambda b: (b["x"], b["w"] + b["new"])),
}


@pytest.mark.parametrize("name", HOLDERS | UNPICKLED)
def test_each_tensor_is_one_leaf_and_returns_to_its_place(name):
    make, read = (HOLDERS | UNPICKLED)[name]
    batch = make(torch.randn(4, 3), torch.rand(4))
    assert sum(isinstance(leaf, torch.Tensor) for leaf in flatten_batch(batch)[0]) == 2
    negated = map_tensors(batch, torch.neg)
    assert type(negated) is type(batch)
    torch.testing.assert_close([-x for x in read(negated)], read(batch), rtol=0, atol=0)


def build():
    return nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 2))


def each_holder_is_exact():
    for make, read in HOLDERS.values():

        def loss(model, batch, read=read):
            x, weight = read(batch)
            return (F.softplus(model(x)).sum(-1) * weight).mean()

        torch.manual_seed(0)
        batches = [make(torch.randn(6, 3), torch.rand(6)) for _ in range(2)]
        plan = hand_plan(built(build), batches[0], "dp=2", None, loss)
        engine = assert_matches_one_process(build, batches, plan, loss)
        assert engine.programs["train"].captures == 1


def test_a_loss_that_reads_them_is_exact():
    run_ranks(each_holder_is_exact, 2)


def test_a_tokenizers_batch_is_only_its_tensors():
    ids = torch.ones(2, 3)
    batch = BatchEncoding({"input_ids": ids}, encoding=[object(), object()], n_sequences=1)
    assert flatten_batch(batch)[0] == [ids]


def test_new_items_keep_the_attributes_and_leave_the_original():
    batch = Tempered({"x": torch.ones(2)}, 0.1)
    padded = with_items(batch, {"x": torch.ones(3)})
    assert (padded.weight, len(padded["x"]), len(batch["x"])) == (0.1, 3, 2)


def test_a_link_to_its_parent_is_refused():
    batch = Tempered({"inner": Tempered({"x": torch.ones(2)})})
    batch["inner"].weight = batch
    with pytest.raises(CaptureError, match="refers back to itself"):
        flatten_batch(batch)
