"""TRL's fused output layer as torch's ops, which a plan can split. It never imports the library."""

import contextlib
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from autopar.errors import CaptureError


def _per_token(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    softcap: float | None,
    scale: float,
    outputs: Collection[str],
    *id_sets: Any,
) -> tuple[Tensor | None, ...]:
    if any(ids is not None for ids in id_sets):
        raise CaptureError("TRL's fused head is not supported with support_ids or score_ids.")
    logits = nn.functional.linear(hidden, weight, bias).float()
    logits = logits if scale == 1 else logits * scale
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    logits = logits if temperature == 1 else logits / temperature
    chosen = -nn.functional.cross_entropy(logits, targets, reduction="none")
    logs, plain = logits.log_softmax(-1), logits.detach()
    made = {
        "entropy": -(logs.exp() * logs).sum(-1),
        "log_sum_sq_probs": (2 * logs.detach()).logsumexp(-1),
        "mean_logits": plain.mean(-1),
        "is_top1": plain.argmax(-1) == targets,
    }
    return chosen, *(value if name in outputs else None for name, value in made.items()), None


def _has_kernels(device: torch.device) -> bool:
    return False


@contextlib.contextmanager
def fused_head_as_torch_ops() -> Iterator[None]:
    utils = sys.modules.get("trl.trainer.utils")
    with contextlib.ExitStack() as patches:
        if hasattr(utils, "_ChunkedLogProbFunction"):
            patches.enter_context(mock.patch.object(utils, "_ChunkedLogProbFunction", _FUNCTION))
            patches.enter_context(mock.patch.object(utils, "_use_triton", _has_kernels))
        yield


_FUNCTION = types.SimpleNamespace(apply=_per_token)
