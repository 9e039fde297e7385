"""Ranks that read only their own share of the data."""

import copy
import itertools

import pytest
import small_models
import tiny_gpt
import torch
import torch.distributed as dist
from exactness import assert_tensors_match, built, hand_plan
from torch.utils.data import IterableDataset, default_collate

import autopar
from autopar.runtime.data.bookmarks import Bookmarks
from autopar.runtime.data.dataloader import DataLoader
from autopar.runtime.ranks.launch import run_ranks


def shares_of_any_shape(mesh):
    serial, example = built(small_models.llama), small_models.tokens()
    engine = autopar.Engine(copy.deepcopy(serial), context=hand_plan(serial, example, mesh))
    assert engine.data_size == 2
    for shapes, mask in (
        (((3, 9), (3, 9)), True),
        (((2, 6), (5, 10)), True),
        (((2, 9), (2, 5)), False),
    ):
        shares = [small_models.tokens(n, rows, n, mask) for rows, n in shapes]
        loss = engine.forward_backward(engine.own_rows(shares[engine.data_rank]))
        count = sum((share["labels"][:, 1:] >= 0).sum() for share in shares)
        expected = sum(serial(**share, num_items_in_batch=count).loss for share in shares)
        expected.backward()
        assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    if gradients := engine.full_gradients():
        assert_tensors_match(gradients, {name: p.grad for name, p in serial.named_parameters()})
    with pytest.raises(autopar.AutoparError, match="padding is not known"):
        engine.own_rows({"sound": torch.ones(2, 3 + engine.data_rank)})
    x = torch.ones(3, 5)
    engine.own_rows({"x": x, "labels": torch.zeros(3, dtype=torch.int32)})  # It clears no other.
    for own in (3, 15, 3.0, torch.arange(3)):
        with pytest.raises(autopar.AutoparError, match="not be true of the joined batch"):
            engine.own_rows({"x": x, "own": own})
    for rows in (3, 2):  # A setting may meet a short batch's count.
        assert engine.own_rows({"x": x[:rows], "k": 2}).data["k"] == 2
    if dist.get_world_size() > 2:
        with pytest.raises(autopar.AutoparError, match=r"by engine\.data_rank"):
            engine.own_rows(small_models.tokens(dist.get_rank()))


@pytest.mark.parametrize(
    "mesh", [{"dp": 2}, pytest.param({"dp": 2, "tp": 2}, marks=pytest.mark.slow)]
)
def test_shares_may_differ_in_rows_and_in_length(mesh):
    run_ranks(shares_of_any_shape, 2 * mesh.get("tp", 1), mesh)


READ = []


class Shards(IterableDataset):
    """Four shards of unequal length, with the methods of a streaming set of Hugging Face's."""

    num_shards = 4

    def __init__(self, numbers=range(42)):
        self.numbers, self.first, self.at = numbers, 0, 0

    def shard(self, num_shards, index):
        return Shards(self.numbers[index::num_shards])

    def __iter__(self):
        rows = tiny_gpt.build_dataset(42)
        for at, number in enumerate(self.numbers[self.first :], self.first + 1):
            self.at = at
            READ.append(number)
            yield rows[number]

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.first = self.at = state["at"]


def from_hub_library():
    import datasets

    rows = datasets.Dataset.from_list(tiny_gpt.build_dataset(42))
    return rows.to_iterable_dataset(num_shards=4).with_format("torch")


def streaming(folder, stream, workers):
    def engine_for(mesh):
        model = built(tiny_gpt.build_model)
        context = hand_plan(model, tiny_gpt.example_batch(), mesh, None, tiny_gpt.compute_loss)
        return autopar.Engine(
            model, tiny_gpt.compute_loss, torch.optim.SGD(model.parameters(), 0.1), context
        )

    whole, losses = engine_for({"tp": 2, "pp": 2}), []
    batches = [*whole.dataloader(stream(), 8)]
    assert [batch.rows for batch in batches] == [8] * 5 + [2]
    ours = torch.cat([batch.data["ids"] for batch in batches])
    theirs = default_collate(tiny_gpt.build_dataset(42))["ids"]
    assert sorted(ours.tolist()) == sorted(theirs.tolist())
    expected = [whole.step(batch.data).item() for batch in batches * 2]
    READ.clear()
    first = engine_for({"dp": 4})
    for _, batch in zip(range(3), first.dataloader(stream(), 8, num_workers=workers)):
        losses.append(first.step(batch).item())
    first.save(folder)
    second = engine_for({"dp": 2, "tp": 2})
    second.load(folder)
    read, loader = [[*READ]], second.dataloader(stream(), 8, num_workers=workers)
    for _ in range(2):
        READ.clear()
        losses += [second.step(batch).item() for batch in loader]
        read.append([*READ])
    assert losses == pytest.approx(expected, rel=1e-4)
    return read[0], read[1] if second.weights.links.coordinates["tp"] == 0 else []


def test_each_row_of_a_stream_is_read_by_one_replica_and_not_again_on_resuming(tmp_path):
    before, after = (
        sorted(itertools.chain(*part))
        for part in zip(*run_ranks(streaming, 4, tmp_path, Shards, 0))
    )
    assert (before, after) == ([*range(24)], [*range(24, 42)])


@pytest.mark.slow
def test_a_streaming_set_of_hugging_faces_with_workers(tmp_path):
    pytest.importorskip("datasets")
    run_ranks(streaming, 4, tmp_path, from_hub_library, 2)


def resumed_at_every_batch(stream, size, **options):
    """The rows of each batch, once every run that stops after one has gone on with the same."""
    batches = [*DataLoader(Bookmarks(), lambda: None, stream, size, list, **options)]
    for at, batch in enumerate(batches, start=1):
        bookmarks, mark = Bookmarks(), batch.mark
        bookmarks.resume({mark.key: mark.position}, {mark.key: mark.lanes})
        rest = DataLoader(bookmarks, lambda: None, stream, size, list, **options)
        assert [one.data for one in rest] == [one.data for one in batches[at:]]
    return [[row["n"] for row in batch.data] for batch in batches]


def test_uneven_lanes_skips_and_shuffles_lose_no_row():
    datasets = pytest.importorskip("datasets")

    def rows(shards):
        yield from ({"n": n} for shard in shards for n in shard)

    shards = [range(30), range(30, 60), range(60, 90), range(90, 93)]
    stream = datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": shards})
    assert [*map(len, resumed_at_every_batch(stream, 8, drop_last=True))] == [8] * 11
    for made, wanted in (
        (stream, range(93)),
        (stream.shuffle(seed=0, buffer_size=10), range(93)),
        (stream.skip(8), range(8, 93)),
        (stream.take(8), range(8)),
    ):
        assert sorted(itertools.chain(*resumed_at_every_batch(made, 8))) == [*wanted]
