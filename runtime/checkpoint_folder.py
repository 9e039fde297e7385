"""A checkpoint's folder: where its parts lie, and how a new save replaces the last.

.metadata            torch.distributed.checkpoint's index. Replacing it commits a save.
step-12-1a2b3c4d/    the save that the index names
    manifest.json    the format version, and a checksum of everything else
    state.pt         counters, hyperparameters, schedulers, random state, data position
    __0_0.distcp     one rank's chunks of weights and optimizer state
"""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from autopar.ir.errors import AutoparError

FORMAT = 1
INDEX, MANIFEST, STATE = ".metadata", "manifest.json", "state.pt"
SAVE_NAME = re.compile(r"step-\d+-[0-9a-f]{8}")


class CheckpointError(AutoparError):
    """A checkpoint cannot be written, is damaged, or does not fit this job."""


def has_checkpoint(path: str | Path) -> bool:
    """Whether a save to `path` has ever been completed."""
    return os.path.isfile(Path(path, INDEX))


def check_writable(path: str | Path) -> None:
    """Refuse a place that cannot be written before the training that it is to keep."""
    target = Path(path).absolute()
    home = next(place for place in (target, *target.parents) if os.path.exists(place))
    if not os.access(home, os.W_OK) or not (home.is_dir() or (home == target and home.suffix)):
        raise CheckpointError(
            f"cannot write to {path}: {home} is not a writable folder. Choose one."
        )


def begin_save(root: Path, steps: int) -> str:
    """Make the folder of a new save, and return its name."""
    name = f"step-{steps}-{uuid.uuid4().hex[:8]}"
    with writing(root):
        root.mkdir(parents=True, exist_ok=True)
        if has_checkpoint(root) and not _saves(root):
            raise CheckpointError(
                f"{root} holds a checkpoint that autopar did not write. Choose another folder."
            )
        for save in _saves(root):
            if not (save / MANIFEST).exists():  # What a killed save left behind.
                shutil.rmtree(save, ignore_errors=True)
        (root / name).mkdir()
    return name


def commit_save(root: Path, name: str, index: bytes) -> None:
    with writing(root):
        write_durably(root / name / INDEX, index)
        _sync_folder(root / name)
        os.replace(root / name / INDEX, root / INDEX)
    _sync_folder(root)
    for save in _saves(root):
        if save.name != name:
            shutil.rmtree(save, ignore_errors=True)


def write_durably(path: Path, content: bytes) -> None:
    with open(path, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def writing(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "Free some space or choose another folder."
        if isinstance(error, FileNotFoundError):
            advice = "Choose a folder that all nodes share."
        kept = " The last checkpoint there is intact." if has_checkpoint(root) else ""
        raise CheckpointError(
            f"cannot save a checkpoint in {root}: {error.strerror or error}. {advice}{kept}"
        ) from None


def _saves(root: Path) -> list[Path]:
    return [entry for entry in root.iterdir() if SAVE_NAME.fullmatch(entry.name)]


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Some file systems cannot.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
