"""Finds out whether a model looks at a leaf of its batch, such as a list of file names."""

from typing import Any, NoReturn

_USES = (
    "getattr len iter reversed getitem contains call bool hash repr str format int float index "
    "neg abs round eq ne lt le gt ge add radd sub rsub mul rmul truediv rtruediv floordiv "
    "rfloordiv mod rmod pow rpow"
)


class LeafWasRead(BaseException):
    """Not an Exception, so that a model's own handlers let it through."""


class Unread:
    """Stands in for a leaf. It passes for the leaf's class, and stops capture at any other use."""

    def __init__(self, kind: type) -> None:
        self._kind = kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind


def _use(self: Unread, *args: Any) -> NoReturn:
    raise LeafWasRead(self)


for _name in _USES.split():
    setattr(Unread, f"__{_name}__", _use)
