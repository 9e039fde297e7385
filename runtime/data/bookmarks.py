"""How far training has come in each dataset. Batches that were only looked at do not count."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from autopar.errors import AutoparError

Position = tuple[int, int]  # The epoch, and how many of its rows have been read.
Lanes = dict[int, Any]  # The `state_dict` of each lane of a stream that a rank reads.


class Mark(NamedTuple):
    """Where training stands once the batch that carries this has been trained on."""

    key: str
    position: Position
    resumed_pass: int | None  # Numbers the passes that began where a checkpoint stopped.
    lanes: Lanes | None = None


def key_of(name: str, rows: int | None, shuffle: bool, seed: int, lanes: int = 1) -> str:
    stream = "stream" if lanes == 1 else f"stream in {lanes} lanes"
    return f"{name}/{stream if rows is None else rows}/{shuffle}/{seed}"


def _described(key: str) -> str:
    _, rows, shuffle, seed = key.rsplit("/", 3)
    return f"{f'{rows} rows' if rows.isdecimal() else f'a {rows}'}, shuffle={shuffle}, seed={seed}"


@dataclass
class Bookmarks:
    trained: dict[str, Position] = field(default_factory=dict)
    lanes: dict[str, Lanes] = field(default_factory=dict)  # Where `trained` stands.
    yielded: dict[str, Mark] = field(default_factory=dict)  # Since the Engine's last call.
    resuming: set[str] = field(default_factory=set)
    resumed: bool = False  # A checkpoint was loaded, and nothing has been trained since.
    opened: dict[str, bool] = field(default_factory=dict)  # By loaders: is it said to be new?
    _resumed_by: dict[str, int] = field(default_factory=dict)

    def check(self, mark: Mark) -> None:
        """Refuse to train on a batch that an unbroken run would not have had here."""
        key, number = mark.key, mark.resumed_pass
        if number is not None and self._resumed_by.setdefault(key, number) != number:
            raise AutoparError(
                "this loop began a second pass over the loader before its first step after "
                "engine.load, so it would train on the same rows twice. Take a step first."
            )
        if key in self.trained or self.opened.get(key):
            return
        name = key.rsplit("/", 3)[0]
        for old in sorted(self.resuming - self.opened.keys()):
            if self.resumed and old.rsplit("/", 3)[0] == name:
                raise AutoparError(
                    f"the checkpoint was reading other data ({_described(old)}) than this loader "
                    f"({_described(key)}), so it cannot go on where it stopped. Restore the "
                    "data, or start at its first row with new_data=True (--new-data)."
                )

    def settle(self, trained: bool, mark: Mark | None = None) -> None:
        """A batch that was taken apart has no mark, and stands for those yielded last."""
        reached = {mark.key: mark} if mark else self.yielded
        if trained:
            self.trained |= {key: one.position for key, one in reached.items()}
            self.lanes |= {key: one.lanes for key, one in reached.items() if one.lanes is not None}
            self.resuming -= reached.keys()
            self.resumed = False
        self.yielded.clear()

    def resume(
        self, positions: Mapping[str, Position], lanes: Mapping[str, Lanes] | None = None
    ) -> None:
        self.lanes = dict(lanes or {})
        self.trained, self.resuming, self.resumed = dict(positions), set(positions), True
        self.yielded.clear()
        self._resumed_by.clear()
