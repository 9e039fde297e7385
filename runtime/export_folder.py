"""Moves an export's files into place, and touches no file but those of earlier exports."""

import filecmp
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from autopar.ir.files import write_atomically

RECORD = ".autopar-exports.json"  # Each file that an export wrote here, with its size and time.
# `from_pretrained` would read these in place of new weights, or beside them.
WEIGHT_FILES = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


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
