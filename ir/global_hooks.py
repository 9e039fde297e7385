"""Hooks for all modules. The user's are part of the model, while torch's own only observe."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch.nn.modules import module

from autopar.ir.code_roles import is_models

_TABLES = ("_global_forward_pre_hooks", "_global_forward_hooks")


def _is_users(hook: Any) -> bool:
    return not hasattr(hook, "__code__") or is_models(hook.__code__)


def users_hooks() -> list[Any]:
    return [hook for name in _TABLES for hook in getattr(module, name).values() if _is_users(hook)]


@contextlib.contextmanager
def without_torchs_hooks() -> Iterator[None]:
    with contextlib.ExitStack() as patches:
        for table in (getattr(module, name) for name in _TABLES):
            kept = {key: hook for key, hook in table.items() if _is_users(hook)}
            patches.enter_context(mock.patch.dict(table, kept, clear=True))
        yield
