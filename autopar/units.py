"""Sizes and times as people write and read them."""

import re
from decimal import Decimal

from autopar.errors import AutoparError

_SIZE = re.compile(
    r"\s*(\d+(?:\.\d*)?(?:e\+?\d{1,2})?|\.\d+)\s*(?:([kmgt])(i?)(b?)|b?)\s*", re.IGNORECASE
)
_COUNT = re.compile(
    r"\s*((?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d*)?(?:e\+?\d{1,2})?|\.\d+)\s*([kmbt]?)\s*", re.IGNORECASE
)
_SCALES, _LARGEST_COUNT = {"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}, 1e18


def parse_bytes(size: int | float | str) -> int:
    """`40GiB` and `40G` count in powers of 1024, `40GB` in powers of 1000."""
    match = _SIZE.fullmatch(str(size))
    if match:
        number, prefix, binary, letter = match.groups()
        base = 1000 if letter and not binary else 1024
        count = int(float(number) * base ** (" kmgt".index((prefix or " ").lower())))
    if not match or count < 1:
        raise AutoparError(f"cannot read {size!r} as a size. Write it as in 40GiB or 500MB.")
    return count


def format_bytes(size: float) -> str:
    for unit, scale in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >= 1 << scale:
            return f"{size / (1 << scale):.1f} {unit}"
    return f"{size:.0f} B"


def format_seconds(seconds: float) -> str:
    seconds = round(seconds, 12)  # A difference of equal times is not quite zero.
    if 0 < seconds < 1e-5:
        return f"{seconds * 1e6:.3g} us"
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def parse_count(text: int | float | str, what: str) -> int:
    """`300B`, `1.5T`, `2e9` or `10,000`, in powers of 1000."""
    match = _COUNT.fullmatch(str(text))
    number = float(match[1].replace(",", "")) * _SCALES.get(match[2].lower(), 1) if match else 0
    if not 1 <= number <= _LARGEST_COUNT:
        raise AutoparError(
            f"cannot read {text!r} as a number of {what}. Write one from 1 to 1e18, as in 5000, "
            "20M, 300B or 1.5T."
        )
    return round(number)


def format_count(count: float) -> str:
    unit = next((unit for unit in "tbmk" if count >= 0.9995 * _SCALES[unit]), "")
    return f"{count / _SCALES.get(unit, 1):.4g}{unit.upper()}"


def format_amount(amount: float) -> str:
    """Whole from 100 on, and with three digits below."""
    return f"{amount:,.0f}" if amount >= 100 else f"{Decimal(f'{amount:.3g}'):f}"


def format_days(days: float) -> str:
    """In the largest unit of which it is at least one."""
    amounts = {"day": days, "hour": days * 24, "minute": days * 1440, "second": days * 86400}
    unit = next((unit for unit, amount in amounts.items() if amount >= 0.9995), "second")
    text = format_amount(amounts[unit])
    return f"{text} {unit}{'s' * (text != '1')}"
