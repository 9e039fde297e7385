"""Ops that users bring: torch.library ops and autograd Functions."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autopar.errors import AutoparError
from autopar.ir.graph import map_leaves
from autopar.ir.ops.base import WrappedOp, overloads
from autopar.ir.rules import RULES, Rule, parse_spec
from autopar.torch_internals import OpOverload, OpOverloadPacket

Description = str | Rule | Callable[..., str | Rule | None]


class UserOp(WrappedOp):
    @property
    def has_own_backward(self) -> bool:
        """Without a rule, nothing says that its backward is linear in the gradient."""
        return self.described_by not in RULES

    @staticmethod
    def dense(arguments: Any) -> Any:
        """A graph keeps no memory layouts, and a kernel from outside torch may rely on one."""
        return map_leaves(arguments, lambda x: x.contiguous() if isinstance(x, Tensor) else x)


class LibraryOp(UserOp):
    @property
    def tags(self) -> Any:
        return self.described_by.tags

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.described_by(*self.dense(args), **self.dense(kwargs))


def register_rule(op: Any, rule: Description | None = None, *, sums: str = "") -> Any:
    """Experimental. Say how a torch.library op or an autograd.Function can be split.

    `rule` names the dims of the op's tensors, as in `"... i, o i -> ... o"`; `_` is a dim that
    must stay whole. The op, forward and backward, must be right on any part of a named dim, an
    empty one included. `sums` lists the names that the outputs lack because they are summed over.

    `rule` may also be a Rule, or a function that gets the op's arguments, with `shape`, `ndim`
    and `dtype` in place of each tensor, and returns a string, a Rule or None. Without `rule`,
    this decorates such a function.
    """
    op = getattr(op, "_opoverload", op)
    is_function = isinstance(op, type) and issubclass(op, torch.autograd.Function)
    if not is_function and not isinstance(op, OpOverload | OpOverloadPacket):
        raise AutoparError(
            f"register_rule takes a torch.library op or an autograd.Function class, not {op!r}. "
            "A plain Python function needs no rule: its ops are captured one by one."
        )
    if rule is None:
        return functools.partial(register_rule, op, sums=sums)

    def checked(found: Any) -> Rule:
        found = Rule(found, sums=sums) if isinstance(found, str) else found
        if not isinstance(found, Rule):
            raise AutoparError(f"the rule for {op} is {found!r}. Give a string or a Rule.")
        inputs, outputs = parse_spec(found.spec) if isinstance(found.spec, str) else found.spec
        before, after = (
            {name for terms in side for term in terms for name in term.strip("()").split()}
            for side in (inputs, outputs)
        )
        if wrong := sorted(set(found.sums.split()) - (before - after)):
            raise AutoparError(
                f"the rule for {op} sums over {wrong[0]!r}. Name only dims that an input has "
                "and no output has."
            )
        return found

    def describe(*args: Any, **kwargs: Any) -> Rule | None:
        found = rule(*args, **kwargs) if callable(rule) else rule
        return None if found is None else checked(found)

    if not callable(rule):
        checked(rule)
    RULES.update(dict.fromkeys(overloads([op]), describe))
    return rule
