"""Seeds for reading data, so that all ranks draw alike."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator

import numpy as np
import torch


def mixed(*numbers: int) -> int:
    return hash(numbers) & (1 << 63) - 1


def _seed_all(*numbers: int) -> None:
    seed = mixed(*numbers)
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed >> 31)


@contextlib.contextmanager
def seeding() -> Iterator[Callable[..., None]]:
    """Yields a function that seeds the global generators, and puts them back afterwards."""
    with contextlib.ExitStack() as restore:
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        restore.callback(random.setstate, random.getstate())
        restore.callback(functools.partial(np.random.set_state, np.random.get_state()))
        yield _seed_all
