"""Places in Python's objects that hold a number."""

import types
from typing import Any, NamedTuple


def is_number(value: Any) -> bool:
    return type(value) is int or issubclass(type(value), float)


class Spot(NamedTuple):
    """An item of a dict or a list, a field of a class, a slot, or with no key a closure's cell."""

    holder: Any
    key: Any = None

    @property
    def identity(self) -> tuple[int, Any]:
        return id(self.holder), self.key

    def get(self) -> Any:
        try:
            if isinstance(self.key, types.MemberDescriptorType):
                return self.key.__get__(self.holder)
            if isinstance(self.holder, types.CellType):
                return self.holder.cell_contents
            return (vars(self.holder) if isinstance(self.holder, type) else self.holder)[self.key]
        except (AttributeError, LookupError, ValueError):
            return None

    def set(self, value: Any) -> None:
        if isinstance(self.key, types.MemberDescriptorType):
            self.key.__set__(self.holder, value)
        elif isinstance(self.holder, types.CellType):
            self.holder.cell_contents = value
        elif isinstance(self.holder, type):
            type.__setattr__(self.holder, self.key, value)
        else:
            self.holder[self.key] = value
