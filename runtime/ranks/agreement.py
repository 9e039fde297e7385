"""Keeps ranks in step: all are about to do the same thing, and all succeed or all raise."""

import contextlib
import functools
import hashlib
import itertools
import pickle
import threading
import time
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from autopar.errors import AutoparError
from autopar.runtime.ranks import faults
from autopar.runtime.ranks.links import world_link
from autopar.runtime.ranks.process import group_timeout, start_process_group
from autopar.runtime.ranks.termination import RECEIVED
from autopar.runtime.ranks.transfers import Readback, upload
from autopar.runtime.ranks.watchdog import Watchdog
from autopar.torch_internals import default_store

T = TypeVar("T")
_RANK_BITS, _MODULUS = 20, 1 << 40
_SLOW_WORK_TIMEOUTS = 12  # How long a rank that shows signs of life may keep the others waiting.
_POLLS_PER_S = 2000  # Of all ranks together, once a wait has grown long.
MAX_SAMPLES = 1 << 18  # Of each tensor.
_SPREAD = 0x9E3779B97F4A7C15 - (1 << 64)  # Multiples of the golden ratio fall into no pattern.


class Disagreement(AutoparError):
    """Every rank raises it, in the same call."""


class _Claim(NamedTuple):
    number: int
    description: str
    way_out: str
    extremes: Readback


class _Peers:
    """What this rank shares with the others, outside any plan."""

    def __init__(self) -> None:
        self.device = start_process_group()
        self.link, self.rank = world_link(self.device), dist.get_rank()
        token = [uuid.uuid4().hex]  # The store may hold the keys of an earlier attempt.
        dist.broadcast_object_list(token, 0)
        self.store = dist.PrefixStore(token[0], default_store())
        self.numbers = itertools.count()
        self._claims: deque[_Claim] = deque()
        self.latest: _Claim | None = None
        self._lock = threading.Lock()
        self._found_late: AutoparError | None = None
        self._raised = False
        if self.device.type == "cuda":
            Watchdog(self.device, self.store, self._unnoticed, faults.leave).start()

    def agree(self, description: str, way_out: str, wait: bool, content: Sequence[Tensor]) -> None:
        self.settle(wait)
        digest = int.from_bytes(hashlib.blake2b(description.encode(), digest_size=5).digest())
        plain = upload(torch.tensor([digest, 0, RECEIVED.is_set()], device="cpu"), self.device)
        mine = (plain[:2] + checksum(content, self.device)) % _MODULUS * (1 << _RANK_BITS)
        # The largest and the smallest of both numbers, each with the first rank that has it.
        extremes = torch.cat([mine - self.rank, -mine - self.rank, plain[2:]])
        self.link.all_reduce(extremes, dist.ReduceOp.MAX)()
        claim = self.latest = _Claim(next(self.numbers), description, way_out, Readback(extremes))
        if not wait and self.device.type == "cuda":
            self._claims.append(claim)
        elif error := self._disagreement(claim):
            raise error

    def settle(self, wait: bool) -> None:
        """A call that ran although the ranks disagreed has spoilt the weights for good."""
        if error := self._read_claims(wait):
            self._raised = True
            raise error

    def _unnoticed(self) -> AutoparError | None:
        return None if self._raised else self._read_claims(wait=False)

    def _read_claims(self, wait: bool) -> AutoparError | None:
        for claim in list(self._claims):
            if self._found_late or not (wait or claim.extremes.has_arrived):
                break
            claim.extremes.get()  # Outside the lock, which the watchdog needs while this hangs.
            with self._lock:
                if self._claims and self._claims[0] is claim and not self._found_late:
                    self._found_late = self._disagreement(self._claims.popleft())
        return self._found_late

    def _disagreement(self, claim: _Claim) -> AutoparError | None:
        (_, highest), (most, first), (_, lowest), (least, second), _ = (
            divmod(-value, 1 << _RANK_BITS) for value in claim.extremes.get().tolist()
        )
        if highest == lowest and -most - least in (0, 1, _MODULUS - 1):
            return None
        ranks = sorted({highest, lowest} if highest != lowest else {first, second})
        keys = [f"{claim.number}/said/{rank}" for rank in ranks]
        if self.rank in ranks:
            self.store.set(keys[ranks.index(self.rank)], claim.description)
        self.wait_for(keys)
        said = [self.store.get(key).decode() for key in keys]
        if said[0] == said[1]:
            said = [f"{said[0]}, and checksum {mark}" for mark in "AB"]
        lines = "".join(f"\n  rank {rank}: {text}" for rank, text in zip(ranks, said))
        return Disagreement(f"the ranks disagree. {claim.way_out}{lines}")

    def wait_for(self, keys: list[str]) -> None:
        """On the store, where no collective's time limit runs."""
        limit_s, beats = group_timeout().total_seconds(), None
        began_s = heard_s = time.monotonic()
        while not self.store.check(keys):
            now_s = time.monotonic()
            if now_s > heard_s + (limit_s if beats is not None else limit_s / 4):
                earlier, beats, heard_s = beats, self.store.add("beats", 0), now_s
                if beats == earlier or now_s > began_s + _SLOW_WORK_TIMEOUTS * limit_s:
                    raise dist.DistStoreError("timed out while another rank was at work")
            time.sleep(min((now_s - began_s) / 8, max(0.05, self.link.size / _POLLS_PER_S)))

    @contextlib.contextmanager
    def at_work(self) -> Iterator[None]:
        done = threading.Event()

        def beat() -> None:
            while not done.wait(group_timeout().total_seconds() / 4):
                self.store.add("beats", 1)

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            done.set()


_PEERS: weakref.WeakKeyDictionary[Any, _Peers] = weakref.WeakKeyDictionary()


def _alone() -> bool:
    return dist.get_world_size() == 1 or dist.get_backend() == "fake"


def _peers() -> _Peers:
    if dist.group.WORLD not in _PEERS:
        _PEERS[dist.group.WORLD] = _Peers()
    return _PEERS[dist.group.WORLD]


def agree(
    description: str, way_out: str, wait: bool = True, content: Sequence[Tensor] = ()
) -> None:
    """One small all-reduce, which comes first in every call, and so meets its like in any other.

    Without `wait`, a GPU's host goes on, and hears of a difference at a later call.
    """
    if dist.get_backend() == "fake" and dist.get_world_size() > 1:  # A dry run counts it.
        device = start_process_group()
        dist.all_reduce(torch.zeros(5, dtype=torch.int64, device=device), dist.ReduceOp.MAX)
    elif not _alone():
        _peers().agree(description, way_out, wait, content)


def was_told_to_end() -> bool:
    """Whether any rank had had SIGTERM by the latest `agree`. All get the same answer."""
    if _alone():
        return RECEIVED.is_set()
    claim = _peers().latest
    return claim is not None and bool(claim.extremes.get()[-1])


def settle() -> None:
    """Wait until it is known that the ranks have agreed in every call so far."""
    if not _alone():
        _peers().settle(wait=True)


def together(work: Callable[[], T]) -> T:
    """Run `work` on every rank. If it refuses on one, all raise that error, and may go on."""
    if _alone():
        return work()
    peers, failure = _peers(), None
    store, number = peers.store, next(peers.numbers)
    try:
        with peers.at_work():
            result = work()
    except AutoparError as error:
        failure = error
        store.set(f"{number}/failure", pickle.dumps(error))  # type: ignore[arg-type]
    if store.add(f"{number}/arrived", 1) == peers.link.size:
        store.set(f"{number}/done", "")
    peers.wait_for([f"{number}/done"])
    if failure or store.check([f"{number}/failure"]):
        raise failure or pickle.loads(store.get(f"{number}/failure"))
    return result


def from_rank_zero(work: Callable[[], T]) -> T:
    """Run `work` on rank 0 only. All ranks get its result, or its error."""
    if _alone():
        return work()
    result: list[Any] = [together(lambda: work() if dist.get_rank() == 0 else None)]
    dist.broadcast_object_list(result, 0)
    return result[0]


def apart(work: Callable[[], T], finish: Callable[[list[T]], None]) -> Callable[[], None]:
    """A job for another thread, which uses no collective. All ranks must call, and run it.

    Each rank does `work`, and then rank 0 does `finish` with all results. All raise a failure.
    """

    def outcome(step: Callable[[], Any]) -> Any:
        try:
            return step()
        except AutoparError as error:
            return error

    def concluded(results: list[Any]) -> AutoparError | None:
        failure = next((one for one in results if isinstance(one, AutoparError)), None)
        return failure or outcome(lambda: finish(results))

    peers = None if _alone() else _peers()
    number = peers and next(peers.numbers)

    def job() -> None:
        if peers is None:
            failure = concluded([outcome(work)])
        else:
            store, keys = peers.store, [f"{number}/{rank}" for rank in range(peers.link.size)]
            with peers.at_work():
                result = outcome(work)
            store.set(keys[peers.rank], pickle.dumps(result))  # type: ignore[arg-type]
            if peers.rank == 0:
                peers.wait_for(keys)
                with peers.at_work():
                    failure = concluded([pickle.loads(store.get(key)) for key in keys])
                store.set(f"{number}/end", pickle.dumps(failure))  # type: ignore[arg-type]
            peers.wait_for([f"{number}/end"])
            failure = pickle.loads(store.get(f"{number}/end"))
            store.delete_key(keys[peers.rank])
            if store.add(f"{number}/told", 1) == len(keys):
                store.set(f"{number}/all told", "")
            if peers.rank == 0:  # The store may live in this process, which may end now.
                peers.wait_for([f"{number}/all told"])
        if failure:
            raise failure

    return job


def gather_on_rank_zero(value: T) -> list[T]:
    """Each rank's value on rank 0, and an empty list elsewhere."""
    if _alone():
        return [value]
    values: list[Any] = [None] * dist.get_world_size() if dist.get_rank() == 0 else []
    dist.gather_object(value, values or None, 0)
    return values


def checksum(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """One number of the integers, and one of the floats.

    Machines may differ in a float's last bits, and that moves the second by 1 at most.
    """
    exact: dict[torch.device, Tensor] = {}
    rough: dict[torch.device, Tensor] = {}
    for tensor in tensors:
        if not tensor.numel() or tensor.layout != torch.strided:
            continue
        flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).detach().reshape(-1)
        integers, floats = _weights(home := flat.device)
        if len(flat) > MAX_SAMPLES:
            flat = flat.index_select(0, (integers >> 16) % len(flat))
        if flat.is_floating_point():
            rough[home] = _projected(flat, floats[: len(flat)]) - rough.get(home, 0)
        else:
            exact[home] = (flat.long() * integers[: len(flat)]).sum() + 31 * exact.get(home, 0)
    total = torch.zeros(2, dtype=torch.int64, device=device)
    for at, parts in enumerate((exact, rough)):
        for part in parts.values():
            total[at] += upload(part.long(), device)
    return total


def _projected(flat: Tensor, weights: Tensor) -> Tensor:
    unit = max(1e-3, 16 * torch.finfo(flat.dtype).eps)
    values = flat.double().nan_to_num(1.0, 2.0, 3.0).clamp(-1e30, 1e30)
    typical = values.square().mean().sqrt() + 1e-30
    return (values @ weights / typical + 64 * typical.log()) / unit


@functools.cache
def _weights(device: torch.device) -> tuple[Tensor, Tensor]:
    """For each place an odd integer, and a float whose size is between a half and one."""
    mixed = torch.arange(1, MAX_SAMPLES + 1, device=device) * _SPREAD
    mixed = (mixed ^ mixed >> 29) * _SPREAD
    floats = (mixed >> 11).double() / 2**53
    return mixed ^ mixed >> 32 | 1, floats + floats.sign() / 2
