"""Plain data from a file, checked against a type, with errors that name the field."""

from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from autopar.errors import AutoparError, did_you_mean

T = TypeVar("T")
# Within these bounds, no formula overflows.
Positive = Annotated[float, Meta(gt=1e-15, le=1e21)]
NotNegative = Annotated[float, Meta(ge=0, le=1e21)]
Share = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=1, le=10**18)]
Natural = Annotated[int, Meta(ge=0, le=10**18)]


def one_of(*names: str) -> Meta:
    return Meta(pattern=f"^({'|'.join(names)})$")


def checked(kind: type[T], data: Any, where: str = "", advice: str = "", strict: bool = False) -> T:
    """Unless `strict`, numbers may be in quotes. Fields that `kind` lacks are left out."""
    try:
        return msgspec.convert(data, kind, strict=strict)
    except msgspec.ValidationError as error:
        cause, _, path = str(error).replace("`", "").partition(" - at $")
        field = f"{where}{path}".replace(" .", " ").strip(".: ") or "the file"
        raise AutoparError(f"{field}: {cause[0].lower()}{cause[1:]}. {advice}".rstrip()) from None


def refuse_unknown(given: Any, known: Any, where: str) -> None:
    """`known` is `given` as it was read, in plain data. A misspelt field would be lost."""
    if isinstance(given, list | tuple) and isinstance(known, list | tuple):
        for at, pair in enumerate(zip(given, known)):
            refuse_unknown(*pair, f"{where}[{at}]")
    for key in given if isinstance(given, dict) and isinstance(known, dict) else ():
        if key not in known:
            raise AutoparError(
                f"{where or 'it'} has no field {key!r}.{did_you_mean(key, known)} "
                f"Its fields are {', '.join(known)}."
            )
        refuse_unknown(given[key], known[key], f"{where}.{key}".lstrip("."))
