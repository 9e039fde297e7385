"""Automatic parallelism for unmodified PyTorch models."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Imported on first use, so that launching a plan needs neither optuna nor scipy.
_HOMES = {
    "AutoparError": "ir.errors",
    "ColWiseParallel": "ir.annotations",
    "DistContext": "ir.context",
    "Engine": "engine",
    "Job": "ir.job",
    "PrepareLayerInput": "ir.annotations",
    "PrepareLayerOutput": "ir.annotations",
    "Replicate": "ir.annotations",
    "RowWiseParallel": "ir.annotations",
    "Rule": "ir.rules.base",
    "SequenceParallel": "ir.annotations",
    "Shard": "ir.annotations",
    "SlowCollectiveWarning": "costmodel.perf",
    "SplitPoint": "ir.strategy",
    "Strategy": "ir.strategy",
    "collective_perf": "costmodel.perf",
    "elementwise_optimizer": "runtime.update",
    "has_checkpoint": "runtime.checkpoint_folder",
    "lazy_init": "ir.lazy",
    "load_state_dict": "runtime.export",
    "parallelize": "semi_auto",
    "register_rule": "ir.rules.custom",
    "shard_tensor": "ir.annotations",
    "tune": "planner.search",
}
__all__ = ["__version__", *_HOMES]

if TYPE_CHECKING:
    from autopar.costmodel.perf import SlowCollectiveWarning as SlowCollectiveWarning
    from autopar.costmodel.perf import collective_perf as collective_perf
    from autopar.engine import Engine as Engine
    from autopar.ir.annotations import ColWiseParallel as ColWiseParallel
    from autopar.ir.annotations import PrepareLayerInput as PrepareLayerInput
    from autopar.ir.annotations import PrepareLayerOutput as PrepareLayerOutput
    from autopar.ir.annotations import Replicate as Replicate
    from autopar.ir.annotations import RowWiseParallel as RowWiseParallel
    from autopar.ir.annotations import SequenceParallel as SequenceParallel
    from autopar.ir.annotations import Shard as Shard
    from autopar.ir.annotations import shard_tensor as shard_tensor
    from autopar.ir.context import DistContext as DistContext
    from autopar.ir.errors import AutoparError as AutoparError
    from autopar.ir.job import Job as Job
    from autopar.ir.lazy import lazy_init as lazy_init
    from autopar.ir.rules.base import Rule as Rule
    from autopar.ir.rules.custom import register_rule as register_rule
    from autopar.ir.strategy import SplitPoint as SplitPoint
    from autopar.ir.strategy import Strategy as Strategy
    from autopar.planner.search import tune as tune
    from autopar.runtime.checkpoint_folder import has_checkpoint as has_checkpoint
    from autopar.runtime.export import load_state_dict as load_state_dict
    from autopar.runtime.update import elementwise_optimizer as elementwise_optimizer
    from autopar.semi_auto import parallelize as parallelize
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'autopar' has no attribute {name!r}")
        return getattr(importlib.import_module(f"autopar.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
