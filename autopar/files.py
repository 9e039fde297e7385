"""Reading text as people save it, and writing files so that a crash loses nothing."""

import codecs
import os
import uuid
from pathlib import Path

from autopar.errors import AutoparError

MAX_INPUT_BYTES = 64 << 20


def read_bytes(path: str | Path) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_INPUT_BYTES + 1)
    except OSError as error:
        raise AutoparError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > MAX_INPUT_BYTES:
        raise AutoparError(f"{path} is over the limit of 64 MiB. Is it the right file?")
    return data


def read_text(path: str | Path) -> str:
    """The file's text with Unix line ends, from UTF-8, UTF-16 or a Windows code page."""
    data = read_bytes(path)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_atomically(path: str | Path, content: str | bytes) -> None:
    path = Path(path)
    if path.is_dir():
        raise AutoparError(f"cannot write {path}: it is a folder. Name a file.")
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(scratch, "wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            os.replace(scratch, path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise AutoparError(
            f"cannot write {path}: {error.strerror}. Free some space or choose another place."
        ) from None


def check_replaceable(path: str | Path, *marks: bytes) -> None:
    """Refuse to lose a file that lacks any of the `marks` that ours of this kind have."""
    if os.path.isfile(path) and os.path.getsize(path):
        try:
            with open(path, "rb") as file:
                content = file.read(MAX_INPUT_BYTES)
        except OSError:
            content = b""
        if not all(mark in content for mark in marks):
            raise AutoparError(
                f"{path} would be overwritten, and autopar did not write it as such a file. "
                "Move it away, or choose another place."
            )


def cache_dir() -> Path:
    """Where calibrations and captures are kept: $AUTOPAR_CACHE, else the user's cache."""
    if chosen := os.environ.get("AUTOPAR_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "autopar"
