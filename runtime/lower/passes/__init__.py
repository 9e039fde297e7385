"""Passes: functions from Program to Program, each in a file of its own."""

import functools
import graphlib
import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from autopar.runtime.lower.program import Program

F = TypeVar("F", bound=Callable[[Program, Any], Program])


class Pass(NamedTuple):
    run: Callable[[Program, Any], Program]
    after: str | None
    reads: str


PASSES: dict[str, Pass] = {}


def register_pass(name: str, *, reads: str, after: str | None) -> Callable[[F], F]:
    """The pass gets the Strategy's category `reads`, and runs after the pass named `after`."""

    def register(run: F) -> F:
        PASSES[name] = Pass(run, after, reads)
        return run

    return register


@functools.cache
def _order(names: tuple[str, ...]) -> list[str]:
    needs = {name: filter(None, [PASSES[name].after]) for name in sorted(names)}
    return list(graphlib.TopologicalSorter(needs).static_order())


def run_passes(program: Program) -> Program:
    for name in _order(tuple(PASSES)):
        program = PASSES[name].run(program, getattr(program.strategy, PASSES[name].reads))
    return program


for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
