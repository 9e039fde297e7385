"""Reads the matrix that `nvidia-smi topo -m` prints."""

import re
from dataclasses import dataclass

from autopar.costmodel.hardware.links import Topology
from autopar.errors import AutoparError

_HEADER = re.compile(r"\bGPU0\s+(?:GPU1\b|NIC\d|mlx\d|CPU Affinity)")
_NVLINK = re.compile(r"NV[1-9]\d?")
# Typical bus bandwidths over PCIe 4, in bytes per second: the matrix gives only the path.
_PCIE = {"PIX": 20e9, "PXB": 20e9, "PHB": 16e9, "NODE": 14e9, "SYS": 8e9, "SOC": 8e9}


@dataclass(frozen=True)
class Matrix:
    kinds: tuple[tuple[str, ...], ...]
    nics: int

    @property
    def gpus(self) -> int:
        return len(self.kinds)

    @property
    def link_kinds(self) -> set[str]:
        return {kind for row in self.kinds for kind in row} - {"X"}

    def topology(self, nvlink_bytes_per_s: float) -> Topology:
        def rate(kind: str) -> float:
            if _NVLINK.fullmatch(kind):
                return int(kind[2:]) * nvlink_bytes_per_s
            return _PCIE.get(kind, nvlink_bytes_per_s)  # The diagonal is never read.

        return Topology(self.kinds, tuple(tuple(map(rate, row)) for row in self.kinds))


def looks_like_matrix(text: str) -> bool:
    return bool(_HEADER.search(text))


def parse_matrices(text: str, path: str) -> list[Matrix]:
    """A job script may print one for each node. Tables with no affinity are `topo -p2p`'s."""
    lines = text.split("\n")
    headers = [at for at, line in enumerate(lines) if _HEADER.search(line)]
    starts = headers[:1] + [at for at in headers[1:] if "Affinity" in lines[at]]
    return [
        parse_matrix("\n".join(lines[start:end]), path, start + 1)
        for start, end in zip(starts, [*starts[1:], len(lines)])
    ]


def parse_matrix(text: str, path: str, first_line: int = 1) -> Matrix:
    lines = text.rstrip().split("\n")
    at, header = next((i, found) for i, line in enumerate(lines) if (found := _HEADER.search(line)))
    names = re.split(r"CPU Affinity|NUMA Affinity", lines[at][header.start() :])[0].split()
    gpus = [name for name in names if re.fullmatch(r"GPU\d+", name)]
    rows: list[tuple[str, ...]] = []
    number = first_line + at
    for number, line in enumerate(lines[at + 1 :], first_line + at + 1):
        cells = line.split()
        if not cells:
            continue
        name, index = gpus[len(rows)], len(rows)
        if name not in cells[:3]:  # A launcher's prefix may come first.
            break
        row = tuple(cells[cells.index(name) + 1 :][: len(gpus)])
        if len(row) < len(gpus):
            raise AutoparError(
                f"{path}:{number}: {name}'s row is cut short. Save the whole matrix."
            )
        for other, kind in enumerate(row):
            if not (kind == "X" if other == index else kind in _PCIE or _NVLINK.fullmatch(kind)):
                raise AutoparError(
                    f"{path}:{number}: {kind!r} is not a link from {name} to {gpus[other]}. "
                    f"Expected X on the diagonal, and elsewhere NV# or {', '.join(_PCIE)}."
                )
            if other < index and kind != rows[other][index]:
                raise AutoparError(
                    f"{path}:{number}: {name} to {gpus[other]} is {kind}, but the way back is "
                    f"{rows[other][index]}. Save the matrix again, unedited."
                )
        rows.append(row)
        if len(rows) == len(gpus):
            return Matrix(tuple(rows), len(names) - len(gpus))
    raise AutoparError(
        f"{path}:{number}: the matrix is cut: it has no row for {gpus[len(rows)]}. "
        "Save all that `nvidia-smi topo -m` prints."
    )
