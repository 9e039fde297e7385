"""Makes a tiny config of any transformers architecture, from the names of its settings."""

import re

WIDTH, VOCABULARY = 32, 160
RESERVED = range(VOCABULARY - 40, VOCABULARY)  # For special tokens, which no text holds.

_WIDTHS = (
    r"(\w+_)?(hidden_(size|dim)|embed(ding)?_(dim|size)|d_model|projection_dim|output_dim)|n_embd"
    r"|dim|emb_dim|d_embed|word_embed_proj_dim|lru_width|d_latents|qk_channels|v_channels"
    r"|(classifier_)?proj_size|hidden_size_\w+|true_hidden_size|intra_bottleneck_size|width"
    r"|projector_(in|out)put_dim|codebook_dim"
)
_INNER = r"\w*(intermediate_(size|dim)\w*|ffn_dim|ffn_hidden_size|d_ff|mlp_dim)|n_inner|d_inner|dff"
_LAYERS = (
    r"(num|n)_(hidden_|encoder_|decoder_|text_|vision_|global_)?(layers?|blocks)|depth"
    r"|(\w+_)?(en|de)coder_(num_hidden_)?layers"
)
_HEADS = r"(\w+_)?(attention_heads|num_heads|n_heads?)"
_SIZES = {
    r"\w*(key_value_heads|kv_heads|num_query_groups)\w*": 2,
    r"(\w+_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|(moe_)?topk|moe_k|top_k_experts|num_selected_experts": 2,
    r"n_group|topk_group|(mamba_)?n_groups": 1,
    r"\w*lora_rank|state_size|mamba_d_state|ssm_state_size|projector_hidden_act_dim": 16,
    r"(mamba_)?chunk_size|sliding_window|attention_window|attention_chunk_size": 8,
    r"num_conv_pos_embedding(s|_groups)": 4,
    r"num_query_tokens|num_latents|resampler_n_latents|mm_tokens_per_image": 4,
    r"(\w+_)?vocab_size(_per_layer_input)?|n_vocab": VOCABULARY,
    r"max_position_embeddings|n_positions|max_seq_len": 512,
    r"max_source_positions": 100,
    r"num_embeddings|codebook_size": 64,
}
# Some default configs lack what every released one has.
_UNSET = {"head_dim": 128, "vocab_size": VOCABULARY, "n_routed_experts": 4, "n_shared_experts": 1}
_UNSET |= {"num_experts_per_tok": 2, "image_token_id": 1000, "image_token_index": 1000}
_UNSET |= {"pad_token_id": 0, "decoder_start_token_id": 1}
_HEAD_WIDTHS = r"(\w+_)?head_(dim|size)|d_kv|d_head|kv_channels|rotary_dim|mamba_d_head"
_CHANCES = r"\w*(drop|jitter|noise|mask_time_prob|mask_feature_prob)\w*"
_STAGE_WIDTHS = r"hidden_sizes|embed_dims?|conv_dim|tdnn_dim|neck_hidden_sizes"


def _is(pattern, name):
    return re.fullmatch(pattern, name) is not None


def _is_count(value):
    return type(value) is int and value > 0


def shrunk(settings, keep, tokens=None):
    """`keep` names what stays as it is: "heads" (their width), "widths", "layers" or "images"."""
    tokens = {} if tokens is None else tokens
    settings = settings | {k: v for k, v in _UNSET.items() if settings.get(k, v) is None}
    new = dict(settings)
    width = _width(settings, keep)
    for name, value in settings.items():
        if isinstance(value, dict) and (name.endswith("config") or "model_type" in value):
            new[name] = shrunk(value, keep, tokens)
        elif _is(_CHANCES, name) and isinstance(value, float):
            new[name] = 0.0
        elif _is(r"\w+_(token(_id|_index|_ids)?|id|index|idx)", name) and "type" not in name:
            new[name] = _token(value, tokens)
        elif _is_count(value):
            new[name] = _count(name, value, width, keep)
        elif isinstance(value, list | tuple) and value and all(map(_is_count, value)):
            new[name] = _counts(name, value, keep)
    new |= {"use_cache": False} if "use_cache" in new else {}
    _keep_relations(settings, new)
    if "layers" not in keep:
        _fewer_layers(settings, new, keep)
    if "images" not in keep and _is_count(new.get("image_size")):
        patch = new.get("patch_size")
        staged = "depths" in new or "hidden_sizes" in new or not _is_count(patch)
        new["image_size"] = min(new["image_size"], 64 if staged else 4 * patch)
    return new


def _keep_relations(settings, new):
    heads = settings.get("num_attention_heads")
    if heads and settings.get("num_key_value_heads", 0) in (heads, None):
        new["num_key_value_heads"] = new["num_attention_heads"]
    if "mamba_n_heads" in new:
        inner = new["hidden_size"] * new.get("mamba_expand", 2)
        new |= {"mamba_n_heads": 4, "mamba_d_head": inner // 4}
        new |= {"mamba_d_ssm": inner} if "mamba_d_ssm" in new else {}
    for key in ("vision_feature_layer", "vision_feature_layers"):
        if isinstance(new.get(key), list):
            new[key] = [-1] * len(new[key])


def _width(settings, keep):
    if "heads" not in keep:
        return WIDTH
    heads = next((v for k, v in settings.items() if _is(_HEADS, k) and _is_count(v)), None)
    whole = next((v for k, v in settings.items() if _is(_WIDTHS, k) and _is_count(v)), None)
    return 2 * (settings.get("head_dim") or (whole // heads if heads and whole else 64))


def _token(value, tokens):
    if isinstance(value, list | tuple):
        return [_token(item, tokens) for item in value]
    if not _is_count(value) or value < RESERVED.start:
        return value
    return tokens.setdefault(value, RESERVED[len(tokens) % len(RESERVED)])


def _count(name, value, width, keep):
    if _is(_INNER, name):
        return min(value, 48)
    if "widths" not in keep:
        if _is(_HEAD_WIDTHS, name):
            narrow = 16 if name == "qk_head_dim" else 8
            return value if "heads" in keep else min(value, narrow)
        if _is(_WIDTHS, name):
            return width
        if _is(_HEADS, name):
            return min(value, 2 if "heads" in keep else 4)
    for pattern, size in _SIZES.items():
        if _is(pattern, name) and not ("widths" in keep and "heads" in pattern):
            return min(value, size)
    return value


def _counts(name, values, keep):
    if name in ("depths", "depth"):
        return [min(value, 2) for value in values]
    if _is(_STAGE_WIDTHS, name) and "widths" not in keep:
        return [min(value, 40) for value in values]
    if _is(_INNER, name):
        return [48] * len(values)
    return values


def _fewer_layers(settings, new, keep):
    """Two layers, or one of each kind where a list names each layer's kind."""
    for name, count in settings.items():
        if not _is(_LAYERS, name) or not _is_count(count) or count <= 2:
            continue
        lists = {k: v for k, v in new.items() if isinstance(v, list | tuple) and len(v) == count}
        lists = {k: v for k, v in lists.items() if not _is(r"\w*(section|_ids?|mean|std)", k)}
        kinds = {}
        for at in range(count):
            kinds.setdefault(repr([v[at] for v in lists.values() if not _is_count(v[at])]), at)
        kept = sorted({*list(kinds.values())[:4], *([0, 1] if len(kinds) == 1 else [])})
        new[name] = len(kept)
        if special := new.get("per_layer_config"):
            special = {int(at): shrunk(layer, keep) for at, layer in special.items()}
            new["per_layer_config"] = {i: special[at] for i, at in enumerate(kept) if at in special}
        new |= {key: [values[at] for at in kept] for key, values in lists.items()}
        for key, value in new.items():
            is_indices = _is(r"\w*(layer_(ind(ice|exe)s|ids|idxs?)|_indexes|_layers)", key)
            if is_indices and isinstance(value, list | tuple) and key not in lists and value:
                new[key] = [len(kept) - 1] if _is_count(value[-1]) else value
            elif _is(r"first_k_dense_replace|num_dense_layers|\w+_(period|step|interval)", key):
                new[key] = min(value, 1 if "dense" in key else 2) if _is_count(value) else value
            elif _is(r"\w+_layer_offset|num_kv_shared_layers", key) and _is_count(value):
                new[key] = int("offset" in key)
