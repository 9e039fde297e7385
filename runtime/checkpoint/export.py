"""Whole weights for use without autopar: a state dict, a file, or a `from_pretrained` folder."""

import contextlib
import filecmp
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autopar.errors import AutoparError
from autopar.files import write_atomically
from autopar.runtime.checkpoint.folder import check_writable
from autopar.runtime.state.boxes import boxes_of_whole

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


def write_export(model: nn.Module, state: dict[str, Any], path: Path) -> None:
    """By `path`'s suffix a torch or safetensors file, and otherwise a folder."""
    with _scratch_for(path) as scratch:
        if path.suffix in _FILE_SUFFIXES:
            _write_file(state, scratch / path.name)
        elif save_pretrained := getattr(model, "save_pretrained", None):
            save_pretrained(scratch, state_dict=state)
        else:
            _write_file(state, scratch / "model.safetensors")
        names = [file.name for file in scratch.iterdir()]
        whole_model = path.suffix not in _FILE_SUFFIXES and any(map(WEIGHT_FILES.fullmatch, names))
        outdated = displaced(scratch.parent, names, whole_model)
        if theirs := foreign(outdated, scratch):
            kept = scratch.rename(scratch.with_name(scratch.name.removeprefix(".")))
            raise AutoparError(f"{_in_the_way(theirs)} The new export is in {kept}.")
        move_in(scratch, outdated)


def rehearse_export(model: nn.Module, path: Path) -> None:
    """Raise now what `write_export` would after the training."""
    check_writable(path)
    with _scratch_for(path) as scratch:
        is_file, is_pretrained = path.suffix in _FILE_SUFFIXES, hasattr(model, "save_pretrained")
        if is_pretrained and not is_file:
            try:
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
