"""The Engine: trains a model under a plan, from the user's own loop."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils import _pytree as pytree

from autopar.ir.capture import Function, parameter_specs
from autopar.ir.context import DistContext
from autopar.ir.errors import AutoparError, PlanError
from autopar.ir.graph import Value
from autopar.ir.job import call_model, default_loss, default_optimizer
from autopar.ir.primitives import is_capturing
from autopar.ir.signature import flatten_batch
from autopar.ir.sizes import Sym, evaluate
from autopar.runtime.agreement import agree
from autopar.runtime.communication import WORLD, Communicator, host_link
from autopar.runtime.process import start_process_group
from autopar.runtime.program_cache import ProgramCache
from autopar.runtime.update import Updater, check_optimizer
from autopar.runtime.weights import Weights

CONTEXT_VARIABLE = "AUTOPAR_DIST_CONTEXT"


class Engine:
    """Takes over `model` and `optimizer`. Every rank makes the same calls, with the same batch.

    `compute_loss(model, batch)` returns the loss, or the loss and a dict of metrics.
    """

    def __init__(
        self,
        model: nn.Module,
        compute_loss: Function | None = None,
        optimizer: Optimizer | None = None,
        context: DistContext | str | Path | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        if not isinstance(model, nn.Module) or not isinstance(optimizer, Optimizer | None):
            raise AutoparError("the arguments are Engine(model, compute_loss, optimizer, context).")
        if _refuse_direct_call in model._forward_pre_hooks.values():
            raise AutoparError("this model already belongs to an Engine. Build a new one.")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise AutoparError(f"max_grad_norm must be above 0, or None, not {max_grad_norm!r}.")
        self.model, self.compute_loss = model, compute_loss or default_loss
        self.optimizer = optimizer or default_optimizer(model)
        self.max_grad_norm = max_grad_norm
        self.metrics: dict[str, Any] = {}  # From the latest batch, as one device would give them.
        self.steps = 0  # Updates so far, skipped ones included.
        self.draws = 0  # Training batches so far; with `seed`, it decides the random numbers.
        self.context: DistContext | None = None
        self._warned_of_eval = False
        context = context or os.environ.get(CONTEXT_VARIABLE) or None
        if isinstance(context, str | Path):
            context = DistContext.load(context)
        self.device = start_process_group()
        self.rank, self._host = dist.get_rank(), host_link()
        if context is not None:
            self._start(context)

    def _start(self, context: DistContext) -> None:
        plan = f"plan {context.fingerprint} ({context.mesh})"
        agree(self._host, plan, "They were given different plans: give all the same file.")
        context.check_world_size(dist.get_world_size())
        specs = parameter_specs(self.model)
        context.check_model({name: shape for name, (shape, _) in specs.items()})
        context = context.with_dtypes({name: dtype for name, (_, dtype) in specs.items()})
        check_optimizer(self.optimizer, context, self.model.named_parameters())
        fake = dist.get_backend() == "fake"
        seed = [torch.initial_seed()]
        if not fake and self._host.size > 1:
            dist.broadcast_object_list(seed, 0)
        self.seed = seed[0]
        self.weights = Weights(self.model, context, Communicator(context.mesh), self.device)
        with torch.no_grad():
            self.weights.take_over(self.optimizer, self.seed, fake)
        self.updater = Updater(self.weights, self.optimizer, self.max_grad_norm)
        functions = {
            "train": self.compute_loss,
            "evaluate": self.compute_loss,
            "predict": call_model,
        }
        self.programs = {m: ProgramCache(self.weights, f, specs, m) for m, f in functions.items()}
        for module in self.model.modules():
            if module is self.model or module._parameters:
                module.register_forward_pre_hook(_refuse_direct_call)
        self.context = context

    def _ensure_started(self, batch: Any = None) -> None:
        if self.context is None:
            raise PlanError(f"this Engine has no plan. Pass context=, or set {CONTEXT_VARIABLE}.")

    def agree(self, call: str) -> None:
        """Raise on all ranks unless all are making this call."""
        agree(self._host, call, "All must make the same Engine calls, with the same global batch.")

    def _run(self, mode: str, batch: Any) -> tuple[Any, Tensor | None]:
        """The function's result, and this rank's share of the loss in it."""
        self._ensure_started(batch)
        leaves = flatten_batch(batch)[0]
        shapes = [list(leaf.shape) for leaf in leaves if isinstance(leaf, Tensor)]
        self.agree(f"{mode} on a batch of shapes {shapes}")
        executor, leaves, env = self.programs[mode].find(batch)
        self.draws += mode == "train"
        results = executor.run(leaves, env, hash((self.seed, self.draws)), self.updater.loss_scale)
        graph = executor.graph
        whole = [
            results[leaf]
            if isinstance(leaf, Value)
            else evaluate(leaf, env)
            if isinstance(leaf, Sym)
            else leaf
            for leaf in graph.output_leaves
        ]
        result = pytree.tree_unflatten(whole, graph.output_spec)
        if not graph.has_loss:
            return result, None
        has_metrics = (
            isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict)
        )
        self.metrics = result[1] if has_metrics else {}
        return result, results[graph.outputs[0]]

    def _train(self, batch: Any) -> Tensor:
        if not self._warned_of_eval and not any(m.training for m in self.model.modules()):
            self._warned_of_eval = True
            warnings.warn(
                "the whole model is in eval mode, so dropout is off. Call model.train().",
                stacklevel=3,
            )
        share = self._run("train", batch)[1]
        assert share is not None
        return share

    def _whole_loss(self, share: Tensor, total: Tensor | None = None) -> Tensor:
        if total is None:
            total = share.double().reshape(1).clone()
            self.weights.links[WORLD].all_reduce(total)()
        loss = total.reshape(()).to(torch.promote_types(share.dtype, torch.float32))
        self.metrics = {k: loss if v is share else v for k, v in self.metrics.items()}
        return loss

    def step(self, batch: Any) -> Tensor:
        """Forward, backward, clip and update on one global batch. Returns the loss."""
        share = self._train(batch)
        return self._whole_loss(share, self._update(share))

    def forward_backward(self, batch: Any) -> Tensor:
        """Add this batch's gradients to those since the last update. Returns the loss."""
        return self._whole_loss(self._train(batch))

    def update(self) -> None:
        self._ensure_started()
        self.agree("update")
        if not self.weights.with_gradient:
            raise AutoparError("there are no gradients to apply. Call forward_backward first.")
        self._update(None)

    def _update(self, loss_share: Tensor | None) -> Tensor:
        self.steps += 1
        self.updater.max_grad_norm = self.max_grad_norm
        with torch.no_grad():
            return self.updater.update(loss_share)

    def evaluate(self, batch: Any) -> Tensor:
        """The loss in eval mode."""
        with _eval_mode(self.model):
            share = self._run("evaluate", batch)[1]
        assert share is not None
        return self._whole_loss(share)

    def predict(self, batch: Any) -> Any:
        """The model's whole output in eval mode, on every rank."""
        with _eval_mode(self.model):
            return self._run("predict", batch)[0]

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

    def local_parameters(self) -> dict[str, Tensor]:
        """This rank's piece of each parameter that its pipeline stages hold."""
        self._ensure_started()
        return {n: p for n, p in self.weights.parameters.items() if n in self.weights.slots}

    def full_gradients(self) -> dict[str, Tensor]:
        """On rank 0, the whole gradient of each parameter that has one. All ranks must call."""
        self._ensure_started()
        self.agree("full_gradients")
        weights, gradients = self.weights, {}
        for name in (name for name in weights.parameters if name in weights.with_gradient):
            dtype = weights.buckets[weights.bucket_of[name]].master_dtype
            whole = weights.whole(name, weights.gradient(name), dtype)
            if whole is not None:
                gradients[name] = whole / self.updater.loss_scale
        return gradients

    def full_state_dict(self) -> dict[str, Any]:
        """On rank 0, a state dict that loads into the plain model. All ranks must call."""
        self._ensure_started()
        self.agree("full_state_dict")
        weights = self.weights
        whole = {id(p): weights.whole(name, p, p.dtype) for name, p in weights.parameters.items()}
        if self.rank != 0:
            return {}
        return {
            key: whole[id(held)]
            if id(held) in whole
            else pytree.tree_map_only(Tensor, _on_host, held)
            for key, held in self.model.state_dict(keep_vars=True).items()
        }


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _refuse_direct_call(module: nn.Module, args: Any) -> None:
    if not is_capturing():
        raise AutoparError(
            "the Engine has taken over this model, and its parameters are now one rank's pieces. "
            "Use engine.step, evaluate or predict, or load engine.full_state_dict() into a new model."
        )
    return None


@contextlib.contextmanager
def _eval_mode(model: nn.Module) -> Iterator[None]:
    flags = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in flags.items():
            module.training = training
