"""The Engine: trains a model under a plan, from the user's own loop."""

import contextlib
import dataclasses
import functools
import os
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from autopar.errors import AutoparError, PlanError
from autopar.frontend.hf.prepare import keep_to_torch_ops
from autopar.frontend.job import call_model, default_loss, default_optimizer
from autopar.frontend.optim.several import OneOrSeveral, as_one, each_of, is_optimizer
from autopar.frontend.trace.model_state import Function
from autopar.ir.batch import map_tensors
from autopar.ir.graph import MODES, Graph
from autopar.ir.ops.attention_kernels import has_fast_cudnn
from autopar.ir.ops.scaled import check_fp8
from autopar.ir.plan.context import DistContext
from autopar.runtime.checkpoint.export import export_in_parts, write_export
from autopar.runtime.data.batch import Batch, RowShare, count_rows, describe_batch, gather_rows
from autopar.runtime.data.dataloader import Collate, DataLoader
from autopar.runtime.data.shares import own_rows
from autopar.runtime.execute.executor import Executor, Run
from autopar.runtime.execute.program_cache import Captured, ProgramCache, Request
from autopar.runtime.lower.groups import WORLD
from autopar.runtime.lower.hoisted.masks import planned_kernels
from autopar.runtime.lower.passes.update import update_weights
from autopar.runtime.lower.program import Program
from autopar.runtime.ranks.agreement import Disagreement, agree, from_rank_zero, together
from autopar.runtime.ranks.faults import collective_call, show_first_cause_only
from autopar.runtime.ranks.links import Communicator
from autopar.runtime.ranks.process import check_planned_device, is_our_group, start_process_group
from autopar.runtime.state.gathering import whole_model
from autopar.runtime.state.guard import Guard
from autopar.runtime.state.optimizers import Optimizers
from autopar.runtime.state.parameters.ownership import check_unclaimed, claim
from autopar.runtime.state.training import Training
from autopar.runtime.state.update import Updater
from autopar.runtime.state.weights import Weights
from autopar.torch_internals import pytree

CONTEXT_VARIABLE = "AUTOPAR_DIST_CONTEXT"
_AWAITED_BATCHES = 3  # A wrong loader mostly shows at once. Later, a GPU's host does not wait.


class PlannedEngine(Training):
    """Takes over `model` and `optimizer`. Every rank makes the same calls, with the same batch.

    `compute_loss(model, batch)` returns the loss, or the loss and a dict of metrics.
    """

    _program: Program  # That of the latest training batch.

    @collective_call
    def __init__(
        self,
        model: nn.Module,
        compute_loss: Function | None = None,
        optimizer: OneOrSeveral | None = None,
        context: DistContext | str | Path | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        if not isinstance(model, nn.Module) or not (optimizer is None or is_optimizer(optimizer)):
            raise AutoparError("the arguments are Engine(model, compute_loss, optimizer, context).")
        check_unclaimed(model)
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise AutoparError(f"max_grad_norm must be above 0, or None, not {max_grad_norm!r}.")
        keep_to_torch_ops(model)
        super().__init__(model, as_one(optimizer or default_optimizer(model)))
        self.compute_loss, self.max_grad_norm = compute_loss or default_loss, max_grad_norm
        self.metrics: dict[str, Any] = {}  # From the latest batch, as one device would give them.
        self._batches = self.updates = 0  # A step of several optimizers may take an update each.
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._applied_by: set[int] = set()  # The optimizers that have used the gradients.
        self._are_applied = self._warned_of_eval = self._compared_with_plan = False
        context = self._given(context)
        self.device = start_process_group()
        if is_our_group():
            show_first_cause_only()
        self.rank = dist.get_rank()
        plan = f"plan {context.fingerprint} ({context.mesh})" if context else "no plan"
        agree(plan, "They were given different plans: give all the same file.")
        self.seed = from_rank_zero(torch.initial_seed)
        if context is not None:
            self._start(context)

    @functools.cached_property
    def guard(self) -> Guard:
        return Guard()

    @property
    def optimizer(self) -> Optimizer:
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: OneOrSeveral) -> None:
        if not is_optimizer(optimizer):
            raise AutoparError(f"a {type(optimizer).__name__} is not a torch.optim.Optimizer.")
        optimizer = as_one(optimizer)
        with self.guard.lifted():
            if self.context is not None:
                new = (one for one in each_of(optimizer) if one not in self.updater.optimizers)
                if any(pytree.tree_any(torch.is_tensor, [*one.state.values()]) for one in new):
                    raise AutoparError(
                        "this optimizer has state already, which is not split as the plan needs. "
                        "Give the Engine a new one."
                    )
                self.updater.optimizers.check(optimizer)
            self._optimizer = optimizer
            if self.context is not None:
                self._use_optimizer()

    def _use_optimizer(self) -> None:
        if self.context is not None:
            self._settle_owners()
        for one in each_of(self.optimizer):
            if one not in self._optimizers:
                self._optimizers.add(one)
                self.guard.watch_optimizer(one, self._optimizer_step)

    def _settle_owners(self) -> None:
        """The optimizer may be another, or have new groups. The guard must be lifted."""
        if self.updater.optimizers.settle(self.optimizer, self.weights):
            self._lower_anew()

    def _lower_anew(self) -> None:
        self.guard.watch(self.weights, self.updater)
        for programs in self.programs.values():
            programs.drop_executors()
        if hasattr(self, "_program"):  # Its gradients may be waiting for their update.
            self._program = update_weights(
                dataclasses.replace(self._program, buckets=tuple(self.weights.buckets))
            )

    @collective_call
    def _optimizer_step(self, optimizer: Optimizer, closure: Any = None) -> None:
        """`optimizer.step()`, which is `update` but for leaving the gradients."""
        is_ours = any(optimizer is one for one in each_of(self.optimizer))
        if closure or self.updater.scale or self.max_grad_norm or not is_ours:
            raise AutoparError(
                "optimizer.step() takes no closure here, must be engine.optimizer's, and knows "
                "nothing of max_grad_norm or fp16's loss scale. Call engine.update()."
            )
        if self.weights.with_gradient:
            self._apply(optimizer)

    @staticmethod
    def _given(context: DistContext | str | Path | None) -> DistContext | None:
        context = context or os.environ.get(CONTEXT_VARIABLE) or None
        if not isinstance(context, DistContext | str | Path | None):
            raise PlanError(
                f"context is a DistContext or its path, not a {type(context).__name__}."
            )
        return DistContext.load(context) if isinstance(context, str | Path) else context

    @collective_call
    def _start(self, context: DistContext) -> None:
        context.check_world_size(dist.get_world_size())
        specs, fake = self.specs, dist.get_backend() == "fake"
        planned_for = context.predicted.get("device_type")
        if not fake:
            check_planned_device(planned_for, self.device)
        if context.strategy.amp.dtype == "fp8" and not fake:
            together(lambda: check_fp8(self.device))
        together(lambda: context.check_model({name: shape for name, (shape, _) in specs.items()}))
        context = context.with_dtypes({name: dtype for name, (_, dtype) in specs.items()})
        optimizers = Optimizers(dict(self.model.named_parameters()), context)
        whole = optimizers.check(self.optimizer)
        links = Communicator(context.mesh, self.device)
        links.routing.spread = context.strategy.ep_optimization.load_spread
        links.prepare_messages(context.schedule.links)
        self.weights = Weights(self.model, context, links, self.device, whole)
        with torch.no_grad():
            self.weights.take_over(self.optimizer, self.seed, fake)
        self.updater = Updater(self.weights, optimizers)
        # CPU ranks that rehearse a plan for GPUs run the graph that was planned.
        target = "cuda" if planned_for == "cuda" else self.device.type
        self.programs = {
            mode: ProgramCache(self.weights, function, specs, mode, target)
            for mode, function in self._functions().items()
        }
        claim(self.model, is_routed=self.guard.forward is not None)
        self.context = context
        if not fake:
            self.guard.watch(self.weights, self.updater)
        self._use_optimizer()
        while self._after_start:
            self._after_start.pop(0)()

    def _functions(self) -> dict[str, Function]:
        return {"train": self.compute_loss, "evaluate": self.compute_loss, "predict": call_model}

    def _ensure_started(self, batch: Any = None) -> None:
        if self.context is None:
            raise PlanError(f"this Engine has no plan. Pass context=, or set {CONTEXT_VARIABLE}.")

    def agree(self, call: str, wait: bool = True, content: Sequence[Tensor] = ()) -> None:
        """Raise on all ranks unless all are making this call."""
        agree(
            call,
            "All must make the same Engine calls, with the same global batch and the same values "
            "in what the model reads: seed the dataset, and a shuffling loader, alike on every "
            "rank.",
            wait,
            content,
        )

    def _choose(self, mode: str, batch: Any, seed: int) -> tuple[Captured, Request, dict[str, int]]:
        """The graph for this batch, once all ranks have shown that theirs is the same."""
        description, content = describe_batch(batch) if dist.get_world_size() > 1 else ("", [])
        call, is_awaited = f"{mode} on {description}", self._batches < _AWAITED_BATCHES
        share, mark = (batch.share, batch.mark) if isinstance(batch, Batch) else (None, None)
        batch = batch.whole_shaped() if isinstance(batch, Batch) else batch
        if self.context is None:
            self.agree(call, True, content)
            self._ensure_started(batch)

        def complete(at: int) -> None:
            assert share is not None
            way_out = "do so on every rank, or pass own_rows=False"
            self.agree(f"{call}, whose tensor {at} Python reads whole ({way_out})", True, content)
            request.leaves[at].copy_(gather_rows(request.leaves[at], share, self.weights.links))

        request = Request(batch, seed, complete if share else None)
        try:
            if mark and mode == "train":
                self.bookmarks.check(mark)
            if share not in (None, self._row_share()):
                raise AutoparError(
                    "this batch is from another Engine's dataloader. Use this one's."
                )
            entry, env = self.programs[mode].choose(request)
        except AutoparError as error:
            if not isinstance(error, Disagreement):
                self.agree(f"{call}, which is refused: {str(error).splitlines()[0]}", True, content)
            raise
        if dist.get_world_size() > 1:
            if self._batches.bit_count() <= 1:  # They may be a whole teacher's weights.
                content = [*content, *entry.digest.constants]
            self.agree(f"{call}, with ops and numbers {entry.digest.at(env)}", is_awaited, content)
        self._batches += 1
        return entry, request, env

    def _thaw(self) -> None:
        self._settle_owners()
        with torch.no_grad():
            self.weights.thaw(self.updater.optimizers.with_whole())
        self._settle_owners()
        self._lower_anew()

    def _executor_of(self, mode: str, entry: Captured) -> Executor:
        if entry.executor is None and MODES[mode].trains and self.weights.thawed():
            self._thaw()
        return self.programs[mode].executor_of(entry)

    def _run(self, mode: str, batch: Any) -> tuple[Any, Tensor | None]:
        """The function's result, and this rank's share of the loss in it."""
        seed = hash((self.seed, self.draws + (mode == "train")))
        entry, request, env = self._choose(mode, batch, seed)
        executor, leaves = self._executor_of(mode, entry), request.leaves
        share, mark = (batch.share, batch.mark) if isinstance(batch, Batch) else (None, None)
        gathered = {}
        if share is not None:
            for value in executor.inputs_read_whole:
                if (at := int(value.name)) in request.partial:
                    gathered[value] = gather_rows(leaves[at], share, self.weights.links)
        self.bookmarks.settle(mode == "train", mark)
        self.draws += mode == "train"
        if mode == "train":
            self._program = executor.program
        scale = self.updater.scale.factor if self.updater.scale else None
        results = Run(executor, leaves, env, seed, gathered).play(scale)
        graph = executor.graph
        if mode == "train":
            self._check_prediction(graph)
        result = graph.result_from(results, env)
        if not graph.has_loss:
            return result, None
        has_metrics = (
            isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict)
        )
        self.metrics = result[1] if has_metrics else {}
        return result, results[graph.outputs[0]]

    def _check_prediction(self, graph: Graph) -> None:
        context, first = self.context, not self._compared_with_plan
        self._compared_with_plan = True
        if not context or not context.predicted:
            return
        difference = None
        if graph.fingerprint != context.graph:
            difference = "another graph, as of a batch of another kind or another type of device"
            self.context = dataclasses.replace(
                context, predicted=context.predicted | {"stale": True}
            )
        elif first and self.device.type == "cuda" and "attention" in context.predicted:
            priced = context.predicted["attention"]
            if priced != (running := planned_kernels(graph, has_fast_cudnn(self.device))):
                difference = f"{', '.join(priced)} attention, and {', '.join(running)} runs here"
        if difference and first and self.rank == 0:
            warnings.warn(
                f"this plan was made for {difference}. Steps are exact, but may be slower and "
                "larger than predicted. Tune again, with this device and a batch like this one.",
                stacklevel=6,
            )

    def _row_share(self) -> RowShare | None:
        return RowShare.of(self.context.mesh, self.rank) if self.context else None

    @property
    def data_rank(self) -> int:
        """Which share of the data this rank reads."""
        return self._planned_share().index

    @property
    def data_size(self) -> int:
        return self._planned_share().parts

    def _planned_share(self) -> RowShare:
        self._ensure_started()
        return RowShare.of(self.weights.context.mesh, self.rank)

    @collective_call
    def own_rows(self, batch: Any, pad: Mapping[str, float] | None = None) -> Batch:
        """A global batch, from each rank's share. All ranks must call.

        Where shares differ in length, `pad` gives each tensor's padding by its key.
        """
        return own_rows(batch, self._planned_share(), self.device, self.model, pad)

    @contextlib.contextmanager
    def gathered(self) -> Iterator[nn.Module]:
        """Within this the model is plain and whole on every rank. Rank 0's writes are kept."""
        if self.context is None and not self._after_start:
            with self.guard.lifted():
                yield self.model
            return
        with self.guard.lifted():
            self._ensure_started()
            self.agree("gathered")
            with whole_model(self.weights, self.guard):
                yield self.model

    def _train(self, batch: Any) -> Tensor:
        if not self._warned_of_eval and not any(m.training for m in self.model.modules()):
            self._warned_of_eval = True
            warnings.warn(
                "the whole model is in eval mode, so dropout is off. Call model.train().",
                stacklevel=4,
            )
        share, self._are_applied = self._run("train", batch)[1], False
        assert share is not None
        return share

    def _whole_loss(self, share: Tensor, total: Tensor | None = None) -> Tensor:
        if total is None:
            total = share.double().reshape(1).clone()
            self.weights.links[WORLD].all_reduce(total)()
        loss = total.reshape(()).to(torch.promote_types(share.dtype, torch.float32))
        self.metrics = map_tensors(self.metrics, lambda metric: loss if metric is share else metric)
        return loss

    @collective_call
    def step(self, batch: Any) -> Tensor:
        """Forward, backward, clip and update on one global batch. Returns the loss."""
        share = self._train(batch)
        return self._whole_loss(share, self._update(share))

    @collective_call
    def forward_backward(self, batch: Any) -> Tensor:
        """Add this batch's gradients to those since the last update. Returns the loss."""
        return self._whole_loss(self._train(batch))

    @collective_call
    def update(self) -> None:
        self._ensure_started()
        self._apply()

    def _apply(self, by: Optimizer | None = None) -> None:
        self.agree(f"update of {len(self.weights.with_gradient)} weights", wait=False)
        if not self.weights.with_gradient:
            raise AutoparError("there are no gradients to apply. Call forward_backward first.")
        self._update(None, by)

    def _update(self, loss_share: Tensor | None, by: Optimizer | None = None) -> Tensor:
        """`by` one optimizer, the gradients stay. A list's members then make one step together."""
        self._settle_owners()
        self.updates += 1
        stepping = set(map(id, each_of(by or self.optimizer)))
        if not self._are_applied or stepping & self._applied_by:
            self.steps, self._applied_by = self.steps + 1, set()
        self._are_applied, self._applied_by = True, self._applied_by | stepping
        how = (by or self.optimizer, loss_share, self.max_grad_norm, by is not None)
        with torch.no_grad():
            return self.updater.update(self._program, *how)

    @collective_call
    def evaluate(self, batch: Any) -> Tensor:
        """The loss in eval mode. Of a whole `dataloader`, its batches' mean, weighted by rows."""
        if isinstance(batch, DataLoader | torch.utils.data.DataLoader):
            return self._evaluate_all(batch)
        share = self._run("evaluate", batch)[1]
        assert share is not None
        return self._whole_loss(share)

    def _evaluate_all(self, batches: Iterable[Any]) -> Tensor:
        """The loss, and in `metrics` each single number, as means over all rows."""
        losses, totals, rows = [], defaultdict[str, Any](float), 0
        for batch in batches:
            weight = count_rows(batch)
            losses.append(self.evaluate(batch).double() * weight)
            rows += weight
            for key, value in numbers(self.metrics).items():
                totals[key] += value * weight
        if not losses:
            raise AutoparError("the loader gave no batch to evaluate. Check its dataset.")
        self.metrics = {key: float(total) / rows for key, total in totals.items()}
        return (torch.stack(losses).sum() / rows).float()

    @collective_call
    def predict(self, batch: Any) -> Any:
        """The model's whole output in eval mode, on every rank."""
        return self._run("predict", batch)[0]

    def dataloader(
        self, dataset: Any, batch_size: int, collate_fn: Collate | None = None, **options: Any
    ) -> DataLoader:
        """`batch_size` is global. Options: shuffle, drop_last, seed, num_workers, pin_memory,
        own_rows, name, new_data.
        """
        parts = (self.bookmarks, self._row_share, dataset, batch_size, collate_fn)
        return DataLoader(*parts, join=self.own_rows, **options)

    @collective_call
    def save(
        self, path: str | Path, *, scheduler: Any = None, extra: Any = None, wait: bool = True
    ) -> "Future[None] | None":
        """Replace the checkpoint in the folder `path`, atomically. All ranks must call.

        The optimizer's torch schedulers are found by themselves. `extra` is any plain data. Without
        `wait` it returns a future once the state is copied, and writes in the background.
        """
        from autopar.runtime.checkpoint import state as checkpoint  # torch takes a second for it.

        self.agree(f"save to {path}, wait={wait}")
        self._ensure_started()
        if self.weights.with_gradient and not self._are_applied:
            raise AutoparError("a checkpoint holds no gradients. Call update before save.")
        together(self.programs["train"].recheck)
        self._settle_owners()
        return checkpoint.save(self, Path(path), scheduler, extra, wait)

    @collective_call
    def rehearse(self, batch: Batch, checkpoint: str | Path | None, scheduler: Any) -> None:
        """Make the plan if there is none, and raise now what a later save would."""
        from autopar.runtime.checkpoint.state import rehearse

        self.agree("rehearse")
        self._ensure_started(batch.whole_shaped())
        if checkpoint is not None:
            rehearse(self, Path(checkpoint), scheduler, batch.mark.lanes if batch.mark else None)

    @collective_call
    def load(self, path: str | Path, *, scheduler: Any = None, weights_only: bool = False) -> Any:
        """Resume from a checkpoint of any plan. Returns its `extra`. All ranks must call."""
        from autopar.runtime.checkpoint import state as checkpoint

        self.agree(f"load from {path}")
        if self.context is not None:
            self._settle_owners()
        return checkpoint.load(self, path, scheduler, weights_only)

    @collective_call
    def export(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write whole weights: a .pt or .safetensors file, or a `from_pretrained` folder.

        With `overwrite` it also replaces files that no export wrote.
        """
        if self.context is None:
            state = self.full_state_dict()
            from_rank_zero(lambda: write_export(self.model, state, Path(path), overwrite))
        else:
            self.agree(f"export to {path}")
            export_in_parts(self.weights, Path(path), overwrite)

    @property
    def grad_norm(self) -> Tensor:
        """The global norm at the latest update, before clipping."""
        if self.context is None or self.updater.grad_norm is None:
            raise AutoparError("there is no gradient norm yet. Call step or update first.")
        return self.updater.grad_norm

    @property
    def step_skipped(self) -> bool:
        """Whether the latest update was skipped because fp16 gradients overflowed."""
        return self.context is not None and self.updater.skipped

    @property
    def loss_scale(self) -> float:
        self._ensure_started()
        return self.updater.loss_scale

    @collective_call
    def expert_imbalance(self) -> dict[str, float] | None:
        """The busiest rank's load over an even one so far, `seen` and as `priced`, and the
        `load_spread` that would price it. None if no token has travelled. All ranks must call.
        """
        self._ensure_started()
        self.agree("expert_imbalance")
        return self.weights.links.routing.of_all_ranks()

    def local_parameters(self) -> dict[str, Tensor]:
        """This rank's piece of each parameter that its pipeline stages hold."""
        self._ensure_started()
        with self.guard.lifted():
            held = self.weights.parameters.items()
            return {name: p.detach() for name, p in held if name in self.weights.slots}

    @collective_call
    def full_gradients(self) -> dict[str, Tensor]:
        """On rank 0, the whole gradient of each parameter that has one. All ranks must call."""
        self._ensure_started()
        self.agree("full_gradients")
        return self.weights.whole_gradients(self.updater.loss_scale)

    @collective_call
    def full_state_dict(self) -> dict[str, Any]:
        """On rank 0, a state dict that loads into the plain model. All ranks must call."""
        self._ensure_started()
        self.agree("full_state_dict")
        return self.weights.whole_state_dict()


def numbers(metrics: dict[str, Any]) -> dict[str, Any]:
    """The metrics that are single numbers. Tensors stay on their device."""
    return {
        key: value.double().reshape(()) if torch.is_tensor(value) else float(value)
        for key, value in metrics.items()
        if isinstance(value, int | float) or (torch.is_tensor(value) and value.numel() == 1)
    }
