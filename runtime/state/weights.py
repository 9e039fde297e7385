"""Takes over a model's parameters: afterwards each holds only this rank's piece."""

import functools
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from autopar.errors import AutoparError
from autopar.frontend.lazy.init import adopt, constructor_seeds, is_lazy, materialize, named_tensors
from autopar.ir.plan.context import DistContext
from autopar.runtime.lower.buckets import Piece, piece_of, plan_buckets
from autopar.runtime.lower.groups import WORLD
from autopar.runtime.ranks.agreement import from_rank_zero, together
from autopar.runtime.ranks.host_memory import release_host_memory
from autopar.runtime.ranks.links import Communicator
from autopar.runtime.state.boxes import put_together
from autopar.runtime.state.bucket import BucketState, Slot
from autopar.runtime.state.divergence import are_finite
from autopar.runtime.state.ownership import refuse_shared_memory
from autopar.torch_internals import pytree

_COUNTERS = ("step", "mu_product", "eta", "mu")


def is_per_element(key: str, held: Any, parameter: Tensor) -> bool:
    """Whether this optimizer state is split like its parameter, even if that is a scalar."""
    shaped_alike = isinstance(held, Tensor) and held.shape == parameter.shape
    return shaped_alike and (held.ndim > 0 or key not in _COUNTERS)


def placed(key: str, held: Any, group: Mapping[str, Any], device: torch.device) -> Any:
    """Optimizer state that is not per element, where torch would make it."""
    on_host = key in ("step", "mu_product") and not (group.get("fused") or group.get("capturable"))
    return pytree.tree_map_only(
        Tensor, lambda tensor: tensor.to("cpu" if on_host else device), held
    )


class Weights:
    def __init__(
        self, model: nn.Module, context: DistContext, links: Communicator, device: torch.device
    ) -> None:
        self.model, self.context, self.links, self.device = model, context, links, device
        self.parameters = dict(model.named_parameters())
        frozen = frozenset(n for n, p in self.parameters.items() if not p.requires_grad)
        self._planned = functools.partial(
            plan_buckets, context.weights, context.stages, frozen, context.mesh, context.strategy
        )
        self.buckets = self._planned()
        self.bucket_of = {name: at for at, b in enumerate(self.buckets) for name in b.offsets}
        links.create(group for bucket in self.buckets for group in bucket.groups)
        self.pieces = {name: self.piece(name, links.rank) for name in self.parameters}
        self.states: dict[int, BucketState] = {}  # Of the buckets that this rank holds.
        self.slots: dict[str, Slot] = {}
        self.memory: dict[str, torch.UntypedStorage] = {}  # Where each piece lies.
        self.began_finite: set[str] = set()  # Of parameters and buffers.
        self.with_gradient: set[str] = set()  # Since the last update, on any rank.

    def piece(self, name: str, rank: int) -> Piece:
        bucket = self.buckets[self.bucket_of[name]]
        return piece_of(bucket, name, self.context.weights[name], self.context.mesh, rank)

    def own_piece(self, name: str, whole: Tensor) -> Tensor:
        """This rank's piece of a tensor that is shaped like the whole weight."""
        piece, state = self.pieces[name], self.states.get(self.bucket_of[name])
        local = piece.window.take(whole)
        sharded = state is None or state.bucket.shards > 1
        return local.reshape(-1)[piece.start : piece.stop] if sharded else local

    def take_over(self, optimizer: Optimizer | None, seed: int, fake: bool = False) -> None:
        """Rank 0's values count. One weight at a time is whole. `fake` leaves values unset."""
        tensors = named_tensors(self.model)
        if not fake:
            refuse_shared_memory(self.parameters)
        lazy = [{name for name, tensor in tensors.items() if is_lazy(tensor)}]
        if not fake and self.context.mesh.world_size > 1:
            dist.broadcast_object_list(lazy, 0)
            seeds = from_rank_zero(lambda: constructor_seeds(tensors.values()))
            together(lambda: _check_seeds(seeds, [tensors[n] for n in lazy[0] if n in tensors]))

        def initial(name: str, needed: bool) -> Tensor | None:
            tensor = tensors[name]
            if fake:
                return torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device)
            if name in lazy[0]:
                return materialize(tensor, name, seed) if needed else None
            if self.links.rank == 0:
                whole = (
                    (materialize(tensor, name) if tensor.is_meta else tensor.detach())
                    .to(self.device)
                    .contiguous()
                )
            else:
                whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device)
            world = self.links[WORLD]
            world.broadcast(whole, world.members.index(0))
            return whole

        groups = optimizer.param_groups if optimizer else []
        group_of = {id(parameter): group for group in groups for parameter in group["params"]}
        for at, bucket in enumerate(self.buckets):
            if self.links.coordinates["pp"] in bucket.holders:
                self.states[at] = BucketState(bucket, self.pieces, self.links, self.device)
                self.slots |= self.states[at].slots
            for name in bucket.offsets:
                size_bytes = tensors[name].numel() * tensors[name].element_size()
                state = optimizer.state.get(tensors[name], {}) if optimizer else {}
                self._take_parameter(name, initial, state, group_of.get(id(tensors[name]), {}))
                release_host_memory(0 if fake else size_bytes)
        buffers = dict(self.model.named_buffers())
        for name, tensor in tensors.items():
            if name in buffers or (name not in self.parameters and is_lazy(tensor)):
                whole = (
                    initial(name, True)
                    if name in buffers or fake
                    else materialize(tensor, name, seed)
                )
                assert whole is not None
                adopt(tensor, whole.to(self.device))
        held = {} if fake else self.parameters | buffers
        self.began_finite = set(itertools.compress(held, are_finite([*held.values()])))
        if not fake and self.context.mesh.world_size > 1:
            known = {*self.parameters, *buffers, *lazy[0]}
            _share_attributes({name: t for name, t in tensors.items() if name not in known})

    def _take_parameter(
        self,
        name: str,
        initial: Callable[[str, bool], Tensor | None],
        state: dict[str, Any],
        group: Mapping[str, Any],
    ) -> None:
        parameter, piece = self.parameters[name], self.pieces[name]
        whole, own = initial(name, piece.stop > piece.start), self._room(name)
        if whole is not None:
            own.copy_(self.own_piece(name, whole))
        for key, held in state.items():
            if isinstance(held, Tensor) and is_lazy(held):
                held = materialize(held, f"{name}.{key}")
            if is_per_element(key, held, parameter):
                state[key] = self.own_piece(name, held).to(own, copy=True)
            else:
                state[key] = placed(key, held, group, self.device)
        adopt(parameter, own)
        self.memory[name] = own.untyped_storage()

    def thawed(self) -> list[str]:
        """The weights that are now trained, and have no room for a gradient yet."""
        cold = (name for b in self.buckets if not b.traits.trained for name in b.offsets)
        return [name for name in cold if self.parameters[name].requires_grad]

    def thaw(self, optimizers: Collection[Optimizer]) -> None:
        """All ranks must call. A new piece is a part of the old one, so nothing is sent."""
        warm = [name for b in self.buckets if b.traits.trained for name in b.offsets]
        for at, bucket in enumerate(self._planned({*warm, *self.thawed()})):
            if bucket.traits == self.buckets[at].traits:
                continue
            before, self.buckets[at] = dict(self.pieces), bucket
            self.links.create(bucket.groups)
            self.pieces |= {name: self.piece(name, self.links.rank) for name in bucket.offsets}
            if at in self.states:
                self.states[at] = BucketState(bucket, self.pieces, self.links, self.device)
                self.slots |= self.states[at].slots
            for name in bucket.offsets:
                self._move_piece(name, before[name].start, optimizers)

    def _move_piece(self, name: str, start: int, optimizers: Collection[Optimizer]) -> None:
        parameter, piece, own = self.parameters[name], self.pieces[name], self._room(name)
        span = slice(piece.start - start, piece.stop - start)
        for state in (optimizer.state.get(parameter, {}) for optimizer in optimizers):
            for key, held in state.items():
                if is_per_element(key, held, parameter):
                    state[key] = held.reshape(-1)[span].reshape(own.shape).to(own, copy=True)
        adopt(parameter, own.copy_(parameter.detach().reshape(-1)[span].reshape(own.shape)))
        self.memory[name] = own.untyped_storage()

    def _room(self, name: str) -> Tensor:
        at = self.bucket_of[name]
        if at in self.states:
            return self.states[at].shard_view(self.states[at].master, name, self.pieces[name])
        return torch.empty(0, dtype=self.buckets[at].master_dtype, device=self.device)

    def drop_gradients(self) -> None:
        for state in self.states.values():
            state.clear()
        self.with_gradient.clear()

    def gradient(self, name: str, even_dropped: bool = False) -> Tensor | None:
        """This rank's piece of a reduced gradient."""
        state = self.states.get(self.bucket_of[name])
        if (
            state is None
            or state.summed is None
            or not (even_dropped or name in self.with_gradient)
        ):
            return None
        return state.shard_view(state.summed, name, self.pieces[name])

    def whole_gradients(self, loss_scale: float) -> dict[str, Tensor]:
        """On rank 0's host; empty elsewhere. All ranks must call."""
        gradients = {}
        for name in (name for name in self.parameters if name in self.with_gradient):
            dtype = self.buckets[self.bucket_of[name]].master_dtype
            whole = self.whole(name, self.gradient(name), dtype)
            if whole is not None:
                gradients[name] = whole / loss_scale
        return gradients

    def whole_state_dict(self) -> dict[str, Any]:
        """On rank 0's host; empty elsewhere. All ranks must call."""
        whole = {id(p): self.whole(name, p, p.dtype) for name, p in self.parameters.items()}
        return state_dict_with(self.model, whole) if self.links.rank == 0 else {}

    def whole(self, name: str, own: Any, dtype: torch.dtype) -> Tensor | None:
        """Put a tensor together on rank 0's host from each rank's piece. All ranks must call."""
        shape, is_first = self.context.weights[name].shape, self.links.rank == 0
        result = torch.empty(shape, dtype=dtype, device="cpu" if is_first else "meta")
        put_together(self.pieces[name], own, result, self.links[WORLD], self.device)
        return result if is_first else None


def state_dict_with(model: nn.Module, values: Mapping[int, Any]) -> dict[str, Any]:
    return on_host(model.state_dict(keep_vars=True), values)


def on_host(state: Mapping[str, Any], values: Mapping[int, Any]) -> dict[str, Any]:
    """A copy of a state dict, with `values` for the tensors of these ids."""

    def copied(tensor: Tensor) -> Any:
        return values[id(tensor)] if id(tensor) in values else tensor.detach().to("cpu", copy=True)

    return {key: pytree.tree_map_only(Tensor, copied, held) for key, held in state.items()}


def _check_seeds(of_rank_zero: list[int], lazy: list[Tensor]) -> None:
    if constructor_seeds(lazy) != of_rank_zero:
        raise AutoparError(
            f"rank {dist.get_rank()} set another seed within lazy_init than rank 0, so their "
            "weights would differ. Set the same one, or set it before lazy_init."
        )


def _share_attributes(tensors: dict[str, Tensor]) -> None:
    """Tensors that are plain attributes of modules, such as random features, are rank 0's too."""
    fixed = {n: t for n, t in tensors.items() if not t.requires_grad and not t.is_meta}
    theirs = [{n: t.cpu().clone() for n, t in fixed.items()} if dist.get_rank() == 0 else {}]
    dist.broadcast_object_list(theirs, 0)
    for name in fixed.keys() & theirs[0].keys() if dist.get_rank() else ():
        adopt(fixed[name], theirs[0][name].to(fixed[name].device))
