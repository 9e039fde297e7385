"""Saves an Engine under one plan, and loads it under any other."""

import functools
import gc
import inspect
import math
import pickle
import shutil
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from autopar.frontend.optim.several import each_of, name_of
from autopar.runtime.checkpoint import background, folder, storage
from autopar.runtime.checkpoint.folder import CheckpointError
from autopar.runtime.checkpoint.optimizer_state import (
    NOT_SAVED,
    Boxes,
    SavedState,
    own_numbers,
    own_state,
    restore_numbers,
)
from autopar.runtime.checkpoint.storage import Key, Reader, Stored
from autopar.runtime.data.bookmarks import Lanes
from autopar.runtime.ranks.agreement import apart, from_rank_zero, gather_on_rank_zero, together
from autopar.runtime.ranks.random_state import random_state, set_random_state
from autopar.runtime.state.parameters.boxes import Box, boxes_of_piece, boxes_of_whole
from autopar.runtime.state.training import Training
from autopar.torch_internals import pytree

_EXTRA_STATE = "_extra_state"  # torch's key for what a module's get_extra_state returns.
WEIGHTS_ONLY = "or load with weights_only=True"


def save(
    training: Training, root: Path, scheduler: Any, extra: Any, wait: bool
) -> "Future[None] | None":
    background.wait()
    root = root if wait else root.absolute()
    if from_rank_zero(lambda: folder.has_checkpoint(root)):
        together(lambda: training.check_finite(f"The last checkpoint in {root} is intact."))
    together(lambda: _check_nothing_is_left_out(training))
    tensors, small = _own_share(training)
    own = small, random_state(training.device), training.bookmarks.lanes
    shares, state = gather_on_rank_zero(own), bytearray()
    from_rank_zero(lambda: state.extend(_common_state(training, shares, scheduler, extra)))
    if not wait:
        tensors = _copied(tensors, training.device)
    name = from_rank_zero(lambda: folder.begin_save(root, training.steps))
    aliases, context = _aliases(training.model), training.weights.context
    about = {"steps": training.steps, "mesh": str(context.mesh), "plan": context.fingerprint}

    def write() -> list[Stored]:
        try:
            return storage.write_boxes(root, name, training.rank, tensors)
        finally:
            tensors.clear()

    def commit(by_rank: list[list[Stored]]) -> None:
        storage.commit(root, name, _listed(by_rank, aliases), bytes(state), about)

    def in_step() -> None:
        by_rank = gather_on_rank_zero(together(write))
        from_rank_zero(lambda: commit(by_rank))

    def tidily(job: Callable[[], None]) -> None:
        try:
            job()
        except CheckpointError:
            if training.rank == 0:
                folder.remove_save(root / name)
            raise

    if not wait:
        return background.start(functools.partial(tidily, apart(write, commit)))
    tidily(in_step)
    return None


def _check_nothing_is_left_out(training: Training) -> None:
    for one in filter(training.updater.optimizers.unsaved, each_of(training.optimizer)):
        raise CheckpointError(
            f"{type(one).__name__} keeps tensors outside its `state`, which a checkpoint would "
            "lose. Keep them in self.state[parameter], or write only weights with engine.export."
        )


def _copied(tensors: Boxes, device: torch.device) -> Boxes:
    """To the host; from a GPU to pinned memory, which torch keeps for the next save."""

    def copied(data: Tensor) -> Tensor:
        room = torch.empty(data.shape, dtype=data.dtype, device="cpu", pin_memory=data.is_cuda)
        return room.copy_(data, non_blocking=True)

    copies = {
        key: (shape, [Box(at, copied(data)) for at, data in boxes])
        for key, (shape, boxes) in tensors.items()
    }
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return copies


def rehearse(training: Training, root: Path, scheduler: Any, lanes: Lanes | None) -> None:
    """Raise now, on all ranks, what a later save to `root` would."""

    def on_rank_zero() -> None:
        _as_plain_data(loop_state(training, scheduler) | {"module_state": _module_state(training)})
        groups, specs = training.optimizer.param_groups, training.specs
        with_moments = {id(p) for group in groups if "betas" in group for p in group["params"]}
        needed = sum(
            math.prod(specs[name][0])
            * specs[name][1].itemsize
            * (3 if p.requires_grad and id(p) in with_moments else 1)
            for name, p in training.model.named_parameters()
        )
        total, _, free = shutil.disk_usage(root)
        if total and free < needed:
            raise CheckpointError(
                f"a checkpoint takes at least {needed / 1e6:,.1f} MB, and {root} has room for "
                f"{free / 1e6:,.1f}. Free some space or choose another folder."
            )

    def look() -> None:
        with folder.writing(root):
            (root / name).stat()  # Another node may have a disk of its own.

    background.wait()
    together(lambda: _check_nothing_is_left_out(training))
    together(lambda: _as_plain_data({"stream_states": lanes}))
    from_rank_zero(lambda: folder.check_writable(root))
    name = from_rank_zero(lambda: folder.begin_save(root, training.steps))
    try:
        together(look)
        from_rank_zero(on_rank_zero)
    finally:
        if training.rank == 0:
            folder.remove_save(root / name)


def _module_state(training: Training) -> dict[str, Any]:
    entries = training.model.state_dict(keep_vars=True).items()
    return {key: held for key, held in entries if key.endswith(_EXTRA_STATE)}


def _own_share(
    training: Training,
) -> tuple[Boxes, dict[str, dict[str, Any]]]:
    """The boxes that this rank writes, and its optimizer state that is not per element."""
    weights = training.weights
    tensors, small = own_state(weights, training.optimizer)
    for name, parameter in weights.parameters.items():
        piece, shape = weights.pieces[name], weights.context.weights[name].shape
        if not piece.primary or piece.start == piece.stop:
            continue
        tensors["model", name] = shape, boxes_of_piece(piece, parameter)
    if training.rank == 0:
        for name, buffer in _buffers(training.model).items():
            tensors["model", name] = tuple(buffer.shape), boxes_of_whole(buffer)
        for name, weight in weights.context.weights.items():
            if 0 in weight.shape:  # No rank has an element of it to speak for.
                empty = torch.empty(weight.shape, dtype=weight.dtype)
                tensors["model", name] = weight.shape, boxes_of_whole(empty)
    return tensors, small


def _buffers(model: nn.Module) -> dict[str, Tensor]:
    kept = {id(held) for held in model.state_dict(keep_vars=True).values()}
    return {name: buffer.detach() for name, buffer in model.named_buffers() if id(buffer) in kept}


def _aliases(model: nn.Module) -> dict[str, str]:
    """The state dict's other names for a tensor, as when weights are tied."""
    first = {id(t): name for name, t in (*model.named_parameters(), *model.named_buffers())}
    entries = model.state_dict(keep_vars=True).items()
    return {key: first[id(held)] for key, held in entries if first.get(id(held), key) != key}


def _listed(by_rank: list[list[Stored]], aliases: dict[str, str]) -> list[Stored]:
    stored = [box for boxes in by_rank for box in boxes]
    for alias, original in aliases.items():  # The index lists the same bytes again.
        stored += [c._replace(key=("model", alias)) for c in stored if c.key == ("model", original)]
    return stored


def _common_state(training: Training, shares: list[Any], scheduler: Any, extra: Any) -> bytes:
    scale = training.updater.scale
    state = loop_state(training, scheduler) | {
        "seed": training.seed,
        "loss_scale": scale and scale.latest()[:2],
        "optimizer_state": {name: held for small, _, _ in shares for name, held in small.items()},
        "random": [chance for _, chance, _ in shares],
        "stream_states": _latest_lanes([lanes for _, _, lanes in shares]),
        "aliases": _aliases(training.model),
        "module_state": _module_state(training),
        "extra": extra,
    }
    return _as_plain_data(state)


def _latest_lanes(by_rank: list[dict[str, dict[int, Any]]]) -> dict[str, dict[int, Any]]:
    found: dict[str, dict[int, Any]] = {}
    for key, lanes in (entry for theirs in by_rank for entry in theirs.items()):
        found.setdefault(key, {}).update(lanes)
    return found


def _as_plain_data(state: dict[str, Any]) -> bytes:
    """Refuse now what loading would refuse later."""
    state = pytree.tree_map_only(np.generic, np.generic.item, state)
    for key, value in state.items():
        try:
            if key != "random":
                storage.deserialise(storage.serialise(value))
        except (pickle.PickleError, AttributeError, TypeError):
            raise CheckpointError(
                f"cannot save the checkpoint's {key.replace('_', ' ')}: loading it would run code. "
                "Keep to tensors, numbers, strings, lists and dicts."
            ) from None
    return storage.serialise(state)


def load(training: Training, path: str | Path, scheduler: Any, weights_only: bool) -> Any:
    background.wait()
    reader = _open(training, path, weights_only)
    if not weights_only:
        schedulers = schedulers_to_restore(training, reader.state, scheduler)
    training.when_started(lambda: _restore_tensors(training, reader, weights_only))
    if not weights_only:
        restore_loop(training, reader.state, schedulers)
    return reader.state["extra"]


def _open(training: Training, path: str | Path, weights_only: bool) -> Reader:
    """Raises on all ranks unless the checkpoint fits this model and optimizer."""

    def checked() -> Reader:
        reader = Reader(path)
        ours = {name: shape for name, (shape, _) in training.specs.items()}
        ours |= {name: tuple(buffer.shape) for name, buffer in _buffers(training.model).items()}
        theirs = {key[1]: shape for key, (shape, _) in reader.tensors("model").items()}
        for name in [*ours, *sorted(theirs.keys() - reader.state["aliases"].keys())]:
            if ours.get(name) != theirs.get(name):
                here, there = (list(x[name]) if name in x else "absent" for x in (ours, theirs))
                raise CheckpointError(
                    f"the checkpoint in {path} is of another model: {name} is {here} here and "
                    f"{there} there. Build the model as it was when it was saved."
                )
        if not weights_only:
            check_optimizer_fits(training, reader.state)
        return reader

    return together(checked)


def _restore_tensors(training: Training, reader: Reader, weights_only: bool) -> None:
    weights, state = training.weights, reader.state
    held = {name: p for name, p in weights.parameters.items() if name in weights.slots}
    saved = None if weights_only else SavedState(reader, weights)
    wanted: dict[Key, list[Box]] = {
        ("model", name): boxes_of_piece(weights.pieces[name], p) for name, p in held.items()
    }
    wanted |= {("model", n): boxes_of_whole(b) for n, b in _buffers(training.model).items()}
    together(lambda: reader.verify(wanted | (saved.outline() if saved else {})))
    if saved:
        wanted |= saved.rooms(training.optimizer)
        training.seed = state["seed"]
        if training.updater.scale and state["loss_scale"]:
            training.updater.scale.restore(*state["loss_scale"])
    together(lambda: reader.fill(wanted))
    for key, content in state["module_state"].items():
        training.model.get_submodule(key.rpartition(".")[0]).set_extra_state(content)
    weights.drop_gradients()


def loop_state(training: Training, scheduler: Any) -> dict[str, Any]:
    return {
        "steps": training.steps,
        "draws": training.draws,
        "positions": training.bookmarks.trained,
        "optimizer": name_of(training.optimizer),
        "optimizer_numbers": own_numbers(training.optimizer),
        "members": _members(training),
        "groups": [
            {key: value for key, value in group.items() if key not in NOT_SAVED}
            for group in training.optimizer.param_groups
        ],
        "schedulers": [
            (type(one).__name__, one.state_dict()) for one in _schedulers(training, scheduler)
        ],
    }


def schedulers_to_restore(training: Training, state: dict[str, Any], given: Any) -> list[Any]:
    schedulers, saved = _schedulers(training, given), state["schedulers"]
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


def restore_loop(training: Training, state: dict[str, Any], schedulers: list[Any]) -> None:
    for one, (_, content) in zip(schedulers, state["schedulers"]):
        one.load_state_dict(content)
    for group, settings in zip(training.optimizer.param_groups, state["groups"]):
        group.update(settings)
    restore_numbers(training.optimizer, state.get("optimizer_numbers", {}))
    training.steps, training.draws = state["steps"], state["draws"]
    training.bookmarks.resume(state["positions"], state.get("stream_states", {}))
    set_random_state(state["random"][training.rank % len(state["random"])], training.device)


def check_optimizer_fits(training: Training, state: dict[str, Any]) -> None:
    kind = name_of(training.optimizer)
    if kind != state["optimizer"]:
        raise CheckpointError(
            f"the checkpoint's optimizer is {state['optimizer']}, and this job's is {kind}. "
            f"Use the same one, {WEIGHTS_ONLY}."
        )
    if _members(training) != state["members"]:
        raise CheckpointError(
            "the checkpoint's optimizer groups its parameters otherwise than this job's. "
            f"Build it the same way, {WEIGHTS_ONLY}."
        )


def _members(training: Training) -> list[list[str]]:
    names = {id(parameter): name for name, parameter in training.model.named_parameters()}
    groups = training.optimizer.param_groups
    return [sorted(names.get(id(p), "") for p in group["params"]) for group in groups]


def _schedulers(training: Training, given: Any) -> list[Any]:
    if given is not None:
        return list(given) if isinstance(given, list | tuple) else [given]
    found = []
    for optimizer in dict.fromkeys([training.optimizer, *each_of(training.optimizer)]):
        own = sorted(_attached_to(optimizer), key=lambda one: type(one).__name__)
        if len({type(one) for one in own}) < len(own):
            raise CheckpointError(
                "the optimizer has several schedulers of one class. "
                "Pass those in use as scheduler=."
            )
        found += own
    return found


def _attached_to(optimizer: Optimizer) -> list[LRScheduler]:
    """An optimizer does not know its schedulers, and one left out would silently start over."""
    holders = gc.get_referrers(optimizer)
    if fields := [held for held in holders if type(held) is dict and "optimizer" in held]:
        holders += gc.get_referrers(*fields)
    found = [one for one in holders if issubclass(type(one), LRScheduler)]
    inner = [part for one in found for part in getattr(one, "_schedulers", ())]
    return [one for one in found if one not in inner]
