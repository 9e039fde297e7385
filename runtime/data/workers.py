"""Reading in other processes, however Python starts them."""

import io
import pickle
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from autopar.errors import AutoparError, CheckFailed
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
        return map(_received, iter(loader))


@dataclass
class _Sent(data.Dataset[bytes]):
    """It pickles what it reads, and its errors too.

    torch's queue would hang on what cannot be pickled, and put a traceback into an error's message.
    """

    files: ModelFiles  # Unpickled first, since the source's classes may be a model file's.
    source: Any

    def __getitem__(self, task: Any) -> bytes:
        try:
            return bytes(ForkingPickler.dumps(self.source[task]))
        except Exception as error:
            return _failure(error)


class _SentStream(_Sent, data.IterableDataset[bytes]):
    def __iter__(self) -> Iterator[bytes]:
        try:
            for read in self.source:
                _RowPickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(read)
                yield file.getvalue()
        except Exception as error:
            yield _failure(error)


class _RowPickler(pickle.Pickler):
    """Shared memory would take a file for each row's tensor, and torch's pickle a view's base."""

    def reducer_override(self, thing: Any) -> Any:
        if type(thing) is not Tensor or thing.layout != torch.strided or thing.requires_grad:
            return NotImplemented
        own = thing.clone(memory_format=torch.contiguous_format)
        if not (own.is_cpu and own.numel()) or own.is_quantized:
            return own.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return _tensor_of, (own.flatten().view(torch.uint8).numpy(), own.dtype, tuple(own.shape))


def _tensor_of(content: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.from_numpy(content).view(dtype).view(shape)


def _failure(error: Exception) -> bytes:
    failure = (
        AutoparError(str(error))
        if isinstance(error, AutoparError)
        else CheckFailed(f"a worker failed to read the dataset: {described(error)}")
    )
    failure.add_note(f"In the worker:\n{''.join(traceback.format_exception(error))}")
    return pickle.dumps(failure)


def _received(sent: bytes) -> Any:
    if isinstance(read := pickle.loads(sent), AutoparError):
        raise read
    return read


def _unchanged(read: Any) -> Any:
    return read
