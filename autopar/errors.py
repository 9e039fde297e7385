"""Errors that a user can act on. Commands print them without a traceback."""

import difflib
from collections.abc import Iterable


class AutoparError(Exception):
    """Bad input. The message names the cause and the way out."""

    exit_status = 2


class CaptureError(AutoparError):
    """The model does something that cannot be run exactly."""


class PlanError(AutoparError):
    """The plan is impossible, or does not fit this model or launch."""


class CheckFailed(AutoparError):
    """The input was fine, but a check failed or nothing fits."""

    exit_status = 1


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests near names, with a leading space; empty if none is near."""
    near = difflib.get_close_matches(name, list(known), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
