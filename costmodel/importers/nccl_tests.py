"""Reads the output of nccl-tests and rccl-tests, in the old and the new column layouts."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from autopar.costmodel.hardware.links import OPS, bus_factor
from autopar.errors import AutoparError

# mpirun's tags may fall in mid-row. Other prefixes need no care: no pattern is anchored.
_TAG = re.compile(r"\[\d+,\d+\]<std(?:out|err)>:")
_LOG_LINE = re.compile(r"(?:[A-Za-z][\w.-]{0,99})?:\d+:\d+ \[\d+\] .*|NCCL (?:INFO|WARN).*")
_START = re.compile(r"\bnThread\s+\d+")
_NAME = re.compile(r"Collective test starting:\s*(\w+?)(?:_perf\w*)?\s*$")
_LIMIT = re.compile(r"maxBytes\s+(?:to\s+)?(\d{1,20})")
_RANK = re.compile(
    r"\bRank\s+(\d{1,9})\s+(?:Group\s+(\d{1,9})\s+)?Pid\s+\d+\s+on\s+(\S+)\s+device\s+\d+\s+\[.*?\]\s*(.*)"
)
_HEADER = re.compile(r"\bsize\s+count\s+type\b.*\bbusbw\b")
_ROW = re.compile(
    r"(?<![\w.])(\d{1,20})\s+\d+\s+(?:u?int\d*|char|half|b?float\d*|double|fp?8\w*)\b(.*)"
)
_FAILURE = re.compile(r"Test (?:\w+ )?failure|Out of bounds values\s*:\s*(?:[1-9]|\d+ FAILED)")
_FOOTER = re.compile(r"Out of bounds values|Avg bus bandwidth")


class Row(NamedTuple):
    line: int
    bytes: int
    seconds: float
    bus_ratio: float  # 0 where the printed digits are too few to tell.
    redop: str
    root: int
    checked: tuple[bool, bool]  # Whether the results were checked, out of place and in place.


class LoggedRank(NamedTuple):
    group: int
    hostname: str
    gpu: str


@dataclass
class LogTable:
    """One run of one collective. Times are the out-of-place ones."""

    line: int
    op: str = ""
    members: dict[int, LoggedRank] = field(default_factory=dict)
    columns: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    max_bytes: int = 0
    finished: bool = False

    @property
    def group(self) -> list[LoggedRank]:
        """The first communicator's members; NCCL_TESTS_SPLIT runs several at once."""
        return [m for m in self.members.values() if m.group == self.members[0].group]

    @property
    def ranks(self) -> int:
        return len(self.group)

    @property
    def nodes(self) -> int:
        return len({member.hostname for member in self.group})

    @property
    def sharing(self) -> int:
        here = {m.group for m in self.members.values() if m.hostname == self.members[0].hostname}
        return len(here) if self.nodes > 1 else 1


def looks_like_log(text: str) -> bool:
    return any(sign.search(text) for sign in (_START, _HEADER, _NAME, _FAILURE, _RANK))


def op_named(text: str) -> str:
    """The collective that a name such as `all_gather_perf` holds, if it holds exactly one."""
    letters = re.sub(r"[^a-z]", "", text.lower().replace("all2all", "alltoall"))
    found = set(
        re.findall("allreduce|reducescatter|reduce|broadcast|allgather|alltoall|sendrecv", letters)
    )
    return found.pop().replace("reducescatter", "reduce_scatter") if len(found) == 1 else ""


def parse_log(text: str, path: str, op: str | None = None) -> list[LogTable]:
    """`op` names the collective of any table that neither the log nor its file name settles."""
    tables: list[LogTable] = []
    pending, number = "", 0
    for number, raw in enumerate(text.rstrip().split("\n"), 1):
        line = _TAG.sub(" ", raw[:2000])
        if _FAILURE.search(line):
            raise AutoparError(
                f"{path}:{number}: this run failed ({line.strip()[:100]}). Fix it and rerun."
            )
        interrupted = "NCCL INFO" in line or "NCCL WARN" in line
        line = pending + " " + (_LOG_LINE.sub("", line) if interrupted else line)
        # NCCL's own log lines can land in mid-row; the row then goes on after them.
        pending = line if interrupted and tables and _is_part_row(line, tables[-1]) else ""
        if not pending:
            _read_line(line, number, tables, path)
    if not tables:
        raise AutoparError(f"{path}:{number}: no table of times. Save nccl-tests' whole output.")
    for table, end in zip(tables, [table.line for table in tables[1:]] + [number]):
        _check(table, path, end)
        table.op = table.op or _infer_op(table, path, op)
    return tables


def _is_part_row(line: str, table: LogTable) -> bool:
    row = _ROW.search(line)
    numbers = [cell for cell in row[2].split() if not cell.isalpha()] if row else []
    return bool(row) and len(numbers) < 8 + ("root" in table.columns)


def _read_line(line: str, number: int, tables: list[LogTable], path: str) -> None:
    name, start, rank = _NAME.search(line), _START.search(line), _RANK.search(line)
    begun = bool(tables) and bool(tables[-1].members or tables[-1].columns)
    if name or ((start or rank) and not tables) or (start and begun) or (rank and tables[-1].rows):
        tables.append(LogTable(number))
    if not tables:
        if _HEADER.search(line):
            raise _no_ranks(path, number)
        return
    table = tables[-1]
    if name:
        exact = name[1].replace("_", "")
        table.op = next((op for op in OPS if op.replace("_", "") == exact), name[1])
    elif rank:
        table.members[int(rank[1])] = LoggedRank(int(rank[2] or 0), rank[3], rank[4].strip())
    elif limit := _LIMIT.search(line):
        table.max_bytes = int(limit[1])
    elif _HEADER.search(line):
        table.columns = line.split()
    elif _FOOTER.search(line):
        table.finished = True
    elif table.columns and not table.finished and (row := _ROW.search(line)):
        table.rows.append(_row(int(row[1]), row[2].split(), table, path, number))


def _row(nbytes: int, cells: list[str], table: LogTable, path: str, number: int) -> Row:
    where = f"{path}:{number}"
    try:
        redop = cells.pop(0) if cells[0].isalpha() and "redop" in table.columns else ""
        root = int(cells.pop(0)) if "root" in table.columns else -1
        time_us, algbw, busbw = (float(cell) for cell in cells[:3])
        checks = (cells[3], cells[7] if table.columns.count("busbw") > 1 else cells[3])
    except (IndexError, ValueError):
        raise AutoparError(
            f"{where}: this row is cut short or garbled. Save the whole log again, unedited."
        ) from None
    if "#wrong" in table.columns and any(c.isdecimal() and c.strip("0") for c in checks):
        raise AutoparError(f"{where}: this run gave wrong results. Fix that and run it again.")
    if nbytes:
        expected = nbytes / time_us / 1e3 if 1e-3 < time_us < 1e12 else -1
        if expected < 0 or (expected > 0.03 and not (algbw and busbw) and table.ranks != 1):
            raise AutoparError(
                f"{where}: a time or a bandwidth is zero or not a number, so this run measured "
                "nothing. Run it again."
            )
        if not abs(expected - algbw) <= 0.011 + 0.1 * expected:
            raise AutoparError(
                f"{where}: {nbytes} bytes in {time_us} us is {expected:.2f} GB/s, but the row says "
                f"{algbw}. Save the log again, unedited."
            )
    ratio = busbw / algbw if algbw >= 0.2 else 0.0
    return Row(
        number, nbytes, time_us * 1e-6, ratio, redop, root, (checks[0] != "N/A", checks[1] != "N/A")
    )


def _no_ranks(path: str, line: int) -> AutoparError:
    return AutoparError(
        f"{path}:{line}: this table's '# Rank' lines are missing or incomplete, so its ranks and "
        "nodes are unknown. Save nccl-tests' whole output."
    )


def _check(table: LogTable, path: str, end: int) -> None:
    # Without the closing lines, a table is whole only if it reached the size that was asked for.
    reached = table.rows and table.max_bytes and table.rows[-1].bytes > 0.99 * table.max_bytes
    if not (table.finished or reached) or not table.rows:
        line = table.rows[-1].line if table.rows else end
        raise AutoparError(
            f"{path}:{line}: the log is cut here, before its table ends. "
            "Save the whole output, down to 'Avg bus bandwidth'."
        )
    if not table.members or sorted(table.members) != list(range(len(table.members))):
        raise _no_ranks(path, table.line)
    if table.ranks < 2:
        raise AutoparError(
            f"{path}:{table.line}: this run had one rank, so its bus bandwidth is zero. "
            "Run it on 2 GPUs or more (-g, or mpirun)."
        )
    if not any(row.bytes for row in table.rows):
        raise AutoparError(f"{path}:{table.rows[-1].line}: every row has 0 bytes. Raise -e.")


def _infer_op(table: LogTable, path: str, given: str | None) -> str:
    """From the columns and the ratio of bus to algorithm bandwidth, then the file's name."""
    row = max(table.rows, key=lambda row: row.bytes)
    reduces = row.redop not in ("", "none")
    if row.root >= 0:
        candidates = ["reduce" if reduces else "broadcast"]
    elif reduces:
        candidates = ["allreduce", "reduce_scatter", "sendrecv"]
    elif "root" in table.columns:
        candidates = ["allgather", "alltoall", "sendrecv"]
    else:  # In the old layout only alltoall has a redop column that it leaves blank.
        candidates = ["alltoall" if "redop" in table.columns else "allgather", "sendrecv"]
    if row.bus_ratio:
        digits = 0.011 / (row.bytes / row.seconds / 1e9)
        gaps = {op: abs(bus_factor(op, table.ranks) - row.bus_ratio) for op in candidates}
        candidates = [op for op in candidates if gaps[op] <= 0.001 + 2 * digits]
    if not candidates:
        raise AutoparError(
            f"{path}:{row.line}: a bus bandwidth of {row.bus_ratio:.3f} times the algorithm's fits "
            f"none of {', '.join(OPS)} on {table.ranks} ranks. Are '# Rank' lines missing, "
            "or is it another test?"
        )
    if len(candidates) > 1 and row.checked[0]:  # These two cannot be checked in place.
        kept = [op for op in candidates if (op in ("alltoall", "sendrecv")) != row.checked[1]]
        candidates = kept or candidates
    if len(candidates) == 1:
        return candidates[0]
    for op in (given, op_named(Path(path).name)):
        if op in candidates:
            return str(op)
    raise AutoparError(
        f"{path}:{table.line}: the log does not name its collective, and its columns fit "
        f"{' and '.join(candidates)}. Say which, as in --op {candidates[0]}."
    )
