"""Reading in other processes, however Python starts them."""

import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils import data

from autopar.errors import AutoparError
from autopar.frontend.user_code import ModelFiles, described
from autopar.runtime.ranks.termination import held_back, obey_only_parent


def read_in_workers(source: Any, workers: int, **options: Any) -> Iterator[Any]:
    """What a stream yields, or `source[task]` for each of a `sampler`'s tasks. They start now."""
    kind = _SentStream if isinstance(source, data.IterableDataset) else _Sent
    loader = data.DataLoader(
        kind(ModelFiles(), source),
        batch_size=None,
        num_workers=workers,
        collate_fn=_unchanged,
        worker_init_fn=obey_only_parent,
        **options,
    )
    with held_back():
        return map(_unless_failed, iter(loader))


@dataclass
class _Sent(data.Dataset[Any]):
    """It returns its errors: torch would put the worker's traceback into their messages."""

    files: ModelFiles  # Unpickled first, since the source's classes may be a model file's.
    source: Any

    def __getitem__(self, task: Any) -> Any:
        try:
            return self.source[task]
        except Exception as error:
            return _failure(error)


class _SentStream(_Sent, data.IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self.source
        except Exception as error:
            yield _failure(error)


def _failure(error: Exception) -> AutoparError:
    is_ours = isinstance(error, AutoparError)
    failure = AutoparError(
        str(error) if is_ours else f"a worker failed to read the dataset: {described(error)}"
    )
    failure.add_note(f"In the worker:\n{''.join(traceback.format_exception(error))}")
    return failure


def _unless_failed(read: Any) -> Any:
    if isinstance(read, AutoparError):
        raise read
    return read


def _unchanged(read: Any) -> Any:
    return read
