"""Automatic parallelism for unmodified PyTorch models."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Imported on first use, so that launching a plan needs neither optuna nor scipy.
_HOMES = {
    "AutoparError": "errors",
    "ColWiseParallel": "ir.sharding.annotations",
    "DistContext": "ir.plan.context",
    "Engine": "engine",
    "Job": "frontend.job",
    "PrepareLayerInput": "ir.sharding.annotations",
    "PrepareLayerOutput": "ir.sharding.annotations",
    "Replicate": "ir.sharding.annotations",
    "RowWiseParallel": "ir.sharding.annotations",
    "Rule": "ir.rules",
    "SequenceParallel": "ir.sharding.annotations",
    "Shard": "ir.sharding.annotations",
    "SlowCollectiveWarning": "costmodel.calibration.perf",
    "SplitPoint": "ir.plan.fields",
    "Strategy": "ir.plan.strategy",
    "collective_perf": "costmodel.calibration.perf",
    "elementwise_optimizer": "runtime.lower.optimizers",
    "has_checkpoint": "runtime.checkpoint.folder",
    "lazy_init": "frontend.lazy.init",
    "load_state_dict": "runtime.checkpoint.export",
    "materialize_model": "frontend.lazy.init",
    "parallelize": "semi_auto",
    "register_rule": "ir.ops.custom",
    "shard_tensor": "ir.sharding.annotations",
    "tune": "planner.tune",
}
__all__ = ["__version__", *_HOMES]

if TYPE_CHECKING:
    from autopar.costmodel.calibration.perf import SlowCollectiveWarning as SlowCollectiveWarning
    from autopar.costmodel.calibration.perf import collective_perf as collective_perf
    from autopar.engine import Engine as Engine
    from autopar.errors import AutoparError as AutoparError
    from autopar.frontend.job import Job as Job
    from autopar.frontend.lazy.init import lazy_init as lazy_init
    from autopar.frontend.lazy.init import materialize_model as materialize_model
    from autopar.ir.ops.custom import register_rule as register_rule
    from autopar.ir.plan.context import DistContext as DistContext
    from autopar.ir.plan.fields import SplitPoint as SplitPoint
    from autopar.ir.plan.strategy import Strategy as Strategy
    from autopar.ir.rules import Rule as Rule
    from autopar.ir.sharding.annotations import ColWiseParallel as ColWiseParallel
    from autopar.ir.sharding.annotations import PrepareLayerInput as PrepareLayerInput
    from autopar.ir.sharding.annotations import PrepareLayerOutput as PrepareLayerOutput
    from autopar.ir.sharding.annotations import Replicate as Replicate
    from autopar.ir.sharding.annotations import RowWiseParallel as RowWiseParallel
    from autopar.ir.sharding.annotations import SequenceParallel as SequenceParallel
    from autopar.ir.sharding.annotations import Shard as Shard
    from autopar.ir.sharding.annotations import shard_tensor as shard_tensor
    from autopar.planner.tune import tune as tune
    from autopar.runtime.checkpoint.export import load_state_dict as load_state_dict
    from autopar.runtime.checkpoint.folder import has_checkpoint as has_checkpoint
    from autopar.runtime.lower.optimizers import elementwise_optimizer as elementwise_optimizer
    from autopar.semi_auto import parallelize as parallelize
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'autopar' has no attribute {name!r}")
        importlib.import_module("autopar.runtime.lower.passes")  # They may add Strategy fields.
        return getattr(importlib.import_module(f"autopar.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
