"""Reads Paddle's cluster JSON: machines, their devices, and directed links."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from autopar.costmodel.hardware.cluster import DEFAULT_PORT
from autopar.costmodel.hardware.links import Topology
from autopar.errors import AutoparError
from autopar.files import parse
from autopar.records import Count, Natural, checked

MISSING_LINK_BYTES_PER_S = 24e9  # Paddle's own default.
_START = re.compile(r"^[ \t]*\{", re.MULTILINE)
_ACCELERATORS = ("GPU", "XPU", "DCU", "NPU")
_UNITS = "Paddle counts in GiB, GB/s, microseconds and GFLOP/s, with no unit written."


class Gpu(NamedTuple):
    global_id: int
    model: str
    memory_bytes: int
    # 0 where the file does not say.
    fp32_flops: float
    half_flops: float


class Wire(NamedTuple):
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
    links: dict[tuple[int, int], Wire]
    machine_of: dict[int, int]

    def topology(self) -> Topology:
        """For each pair of local GPUs, the slowest link of any machine, in either direction."""
        size = max(len(machine.gpus) for machine in self.machines)
        missing = Wire("missing", MISSING_LINK_BYTES_PER_S, 0.0)

        def slowest(a: int, b: int) -> Wire:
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

    def links_on_level(self, across: bool) -> list[Wire]:
        machine = self.machine_of
        return [v for (a, b), v in self.links.items() if (machine[a] != machine[b]) == across]


# A figure above its limit was written in a smaller unit.
@dataclass
class _DeviceEntry:
    global_id: Natural
    local_id: Natural = 0
    type: str = ""
    model: str = ""
    memory: Annotated[float, Meta(ge=0, lt=4e3)] = 0
    sp_gflops: Annotated[float, Meta(ge=0, lt=1e9)] = 0
    hp_gflops: Annotated[float, Meta(ge=0, lt=1e9)] = 0


@dataclass
class _LinkEntry:
    source_global_id: Natural
    target_global_id: Natural
    bandwidth: Annotated[float, Meta(gt=1e-6, lt=1e5)]
    latency: Annotated[float, Meta(ge=0, lt=1e12)] = 0
    type: str = ""


@dataclass
class _MachineEntry:
    hostname: str = ""
    addr: str = ""
    port: Count = DEFAULT_PORT
    devices: tuple[_DeviceEntry, ...] = ()
    links: tuple[_LinkEntry, ...] = ()


def looks_like_json(text: str) -> bool:
    return bool(_START.search(text)) and ("machines" in text or text.lstrip()[0] == "{")


def _filled(data: Any) -> Any:
    """Paddle's writers leave null or "" for what they do not know."""
    if isinstance(data, dict):
        return {key: _filled(value) for key, value in data.items() if value not in (None, "")}
    return list(map(_filled, data)) if isinstance(data, list) else data


def parse_cluster(text: str, path: str) -> PaddleCluster:
    start = next(_START.finditer(text)).start()  # As in a log, notes may stand above it.
    text = "\n" * text.count("\n", 0, start) + text[start:]
    document = _filled(parse(text, "JSON", path, "Correct it, or save it whole."))
    listed = document.get("machines", []) if isinstance(document, dict) else []
    entries = checked(list[_MachineEntry], listed, f"{path}: machines", _UNITS)
    machines, machine_of, links = [], {}, {}
    for index, entry in enumerate(entries):
        gpus, nics = [], 0
        for device in sorted(entry.devices, key=lambda device: device.local_id):
            where, kind = f"{path}: global_id {device.global_id}", device.type.strip().upper()
            if device.global_id in machine_of:
                raise AutoparError(f"{where} is used twice. Give each device its own.")
            machine_of[device.global_id] = index
            nics += kind == "NIC"
            if kind in _ACCELERATORS:
                if not device.memory:
                    raise AutoparError(f"{where} has no memory. Give it in GiB.")
                figures = int(device.memory * 2**30), device.sp_gflops * 1e9, device.hp_gflops * 1e9
                gpus.append(Gpu(device.global_id, device.model.strip() or kind, *figures))
        hostname = entry.hostname or f"node{index}"
        if gpus:
            machines.append(
                Machine(hostname, entry.addr or hostname, entry.port, tuple(gpus), nics)
            )
    if not machines:
        raise AutoparError(
            f"{path}: machines lists no GPU. Is this Paddle's cluster JSON? "
            "A profile needs no import."
        )
    for link in (link for entry in entries for link in entry.links):
        ends = link.source_global_id, link.target_global_id
        if stray := set(ends) - machine_of.keys():
            raise AutoparError(
                f"{path}: a link names {min(stray)}, which is no device's id. Drop it."
            )
        links[ends] = Wire(link.type, link.bandwidth * 1e9, link.latency * 1e-6)
    return PaddleCluster(tuple(machines), links, machine_of)
