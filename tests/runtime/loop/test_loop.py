import dataclasses
import gc
import random

import pytest
import small_models
import tiny_gpt
import torch
import torch.nn.functional as F
from exactness import assert_collectives_as_predicted, built, hand_plan
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset, default_collate

from autopar.engine import Engine
from autopar.errors import AutoparError
from autopar.runtime.data.batch import RowShare
from autopar.runtime.data.bookmarks import Bookmarks
from autopar.runtime.data.dataloader import DataLoader
from autopar.runtime.ranks.launch import run_ranks

BATCH = tiny_gpt.example_batch()
TWO_PARTS = {"gradient_merge.micro_batches": 2}


def plan(mesh, strategy=None, loss=tiny_gpt.compute_loss, build=tiny_gpt.build_model):
    return hand_plan(built(build), BATCH, mesh, strategy, loss)


def sgd_engine(context, loss=tiny_gpt.compute_loss, build=tiny_gpt.build_model):
    model = built(build)
    return Engine(model, loss, torch.optim.SGD(model.parameters(), lr=0.1), context)


def serial_losses(build, loss_of, batches):
    model, losses = built(build), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def in_batches(rows, size):
    return [default_collate(rows[at : at + size]) for at in range(0, len(rows), size)]


def with_metrics(model, batch):
    logits = model(batch["ids"])
    loss = F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())
    right = (logits.argmax(-1) == batch["labels"]).float()
    labels = (batch["labels"] >= 0).sum()
    return loss, {"accuracy": right.sum() / labels, "labels": labels, "by_row": right.mean(1)}


def with_rows(model, batch):
    logits = model(batch["ids"])
    losses = F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), reduction="none")
    return losses.mean(), {"losses": losses, "sure": logits.transpose(0, 1).amax(-1) > 0.5}


def joins_rows_after_the_micro_batches(contexts):
    serial = built(tiny_gpt.build_model)
    for context in contexts:
        engine = sgd_engine(context, with_rows)
        for rows in (5, 3, 1):
            batch = {key: tensor[:rows] for key, tensor in BATCH.items()}
            engine.forward_backward(batch)
            torch.testing.assert_close(engine.metrics, with_rows(serial, batch)[1])
            torch.testing.assert_close(engine.predict(batch["ids"]), serial(batch["ids"]))
        engine.step(BATCH)
        assert_collectives_as_predicted(engine, BATCH)
        executors = [e for cache in engine.programs.values() for e in cache.executors]
        assert {executor.program.micro_batches for executor in executors} == {2}


def test_outputs_for_each_row_keep_the_micro_batches():
    meshes = ("dp=2,pp=2", "dp=2,ep=2", "dp=2,sep=2", "dp=2,tp=2")
    run_ranks(
        joins_rows_after_the_micro_batches, 4, [plan(m, TWO_PARTS, with_rows) for m in meshes]
    )


def keeps_and_nests_its_loss(model, x):
    loss = model(x).square().mean()
    model.latest.copy_(loss.detach())
    return loss, {"parts": {"main": loss}, "all": [loss]}


def sees_the_whole_loss_everywhere():
    x = torch.arange(16.0).view(4, 4).sin()
    for mesh, strategy in [("dp=2", TWO_PARTS), ("pp=2", None)]:
        model = built(lambda: torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)))
        model.register_buffer("latest", torch.zeros(()))
        expected = model(x).square().mean().detach()
        context = hand_plan(model, x, mesh, strategy, keeps_and_nests_its_loss)
        engine = Engine(model, keeps_and_nests_its_loss, context=context)
        for call in (engine.forward_backward, engine.evaluate):
            loss = call(x)
            seen = [loss, model.latest, engine.metrics["parts"]["main"], engine.metrics["all"][0]]
            torch.testing.assert_close(seen, [expected] * 4)
            model.requires_grad_(False)  # Then `detach` leaves no op between loss and buffer.


def test_a_nested_metric_or_a_buffer_gets_the_whole_loss():
    run_ranks(sees_the_whole_loss_everywhere, 2)


def skips_a_bad_batch(contexts):
    bad = BATCH | {"labels": BATCH["labels"].clone()}
    bad["labels"][[len(bad["labels"]) // 2 - 1, -1], 0] = 10**6  # In each rank's last micro-batch.
    expected = serial_losses(tiny_gpt.build_model, tiny_gpt.compute_loss, [BATCH] * 3)
    for context in contexts:
        engine, losses = sgd_engine(context), []
        for _ in expected:
            with pytest.raises(RuntimeError, match="out of range"):
                engine.step(bad)
            losses.append(float(engine.step(BATCH)))
        assert losses == pytest.approx(expected, rel=1e-5)


def test_a_batch_that_fails_part_way_leaves_no_gradient():
    contexts = [plan("dp=2", TWO_PARTS | {"sharding.stage": stage}) for stage in range(4)]
    run_ranks(skips_a_bad_batch, 2, contexts)


def keeps_earlier_gradients(contexts):
    bad = BATCH | {"ids": torch.full_like(BATCH["ids"], 10**6)}
    for context in contexts:
        steady, disturbed = sgd_engine(context), sgd_engine(context)
        for engine in (steady, disturbed):
            engine.forward_backward(BATCH)
        with pytest.raises(IndexError):
            disturbed.forward_backward(bad)
        for engine in (steady, disturbed):
            engine.update()
        assert disturbed.grad_norm == steady.grad_norm > 0
        torch.testing.assert_close(disturbed.full_state_dict(), steady.full_state_dict())


def test_a_forward_pass_that_fails_keeps_earlier_gradients():
    contexts = [plan("dp=2", {"sharding.stage": stage}) for stage in range(4)]
    run_ranks(keeps_earlier_gradients, 2, contexts)


def evaluates_and_predicts(contexts):
    serial = built(tiny_gpt.with_dropout).eval()
    with torch.no_grad():
        (loss, metrics), logits = with_metrics(serial, BATCH), serial(BATCH["ids"])
    for context in contexts:
        engine = sgd_engine(context, with_metrics, tiny_gpt.with_dropout)
        torch.testing.assert_close(engine.evaluate(BATCH), loss)
        torch.testing.assert_close(engine.metrics, metrics)
        torch.testing.assert_close(engine.predict(BATCH), logits)
        assert engine.model.training and engine.steps == engine.draws == 0
        assert engine.step(BATCH) != loss and engine.metrics.keys() == metrics.keys()
        assert engine.evaluate(BATCH) < loss


def test_evaluate_predict_and_metrics_equal_one_process():
    layouts = [
        ("dp=2", TWO_PARTS | {"sharding.stage": 3}),
        ("tp=2", {"mp_optimization.sequence_parallel": True, "recompute.mode": "full"}),
        ("pp=2", TWO_PARTS | {"pipeline.schedule": "zero_bubble"}),
    ]
    contexts = [plan(*layout, with_metrics, tiny_gpt.with_dropout) for layout in layouts]
    run_ranks(evaluates_and_predicts, 2, contexts)


def unit_weight():
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    return model


def mean_output(model, batch):
    return model(batch[0]).mean()


def evaluates_uneven_data(context):
    engine = sgd_engine(context, mean_output, unit_weight)
    samples = TensorDataset(torch.arange(1.0, 6.0)[:, None])
    assert float(engine.evaluate(engine.dataloader(samples, 2))) == 3.0
    history = engine.fit(samples, 2, progress=False)
    assert history["loss"] == pytest.approx([1.5, 0.85 * 3.5, 0.5 * 5])


def test_evaluating_uneven_data_before_training():
    context = hand_plan(unit_weight(), [torch.ones(2, 1)], "dp=2", None, mean_output)
    run_ranks(evaluates_uneven_data, 2, context)


class Watched:
    def __init__(self, rows):
        self.rows, self.read = rows, []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.read.append(index)
        return self.rows[index]


def llama_loss(model, batch):
    return model(**batch).loss


def reads_own_rows(cases):
    for build, loss, rows, context in cases:
        engine, dataset = sgd_engine(context, loss, build), Watched(rows)
        losses = [float(engine.step(batch)) for batch in engine.dataloader(dataset, 5)]
        assert losses == pytest.approx(serial_losses(build, loss, in_batches(rows, 5)), 1e-5)
        # Both read the first batch's ends, to compare. The last batch has too few rows to share.
        assert dataset.read == ([0, 1, 2, 4, 5, 6, 7, 10], [3, 4, 0, 8, 9, 10])[engine.rank]


def test_a_rank_reads_only_its_own_rows_and_the_loss_is_exact():
    padded = small_models.tokens(rows=11)
    padded["attention_mask"][:3] = 1  # Rank 0 alone would take the first batch for unpadded.
    rows = [{key: value[at] for key, value in padded.items()} for at in range(11)]
    llama = hand_plan(built(small_models.llama), small_models.tokens(), "dp=2", None, llama_loss)
    cases = [
        (small_models.llama, llama_loss, rows, llama),
        (
            tiny_gpt.build_model,
            tiny_gpt.compute_loss,
            tiny_gpt.build_dataset(11),
            plan("dp=2", TWO_PARTS),
        ),
    ]
    run_ranks(reads_own_rows, 2, cases)


class Noisy:
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return index + torch.rand(1) / 2 + random.random() / 2


class Stream(IterableDataset):
    def __iter__(self):
        return iter(Noisy()[index] for index in range(7))


def loader(dataset, size=3, bookmarks=None, share=None, **options):
    return DataLoader(bookmarks or Bookmarks(), lambda: share, dataset, size, **options)


def values(batches):
    return [batch.data.flatten().tolist() for batch in batches]


def test_rows_and_their_noise_do_not_depend_on_the_reader():
    before = torch.get_rng_state()
    shuffled = loader(Noisy(), 4, shuffle=True)
    first, second = values(shuffled), values(shuffled)
    assert sorted(int(x) for batch in first for x in batch) == list(range(7)) and first != second
    assert values(loader(Noisy(), 4, shuffle=True, num_workers=1)) == first
    halves = [
        values(loader(Noisy(), 4, share=RowShare((2, 1), (at, 0)), shuffle=True)) for at in (0, 1)
    ]
    assert [a + b for a, b in zip(*halves)] == first
    assert torch.equal(torch.get_rng_state(), before)


def test_a_collate_function_sees_all_rows_unless_told_otherwise():
    options = {"share": RowShare((2, 1), (0, 0)), "collate_fn": torch.stack, "drop_last": True}
    assert [len(batch.data) for batch in loader(Noisy(), **options)] == [3, 3]
    assert [len(batch.data) for batch in loader(Noisy(), own_rows=True, **options)] == [2, 2]


@pytest.mark.parametrize("dataset", [Noisy(), Stream()])
def test_only_batches_that_were_trained_on_move_the_position(dataset):
    expected, bookmarks = values(loader(dataset)), Bookmarks()
    batches = iter(loader(dataset, bookmarks=bookmarks))
    for trained in (True, False):
        next(batches)
        bookmarks.settle(trained)
    bookmarks.resume(bookmarks.trained)
    assert values(loader(dataset, bookmarks=bookmarks)) == expected[1:]


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (3, {}, "not a dataset"),
        ([], {}, "give no batch"),
        (Noisy(), {"size": 0}, "global number of rows"),
        (Stream(), {"shuffle": True}, "its own order"),
        ([torch.ones(1), torch.ones(2)], {}, "Give a collate_fn"),
    ],
)
def test_bad_data_is_refused(dataset, options, message):
    with pytest.raises(AutoparError, match=message):
        list(loader(dataset, **options))


def fits_and_resumes(first, second, folder):
    rows = tiny_gpt.build_dataset()
    expected = serial_losses(tiny_gpt.build_model, tiny_gpt.compute_loss, in_batches(rows, 6) * 3)
    engine = sgd_engine(first, with_metrics)
    history = engine.fit(rows, 6, 2, steps=3, checkpoint=folder, save_every=2)
    assert history["loss"] == pytest.approx(expected[:3], 1e-5) and len(history["accuracy"]) == 3
    assert "stale" not in engine.context.predicted

    engine = sgd_engine(second, with_metrics)
    history = engine.fit(rows, 6, 2, checkpoint=folder, eval_dataset=rows[:6])
    assert history["loss"] == pytest.approx(expected[3:8], 1e-5)
    assert history["step"] == [4, 5, 6, 7, 8] and len(history["eval_accuracy"]) == 2
    assert history["eval_loss"][-1] == pytest.approx(expected[8], 1e-5)
    assert engine.context.predicted["stale"]
    assert engine.fit(rows, 6, 2, checkpoint=folder)["loss"] == []
    assert engine.fit(rows, 6, 3)["loss"] == pytest.approx(expected[8:], 1e-5)
    assert len(engine.fit(rows, 6)["loss"]) == 4


def test_fit_stops_and_resumes_under_another_plan(tmp_path, capfd):
    predicted = {"predicted": {"step_time_s": 0.125}}
    first = dataclasses.replace(plan("dp=2", loss=with_metrics), **predicted)
    second = dataclasses.replace(plan("pp=2"), **predicted)
    run_ranks(fits_and_resumes, 2, first, second, tmp_path)
    shown = capfd.readouterr().err
    assert shown.count("step 3/3: loss") == 1 and "tokens/s" in shown
    assert "(predicted 0.125)" in shown and "(predicted 0.125, for another graph)" in shown


def dropout_model():
    return nn.Sequential(nn.Linear(4, 20_000, bias=False), nn.Dropout(0.5))


def masked(model, batch):
    output = model(batch)
    return output.square().mean(), {"kept": output != 0}


def draws_masks(context):
    engine = sgd_engine(context, masked, dropout_model)
    masks = []
    for _ in range(2):
        engine.step(torch.ones(4, 4))
        masks += engine.metrics["kept"]
    return torch.stack(masks)


@pytest.mark.parametrize(("mesh", "strategy"), [("dp=2", None), ("tp=2", TWO_PARTS)])
def test_dropout_differs_between_ranks_micro_batches_and_steps(mesh, strategy):
    context = hand_plan(dropout_model(), torch.ones(4, 4), mesh, strategy, masked)
    masks = run_ranks(draws_masks, 2, context)[0]
    masks = masks.view(16, 10_000)  # So that tp's halves of a row are compared too.
    agreement = (masks[:, None] == masks).float().mean(-1)[~torch.eye(16, dtype=torch.bool)]
    assert float((agreement - 0.5).abs().max()) < 0.02


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * 4096


def memory_growth(contexts, steps, folder):
    growth = []
    for context in contexts:
        engine = sgd_engine(context, with_metrics, tiny_gpt.with_dropout)
        marks = []
        for count in (8, max(8, steps // 4), steps):  # Caches and the heap settle in two rounds.
            engine.fit(tiny_gpt.build_dataset(), 6, steps=count, progress=False)
            engine.evaluate(BATCH)
            engine.save(folder)
            gc.collect()
            objects = gc.get_objects()
            tensors = sum(type(one) is torch.Tensor for one in objects)
            marks.append((tensors, len(objects), resident_bytes()))
            del objects
        growth.append([after - before for before, after in zip(*marks[1:])])
    return growth


@pytest.mark.parametrize("steps", [40, pytest.param(500, marks=pytest.mark.slow)])
def test_memory_does_not_grow(tmp_path, steps):
    layouts = [("dp=2", TWO_PARTS | {"sharding.stage": 3, "recompute.mode": "full"})]
    if steps > 100:
        layouts += [("pp=2", TWO_PARTS), ("tp=2", None)]
    contexts = [plan(*layout, with_metrics, tiny_gpt.with_dropout) for layout in layouts]
    for growth in run_ranks(memory_growth, 2, contexts, steps, tmp_path):
        print("growth in tensors, objects and resident bytes:", growth)
        for tensors, objects, resident in growth:
            assert tensors <= 0 and objects < 40 and resident < 2 << 20
