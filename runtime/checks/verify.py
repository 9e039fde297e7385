"""Runs a plan beside the unmodified model on one device, and measures how far they differ."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from autopar.frontend.hf.prepare import keep_to_torch_ops
from autopar.frontend.job import Job
from autopar.frontend.lazy.init import named_tensors
from autopar.ir.batch import flatten_batch, map_tensors
from autopar.ir.graph import Graph
from autopar.ir.ops.cost import FP8
from autopar.ir.plan.context import DistContext
from autopar.ir.plan.precision import Precision
from autopar.runtime.checks.fp8_reference import fp8_weights, products_in_fp8
from autopar.runtime.checks.no_dropout import remove_randomness, without_dropout
from autopar.runtime.engine import PlannedEngine

TOLERANCE = 1e-4
ROUNDING_MARGIN = 4  # Two runs that round differently may each be as far off as one device is.
_LEARNING_RATE, _MAX_NORM = 0.1, 1.0
_FLOOR = 1e-3  # Of the largest tensor: what is zero but for rounding is measured against this.
_MAX_OVERFLOWS = 24
Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Check:
    """The worst tensor of one kind in one step."""

    step: int
    what: str
    name: str
    error: float
    limit: float

    @property
    def ok(self) -> bool:
        return self.error <= self.limit


def verify(job: Job, context: DistContext, steps: int, tolerance: float | None) -> dict[str, Any]:
    """Call on every rank. Rank 0 gets the checks, the losses and notes."""
    torch.manual_seed(0)
    model, compute_loss = job.model.train(), without_dropout(job.compute_loss)
    optimizer = torch.optim.SGD(model.parameters(), lr=_LEARNING_RATE)
    plain = job.build_real_model() if dist.get_rank() == 0 else None  # While it can be copied.
    engine = PlannedEngine(model, compute_loss, optimizer, context, _MAX_NORM)
    in_eval = remove_randomness(model, lambda: engine.programs["train"].find(job.batch)[0].graph)
    graph = engine.programs["train"].find(job.batch)[0].graph
    warnings.filterwarnings("ignore", "this plan was made for another graph")  # A note says so.
    reference = None if plain is None else _OneDevice(plain, job.batch, engine, graph)
    checks, losses = [], []
    before = engine.full_state_dict()
    for step in range(1, steps + 1):
        for _ in range(_MAX_OVERFLOWS):  # An fp16 plan first has to find its loss scale.
            scale, loss = engine.loss_scale, engine.forward_backward(job.batch)
            gradients = engine.full_gradients()
            engine.update()
            if not engine.step_skipped:
                break
            before = engine.full_state_dict()
        after = engine.full_state_dict()
        if reference is not None:
            ours = reference.outcome(loss, engine.grad_norm, gradients, after)
            theirs = reference.step(before, scale)
            # A sum can overflow on one device whose parts, on several, do not.
            while scale > 1 and not theirs["gradient norm"][""].isfinite():
                scale /= 2
                theirs = reference.step(before, scale)
            widened = functools.cache(functools.partial(reference.step, before, scale, wide=True))
            checks += _compare(step, before, ours, theirs, widened, tolerance, reference.eps)
            losses.append({"plan": float(loss), "one_device": float(theirs["loss"][""])})
        before = after
    notes = ["Dropout is off on both sides."]
    if in_eval:
        notes.append(f"So are the random ops of {', '.join(in_eval[:3])}, through eval mode.")
    if count := len(fp8_weights(graph)):
        notes.append(f"One device multiplies by the same weights in fp8: {count} in all.")
    if graph.fingerprint != context.graph:
        notes.append(
            "The ops are not just those that were planned for, so some may be split otherwise."
        )
    return {"checks": checks, "losses": losses, "notes": notes}


class _OneDevice:
    """The model as its file builds it, stepped in plain PyTorch from the plan's own weights."""

    def __init__(self, model: nn.Module, batch: Any, engine: PlannedEngine, graph: Graph) -> None:
        keep_to_torch_ops(model)
        self.model, self.batch = model.to(engine.device), batch
        self.device, self.compute_loss = engine.device, engine.compute_loss
        self.precision = Precision.of(engine.weights.context.strategy.amp)
        for ours, theirs in zip(engine.model.modules(), self.model.modules()):
            theirs.training = ours.training
        remove_randomness(self.model)
        self.tensors: dict[str, Tensor] = dict(self.model.named_parameters())
        self.tensors |= dict(self.model.named_buffers())
        self.in_fp8 = {name: self.tensors[name] for name in fp8_weights(graph)}
        self.dtypes = {name: tensor.dtype for name, tensor in self.tensors.items()}
        used = [self._dtype(name) for name in engine.specs if self.dtypes[name].is_floating_point]
        self.dtype = self.precision.dtype or min(used, key=lambda dtype: dtype.itemsize)
        self.wider = torch.float32 if self.dtype.itemsize < 4 else torch.float64
        self.eps = torch.finfo(self.dtype).eps
        if self.in_fp8:  # One rounding of bf16 tips one of fp8 with a chance of their ratio.
            self.eps = math.sqrt(self.eps * torch.finfo(FP8).eps)
        # A state dict lacks these, and a lazy start draws other numbers for those that are random.
        saved, others = self.model.state_dict(), named_tensors(engine.model)
        self.unsaved = {n: others[n].clone() for n in self.tensors if n not in saved}

    def _dtype(self, name: str, wide: bool = False) -> torch.dtype:
        own = self.dtypes[name]
        if wide and own.is_floating_point:
            return self.wider
        is_weight = isinstance(self.tensors[name], nn.Parameter)
        return self.precision.weight_dtype(own) if is_weight else own

    def step(self, state: Tensors, scale: float, wide: bool = False) -> dict[str, Tensors]:
        """With `wide`, in the next higher precision: the difference is one device's rounding."""
        try:
            return self._step(state, scale, wide, upcast=False)
        except RuntimeError:
            if wide or not self.precision.low_precision_weights:
                raise
            # Some kernels refuse 16-bit weights beside an fp32 input. Keep the rounded values.
            return self._step(state, scale, wide, upcast=True)

    def _step(self, state: Tensors, scale: float, wide: bool, upcast: bool) -> dict[str, Tensors]:
        for name, tensor in self.tensors.items():
            source = state[name] if name in state else self.unsaved[name]
            tensor.grad = None
            tensor.data = source.to(self.device, self._dtype(name, wide), copy=True)
            if upcast:
                tensor.data = tensor.data.to(self.precision.master_dtype(tensor.dtype))

        def moved(leaf: Tensor) -> Tensor:
            return leaf.to(self.device, self.wider if wide and leaf.is_floating_point() else None)

        batch = map_tensors(self.batch, moved)
        in_fp8 = self.in_fp8 and not wide
        with products_in_fp8(self.model, self.in_fp8) if in_fp8 else contextlib.nullcontext():
            with (Precision() if wide else self.precision).autocast(self.device.type):
                loss = flatten_batch(self.compute_loss(self.model, batch))[0][0]
            (loss * scale).backward()
        gradients = {
            name: p.grad.to("cpu", torch.promote_types(p.dtype, torch.float32)) / scale
            for name, p in self.model.named_parameters()
            if p.grad is not None
        }
        norm = torch.stack([g.double().norm() for g in gradients.values()]).norm()
        rate = _LEARNING_RATE * min(1.0, _MAX_NORM / (float(norm) + 1e-6))
        after = {name: state[name] for name, _ in self.model.named_parameters()}
        after |= {name: after[name] - rate * gradient for name, gradient in gradients.items()}
        after |= {name: buffer.cpu() for name, buffer in self.model.named_buffers()}
        return self.outcome(loss.detach(), norm, gradients, after)

    def outcome(
        self, loss: Tensor, norm: Tensor, gradients: Tensors, state: Tensors
    ) -> dict[str, Tensors]:
        buffers = [name for name, _ in self.model.named_buffers() if name not in self.unsaved]
        return {
            "loss": {"": loss.cpu().reshape(())},
            "gradient norm": {"": norm.cpu()},
            "gradients": gradients,
            "updated weights": {name: state[name] for name, _ in self.model.named_parameters()},
            "buffers": {name: state[name] for name in buffers},
        }


def _compare(
    step: int,
    before: Tensors,
    ours: dict[str, Tensors],
    theirs: dict[str, Tensors],
    widened: Callable[[], dict[str, Tensors]],
    tolerance: float | None,
    eps: float,
) -> list[Check]:
    checks = []
    for what in (what for what in theirs if theirs[what] or ours[what]):
        origin = before if what == "updated weights" else None
        error, name = _worst(ours[what], theirs[what], origin)
        limit = max(TOLERANCE, eps) if tolerance is None else tolerance
        if error > limit and tolerance is None:
            try:
                rounding = _worst(theirs[what], widened()[what], origin)[0]
            except RuntimeError:  # The model insists on its own dtypes.
                rounding = 0.0
            limit = max(limit, ROUNDING_MARGIN * rounding if rounding < float("inf") else 0.0)
        checks.append(Check(step, what, name, error, limit))
    return checks


def _worst(ours: Tensors, theirs: Tensors, origin: Tensors | None) -> tuple[float, str]:
    """The largest difference, relative to the largest element or change from `origin`."""
    sizes, errors = {}, {}
    for name in sorted({*ours, *theirs}):
        absent = torch.zeros_like(ours[name] if name in ours else theirs[name])
        a, b = ours.get(name, absent), theirs.get(name, absent)
        if not a.numel():
            continue
        wide = torch.promote_types(a.dtype, torch.float64)
        difference, size = (a.to(wide) - b.to(wide)).abs(), b.to(wide).abs()
        if origin is not None and a.is_floating_point():
            # Storing a weight rounds it, by more than a small update is allowed to be off.
            difference = (difference - torch.finfo(a.dtype).eps * size).clamp(min=0)
            size = (b.to(wide) - origin[name]).abs()
        errors[name] = float(
            difference.masked_fill(a == b, 0).max().nan_to_num(torch.inf, torch.inf)
        )
        sizes[name] = float(size.nan_to_num(0, 0).max())
    floor = max(_FLOOR * max(sizes.values(), default=0), 1e-12)
    relative = ((error / max(sizes[name], floor), name) for name, error in errors.items())
    return max(relative, default=(0.0, ""))
