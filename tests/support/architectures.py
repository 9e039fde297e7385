"""Every architecture that transformers lists for a task, tiny, with a batch that it trains on."""

import copy
import inspect
import re
import warnings
from dataclasses import dataclass

import torch
import transformers
from shrinking import RESERVED, shrunk
from transformers.models.auto import modeling_auto

from autopar.frontend.job import default_loss

TASKS = {
    "causal text": ["CAUSAL_LM"],
    "masked text": ["MASKED_LM"],
    "sequence-to-sequence text": ["SEQ_TO_SEQ_CAUSAL_LM"],
    "images": ["IMAGE_CLASSIFICATION"],
    "image-text": ["IMAGE_TEXT_TO_TEXT"],
    "speech": ["SPEECH_SEQ_2_SEQ", "CTC", "AUDIO_CLASSIFICATION"],
}
ROWS, LENGTH, MAX_WEIGHTS = 4, 16, 40_000_000
_KEPT = [(), ("heads",), ("images",), ("layers",), ("heads", "images"), ("widths",)]
_KEPT += [("heads", "layers"), ("widths", "images"), ("widths", "images", "layers")]


_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
_WHOLE = {"partial_rotary_factor": 1.0}
_SECTIONS = {"text_config": {"rope_parameters": _MROPE | _WHOLE} | _WHOLE}
_STARTS, _VISION_START = (
    {"pad_token_id": 0, "decoder_start_token_id": 1},
    {"vision_start_token_id": 3},
)
_NO_DROPS = {"drop_path_rate": [0.0] * 3}
_REFORMER = {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "local_attn_chunk_length": 8}
# What the names of settings do not tell.
_SETTINGS = {
    "cvt": {"depth": [1, 2, 3], "embed_dim": [8, 12, 12], "num_heads": [1, 3, 6]} | _NO_DROPS,
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.2, "hidden_dim": 128},
    "chameleon": {"vocabulary_map": {"<image>": 150}},
    "esm": {"pad_token_id": 1, "mask_token_id": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4": {"vision_config": {"intermediate_size": 128}},
    "mamba2": {"head_dim": 16},
    "reformer": _REFORMER,
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    **dict.fromkeys(("glm4v", "glm46v", "glm4v_moe", "qwen2_vl", "qwen2_5_vl"), _SECTIONS),
    **dict.fromkeys(("udop", "speech-encoder-decoder", "vision-encoder-decoder"), _STARTS),
    **dict.fromkeys(("qwen2_5_omni_thinker", "qwen3_omni_moe_thinker"), _VISION_START),
}


def _merged(settings, changes):
    return settings | {
        key: _merged(settings.get(key) or {}, new) if isinstance(new, dict) else new
        for key, new in changes.items()
    }


def listed():
    """Each class's name, with its task and type of config. A later task is the narrower."""
    found = {}
    for task, tables in TASKS.items():
        for table in tables:
            for kind, names in getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES").items():
                found |= dict.fromkeys([names] if isinstance(names, str) else names, (task, kind))
    return found


class DoesNotTrain(Exception):
    """No shrunken config and batch that were tried give a finite gradient in plain PyTorch."""


@dataclass
class Tiny:
    model: torch.nn.Module
    batch: dict
    lacks_media: bool  # It takes images or sound, and only text was found to fit.


def tiny(name):
    task, model_type = listed()[name]
    failure, fallback = None, None
    with warnings.catch_warnings(action="ignore"):
        for keep in _KEPT:
            if fallback and len(keep) > 1:
                break
            try:
                model = _build(getattr(transformers, name), model_type, keep)
            except Exception as error:
                failure = failure or error
                continue
            for batch, lacks_media in _batches(model, task):
                try:
                    if not (lacks_media and fallback):
                        found = Tiny(model, _trained(model, batch), lacks_media)
                        if not lacks_media:
                            return found
                        fallback = found
                except Exception as error:
                    failure = failure or error
    if fallback:
        return fallback
    raise DoesNotTrain(f"{type(failure).__name__}: {' '.join(str(failure).split())[:160]}")


def _build(kind, model_type, keep):
    config_class = kind.config_class or transformers.CONFIG_MAPPING[model_type]
    settings = _merged(shrunk(config_class().to_dict(), keep), _SETTINGS.get(model_type, {}))
    if "image_grid_pinpoints" in settings:
        settings["image_grid_pinpoints"] = [[settings["vision_config"]["image_size"]] * 2]
    if kind.__name__.endswith("WithLMHead"):
        settings["is_decoder"] = True
    config = config_class.from_dict(settings)
    with torch.device("meta"):
        count = sum(p.numel() for p in kind._from_config(copy.deepcopy(config)).parameters())
    if count > MAX_WEIGHTS:
        raise ValueError(f"it still has {count:,} weights")
    torch.manual_seed(0)
    model = kind._from_config(config).float().train()
    for module in model.modules():
        for key, value in vars(module).items():
            if isinstance(value, float) and (key == "p" or "drop" in key):
                setattr(module, key, 0.0)
    with torch.no_grad():  # A gate or an output that starts at zero would hide all before it.
        for parameter in model.parameters():
            if parameter.is_floating_point() and not parameter.any():
                parameter.normal_(std=0.02)
    return model


def _trained(model, batch):
    """The batch, with as many placeholders as the model says that its media need."""
    placeholder, count = batch.pop("placeholder", None), 4
    for is_last in (False, True):
        filled = batch if placeholder is None else _with_placeholders(batch, placeholder, count)
        try:
            trial = copy.deepcopy(model)
            default_loss(trial, copy.deepcopy(filled)).backward()
        except (ValueError, RuntimeError) as error:
            said = re.search(r"features:? (\d+)", str(error))
            if is_last or placeholder is None or not said:
                raise
            width = model.get_input_embeddings().embedding_dim  # Some count numbers, not tokens.
            count = int(said[1]) // ROWS // (width if int(said[1]) >= 300 * ROWS else 1)
            continue
        gradients = [p.grad for p in trial.parameters() if p.grad is not None]
        if not all(g.isfinite().all() for g in gradients) or not any(g.any() for g in gradients):
            raise ValueError("its gradients are zero, or not finite")
        return filled


def _with_placeholders(batch, token, count):
    fills = {"input_ids": token, "labels": -100, "attention_mask": 1}
    fills |= {"mm_token_type_ids": 1, "token_type_ids": 1}

    def widened(x, fill):
        return torch.cat([x[:, :1], x.new_full((ROWS, count), fill), x[:, 1:]], 1)

    return {key: widened(x, fills[key]) if key in fills else x for key, x in batch.items()}


def _first(config, *names):
    return next((v for name in names if (v := getattr(config, name, None)) is not None), None)


def _batches(model, task):
    """Those to try, each with whether it leaves out the model's media."""
    torch.manual_seed(1)
    config, takes = model.config, inspect.signature(model.forward).parameters
    words = min(_first(config.get_text_config(), "vocab_size") or RESERVED.start, RESERVED.start)
    ids = torch.randint(min(5, words - 1), words, (ROWS, LENGTH))
    mask = (torch.arange(LENGTH) < torch.tensor([16, 13, 16, 11])[:, None]).long()
    text = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    text = {key: value for key, value in text.items() if key in takes or key != "attention_mask"}
    texts = [text, text | {"decoder_input_ids": ids.flip(1)}, text | {"labels": ids.clone()}]
    classes = {"labels": torch.randint(getattr(config, "num_labels", 2), (ROWS,))}
    if task == "images":
        for images in _images(config, takes):
            yield images | classes, False
        return
    media = {"image-text": _images, "speech": _sounds}.get(task)
    if task.startswith("sequence") and "input_features" in takes:
        media = _sounds
    for given in media(config, takes) if media else ():
        kind = "image" if media is _images else "audio"
        token = _first(config, f"{kind}_token_id", f"{kind}_token_index")
        if "input_ids" in takes and token is not None:
            types = {key: ids * 0 for key in takes if key.endswith("token_type_ids")}
            types |= {"qformer_input_ids": ids} if "qformer_input_ids" in takes else {}
            yield text | types | given | {"placeholder": token}, False
        elif "input_ids" in takes:
            yield text | given, False
        elif "Classification" in type(model).__name__:
            yield given | classes, False
        else:
            yield given | {"labels": ids[:, :4].clone()}, False
    for batch in texts if "input_ids" in takes else ():
        yield dict(batch), media is not None


def _images(config, takes):
    vision = _first(config, "vision_config") or config
    size, patch = _first(vision, "image_size") or 64, _first(vision, "patch_size") or 16
    size, patch = (n if isinstance(n, int) else n[0] for n in (size, patch))
    channels = _first(vision, "num_channels", "in_channels") or 3
    if "image_grid_thw" in takes:
        grid = torch.tensor([[1, 4, 4], [1, 2, 8], [1, 8, 2], [1, 4, 4]])
        frames = _first(vision, "temporal_patch_size") or 1
        flat = ([channels * count * patch**2] for count in (frames, 1, 2))
        for shape in (*flat, [channels, patch, patch]):
            yield {"pixel_values": torch.randn(16 * ROWS, *shape), "image_grid_thw": grid}
        return
    sizes = {"image_sizes": torch.tensor([[size, size]] * ROWS)} if "image_sizes" in takes else {}
    for tiles in ([], [1], [2]) if size <= 512 else ():
        yield {"pixel_values": torch.randn(ROWS, *tiles, channels, size, size)} | sizes
        if sizes:
            yield {"pixel_values": torch.randn(ROWS, *tiles, channels, size, size)}
    if "spatial_shapes" in takes:
        patches = {"pixel_values": torch.randn(ROWS, 16, channels * patch**2)}
        patches["spatial_shapes"] = torch.tensor([[4, 4], [2, 8], [8, 2], [4, 4]])
        yield patches | {"pixel_attention_mask": torch.ones(ROWS, 16, dtype=torch.long)}


def _sounds(config, takes):
    if "input_values" in takes:
        yield {"input_values": torch.randn(ROWS, 4000)}
    audio = _first(config, "audio_config", "encoder_config") or config
    bins = _first(audio, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel")
    bins = bins or _first(audio, "input_dim", "feature_size") or 80
    frames = _first(audio, "max_length") or 2 * (_first(audio, "max_source_positions") or 64)
    key = next((key for key in ("input_features", "input_values") if key in takes), None)
    for shape in ([bins, frames], [min(frames, 1024), bins]) if key else ():
        given = {key: torch.randn(ROWS, *shape)}
        yield given
        for name in ("feature_attention_mask", "input_features_mask"):
            if name in takes:
                yield given | {name: torch.ones(ROWS, frames, dtype=torch.long)}
