"""Whole weights for use without autopar: a state dict, a file, or a `from_pretrained` folder."""

import contextlib
import filecmp
import functools
import itertools
import json
import operator
import os
import re
import shutil
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

from autopar.errors import AutoparError
from autopar.files import write_atomically
from autopar.frontend.hf.prepare import pretrained_class, without_progress_bars
from autopar.runtime.checkpoint.folder import check_writable
from autopar.runtime.ranks.agreement import from_rank_zero
from autopar.runtime.ranks.host_memory import release_host_memory
from autopar.runtime.state.parameters.boxes import boxes_of_whole
from autopar.runtime.state.weights import Weights, on_host

State = dict[str, Any]
Writer = Generator[list[str] | None, State, None]
_LEAST_SHARD_BYTES, _MOST_SHARD_BYTES = 128 << 20, 2 << 30
_ONE_FILE = "model.safetensors"
_FILE_SUFFIXES = (".pt", ".pth", ".bin", ".safetensors")
RECORD = ".autopar-exports.json"  # Each file that an export wrote here, with its size and time.
# `from_pretrained` would read these in place of new weights, or beside them.
WEIGHT_FILES = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def load_state_dict(checkpoint: str | Path) -> dict[str, Any]:
    """The plain model's state dict from a checkpoint, in one process and with no plan."""
    from autopar.runtime.checkpoint.storage import Reader

    reader = Reader(checkpoint)
    aliases = reader.state["aliases"]
    state = {
        name: torch.empty(shape, dtype=dtype, device="cpu")
        for (_, name), (shape, dtype) in reader.tensors("model").items()
        if name not in aliases
    }
    reader.fill({("model", name): boxes_of_whole(tensor) for name, tensor in state.items()})
    state |= {alias: state[original] for alias, original in aliases.items()}
    return state | dict(reader.state["module_state"])


def write_export(model: nn.Module, state: State, path: Path, overwrite: bool = False) -> None:
    """By `path`'s suffix a torch or safetensors file, and otherwise a folder."""
    _drive(
        _writer(model, state, path, overwrite),
        lambda keys: {k: state[k] for k in keys},
        operator.call,
    )


def export_in_parts(weights: Weights, path: Path, overwrite: bool) -> None:
    """All ranks must call. Of a folder, rank 0 holds one file's tensors at a time."""
    model, names = weights.model, {id(p): name for name, p in weights.parameters.items()}
    entries = model.state_dict(keep_vars=True)
    forms = {
        id(p): torch.empty(weights.context.weights[name].shape, dtype=p.dtype, device="meta")
        for name, p in weights.parameters.items()
    }

    def fetch(keys: list[str]) -> State:
        held = {id(entries[key]): entries[key] for key in keys}
        wholes = {at: weights.whole(names[at], p, p.dtype) for at, p in held.items() if at in names}
        return (
            on_host({key: entries[key] for key in keys}, wholes) if weights.links.rank == 0 else {}
        )

    outline = {key: forms.get(id(held), held) for key, held in entries.items()}
    _drive(_writer(model, outline, path, overwrite), fetch, from_rank_zero)


def _drive(writer: Writer, fetch: Callable[[list[str]], State], call: Callable[..., Any]) -> None:
    with contextlib.closing(writer):
        keys = call(writer.__next__)
        while keys is not None:
            keys = call(functools.partial(writer.send, fetch(keys)))
            release_host_memory(_LEAST_SHARD_BYTES)


def _writer(model: nn.Module, outline: State, path: Path, overwrite: bool) -> Writer:
    """It yields the keys of the tensors that it needs next, and at last None."""
    with _scratch_for(path) as scratch:
        if path.suffix in _FILE_SUFFIXES:
            _write_file((yield [*outline]), scratch / path.name)
        elif hasattr(model, "save_pretrained") and not _is_plain_transformer(model):
            state = outline | (yield _saved_by(model, outline))
            with mock.patch.object(model, "state_dict", return_value=state):  # diffusers asks that.
                model.save_pretrained(scratch, state_dict=state)  # type: ignore[operator]
        else:
            shards = _shards(outline, _is_plain_transformer(model))
            for number, keys in enumerate(shards, start=1):
                _write_shard(model, (yield keys), scratch, number, len(shards))
            if len(shards) > 1:
                _write_index(scratch)
        names = [file.name for file in scratch.iterdir()]
        whole_model = path.suffix not in _FILE_SUFFIXES and any(map(WEIGHT_FILES.fullmatch, names))
        outdated = displaced(scratch.parent, names, whole_model)
        if not overwrite and (theirs := foreign(outdated, scratch)):
            kept = scratch.rename(scratch.with_name(scratch.name.removeprefix(".")))
            raise AutoparError(f"{_in_the_way(theirs)} The new export is in {kept}.")
        move_in(scratch, outdated)
    yield None


def _is_plain_transformer(model: nn.Module) -> bool:
    return isinstance(model, pretrained_class() or ()) and not hasattr(model, "peft_config")


def _saved_by(model: Any, outline: State) -> list[str]:
    """Of a base model's matrices, PEFT saves at most the embeddings."""
    if not (adapters := getattr(model, "peft_config", None)):
        return [*outline]
    tables = (getattr(model, f"get_{end}_embeddings", None) for end in ("input", "output"))
    modules = [get() for get in tables if get]
    saved = {id(p) for module in modules if module is not None for p in module.parameters()}
    skipped = {
        name
        for name, p in model.named_parameters()
        if not (p.requires_grad or id(p) in saved or adapters.keys() & set(name.split(".")))
    }
    return [key for key, held in outline.items() if key not in skipped or held.ndim < 2]


def _shards(outline: State, keeps_siblings: bool) -> list[list[str]]:
    """Tied names stay together. So may a module's children, which transformers can fuse."""
    sizes = {id(held): getattr(held, "nbytes", 0) for held in outline.values()}
    most = min(max(sum(sizes.values()) // 8, _LEAST_SHARD_BYTES), _MOST_SHARD_BYTES)
    shards: list[list[str]] = [[]]
    homes: dict[int, list[str]] = {}
    filled = 0
    for _, family in itertools.groupby(outline, lambda k: k.rsplit(".", 2 * keeps_siblings)[0]):
        keys = [*family]
        new = {id(outline[key]) for key in keys} - homes.keys()
        if filled and filled + sum(sizes[at] for at in new) > most:
            shards, filled = [*shards, []], 0
        filled += sum(sizes[at] for at in new)
        for key in keys:
            homes.setdefault(id(outline[key]), shards[-1]).append(key)
    return [keys for keys in shards if keys] or [[]]


def _write_shard(model: Any, state: State, scratch: Path, number: int, count: int) -> None:
    if _is_plain_transformer(model):
        part = scratch / "part"  # It deletes the shards that it finds.
        with without_progress_bars():
            model.save_pretrained(part, state_dict=state, max_shard_size=1 << 62)
        for file in part.iterdir():
            file.replace(scratch / file.name)
        part.rmdir()
    else:
        _write_file(state, scratch / _ONE_FILE)
    if count > 1:
        (scratch / _ONE_FILE).rename(scratch / f"model-{number:05d}-of-{count:05d}.safetensors")


def _write_index(scratch: Path) -> None:
    from safetensors import safe_open

    homes, files = dict[str, str](), sorted(scratch.glob("model-*.safetensors"))
    for file in files:
        with safe_open(file, "pt") as opened:
            homes |= dict.fromkeys(opened.keys(), file.name)
    index = {"metadata": {"total_size": sum(f.stat().st_size for f in files)}, "weight_map": homes}
    (scratch / f"{_ONE_FILE}.index.json").write_text(json.dumps(index, indent=2))


def rehearse_export(model: nn.Module, path: Path) -> None:
    """Raise now what `write_export` would after the training."""
    check_writable(path)
    with _scratch_for(path) as scratch:
        is_file, is_pretrained = path.suffix in _FILE_SUFFIXES, hasattr(model, "save_pretrained")
        if is_pretrained and not is_file:
            try:
                with mock.patch.object(model, "state_dict", return_value={}):  # As `_writer` does.
                    model.save_pretrained(scratch, state_dict={})  # type: ignore[operator]
            except (ValueError, TypeError) as error:
                raise AutoparError(f"the model's save_pretrained would fail: {error}") from None
        elif path.suffix == ".safetensors" or not is_file:
            _check_all_tensors(model.state_dict(keep_vars=True))
        names = [path.name] if is_file else [file.name for file in scratch.iterdir()]
        whole_model = not is_file and (not is_pretrained or "config.json" in names)
        if theirs := foreign(displaced(scratch.parent, names, whole_model), scratch):
            raise AutoparError(_in_the_way(theirs))


def _in_the_way(file: Path) -> str:
    return (
        f"the export would displace {file}, which no export wrote as it is now. "
        "Move it away, or export to another place."
    )


@contextlib.contextmanager
def _scratch_for(path: Path) -> Iterator[Path]:
    from safetensors import SafetensorError

    home = path.parent if path.suffix in _FILE_SUFFIXES else path
    scratch = home / f".export-{uuid.uuid4().hex[:8]}"
    try:
        scratch.mkdir(parents=True)
        yield scratch
    except (OSError, SafetensorError) as error:
        raise AutoparError(
            f"cannot export to {path}: {getattr(error, 'strerror', None) or error}. "
            "Free some space or choose another place."
        ) from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _check_all_tensors(state: dict[str, Any]) -> None:
    for name, held in state.items():
        if not isinstance(held, torch.Tensor):
            raise AutoparError(f"safetensors cannot hold {name}. Export to a .pt file.")


def _write_file(state: dict[str, Any], path: Path) -> None:
    if path.suffix != ".safetensors":
        try:
            with open(path, "wb") as file:
                torch.save(state, file)
        except RuntimeError as error:  # torch buries a failed write under an error of its own.
            raise error.__context__ or error from None
        return
    from safetensors.torch import save_file

    _check_all_tensors(state)
    seen: set[int] = set()
    tensors = {}
    for name, tensor in state.items():
        # The format has no ties, and load_state_dict wants every name.
        tensors[name] = tensor.clone() if id(tensor) in seen else tensor.contiguous()
        seen.add(id(tensor))
    save_file(tensors, path, {"format": "pt"})


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _ours(home: Path) -> dict[str, list[int]]:
    try:
        stamps = dict(json.loads((home / RECORD).read_bytes()))
    except (FileNotFoundError, TypeError, ValueError):
        return {}
    present = (file for file in home.iterdir() if file.name in stamps)
    return {f.name: stamps[f.name] for f in present if stamps[f.name] == _stamp(f)}


def displaced(home: Path, names: Iterable[str], whole_model: bool) -> list[Path]:
    """The files that an export of these names would replace or outdate."""
    wanted = set(names)
    return sorted(
        file
        for file in home.iterdir()
        if file.name in wanted or (whole_model and WEIGHT_FILES.fullmatch(file.name))
    )


def foreign(files: Iterable[Path], scratch: Path) -> Path | None:
    """The first whose content would be lost, though no export wrote it."""
    ours = _ours(scratch.parent)
    for file in files:
        new = scratch / file.name
        is_empty = file.is_file() and not file.stat().st_size
        is_same = new.is_file() and filecmp.cmp(file, new, shallow=False)
        if not (file.name in ours or is_empty or is_same):
            return file
    return None


def move_in(scratch: Path, outdated: Iterable[Path]) -> None:
    home, new = scratch.parent, {file.name: _stamp(file) for file in scratch.iterdir()}
    ours = _ours(home)
    for name, stamp in new.items():
        os.replace(scratch / name, home / name)
        ours[name] = stamp
        write_atomically(home / RECORD, json.dumps(ours))
    for file in outdated:
        if file.name not in new:
            file.unlink()
