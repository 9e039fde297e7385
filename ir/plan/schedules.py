"""Pipeline schedules. Each says only in which order one stage computes.

A stage is a rank's index along pp, and a chunk is a run of blocks. A chunk lives on the stage whose
order lists it.
"""

import functools
import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from autopar.errors import PlanError


class Action(NamedTuple):
    """`kind` is F, B (the whole backward), BX (input gradients), BW (weight gradients), SEND_F,
    RECV_F, SEND_B or RECV_B. A message carries the local chunk that made it or will use it."""

    kind: str
    chunk: int
    micro: int

    def __str__(self) -> str:
        return f"{self.kind}{self.chunk}.{self.micro}"


Table = tuple[tuple[Action, ...], ...]  # A row for each stage.
Order = Callable[[int, int, int, int], Iterator[Action]]  # stage, pp, virtual, micro-batches
SCHEDULES: dict[str, tuple[Order, Sequence[int]]] = {}


def register_schedule(name: str, *, virtual: Sequence[int] = (1,)) -> Callable[[Order], Order]:
    """`virtual` holds the numbers of chunks that it can run on a stage."""

    def register(order: Order) -> Order:
        SCHEDULES[name] = order, virtual
        return order

    return register


class Schedule(NamedTuple):
    name: str
    pp: int
    virtual: int
    trains: bool = True

    @classmethod
    def of(cls, name: str, pp: int, chunks: int, trains: bool = True) -> "Schedule":
        virtual = max(chunks // pp, 1)
        if pp > 1 and virtual not in SCHEDULES[name][1]:
            others = [other for other, (_, counts) in SCHEDULES.items() if virtual in counts]
            raise PlanError(
                f"the {name} schedule cannot run {virtual} chunk(s) on a stage. "
                f"Set pipeline.schedule={others[0]}, or change pipeline.virtual_stages."
            )
        return cls(name, pp, virtual, trains)

    @property
    def homes(self) -> tuple[int, ...]:
        """Each chunk's stage."""
        return _homes(self.name, self.pp, self.virtual)

    def chunks_on(self, stage: int) -> list[int]:
        return [chunk for chunk, home in enumerate(self.homes) if home == stage]

    def row(self, stage: int, count: int) -> Iterator[Action]:
        """One stage's compute actions, for `count` micro-batches."""
        name, pp, virtual, trains = self
        # With no bubble to fill, the least memory is best.
        order = SCHEDULES[name][0] if pp > 1 else one_forward_one_backward
        actions = order(stage, pp, virtual, count)
        return actions if trains else (action for action in actions if action.kind == "F")

    @property
    def links(self) -> list[tuple[int, int]]:
        """The stages on either side of each cut, where they differ."""
        return [pair for pair in itertools.pairwise(self.homes) if pair[0] != pair[1]]

    @property
    def kinds(self) -> set[str]:
        return {action.kind for action in self.row(0, 1)}


@functools.cache
def _homes(name: str, pp: int, virtual: int) -> tuple[int, ...]:
    rows = ((stage, Schedule(name, pp, virtual).row(stage, 1)) for stage in range(pp))
    homes = sorted({(action.chunk, stage) for stage, row in rows for action in row})
    assert [chunk for chunk, _ in homes] == [*range(pp * virtual)], "each chunk needs one stage"
    return tuple(stage for _, stage in homes)


@register_schedule("1f1b")
def one_forward_one_backward(stage: int, pp: int, virtual: int, count: int) -> Iterator[Action]:
    forwards = [Action("F", stage, micro) for micro in range(count)]
    backwards = [Action("B", stage, micro) for micro in range(count)]
    return _alternate(forwards, backwards, warm_up=pp - 1 - stage)


@register_schedule("gpipe")
def gpipe(stage: int, pp: int, virtual: int, count: int) -> Iterator[Action]:
    return (Action(kind, stage, micro) for kind in ("F", "B") for micro in range(count))


@register_schedule("interleaved", virtual=range(1, 1 << 30))
def interleaved(stage: int, pp: int, virtual: int, count: int) -> Iterator[Action]:
    if virtual == 1:
        return one_forward_one_backward(stage, pp, virtual, count)
    rounds = _rounds(pp, count)
    chunks = range(stage, pp * virtual, pp)
    forwards = [Action("F", c, micro) for micros in rounds for c in chunks for micro in micros]
    backwards = [Action("B", c, m) for micros in rounds for c in reversed(chunks) for m in micros]
    longest = max(map(len, rounds))
    return _alternate(forwards, backwards, warm_up=(virtual - 1) * longest + 2 * (pp - 1 - stage))


@register_schedule("zero_bubble")
def zero_bubble(stage: int, pp: int, virtual: int, count: int) -> Iterator[Action]:
    """ZB-H1: later stages put off weight gradients, until each holds what 1F1B's first does."""
    for action in one_forward_one_backward(stage, pp, virtual, count):
        if action.kind == "F":
            yield action
            continue
        yield Action("BX", stage, action.micro)
        if action.micro >= stage:
            yield Action("BW", stage, action.micro - stage)
    yield from (Action("BW", stage, micro) for micro in range(max(0, count - stage), count))


@register_schedule("zbv", virtual=(2,))
def zero_bubble_v(stage: int, pp: int, virtual: int, count: int) -> Iterator[Action]:
    """ZB-V, by Qi et al. (2024). With equal F, BX and BW, no stage waits once it has started."""
    later, full = pp - stage, max(count, 2 * pp - 1)
    steady = full - pp - later + 1
    words = "Fd " * (2 * later - 1) + "Fu Fd " * stage + "Fu Xu W " * later
    words += "Fd Xd W Fu Xu W " * steady + "Xd W Fu Xu W " * (later - 1)
    words += "Xd Xu " * stage + "Xd W " * later + "W W " * stage
    return _in_a_v(words, stage, pp, count)


@register_schedule("dualpipe_v", virtual=(2,))
def dualpipe_v(stage: int, pp: int, virtual: int, count: int) -> Iterator[Action]:
    """DeepSeek's DualPipeV. Where it pairs a forward with a backward, they run in turn."""
    after, full = pp - 1 - stage, max(count, 2 * pp)
    words = "Fd Fd " * after + "Fd Fu " * (stage + 1) + "Xu W Fu " * after
    words += "Fd Xu W Fu Xd W " * (full - 2 * pp + stage + 1) + "Xu W Fu Xd W " * after
    words += "".join(f"X{way} " + "W " * (at <= stage) for at, way in enumerate("ud" * (stage + 1)))
    words += "W Xd " * after + "W " * (stage + 1)
    return _in_a_v(words, stage, pp, count)


def _in_a_v(words: str, stage: int, pp: int, count: int) -> Iterator[Action]:
    """A stage has a chunk on the way down (d), and one on the way up (u).

    F and X are a chunk's next forward and input gradients, and W is the oldest weight gradients
    that wait. Too few micro-batches to fill the pipeline run as the first of enough.
    """
    chunks, done = {"d": stage, "u": 2 * pp - 1 - stage}, Counter[str]()
    waiting = deque[Action]()
    for word in words.split():
        if word == "W":
            action = waiting.popleft()
        else:
            action = Action("F" if word[0] == "F" else "BX", chunks[word[1]], done[word])
            done[word] += 1
            if action.kind == "BX":
                waiting.append(Action("BW", *action[1:]))
        if action.micro < count:
            yield action


def _alternate(forwards: list[Action], backwards: list[Action], warm_up: int) -> Iterator[Action]:
    yield from forwards[:warm_up]
    for index, backward in enumerate(backwards):
        if warm_up + index < len(forwards):
            yield forwards[warm_up + index]
        yield backward


def _rounds(pp: int, count: int) -> list[range]:
    """Near-equal runs of micro-batches. One shorter than `pp` would leave stages idle."""
    rounds = max(1, count // pp)
    return [range(count * i // rounds, count * (i + 1) // rounds) for i in range(rounds)]
