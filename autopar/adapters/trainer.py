"""`autopar.attach`: transformers' Trainer runs as for one device, on global batches, on each rank.

Only its saving knows of the ranks. Its checkpoints keep the Trainer's own format.
"""

import contextlib
import copy
import functools
from typing import Any, TypeVar
from unittest import mock

import torch.distributed as dist
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from autopar.adapters.script import ScriptEngine
from autopar.errors import AutoparError
from autopar.runtime.ranks.agreement import together

T = TypeVar("T")
_REFUSED = {
    "deepspeed": "the plan shards instead",
    "fsdp": "the plan shards instead",
    "parallelism_config": "give attach a mesh instead",
    "torch_compile": "set the Strategy's compile.enable instead",
    "auto_find_batch_size": "the plan chooses micro-batches instead",
    "save_on_each_node": "save to a folder that all nodes share",
}


def attach(trainer: T, **options: Any) -> T:
    """Returns `trainer`. The options are those of `prepare`."""
    from transformers import Trainer

    if not isinstance(trainer, Trainer):
        raise AutoparError(f"attach takes a transformers Trainer, not a {type(trainer).__name__}.")
    _check(trainer, options)
    is_own = type(trainer).compute_loss is Trainer.compute_loss
    reads_early = not is_own or bool(trainer.compute_loss_func or trainer.label_smoother)
    assert trainer.model is not None
    engine = ScriptEngine(trainer.model, None, reads_early=reads_early, **options)
    state = trainer.accelerator.state
    if state.num_processes != dist.get_world_size():  # On CPUs, it may have seen no launcher.
        for one in (state, trainer.args.distributed_state):
            one.process_index = one.local_process_index = engine.rank
    engine.share_random_state()
    for thing, mixin in ((trainer, _Attached), (trainer.accelerator, _AsOneDevice)):
        thing.__class__ = type(type(thing).__name__, (mixin, type(thing)), {})
        vars(thing)["autopar"] = engine
    as_objects = trainer.args.eval_use_gather_object
    gather = trainer.accelerator.gather_for_metrics
    trainer.gather_function = functools.partial(gather, use_gather_object=as_objects)
    return trainer


def _check(trainer: Any, options: dict[str, Any]) -> None:
    if unknown := options.keys() - {"context", "mesh", "strategy", "annotations"}:
        raise AutoparError(
            f"attach takes context, mesh, strategy and annotations, not {min(unknown)}."
        )
    for name, way_out in _REFUSED.items():
        if getattr(trainer.args, name, None):
            raise AutoparError(f"an attached Trainer cannot have {name}. Drop it: {way_out}.")
    if trainer.model_init is not None:
        raise AutoparError("an attached Trainer keeps one model. Pass model=, not model_init=.")
    if trainer.args.n_gpu > 1:
        raise AutoparError("this process sees several GPUs. Start one for each, with torchrun.")


class _AsOneDevice:
    """For the Accelerator."""

    autopar: ScriptEngine
    num_processes, process_index, dispatch_batches, split_batches = 1, 0, False, False

    def prepare_model(
        self: Any, model: nn.Module, device_placement: Any = None, **_: Any
    ) -> nn.Module:
        is_ours = model is self.autopar.model
        if not (is_ours and self.autopar.is_routed):
            placed = False if is_ours and self.autopar.context else device_placement
            model = super().prepare_model(model, placed, evaluation_mode=True)  # type: ignore[misc]
        if is_ours:
            self.autopar.route()
        return model

    def prepare_optimizer(self: Any, optimizer: Any, device_placement: Any = None) -> Any:
        self.autopar.use(getattr(optimizer, "optimizer", optimizer))
        return super().prepare_optimizer(optimizer, False)  # type: ignore[misc]

    def prepare_data_loader(self: Any, loader: Any, *args: Any, **kwargs: Any) -> Any:
        if not getattr(loader, "_is_accelerate_prepared", False):
            loader = _of_global_batches(loader)
        seed_worker = loader.worker_init_fn
        if isinstance(seed_worker, functools.partial) and "rank" in seed_worker.keywords:
            loader.worker_init_fn = functools.partial(seed_worker, rank=0)
        return super().prepare_data_loader(loader, *args, **kwargs)  # type: ignore[misc]

    def gather(self, tensor: Any) -> Any:
        return tensor

    def gather_for_metrics(self: Any, input_data: Any, use_gather_object: bool = False) -> Any:
        with mock.patch("accelerate.accelerator.gather_object", lambda own: own):
            return super().gather_for_metrics(input_data, use_gather_object)  # type: ignore[misc]

    def pad_across_processes(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return tensor

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        return tensor


def _of_global_batches(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Under DDP, the ranks would take one of its batches each."""
    if type(loader.batch_sampler) is not BatchSampler:
        raise AutoparError(
            "an attached Trainer's loaders must batch by a batch_size, and this one has "
            f"{type(loader.batch_sampler).__name__} as its batch_sampler. Use a sampler instead."
        )
    larger, batches = copy.copy(loader), copy.copy(loader.batch_sampler)
    batches.batch_size *= dist.get_world_size()
    vars(larger).update(batch_sampler=batches, batch_size=loader.batch_size and batches.batch_size)
    return larger


class _Attached:
    autopar: ScriptEngine

    def evaluation_loop(self: Any, *args: Any, **kwargs: Any) -> Any:
        rows = self.args.per_device_eval_batch_size * dist.get_world_size()
        generates = getattr(self.args, "predict_with_generate", False)
        if generates:  # It cannot be routed within `gathered`.
            self.accelerator.prepare_model(self.model)
        with (
            mock.patch.object(self.args, "per_device_eval_batch_size", rows),
            self.autopar.gathered() if generates else contextlib.nullcontext(),
        ):
            return super().evaluation_loop(*args, **kwargs)  # type: ignore[misc]

    def prediction_step(self: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """One device dispatches a stream, and so learns how much its last batch counts."""
        state = self.accelerator.gradient_state
        if (
            state.end_of_dataloader
            and isinstance(state.active_dataloader.dataset, IterableDataset)
            and self.args.accelerator_config.dispatch_batches is not False
        ):
            from transformers.trainer_pt_utils import find_batch_size

            state.active_dataloader.remainder = find_batch_size(inputs) or -1
        return super().prediction_step(model, inputs, *args, **kwargs)  # type: ignore[misc]

    def get_total_train_batch_size(self: Any, args: Any) -> int:
        ranks = dist.get_world_size()
        return int(self._train_batch_size * args.gradient_accumulation_steps * ranks)

    def floating_point_ops(self: Any, inputs: Any) -> float:
        """The Trainer adds up its processes' figures."""
        return float(super().floating_point_ops(inputs) / self.args.world_size)  # type: ignore[misc]

    def save_model(self: Any, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        engine, folder = self.autopar, output_dir or self.args.output_dir
        if hasattr(self.model, "save_pretrained"):
            engine.export(folder, overwrite=True)
            written = mock.patch.object(self.model, "save_pretrained")
        else:
            written = mock.patch.object(
                self.model, "state_dict", return_value=engine.full_state_dict()
            )
        with written:
            together(functools.partial(super().save_model, folder, *args, **kwargs))  # type: ignore[misc]

    # The Trainer has no public hook for these two.
    def _save_optimizer_and_scheduler(self: Any, output_dir: str) -> None:
        state = self.autopar.optimizer_state_for_saving(self.args.should_save)
        with mock.patch.object(self.optimizer, "state_dict", return_value=state):
            together(functools.partial(super()._save_optimizer_and_scheduler, output_dir))  # type: ignore[misc]

    def _load_rng_state(self: Any, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)  # type: ignore[misc]
        self.autopar.share_random_state()
