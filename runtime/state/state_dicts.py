"""The state dicts of a prepared script's model and optimizer: whole, as on one device."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from autopar.runtime.ranks.agreement import agree
from autopar.runtime.state.pieces import HOMES, ON_EVERY_RANK, PieceTensor, gathered
from autopar.runtime.state.weights import is_per_element
from autopar.torch_internals import DisableTorchFunctionSubclass, pytree

# A parameter, its copy in the latest state dict, and the versions of both at that time.
_COPIES: list[tuple[Tensor, Tensor, tuple[int, int]]] = []


def with_whole_state(model: nn.Module) -> None:
    for module in model.modules():
        module.register_state_dict_post_hook(_whole_state if module is model else _if_outermost)


def _if_outermost(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    if not prefix:
        _whole_state(module, state, prefix, metadata)


def _whole_state(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    take_back_copies()
    wholes: dict[int, Tensor] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        held = state.get(prefix + name)
        if isinstance(held, PieceTensor) and held is not parameter:
            if id(parameter) not in wholes:
                whole = wholes[id(parameter)] = gathered(parameter)
                if not whole.is_inference():
                    _COPIES.append((parameter, whole, (parameter._version, whole._version)))
            state[prefix + name] = wholes[id(parameter)]


def take_back_copies() -> None:
    """On one device, a write to a state dict is one to the model. A later one to that wins."""
    changed = [
        (p, whole) for p, whole, was in _COPIES if p._version == was[0] and whole._version != was[1]
    ]
    _COPIES.clear()
    with torch.no_grad():
        for parameter, whole in changed:
            parameter.copy_(whole)


def _pieces(optimizer: Optimizer, packed: dict[str, Any]) -> dict[Any, Tensor]:
    """The split parameters, by their keys in a state dict."""
    keys = (key for group in packed["param_groups"] for key in group["params"])
    held = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return {key: p for key, p in zip(keys, held) if isinstance(p, PieceTensor)}


def whole_optimizer_state(optimizer: Optimizer, packed: dict[str, Any], home: Any = None) -> None:
    """With a `home`, the tensors are made on that device, and not on the rank's own."""
    if not (pieces := _pieces(optimizer, packed)):
        return
    agree("the optimizer's state_dict, which all ranks must read", ON_EVERY_RANK)
    own = {key: packed["state"].get(key, {}) for key in pieces}
    with DisableTorchFunctionSubclass():
        forms = {
            key: {
                name: (held.dtype, None)
                if is_per_element(name, held, pieces[key])
                else (None, pytree.tree_map_only(Tensor, Tensor.cpu, held))
                for name, held in own[key].items()
            }
            for key, parameter in pieces.items()
            if HOMES[parameter].piece.primary
            and HOMES[parameter].piece.start == 0 < parameter.numel()
        }
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, forms)
    forms = {key: form for theirs in everyone for key, form in theirs.items() if form}
    for key, parameter in pieces.items():
        where, device = HOMES[parameter], parameter.device
        packed["state"].pop(key, None)
        if key in forms:
            packed["state"][key] = {
                name: where.whole(own[key].get(name), dtype, home or device, device)
                if dtype
                else held
                for name, (dtype, held) in forms[key].items()
            }


def own_optimizer_state(optimizer: Optimizer, packed: dict[str, Any]) -> dict[str, Any]:
    state = dict(packed["state"])
    for key, parameter in _pieces(optimizer, packed).items():
        if key in state:
            state[key] = {
                name: HOMES[parameter].take(held).clone()
                if is_per_element(name, held, parameter)
                else held
                for name, held in state[key].items()
            }
    return packed | {"state": state}
