"""The part of a checkpoint that no plan splits: counters, hyperparameters, schedulers, chance."""

import gc
import inspect
import random
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from autopar.runtime.checkpoint_folder import CheckpointError

if TYPE_CHECKING:
    from autopar.runtime.engine import Engine

# These say how an optimizer runs on this machine, not what it computes.
_NOT_SAVED = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")
WEIGHTS_ONLY = "or load with weights_only=True"


def loop_state(engine: "Engine", scheduler: Any) -> dict[str, Any]:
    return {
        "steps": engine.steps,
        "draws": engine.draws,
        "positions": engine.bookmarks.trained,
        "optimizer": type(engine.optimizer).__name__,
        "members": _members(engine),
        "groups": [
            {key: value for key, value in group.items() if key not in _NOT_SAVED}
            for group in engine.optimizer.param_groups
        ],
        "schedulers": [
            (type(one).__name__, one.state_dict()) for one in _schedulers(engine, scheduler)
        ],
    }


def schedulers_to_restore(engine: "Engine", state: dict[str, Any], given: Any) -> list[Any]:
    schedulers, saved = _schedulers(engine, given), state["schedulers"]
    ours, theirs = [type(one).__name__ for one in schedulers], [name for name, _ in saved]
    if ours and theirs and ours != theirs:
        raise CheckpointError(
            f"the checkpoint's scheduler is {', '.join(theirs)}, and this job's is "
            f"{', '.join(ours)}. Use the same one, {WEIGHTS_ONLY}."
        )
    for one, (_, content) in zip(schedulers, saved):
        for difference in _other_arguments(one, content):
            raise CheckpointError(
                f"{difference} in the checkpoint, whose schedule would go on. Build the scheduler "
                f"as it was, or make a new one after loading, {WEIGHTS_ONLY}."
            )
    if theirs and not ours:
        warnings.warn(
            f"the checkpoint holds a {theirs[0]}, but this optimizer has no scheduler, so the "
            "learning rate stays where it was. Make the scheduler before loading.",
            stacklevel=5,
        )
    return schedulers


def _other_arguments(scheduler: Any, saved: Any) -> Iterator[str]:
    """Its constructor's arguments that the saved state would overrule."""
    now, kind = scheduler.state_dict(), type(scheduler)
    if not isinstance(scheduler, LRScheduler) or not isinstance(saved, dict):
        return
    arguments = inspect.signature(kind).parameters.keys() - {"last_epoch", "schedulers"}
    for key in now.keys() & saved.keys():
        is_plain = isinstance(now[key], int | float | str | list | Counter)
        if key.lstrip("_") in arguments and is_plain and repr(now[key]) != repr(saved[key]):
            yield f"{kind.__name__}'s {key.lstrip('_')} is {now[key]} here, and {saved[key]}"
    for inner, content in zip(getattr(scheduler, "_schedulers", ()), saved.get("_schedulers", ())):
        yield from _other_arguments(inner, content)


def restore_loop(engine: "Engine", state: dict[str, Any], schedulers: list[Any]) -> None:
    for one, (_, content) in zip(schedulers, state["schedulers"]):
        one.load_state_dict(content)
    for group, settings in zip(engine.optimizer.param_groups, state["groups"]):
        group.update(settings)
    engine.steps, engine.draws = state["steps"], state["draws"]
    engine.bookmarks.resume(state["positions"])
    _set_random_state(state["random"][engine.rank % len(state["random"])], engine.device)


def check_optimizer_fits(engine: "Engine", state: dict[str, Any]) -> None:
    kind = type(engine.optimizer).__name__
    if kind != state["optimizer"]:
        raise CheckpointError(
            f"the checkpoint's optimizer is {state['optimizer']}, and this job's is {kind}. "
            f"Use the same one, {WEIGHTS_ONLY}."
        )
    if _members(engine) != state["members"]:
        raise CheckpointError(
            "the checkpoint's optimizer groups its parameters otherwise than this job's. "
            f"Build it the same way, {WEIGHTS_ONLY}."
        )


def _members(engine: "Engine") -> list[list[str]]:
    names = {id(parameter): name for name, parameter in engine.model.named_parameters()}
    groups = engine.optimizer.param_groups
    return [sorted(names.get(id(p), "") for p in group["params"]) for group in groups]


def _schedulers(engine: "Engine", given: Any) -> list[Any]:
    if given is not None:
        return list(given) if isinstance(given, list | tuple) else [given]
    found = sorted(_attached_to(engine.optimizer), key=lambda one: type(one).__name__)
    if len({type(one) for one in found}) < len(found):
        raise CheckpointError(
            "the optimizer has several schedulers of one class. Pass those in use as scheduler=."
        )
    return found


def _attached_to(optimizer: Optimizer) -> list[LRScheduler]:
    """An optimizer does not know its schedulers, and one left out would silently start over."""
    holders = gc.get_referrers(optimizer)
    if fields := [held for held in holders if type(held) is dict and "optimizer" in held]:
        holders += gc.get_referrers(*fields)
    found = [one for one in holders if issubclass(type(one), LRScheduler)]
    inner = [part for one in found for part in getattr(one, "_schedulers", ())]
    return [one for one in found if one not in inner]


def random_state(device: torch.device) -> dict[str, Any]:
    """For the user's own draws. The model's come from the Engine's seed and its count of draws."""
    kind, keys, *rest = np.random.get_state()
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
    }


def _set_random_state(state: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"], device)
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
