"""Whole weights for use without autopar: a state dict, a file, or a `from_pretrained` folder."""

import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autopar.ir.errors import AutoparError
from autopar.runtime.checkpoint_chunks import chunks_of_whole


def load_state_dict(checkpoint: str | Path) -> dict[str, Any]:
    """The plain model's state dict from a checkpoint, in one process and with no plan."""
    from autopar.runtime.checkpoint_storage import Reader

    reader = Reader(checkpoint)
    aliases = reader.state["aliases"]
    state = {
        name: torch.empty(shape, dtype=dtype, device="cpu")
        for (_, name), (shape, dtype) in reader.tensors("model").items()
        if name not in aliases
    }
    reader.fill({("model", name): chunks_of_whole(tensor) for name, tensor in state.items()})
    state |= {alias: state[original] for alias, original in aliases.items()}
    return state | dict(reader.state["module_state"])


def write_export(model: nn.Module, state: dict[str, Any], path: Path) -> None:
    """By `path`'s suffix a torch or safetensors file, and otherwise a folder."""
    from safetensors import SafetensorError

    is_file = path.suffix in (".pt", ".pth", ".bin", ".safetensors")
    home = path.parent if is_file else path
    try:
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=home) as name:
            scratch = Path(name)
            if is_file:
                _write_file(state, scratch / path.name)
            elif save_pretrained := getattr(model, "save_pretrained", None):
                save_pretrained(scratch, state_dict=state)
                for old in home.glob("model*.safetensors*"):  # They would shadow the new shards.
                    if not (scratch / old.name).exists() and any(scratch.glob("model*")):
                        old.unlink()
            else:
                _write_file(state, scratch / "model.safetensors")
            for file in scratch.iterdir():
                os.replace(file, home / file.name)
    except (OSError, SafetensorError) as error:
        raise AutoparError(
            f"cannot export to {path}: {getattr(error, 'strerror', None) or error}. "
            "Free some space or choose another place."
        ) from None


def _write_file(state: dict[str, Any], path: Path) -> None:
    if path.suffix != ".safetensors":
        try:
            with open(path, "wb") as file:
                torch.save(state, file)
        except RuntimeError as error:  # torch buries a failed write under an error of its own.
            raise error.__context__ or error from None
        return
    from safetensors.torch import save_file

    seen: set[int] = set()
    tensors = {}
    for name, tensor in state.items():
        if not isinstance(tensor, torch.Tensor):
            raise AutoparError(f"safetensors cannot hold {name}. Export to a .pt file.")
        # The format has no ties, and load_state_dict wants every name.
        tensors[name] = tensor.clone() if id(tensor) in seen else tensor.contiguous()
        seen.add(id(tensor))
    save_file(tensors, path, {"format": "pt"})
