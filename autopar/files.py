"""Reading files as people save them, and writing files so that a crash loses nothing.

The parsers are imported on use: running a plan needs none of them.
"""

import io
import os
import re
import tomllib
import uuid
from pathlib import Path
from typing import Any

from autopar.errors import AutoparError

MAX_INPUT_BYTES = 64 << 20
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_MAPPING = "In YAML a colon and a space follow each name, as in sharding.stage: 1."
_LANGUAGES = {".json": "JSON", ".jsonc": "JSON", ".yaml": "YAML", ".yml": "YAML", ".toml": "TOML"}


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
    """What a person typed or captured, with Unix line ends."""
    from charset_normalizer import from_bytes

    found = from_bytes(read_bytes(path), threshold=1, cp_isolation=_ENCODINGS).best()
    if found is None:
        raise AutoparError(f"{path} is not text. Save it as UTF-8.")
    return io.StringIO(str(found), newline=None).read()


def read_settings(path: str | Path) -> dict[str, Any]:
    text, language = read_text(path), _LANGUAGES.get(Path(path).suffix.lower())
    if language is None:
        raise AutoparError(f"the name {path} tells no language. End it in .json, .yaml or .toml.")
    settings = parse(text, language, path)
    if not isinstance(settings, dict | None):
        raise AutoparError(f"{path} must hold a mapping, not {settings!r:.40}. {_MAPPING}")
    return settings or {}


def parse(text: str, language: str, source: str | Path, advice: str = "") -> Any:
    """JSON, with comments and trailing commas; YAML; or TOML. A repeated key is an error."""
    if not text.strip():
        raise AutoparError(f"{source} is empty. {advice}".rstrip())
    try:
        return (
            tomllib.loads(text)
            if language == "TOML"
            else {"JSON": _json, "YAML": _yaml}[language](text)
        )
    except Exception as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        cause = re.sub(r" \^ \(line: \d+\)| To suppress.*", "", cause).rstrip(".")
        raise AutoparError(
            f"{source} is not valid {language}: {cause}. {advice}".rstrip()
        ) from None


def _json(text: str) -> Any:
    import rapidjson

    class Decoder(rapidjson.Decoder):
        start_object = list

        def end_object(self, pairs: Any) -> dict[str, Any]:
            found = dict(pairs)
            if repeated := [key for key, value in pairs if found[key] not in (value,)]:
                raise ValueError(
                    f"{repeated[0]!r} is given twice, last as {found[repeated[0]]!r:.40}"
                )
            return found

    try:
        return Decoder(parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS)(text)
    except rapidjson.JSONDecodeError as error:
        offset, cause = str(error).removeprefix("Parse error at offset ").split(": ", 1)
        line = text.encode().count(b"\n", 0, int(offset))
        raise ValueError(
            f"line {line + 1}, {text.split(chr(10))[line].strip()!r:.60}: {cause}"
        ) from None


def _yaml(text: str) -> Any:
    from ruamel.yaml import YAML  # YAML 1.2, in which 010 is ten and a key may not repeat.

    return YAML(typ="safe", pure=True).load(text)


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
