"""Whether two captures compute the same: their ops, and the constants that they froze."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from enum import Enum
from itertools import zip_longest
from typing import Any

import torch

from autopar.frontend.guards.python_state import PLAIN
from autopar.ir.graph import Graph, Value, map_leaves
from autopar.ir.sizes import Env, Sym, evaluate

_PRIME = 2**32 - 5
_SHOWN = (*PLAIN, Enum, Sym, slice, torch.layout, torch.memory_format)


def first_difference(was: Graph, now: Graph) -> str | None:
    """In words, or None. Both were captured for batches of one form."""
    constants: tuple[list[Value], list[Value]] = [], []
    env = was.example | now.example

    def show(number: Any) -> Any:
        return _rounded(evaluate(number, env) if isinstance(number, Sym) else number)

    for old, new in zip_longest(_lines(was, constants[0], show), _lines(now, constants[1], show)):
        # A model may rebuild a module around the same weights, which only moves its ops.
        if (old or "").partition("\n")[0] != (new or "").partition("\n")[0]:
            return f"{old or 'nothing'} has become {new or 'nothing'}".replace("\n", " ")
    for old_constant, new_constant in zip(*constants):
        if not _same_content(old_constant.tensor, new_constant.tensor):
            return f"a constant, {old_constant!r}, holds other numbers"
    return None


class Digest:
    """A hash of a graph's ops and numbers, alike whether a number is fixed in it or is an input."""

    def __init__(self, graph: Graph) -> None:
        constants: list[Value] = []
        numbers: list[Any] = []
        text = "\n".join(_lines(graph, constants, numbers.append))
        self.constants = [value.tensor for value in constants if value.tensor is not None]
        self._fixed = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=4).digest())
        self._weights = Counter[Sym]()
        for place, number in enumerate(numbers):
            if isinstance(number, Sym):
                self._weights[number] += hash((place, 0)) | 1
            else:
                self._fixed += (hash((place, 0)) | 1) * _hashed(number)

    def at(self, env: Env) -> str:
        changing = (weight * _hashed(evaluate(n, env)) for n, weight in self._weights.items())
        return f"{(self._fixed + sum(changing)) % _PRIME:08x}"


def _rounded(number: Any) -> Any:
    """Symbols round otherwise than Python does, and machines differ."""
    if isinstance(number, float) and not (number := float(f"{number:.12g}")).is_integer():
        return number
    return int(number) if abs(number) < 2**63 else number


def _hashed(number: Any) -> int:
    return zlib.crc32(repr(_rounded(number)).encode())


def _lines(graph: Graph, constants: list[Value], show: Callable[[Any], Any]) -> Iterator[str]:
    """`show` is for the numbers among the arguments."""
    met: set[Value] = set()

    def shown(leaf: Any) -> Any:
        if isinstance(leaf, Sym | float) or type(leaf) is int:
            return show(leaf)
        if not isinstance(leaf, Value):
            # Any other object is an argument of the user's own op, which reads it at each step.
            return leaf if isinstance(leaf, _SHOWN) else type(leaf).__name__
        if leaf not in met:
            met.add(leaf)
            constants.extend([leaf] if leaf.tensor is not None else [])
        return leaf

    def describe(value: Value) -> Iterator[str]:
        stack = [value]
        while stack:
            node = stack[-1].node
            if node is None or stack[-1] in met:
                shown(stack.pop())
            elif waiting := [source for source in node.inputs if source not in met]:
                stack += waiting
            else:
                args, kwargs = map_leaves((node.args, node.kwargs), shown)
                words = [*map(repr, args), *(f"{key}={arg!r}" for key, arg in kwargs.items())]
                results = ", ".join(repr(shown(output)) for output in node.outputs)
                place = f"\nin {node.module}" if node.module else ""
                yield f"{results} = {node.op_name}({', '.join(words)}){place}"

    for value in [*graph.results, *graph.updates]:
        yield from describe(value)
    yield f"the updates {graph.updates}"
    yield f"the result {map_leaves(graph.output_leaves, shown)}"
    yield from (f"training {name}" for name, v in graph.parameters.items() if v.requires_grad)


def _same_content(a: Any, b: Any) -> bool:
    if a is b:
        return True
    a, b = (x.detach().cpu().contiguous().reshape(-1).view(torch.uint8) for x in (a, b))
    return torch.equal(a, b)
