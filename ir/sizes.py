"""Sizes that may depend on the batch: a whole number times a product of expressions."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch

Env = Mapping[str, int]
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)  # Sizes while they are being traced.
_NAMES = {"math": math, "torch": torch}


@dataclass(frozen=True, slots=True)
class Sym:
    """`coefficient` times every atom; an atom is Python source over the batch's symbols."""

    coefficient: int
    atoms: tuple[str, ...]

    def __str__(self) -> str:
        lead = () if self.coefficient == 1 else (str(self.coefficient),)
        return "*".join((*lead, *self.atoms))

    __repr__ = __str__


Size = int | Sym
Shape = tuple[Size, ...]

BATCH = Sym(1, ("b",))


def product(sizes: Iterable[Size]) -> Size:
    coefficient = 1
    atoms: list[str] = []
    for size in sizes:
        if isinstance(size, Sym):
            coefficient *= size.coefficient
            atoms += size.atoms
        else:
            coefficient *= size
    return Sym(coefficient, tuple(sorted(atoms))) if atoms and coefficient else coefficient


def quotient(size: Size, by: Size) -> Size | None:
    """`size / by` if it divides for every batch, else None."""
    if isinstance(by, int):
        if isinstance(size, int):
            return size // by if by and size % by == 0 else None
        by = Sym(by, ())
    if isinstance(size, int) or not by.coefficient or size.coefficient % by.coefficient:
        return None
    left = Counter(size.atoms)
    left.subtract(by.atoms)
    if min(left.values()) < 0:
        return None
    return product([Sym(size.coefficient // by.coefficient, tuple(left.elements()))])


@functools.cache
def _compiled(source: str) -> CodeType:
    return compile(source, "<size>", "eval")


def holds(source: str, env: Env) -> Any:
    """The value of an expression that capture printed. Stored plans never reach this."""
    return eval(_compiled(source), _NAMES, env)


def evaluate(size: Size, env: Env) -> int:
    if isinstance(size, int):
        return size
    value = size.coefficient
    for atom in size.atoms:
        value *= env[atom] if atom in env else holds(atom, env)
    return value


def concrete(shape: Shape, env: Env) -> tuple[int, ...]:
    return tuple([evaluate(size, env) for size in shape])
