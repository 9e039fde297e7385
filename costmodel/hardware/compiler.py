"""What `torch.compile` makes of a run of small ops on a device, and how long it takes over it."""

from dataclasses import dataclass

from autopar.records import NotNegative, Positive


@dataclass(frozen=True)
class Compiler:
    """The defaults are assumed, for a device on which nothing was compiled."""

    calls: NotNegative = 12  # A run's guards and wrappers take the host as long as this many ops.
    slowdown: Positive = 1.0  # Of its kernel for each byte, against the ops that it joins.
    compile_s: NotNegative = 4.0  # For each distinct run, forward and backward, with no cache.
