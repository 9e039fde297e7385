"""Reads Paddle's cluster JSON: machines, their devices, and directed links."""

import json
import json.scanner
import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from autopar.costmodel.hardware.cluster import DEFAULT_PORT
from autopar.costmodel.hardware.links import Topology
from autopar.errors import AutoparError
from autopar.typed_text import RepeatedKey, plain, strict_json, unique

MISSING_LINK_BYTES_PER_S = 24e9  # Paddle's own default.
_START = re.compile(r"^[ \t]*\{", re.MULTILINE)
_ACCELERATORS = ("GPU", "XPU", "DCU", "NPU")
# Each figure's unit. One that is above the limit was written in a smaller unit.
_UNITS = {
    "memory": (4e3, "GiB"),
    "bandwidth": (1e5, "GB/s"),
    "latency": (1e12, "microseconds"),
    "sp_gflops": (1e9, "GFLOP/s"),
    "hp_gflops": (1e9, "GFLOP/s"),
}


class Gpu(NamedTuple):
    global_id: int
    model: str
    memory_bytes: int
    # 0 where the file does not say.
    fp32_flops: float
    half_flops: float


class Link(NamedTuple):
    kind: str
    bytes_per_s: float
    latency_s: float


class Machine(NamedTuple):
    hostname: str
    addr: str
    port: int
    gpus: tuple[Gpu, ...]
    nics: int


@dataclass(frozen=True)
class PaddleCluster:
    machines: tuple[Machine, ...]
    links: dict[tuple[int, int], Link]
    machine_of: dict[int, int]

    def topology(self) -> Topology:
        """For each pair of local GPUs, the slowest link of any machine, in either direction."""
        size = max(len(machine.gpus) for machine in self.machines)
        missing = Link("missing", MISSING_LINK_BYTES_PER_S, 0.0)

        def slowest(a: int, b: int) -> Link:
            ids = [
                (machine.gpus[a].global_id, machine.gpus[b].global_id)
                for machine in self.machines
                if max(a, b) < len(machine.gpus)
            ]
            found = [self.links.get(pair, missing) for x, y in ids for pair in ((x, y), (y, x))]
            link = min(found, key=lambda link: link.bytes_per_s)
            return link._replace(kind="X") if a == b else link

        rows = [[slowest(a, b) for b in range(size)] for a in range(size)]
        return Topology(
            tuple(tuple(link.kind for link in row) for row in rows),
            tuple(tuple(link.bytes_per_s for link in row) for row in rows),
        )

    def links_on_level(self, across: bool) -> list[Link]:
        machine = self.machine_of
        return [v for (a, b), v in self.links.items() if (machine[a] != machine[b]) == across]


class _Object(dict[str, Any]):
    """A JSON object that knows its place in the file, for error messages."""

    path = text = ""
    span = (0, 0)

    def error(self, key: str, problem: str) -> AutoparError:
        at = max(self.text.find(f'"{key}"', *self.span), self.span[0])
        return AutoparError(f"{self.path}:{self.text.count(chr(10), 0, at) + 1}: {key} {problem}")

    def number(self, key: str, default: float | None = None, lowest: float = 1e-6) -> float:
        value = self.get(key)
        if value in (None, "") and default is not None:
            return default
        try:
            number = math.nan if value is None or isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        limit, unit = _UNITS.get(key, (1e12, ""))
        if not lowest <= number < limit:
            wanted = "above 0" if lowest else "of 0 or more"
            wanted += f", in {unit} but with no unit written" if unit else ""
            found = f"is {value!r:.40}" if key in self else "is missing"
            raise self.error(key, f"{found}. Give a number {wanted}.")
        return number

    def children(self, key: str) -> list["_Object"]:
        value = self.get(key, [])
        if not isinstance(value, list) or not all(isinstance(item, _Object) for item in value):
            raise self.error(key, "must be a list of objects.")
        return value


def looks_like_json(text: str) -> bool:
    return bool(_START.search(text)) and ('"machines"' in plain(text) or text.lstrip()[0] == "{")


def _load(text: str, path: str) -> _Object:
    start = next(_START.finditer(text)).end() - 1
    text = text[:start] + strict_json(text[start:] if '"machines"' in text else plain(text[start:]))
    decoder: Any = json.JSONDecoder(object_pairs_hook=unique)
    parse_object = decoder.parse_object

    def located(place: tuple[str, int], *args: Any) -> tuple[_Object, int]:
        try:
            pairs, end = parse_object(place, *args)
        except RepeatedKey as error:
            raise AutoparError(f"{path}:{text.count(chr(10), 0, place[1]) + 1}: {error}") from None
        found = _Object(pairs)
        found.path, found.text, found.span = path, text, (place[1], end)
        return found, end

    decoder.parse_object = located
    decoder.scan_once = vars(json.scanner)["py_make_scanner"](decoder)  # The C one has no hook.
    try:
        document: _Object = decoder.raw_decode(text, start)[0]
    except json.JSONDecodeError as error:
        raise AutoparError(
            f"{path}:{error.lineno}: not valid JSON ({error.msg}). Correct it, or save it whole."
        ) from None
    except (RecursionError, ValueError):
        raise AutoparError(f"{path}:1: this is not Paddle's cluster JSON.") from None
    return document


def parse_cluster(text: str, path: str) -> PaddleCluster:
    document = _load(text, path)
    entries = document.children("machines")
    machines, machine_of = [], {}
    for index, entry in enumerate(entries):
        gpus, nics = [], 0
        for device in sorted(entry.children("devices"), key=lambda d: d.number("local_id", 0, 0)):
            global_id = int(device.number("global_id", lowest=0))
            if global_id in machine_of:
                raise device.error("global_id", f"{global_id} is used twice. Give each its own.")
            machine_of[global_id] = index
            kind = str(device.get("type", "")).strip().upper()
            nics += kind == "NIC"
            if kind in _ACCELERATORS:
                model = str(device.get("model") or kind).strip()
                memory_bytes = int(device.number("memory") * 2**30)
                rates = (device.number(key, 0) * 1e9 for key in ("sp_gflops", "hp_gflops"))
                gpus.append(Gpu(global_id, model, memory_bytes, *rates))
        hostname = str(entry.get("hostname") or f"node{index}")
        addr, port = str(entry.get("addr") or hostname), int(entry.number("port", DEFAULT_PORT, 1))
        if gpus:
            machines.append(Machine(hostname, addr, port, tuple(gpus), nics))
    if not machines:
        raise document.error(
            "machines", "lists no GPU. Is this Paddle's cluster JSON? A profile needs no import."
        )
    links = {}
    for link in (link for entry in entries for link in entry.children("links")):
        ends = []
        for key in ("source_global_id", "target_global_id"):
            ends.append(int(link.number(key, lowest=0)))
            if ends[-1] not in machine_of:
                raise link.error(key, f"{ends[-1]} is no device's id. Add it, or drop the link.")
        rate, latency_us = link.number("bandwidth") * 1e9, link.number("latency", 0, 0)
        links[ends[0], ends[1]] = Link(str(link.get("type", "")), rate, latency_us * 1e-6)
    return PaddleCluster(tuple(machines), links, machine_of)
