"""A hash of what determines a capture, found without capturing."""

import enum
import hashlib
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CellType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from autopar.frontend.hf.prepare import GENERATION_SETTINGS
from autopar.frontend.user_code import source_digests

_PLAIN = (str, bytes, int, float, complex, type(None), enum.Enum, Path, torch.dtype, torch.device)
_MAX_DEPTH = 6


def fingerprint(model: nn.Module, *others: Any) -> str:
    """Covers the user's sources, library versions, and all attributes but the tensors' values."""
    digest = hashlib.sha256()
    for layer in ("frontend", "ir"):  # The code that captures.
        for file in sorted(Path(__file__).parent.with_name(layer).rglob("*.py")):
            digest.update(file.read_bytes())
    packages = {"torch"} | {type(m).__module__.partition(".")[0] for m in model.modules()}
    versions = [getattr(sys.modules.get(name), "__version__", "") for name in sorted(packages)]
    words = [sys.version, *map(str, versions), *source_digests()]
    seen: dict[int, tuple[int, Any]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        fields = {k: v for k, v in vars(module).items() if k != GENERATION_SETTINGS}
        words += [name, type(module).__qualname__, *_describe(fields, seen)]
    words += _describe(others, seen)
    digest.update("\0".join(words).encode(errors="replace"))
    return digest.hexdigest()


def _describe(value: Any, seen: dict[int, tuple[int, Any]], depth: int = 0) -> Iterator[str]:
    if isinstance(value, _PLAIN):
        yield repr(value)
    elif depth > _MAX_DEPTH or isinstance(value, nn.Module | ModuleType):
        yield type(value).__qualname__
    elif isinstance(value, set | frozenset):
        yield from sorted(" ".join(_describe(item, {}, depth + 1)) for item in value)
    elif isinstance(value, list | tuple | Mapping):
        yield f"{type(value).__qualname__} of {len(value)}"
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _describe(item, seen, depth + 1)
    elif id(value) in seen:  # Which also tells tied weights from equal ones.
        yield f"same as {seen[id(value)][0]}"
    else:
        seen[id(value)] = len(seen), value
        if isinstance(value, torch.Tensor):
            yield f"{tuple(value.shape)} {value.dtype} {value.requires_grad}"
        elif isinstance(value, FunctionType):
            yield value.__qualname__
            cells = [cell.cell_contents for cell in value.__closure__ or () if cell != CellType()]
            yield from _describe([value.__defaults__, cells], seen, depth + 1)
        elif callable(value) and hasattr(value, "__qualname__"):
            yield value.__qualname__
        else:
            yield type(value).__qualname__
            yield from _describe(getattr(value, "__dict__", None), seen, depth + 1)
