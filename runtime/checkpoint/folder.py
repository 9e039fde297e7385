"""A checkpoint's folder: where its parts lie, and how a new save replaces the last.

.metadata            torch.distributed.checkpoint's index. Replacing it commits a save.
step-12-1a2b3c4d/    the save that the index names
    .autopar         the folder's own name, to show who made it
    manifest.json    the format version, and a checksum of everything else
    state.pt         counters, hyperparameters, schedulers, random state, data position
    __0_0.distcp     one rank's boxes of weights and optimizer state
"""

import contextlib
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

from autopar.errors import AutoparError

FORMAT = 1
INDEX, MANIFEST, STATE = ".metadata", "manifest.json", "state.pt"
SAVE_NAME = re.compile(r"step-\d+-[0-9a-f]{8}")
_SIGNATURE = ".autopar"
_BOXES_NAME = re.compile(r"__\d+_0\.distcp")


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
    name = f"step-{steps}-f{uuid.uuid4().hex[:7]}"  # With a letter, unlike a user's date.
    with writing(root):
        root.mkdir(parents=True, exist_ok=True)
        index = (root / INDEX).read_bytes() if has_checkpoint(root) else b""
        unnamed = [save for save in _saves(root) if save.name.encode() not in index]
        if index and unnamed == _saves(root):
            raise CheckpointError(
                f"{root} holds a checkpoint that autopar did not write, or a damaged one. "
                "Choose another folder."
            )
        for save in [*unnamed, *filter(_is_unsigned, root.iterdir())]:  # Left by a killed save.
            if not (save / MANIFEST).exists():
                remove_save(save)
        (root / name).mkdir()
        (root / name / _SIGNATURE).write_text(name)
    return name


def remove_save(save: Path) -> None:
    """Files that others have put there stay, and with them the folder."""
    with contextlib.suppress(OSError):
        boxes = [file.name for file in save.iterdir() if _BOXES_NAME.fullmatch(file.name)]
        for name in (*boxes, INDEX, STATE, MANIFEST, _SIGNATURE):
            (save / name).unlink(missing_ok=True)
        save.rmdir()


def commit_save(root: Path, name: str, index: bytes) -> None:
    with writing(root):
        write_durably(root / name / INDEX, index)
        _sync_folder(root / name)
        os.replace(root / name / INDEX, root / INDEX)
    _sync_folder(root)
    for save in _saves(root):
        if save.name != name:
            remove_save(save)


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
    return sorted(filter(_is_our_save, root.iterdir()))


def _is_our_save(entry: Path) -> bool:
    """It names itself, in its signature or its manifest. A copy under another name does not."""
    if not SAVE_NAME.fullmatch(entry.name) or entry.is_symlink():
        return False
    for file, mark in ((_SIGNATURE, entry.name), (MANIFEST, f'"{entry.name}/__0_0.distcp"')):
        with contextlib.suppress(OSError):
            if mark.encode() in (entry / file).read_bytes():
                return True
    return False


def _is_unsigned(entry: Path) -> bool:
    """Empty: a kill came before its signature was written, or after that was removed."""
    if SAVE_NAME.fullmatch(entry.name) and not (entry.is_symlink() or entry.name[-8:].isdigit()):
        with contextlib.suppress(OSError):
            return all(f.name == _SIGNATURE and not f.stat().st_size for f in entry.iterdir())
    return False


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Some file systems cannot.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
