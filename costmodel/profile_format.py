"""Reads the profile file: versioned JSON that calibration writes, and that people can write too."""

import math
from dataclasses import asdict, astuple, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from autopar.costmodel.hardware.cluster import (
    DEFAULT_PORT,
    FORMAT,
    MAX_DEVICES,
    MIN_HOST_BYTES,
    Cluster,
    Host,
    uniform_hosts,
)
from autopar.costmodel.hardware.device import MATMUL_DTYPES, SHAPES, Device, slowest_and_smallest
from autopar.costmodel.hardware.links import HostMemory
from autopar.costmodel.presets import gpu_for_model, preset
from autopar.errors import AutoparError
from autopar.files import parse, read_text
from autopar.records import Count, Natural, Positive, checked, refuse_unknown

_NUMBERS = "Numbers are in bytes or seconds, with no unit or separator, as in 24e9."
_SECTIONS = ("device", "node_link", "network", "host_memory")
_OPTIONAL = ("communicator_bytes", "attention_kernel", "flash_slowdown", "efficient_slowdown")
_RATE = (1e4, math.inf, "bytes a second, as in 50e9 for 400 Gb/s")
_DELAY = (0, 0.5, "seconds, as in 5e-6 for 5 us")
# A data sheet's figure, copied without its prefix, falls outside these ranges.
_PLAUSIBLE = (
    dict.fromkeys(("bytes_per_s", "memory_bytes_per_s"), _RATE)
    | dict.fromkeys(("latency_s", "overhead_s", "local_hop_s"), _DELAY)
    | dict.fromkeys(("launch_s", "kernel_overhead_s"), _DELAY)
    | dict.fromkeys(MATMUL_DTYPES, (1e5, math.inf, "FLOP/s, as in 989e12"))
)


@dataclass
class _ListedHost:
    hostname: str = ""
    addr: str = ""
    port: Count = DEFAULT_PORT
    ranks: tuple[Natural, ...] = ()
    devices: Natural = 0
    gpu: str = ""


@dataclass
class _Outline:
    """The fields that a person may write more briefly than a Cluster holds them."""

    base: str = ""
    devices: Count | None = None
    nodes: Count | None = None
    devices_per_node: Count | None = None
    hosts: tuple[_ListedHost, ...] = ()
    device: dict[str, Any] = field(default_factory=dict)
    node_link: dict[str, Any] = field(default_factory=dict)
    network: dict[str, Any] = field(default_factory=dict)
    host_memory: dict[str, Any] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


def read_profile(path: str | Path) -> Cluster:
    advice = f"A profile is one JSON object: `autopar cluster import` reads logs. {_NUMBERS}"
    return decode(parse(read_text(path), "JSON", path, advice), str(path))


def decode(document: Any, source: str = "the profile") -> Cluster:
    try:
        cluster = _decode(document)
        _check(cluster)
    except AutoparError as error:
        raise AutoparError(f"{source}: {error}") from None
    return cluster


def _decode(document: Any) -> Cluster:
    if not isinstance(document, dict) or "format" not in document:
        raise AutoparError(
            'this is not a cluster profile: it has no "format": 1. For other tools\' files, '
            "use `autopar cluster import`."
        )
    if document["format"] not in (FORMAT, str(FORMAT)):
        raise AutoparError(
            f"its format is {document['format']!r}, and this autopar reads format {FORMAT}. "
            "Upgrade autopar, or calibrate again."
        )
    outline = checked(_Outline, document)
    known = dict.fromkeys(["format", *(f.name for f in fields(Cluster))]) | asdict(outline)
    refuse_unknown(document, known, "")
    hosts, gpus = _hosts(outline)
    per_node = max(len(host.ranks) for host in hosts)
    if any(gpus) and not all(gpus):
        raise AutoparError('some hosts name no "gpu". Name each one\'s, or give a "base".')
    is_measured = document.get("kernels") or document.get("collectives")
    whole = {"overlap": 0.0, "basis": "mixed" if is_measured else "preset"} | document
    if bases := [preset(gpu, per_node, per_node) for gpu in dict.fromkeys(gpus) if gpu]:
        whole |= {"overlap": document.get("overlap", bases[0].overlap)} | _over(bases, outline)
    elif not outline.device:
        raise AutoparError('it describes no device. Add a preset, as in "base": "h100".')
    elif outline.device.get("type") == "cuda":  # What it leaves unsaid is as in its preset.
        usual = preset(gpu_for_model(str(outline.device.get("model"))) or "a100-80g", 1)
        whole["device"] = {key: getattr(usual.device, key) for key in _OPTIONAL} | outline.device
        # The link goes with the GPU, but only its owner knows how much memory a host has.
        whole["host_memory"] = {"bytes_per_s": usual.host_memory.bytes_per_s} | outline.host_memory
    else:  # A copy reads and writes the one memory.
        rate = checked(Device, outline.device, "device", _NUMBERS).memory_bytes_per_s / 2
        whole["host_memory"] = {"bytes_per_s": rate} | outline.host_memory
    cluster = checked(Cluster, {"name": ""} | whole | {"hosts": hosts}, advice=_NUMBERS)
    refuse_unknown(whole | {"hosts": ()}, known | cluster.to_dict(), "")
    return replace(cluster, name=cluster.name or f"{cluster.devices} x {cluster.device.model}")


def _over(bases: list[Cluster], given: _Outline) -> dict[str, Any]:
    """A new peak rate or memory bandwidth scales the presets' kernels with it."""
    peaks = checked(dict[str, Positive], given.device.get("peak_flops", {}), "device.peak_flops")
    refuse_unknown(peaks, MATMUL_DTYPES, "device.peak_flops")
    sections = {"device.peak_flops": peaks} | {s: getattr(given, s) for s in _SECTIONS}
    for section, figures in sections.items():  # Only people write a base; a fit may reach any.
        for key in filter(_PLAUSIBLE.__contains__, figures):
            lowest, limit, unit = _PLAUSIBLE[key]
            number = checked(float, figures[key], f"{section}.{key}", _NUMBERS)
            if not lowest <= number < limit:
                raise AutoparError(
                    f"{section}.{key} is {number:g}, which no hardware has. Give it in {unit}."
                )
    device, mixed = slowest_and_smallest([base.device for base in bases])
    device = device.with_peak_flops(peaks)
    if "memory_bytes_per_s" in given.device:
        device = device.with_memory_rate(float(given.device["memory_bytes_per_s"]))
    link = min((base.node_link for base in bases), key=lambda link: link.bytes_per_s)
    if {"bytes_per_s", "latency_s", "overhead_s"} & given.node_link.keys():
        link = replace(link, curves=(), reduces_in_switch=False)
    network = min((base.network for base in bases), key=lambda net: net.bytes_per_s)
    host = HostMemory(*map(min, zip(*(astuple(base.host_memory) for base in bases))))
    return {
        "host_memory": asdict(host) | given.host_memory,
        "device": asdict(device) | given.device | {"peak_flops": device.peak_flops},
        "node_link": asdict(link) | given.node_link,
        "network": asdict(network) | given.network,
        "warnings": given.warnings + mixed,
    }


def _hosts(given: _Outline) -> tuple[tuple[Host, ...], list[str]]:
    """The nodes, and the preset that each one names."""
    devices, nodes = given.devices or 0, given.nodes or 0
    if given.hosts:
        hosts, gpus = _listed(given.hosts), [host.gpu or given.base for host in given.hosts]
    elif devices or nodes:
        per_node = given.devices_per_node or (-(-devices // nodes) if devices and nodes else 0)
        per_node = per_node or (preset(given.base, 8).devices_per_node if given.base else 8)
        hosts, gpus = uniform_hosts(devices or nodes * per_node, per_node), [given.base]
    else:
        raise AutoparError('it has no devices. Add "devices": 16, or a list of "hosts".')
    ranks = sorted(rank for host in hosts for rank in host.ranks)
    if ranks != list(range(len(ranks))):
        raise AutoparError(f"the hosts' ranks must be 0 to {len(ranks) - 1}, each once.")
    if devices not in (0, len(ranks)) or nodes not in (0, len(hosts)):
        raise AutoparError(
            f'"devices" or "nodes" disagrees with the hosts, which hold {len(ranks)} devices on '
            f"{len(hosts)} nodes. Correct it, or leave it out."
        )
    return hosts, gpus


def _listed(entries: tuple[_ListedHost, ...]) -> tuple[Host, ...]:
    hosts, first = [], 0
    for index, entry in enumerate(entries):
        ranks = entry.ranks or range(first, first + entry.devices)
        first += len(ranks)
        if not ranks or first > MAX_DEVICES:
            raise AutoparError(
                f'hosts[{index}]: a host needs "devices" or "ranks"; a cluster holds {MAX_DEVICES}.'
            )
        hostname = entry.hostname or f"node{index}"
        hosts.append(Host(hostname, entry.addr or hostname, entry.port, tuple(ranks)))
    return tuple(hosts)


def _check(cluster: Cluster) -> None:
    device = cluster.device
    for key in ("peak_flops", "matmul", "attention"):
        refuse_unknown(getattr(device, key), MATMUL_DTYPES, f"device.{key}")
        if "fp32" not in getattr(device, key):
            raise AutoparError(f"device.{key} needs an entry for fp32.")
    if device.reserve_bytes >= device.memory_bytes:
        raise AutoparError(
            "device.memory_bytes is no more than the reserve. Give it in bytes, as in 80e9."
        )
    if 0 < cluster.host_memory.capacity_bytes < MIN_HOST_BYTES:
        raise AutoparError("host_memory.capacity_bytes is too small. Give bytes, as in 128e9.")
    for index, kernel in enumerate(cluster.kernels):
        if len(kernel.shape) != len(SHAPES[kernel.kind]) or not all(kernel.shape[:6]):
            names = ", ".join(SHAPES[kernel.kind])
            raise AutoparError(f"kernels[{index}].shape must be [{names}], with sizes above 0.")
    for index, point in enumerate(cluster.collectives):
        if point.ranks < max(2, point.nodes):
            raise AutoparError(f"collectives[{index}] needs 2 ranks or more, and one per node.")
    if topology := cluster.topology:
        size = len(topology.kinds)
        rows = (topology.bytes_per_s, *topology.kinds, *topology.bytes_per_s)
        if size < max(2, cluster.devices_per_node) or any(len(row) != size for row in rows):
            raise AutoparError("topology needs two square matrices, with a row for each device.")
