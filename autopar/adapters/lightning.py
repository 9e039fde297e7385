"""`autopar.LightningStrategy`: a module's steps run under a plan, on all ranks' batches."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from autopar.adapters.script import ScriptEngine, engine_of
from autopar.engine import Mesh, StrategyLike
from autopar.errors import AutoparError
from autopar.ir.batch import map_tensors
from autopar.ir.plan.context import DistContext
from autopar.ir.sharding.annotations import Annotations
from autopar.runtime.data.batch import RowShare, count_rows
from autopar.runtime.data.shares import own_rows
from autopar.torch_internals import pytree

try:
    from lightning.pytorch.strategies import DDPStrategy
    from torchmetrics import Metric, MetricCollection
except ImportError:
    raise AutoparError("LightningStrategy needs Lightning: pip install lightning.") from None

_OUTPUT, _OWN = "the result of call", "the metric"


def _step(module: Any, name: str, lists: list[str], *args: Any, **kwargs: Any) -> Any:
    """The step's result, and the calls that it has made to log, to metrics and to lists.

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
        for key in lists:
            noted = SimpleNamespace(append=noting(key, "append"), extend=noting(key, "extend"))
            patches.enter_context(mock.patch.object(module, key, noted))
        # In new containers, since the batch is the step's own.
        return getattr(module, name)(*map_tensors(args, lambda x: x), **kwargs), made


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
        self._lists: set[str] = set()  # The module's, that have been seen empty.
        self._runs = 0
        self._hidden = contextlib.ExitStack()
        self._unsynced = contextlib.ExitStack()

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
            # The summary would trace this with hooks, and the plan be made for a validation step.
            self._hidden.enter_context(mock.patch.object(module, "_example_input_array", None))
            if self.engine.context is None:
                self._hidden.enter_context(mock.patch.object(trainer, "num_sanity_val_steps", 0))
        self._runs += 1
        for one in (one for one in module.modules() if "_device" in vars(one)):
            one._device = self.root_device
        for metric in (one for one in module.modules() if isinstance(one, Metric)):
            metric.to(self.root_device)
        self._keep_metrics_apart(trainer)
        self.setup_precision_plugin()

    def _keep_metrics_apart(self, trainer: Any) -> None:
        """Each rank's see all rows: those that outlast the run, and those that a hook makes."""
        held = [self.model, *(x for one in trainer.callbacks for x in vars(one).values())]
        for one in (one for x in held if isinstance(x, nn.Module) for one in x.modules()):
            if isinstance(one, Metric):
                one._to_sync = one.sync_on_compute = False
        self._unsynced.close()
        if not trainer.predicting:
            self._unsynced.enter_context(mock.patch.object(Metric, "sync", lambda *_, **__: None))

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """A logged sum is of all ranks' rows already."""
        return tensor if reduce_op == "sum" else super().reduce(tensor, group, reduce_op)

    def batch_to_device(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        """Joined here, so that hooks get the rows that the step's results are of."""
        batch = super().batch_to_device(batch, *args, **kwargs)
        module: Any = self.model
        if module._current_fx_name != "batch_to_device" or module.trainer.predicting:
            return batch  # A callback may call this on one rank alone.
        return self._joined(batch)

    def _joined(self, batch: Any) -> Any:
        share = RowShare((self.world_size,), (self.global_rank,))
        return own_rows(batch, share, self.engine.device, self.engine.model, whole=True).data

    def model_to_device(self) -> None:
        """The Engine places each rank's pieces."""

    def _run(self, name: str, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(batch, Iterator):  # Its batches would not be joined.
            raise AutoparError(f"{name} takes dataloader_iter. Let it take a batch instead.")
        engine, trainer = self.engine, self.engine.model.trainer
        # Training draws by its place in the data, so that a resumed run draws alike.
        draw = 0 if name == "training_step" else self._runs
        seed = hash((engine.seed, trainer.current_epoch, *args, draw))  # type: ignore[union-attr]
        fields = vars(engine.model)
        self._lists |= {k for k, v in fields.items() if type(v) is list and not v and k[0] != "_"}
        lists = {key: fields[key] for key in sorted(self._lists) if type(fields.get(key)) is list}
        fields.update(dict.fromkeys(lists))  # Their growing would ask for a capture at each step.
        try:
            result, self._postponed = engine.call(
                _step, (name, [*lists], batch, *args), kwargs, seed
            )
        finally:
            fields.update(lists)
        returns_a_metric = any(
            str(x).startswith(_OUTPUT) for x in pytree.tree_leaves(result) if isinstance(x, str)
        )
        if name != "training_step" or result is None or returns_a_metric:
            return self._make_postponed_calls(name)(result)
        return result

    def _make_postponed_calls(self, step: str) -> Callable[[Any], Any]:
        """Returns what puts their results in the place of their stand-ins."""
        module = self.engine.model
        known: dict[str, Any] = {f"{_OWN} {path}": one for path, one in module.named_modules()}

        def real(tree: Any) -> Any:
            return pytree.tree_map_only(str, lambda text: known.get(text, text), tree)

        postponed, self._postponed = self._postponed, []
        with mock.patch.object(module, "_current_fx_name", step):
            for at, (path, method, args, kwargs) in enumerate(
                map_tensors(postponed, Tensor.detach)
            ):
                call = operator.attrgetter(f"{path}.{method}".lstrip("."))(module)
                known[f"{_OUTPUT} {at}"] = call(*real(args), **real(kwargs))
        return real

    def on_train_start(self) -> None:
        self._hidden.close()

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
            result = self._run("predict_step", self._joined(batch), *args, **kwargs)
        counts = (
            self.all_gather(torch.tensor(count_rows(batch), device=self.root_device))
            .view(-1)
            .tolist()
        )
        first, rows = sum(counts[: self.global_rank]), counts[self.global_rank]
        return map_tensors(
            result, lambda t: t[first : first + rows] if t.shape[:1] == (sum(counts),) else t + 0
        )

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Only rank 0 saves, but hooks on the others may look for a key."""
        with self.engine.guard.lifted():
            keys = self.engine.model.state_dict()
        return self.engine.full_state_dict() or dict.fromkeys(keys, torch.empty(0, device="meta"))

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return self.engine.optimizer_state_for_saving(self.is_global_zero)

    def teardown(self) -> None:
        """The pieces stay where they are."""
        self._hidden.close()
        self._unsynced.close()
        with (
            mock.patch.object(self.lightning_module, "cpu")
            if self.lightning_module
            else contextlib.nullcontext()
        ):
            optimizers, self.optimizers = self.optimizers, []
            super().teardown()
            self.optimizers = optimizers
