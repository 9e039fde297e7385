"""`autopar.LightningStrategy`: a module's steps run under a plan, on all ranks' batches."""

import contextlib
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from autopar.adapters.script import ScriptEngine, engine_of
from autopar.engine import Mesh, StrategyLike
from autopar.errors import AutoparError
from autopar.ir.batch import map_tensors
from autopar.ir.plan.context import DistContext
from autopar.ir.sharding.annotations import Annotations
from autopar.runtime.data.batch import RowShare, count_rows
from autopar.runtime.data.shares import own_rows

try:
    from lightning.pytorch.strategies import DDPStrategy
    from torchmetrics import Metric, MetricCollection
except ImportError:
    raise AutoparError("LightningStrategy needs Lightning: pip install lightning.") from None

_OUTPUT, _OWN = "the result of call", "the metric"


def _step(module: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """The step's result, and the calls that it has made to log and to its metrics.

    Those have effects outside the graph, so they are made afterwards, with the real tensors.
    """
    made: list[Any] = []
    metrics = {
        id(m): path
        for path, m in module.named_modules()
        if isinstance(m, Metric | MetricCollection)
    }

    def noting(path: str, method: str) -> Any:
        def note(*args: Any, **kwargs: Any) -> Any:
            given = [f"{_OWN} {metrics[id(x)]}" if id(x) in metrics else x for x in args]
            made.append((path, method, given, kwargs))
            return f"{_OUTPUT} {len(made) - 1}"

        return note

    with contextlib.ExitStack() as patches:
        for path in metrics.values():
            for method in ("forward", "update"):
                patches.enter_context(
                    mock.patch.object(module.get_submodule(path), method, noting(path, method))
                )
        for method in ("log", "log_dict"):
            patches.enter_context(mock.patch.object(module, method, noting("", method)))
        return getattr(module, name)(*args, **kwargs), made


class LightningStrategy(DDPStrategy):
    """Each rank's loader gives its own batch, as under DDP. Further options are DDPStrategy's."""

    strategy_name = "autopar"

    def __init__(
        self,
        context: DistContext | str | Path | None = None,
        *,
        mesh: Mesh = None,
        strategy: StrategyLike = None,
        annotations: Annotations | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._plan: Any = dict(
            context=context, mesh=mesh, strategy=strategy, annotations=annotations
        )
        self._postponed: list[Any] = []

    def setup(self, trainer: Any) -> None:
        module: Any = self.model
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        try:
            self.engine = engine_of(module)
        except AutoparError:
            self.precision_plugin.convert_module(module)
            self.engine = ScriptEngine(module, None, **self._plan)
            self.engine.route()
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
            if len(self.optimizers) != 1 or not module.automatic_optimization:
                raise AutoparError(
                    "LightningStrategy trains with one optimizer and automatic optimization. For "
                    "other loops, use autopar.prepare."
                )
            self.engine.use(self.optimizers[0])
        for metric in (one for one in module.modules() if isinstance(one, Metric)):
            metric.to(self.root_device)._to_sync = metric.sync_on_compute = (
                False  # Each sees all rows.
            )
        self.setup_precision_plugin()

    def model_to_device(self) -> None:
        """The Engine places each rank's pieces."""

    def _run(self, name: str, batch: Any, *args: Any, **kwargs: Any) -> Any:
        engine, trainer = self.engine, self.engine.model.trainer
        share = RowShare((self.world_size,), (self.global_rank,))
        whole = own_rows(batch, share, engine.device, engine.model, whole=True).data
        seed = hash((engine.seed, trainer.current_epoch, *args, len(name)))  # type: ignore[union-attr]
        result, self._postponed = engine.call(_step, (name, whole, *args), kwargs, seed)
        if name != "training_step" or result is None:
            self._make_postponed_calls(name)
        return result

    def _make_postponed_calls(self, step: str) -> None:
        module, known = self.engine.model, dict[str, Any]()
        known |= {f"{_OWN} {path}": one for path, one in module.named_modules()}

        def real(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: real(held) for key, held in value.items()}
            return known.get(value, value) if isinstance(value, str) else value

        postponed, self._postponed = map_tensors(self._postponed, Tensor.detach), []
        with mock.patch.object(module, "_current_fx_name", step):
            for at, (path, method, args, kwargs) in enumerate(postponed):
                call = getattr(module.get_submodule(path), method)
                known[f"{_OUTPUT} {at}"] = call(*map(real, args), **real(kwargs))

    def post_backward(self, closure_loss: Tensor) -> None:
        """Logging the loss any sooner would cost a pipeline a second forward."""
        self._make_postponed_calls("training_step")

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.precision_plugin.train_step_context():
            return self._run("training_step", *args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.precision_plugin.val_step_context():
            return self._run("validation_step", *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.precision_plugin.test_step_context():
            return self._run("test_step", *args, **kwargs)

    def predict_step(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        """As under DDP, a rank gets the results of its own rows."""
        with self.precision_plugin.predict_step_context():
            result = self._run("predict_step", batch, *args, **kwargs)
        counts = (
            self.all_gather(torch.tensor(count_rows(batch), device=self.root_device))
            .view(-1)
            .tolist()
        )
        first, rows = sum(counts[: self.global_rank]), counts[self.global_rank]
        return map_tensors(
            result, lambda t: t[first : first + rows] if t.shape[:1] == (sum(counts),) else t + 0
        )

    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        """What a step logs is of the global batch already."""
        return tensor

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = self.all_gather(torch.tensor(int(decision), device=self.root_device))
        return bool(votes.all() if all else votes.any())

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self.engine.full_state_dict()

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return self.engine.optimizer_state_for_saving(self.is_global_zero)

    def teardown(self) -> None:
        """The pieces stay where they are."""
        with (
            mock.patch.object(self.lightning_module, "cpu")
            if self.lightning_module
            else contextlib.nullcontext()
        ):
            optimizers, self.optimizers = self.optimizers, []
            super().teardown()
            self.optimizers = optimizers
