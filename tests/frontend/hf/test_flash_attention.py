"""attn_implementation="flash_attention_2", beside transformers' own calls of a plain flash-attn."""

import functools
import itertools
from unittest import mock

import pytest
import torch
from exactness import check_contexts, planner
from small_models import SHAPE, tokens

from autopar.runtime.ranks.launch import run_ranks


def one_row(q, k, v, causal, softmax_scale, window_size=(-1, -1), softcap=0.0, **_):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * softmax_scale
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    behind = torch.arange(len(q))[:, None] - torch.arange(len(k))
    hidden = (causal & (behind < 0)) | ((window_size[0] >= 0) & (behind.abs() > window_size[0]))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v)


def whole_rows(q, k, v, **options):
    return torch.stack([one_row(*row, **options) for row in zip(q, k, v)])


def packed_rows(q, k, v, cu_seqlens_q, **options):
    spans = itertools.pairwise(cu_seqlens_q.tolist())
    return torch.cat([one_row(q[a:b], k[a:b], v[a:b], **options) for a, b in spans])


def with_flash_attn(*arguments):
    from collections import defaultdict

    from transformers import modeling_flash_attention_utils as flash
    from transformers.integrations import flash_attention

    supports = defaultdict(bool, window_size=True, softcap=True)
    options = functools.partial(flash._process_flash_attention_kwargs, supports_mapping=supports)
    kernels = (whole_rows, packed_rows, None, flash._pad_input, flash._unpad_input)
    with (
        mock.patch.object(
            flash, "lazy_import_flash_attention", lambda _: (kernels, (options, None))
        ),
        mock.patch.object(flash_attention, "get_target_dtype", lambda *_: None),
    ):
        return check_contexts(*arguments)


def flashed(kind, **settings):
    import transformers

    kind = getattr(transformers, kind)
    sizes = dict(num_hidden_layers=2, num_key_value_heads=2, head_dim=8, initializer_range=0.2)
    model = kind(kind.config_class(**SHAPE, **sizes, **settings))
    model.config._attn_implementation_internal = "flash_attention_2"
    return model


def packed(**more):
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 0, 1, 2]])
    return tokens(rows=1, mask=False) | {"position_ids": positions} | more


@pytest.mark.parametrize(
    "build",
    [
        functools.partial(flashed, "MistralForCausalLM", sliding_window=4),
        functools.partial(
            flashed, "Gemma2ForCausalLM", sliding_window=4, attn_logit_softcapping=0.5
        ),
    ],
    ids=["window", "capped scores"],
)
def test_padding_windows_and_documents_are_as_flash_attn_has_them(build):
    bounds = torch.tensor([0, 5, 10], dtype=torch.int32)
    lengths = dict(cu_seq_lens_q=bounds, cu_seq_lens_k=bounds, max_length_q=5, max_length_k=5)
    counted_padding = tokens(1, left=True) | {"labels": tokens(1)["input_ids"]}
    unpadded = packed(attention_mask=torch.ones(1, 10, dtype=torch.long))
    batches = [tokens(0), counted_padding, packed(), unpadded, packed(**lengths)]
    assert run_ranks(with_flash_attn, 2, build, batches, [planner(build, tokens())("tp=2")]) == [
        1,
        1,
    ]
