"""The profile file: versioned JSON that calibration writes, and that people can write too."""

import json
import math
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from autopar.costmodel.hardware.cluster import (
    DEFAULT_PORT,
    MAX_DEVICES,
    Cluster,
    Host,
    uniform_hosts,
)
from autopar.costmodel.hardware.device import DTYPE_BYTES, SHAPES, Device, slowest_and_smallest
from autopar.costmodel.hardware.links import OPS, Network, NodeLink, Topology
from autopar.costmodel.hardware.measurements import CollectivePoint, KernelPoint
from autopar.costmodel.presets import gpu_for_model, preset
from autopar.costmodel.records import check_keys, from_plain, to_plain
from autopar.errors import AutoparError, did_you_mean

FORMAT = 1
_KEYS = (
    "format",
    "base",
    "devices",
    "nodes",
    "devices_per_node",
    *(f.name for f in fields(Cluster)),
)
_HOST_KEYS = ("hostname", "addr", "port", "ranks", "devices", "gpu")
_OPTIONAL = ("communicator_bytes", "attention_kernel", "flash_slowdown", "efficient_slowdown")
_RATE = (1e4, math.inf, "bytes a second, as in 50e9 for 400 Gb/s")
_DELAY = (0, 0.5, "seconds, as in 5e-6 for 5 us")
# A data sheet's figure, copied without its prefix, falls outside these ranges.
_PLAUSIBLE = (
    dict.fromkeys(("bytes_per_s", "memory_bytes_per_s"), _RATE)
    | dict.fromkeys(("latency_s", "overhead_s", "local_hop_s"), _DELAY)
    | dict.fromkeys(("launch_s", "kernel_overhead_s"), _DELAY)
    | dict.fromkeys(DTYPE_BYTES, (1e5, math.inf, "FLOP/s, as in 989e12"))
)


def encode(cluster: Cluster) -> dict[str, Any]:
    return {"format": FORMAT, "devices": cluster.devices, "nodes": cluster.nodes} | dict(
        to_plain(cluster)
    )


def as_text(document: Mapping[str, Any]) -> str:
    """JSON with one host or measured point to a line."""

    def entry(value: Any) -> str:
        if isinstance(value, list) and value:
            return "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]"
        if isinstance(value, dict):
            pairs = (f"{json.dumps(key)}: {json.dumps(item)}" for key, item in value.items())
            return "{\n  " + ",\n  ".join(pairs) + "\n }"
        return json.dumps(value)

    return "{\n" + ",\n".join(f' "{key}": {entry(v)}' for key, v in document.items()) + "\n}\n"


def decode(document: Any, source: str) -> Cluster:
    try:
        cluster = _decode(document)
        _check(cluster)
    except AutoparError as error:
        raise AutoparError(f"{source}: {error}") from None
    return cluster


def _decode(document: Any) -> Cluster:
    if not isinstance(document, Mapping) or "format" not in document:
        raise AutoparError(
            'this is not a cluster profile: it has no "format": 1. For other tools\' files, '
            "use `autopar cluster import`."
        )
    if document["format"] not in (FORMAT, str(FORMAT)):
        raise AutoparError(
            f"its format is {document['format']!r}, and this autopar reads format {FORMAT}. "
            "Upgrade autopar, or calibrate again."
        )
    check_keys(document, _KEYS, "a profile")
    hosts, gpus = _hosts(document)
    warnings = from_plain(tuple[str, ...], document.get("warnings", []), "warnings")
    per_node = max(len(host.ranks) for host in hosts)
    if any(gpus) and not all(gpus):
        raise AutoparError('some hosts name no "gpu". Name each one\'s, or give a "base".')
    if bases := [preset(gpu, per_node, per_node) for gpu in dict.fromkeys(gpus) if gpu]:
        _check_units(document)  # Only people write a base; a fit may reach any figure.
        worst, mixed = slowest_and_smallest([base.device for base in bases])
        device = _device_over(worst, document.get("device", {}))
        link = min((base.node_link for base in bases), key=lambda link: link.bytes_per_s)
        network = min((base.network for base in bases), key=lambda net: net.bytes_per_s)
        defaults = {"node_link": to_plain(link), "network": to_plain(network)}
        if {"bytes_per_s", "latency_s", "overhead_s"} & set(_object(document, "node_link")):
            defaults["node_link"] |= {"curves": [], "reduces_in_switch": False}
        overlap, warnings = bases[0].overlap, warnings + mixed
    elif "device" in document:
        device, overlap = _whole_device(document["device"]), 0.0
        defaults = {"node_link": {}, "network": {}}
    else:
        raise AutoparError('it describes no device. Add a preset, as in "base": "h100".')

    def given(kind: Any, key: str, default: Any) -> Any:
        return from_plain(kind, document.get(key, default), key, key)

    def link_level(kind: Any, key: str) -> Any:
        return from_plain(kind, defaults[key] | _object(document, key), key)

    kernels = given(tuple[KernelPoint, ...], "kernels", [])
    collectives = given(tuple[CollectivePoint, ...], "collectives", [])
    devices = sum(len(host.ranks) for host in hosts)
    return Cluster(
        name=given(str, "name", f"{devices} x {device.model}"),
        device=device,
        hosts=hosts,
        node_link=link_level(NodeLink, "node_link"),
        network=link_level(Network, "network"),
        overlap=given(float, "overlap", overlap),
        basis=given(str, "basis", "mixed" if kernels or collectives else "preset"),
        topology=given(Topology, "topology", None) if document.get("topology") else None,
        kernels=kernels,
        collectives=collectives,
        warnings=warnings,
    )


def _object(document: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(value := document.get(key, {}), Mapping):
        raise AutoparError(f"{key} must be an object, not {value!r:.40}.")
    return dict(value)


def _check_units(document: Mapping[str, Any]) -> None:
    sections = {key: _object(document, key) for key in ("device", "node_link", "network")}
    sections["device.peak_flops"] = _object(sections["device"], "peak_flops")
    for section, given in sections.items():
        for key in filter(_PLAUSIBLE.__contains__, given):
            lowest, limit, unit = _PLAUSIBLE[key]
            number = from_plain(float, given[key], f"{section}.{key}", key)
            if not lowest <= number < limit:
                raise AutoparError(
                    f"{section}.{key} is {number:g}, which no hardware has. Give it in {unit}."
                )


def _whole_device(given: Any) -> Device:
    """What a GPU's profile leaves unsaid is as in its preset, or else an A100's."""
    device = from_plain(Device, given, "device")
    if device.type != "cuda":
        return device
    usual = preset(gpu_for_model(device.model) or "a100-80g", 1).device
    return replace(device, **{key: getattr(usual, key) for key in _OPTIONAL if key not in given})


def _device_over(base: Device, given: Any) -> Device:
    """A new peak rate or memory bandwidth scales the preset's kernels with it."""
    given = dict(check_keys(given, [field.name for field in fields(Device)], "device"))
    peaks = check_keys(given.pop("peak_flops", {}), DTYPE_BYTES, "device.peak_flops")
    base = base.with_peak_flops(from_plain(dict[str, float], peaks, "device.peak_flops"))
    if (key := "memory_bytes_per_s") in given:
        base = base.with_memory_rate(from_plain(float, given[key], f"device.{key}"))
    return from_plain(Device, to_plain(base) | given, "device")


def _hosts(document: Mapping[str, Any]) -> tuple[tuple[Host, ...], list[str]]:
    """The nodes, and the preset that each one names."""

    def count(key: str) -> int:
        return from_plain(int, document[key], key) if key in document else 0

    base = from_plain(str, document.get("base", ""), "base")
    devices, nodes, per_node = count("devices"), count("nodes"), count("devices_per_node")
    if "hosts" in document:
        hosts, gpus = _listed_hosts(document["hosts"], base)
    elif devices or nodes:
        per_node = per_node or (-(-devices // nodes) if devices and nodes else 8)
        hosts, gpus = uniform_hosts(devices or nodes * per_node, per_node), [base]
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


def _listed_hosts(entries: Any, base: str) -> tuple[tuple[Host, ...], list[str]]:
    if not isinstance(entries, list) or not entries:
        raise AutoparError('hosts must be a list, as in [{"hostname": "a", "devices": 8}].')
    hosts, gpus, first = [], [], 0
    for index, entry in enumerate(entries):
        where = f"hosts[{index}]"
        check_keys(entry, _HOST_KEYS, where)
        if "ranks" in entry:
            ranks = from_plain(tuple[int, ...], entry["ranks"], f"{where}.ranks", "rank")
        else:
            size = from_plain(int, entry.get("devices"), f"{where}.devices")
            ranks = tuple(range(first, first + min(size, MAX_DEVICES + 1)))
        first += len(ranks)
        if not ranks or first > MAX_DEVICES:
            raise AutoparError(f"{where}: a host needs a device; a cluster holds {MAX_DEVICES}.")
        hostname = from_plain(str, entry.get("hostname", f"node{index}"), f"{where}.hostname")
        addr = from_plain(str, entry.get("addr", hostname), f"{where}.addr")
        port = from_plain(int, entry.get("port", DEFAULT_PORT), f"{where}.port")
        hosts.append(Host(hostname, addr, port, ranks))
        gpus.append(from_plain(str, entry.get("gpu", base), f"{where}.gpu"))
    return tuple(hosts), gpus


def _one_of(value: str, known: Any, where: str) -> None:
    if value not in known:
        raise AutoparError(
            f"{where} must be one of {', '.join(known)}, not {value!r}.{did_you_mean(value, known)}"
        )


def _check(cluster: Cluster) -> None:
    device, link = cluster.device, cluster.node_link
    _one_of(device.type, ("cuda", "cpu"), "device.type")
    _one_of(device.attention_kernel, ("cudnn", "flash"), "device.attention_kernel")
    _one_of(cluster.basis, ("measured", "preset", "mixed"), "basis")
    for key in ("peak_flops", "matmul", "attention"):
        if set(getattr(device, key)) != set(DTYPE_BYTES):
            raise AutoparError(f"device.{key} needs one entry each for {', '.join(DTYPE_BYTES)}.")
    if cluster.overlap > 1:
        raise AutoparError(f"overlap is a share from 0 to 1, not {cluster.overlap}.")
    if device.reserve_bytes >= device.memory_bytes:
        raise AutoparError(
            "device.memory_bytes is no more than the reserve. Give it in bytes, as in 80e9."
        )
    lines = (*device.matmul.values(), *device.attention.values())
    sharpness = [part.sharpness for part in lines] + [curve.sharpness for curve in link.curves]
    if not all(0.1 <= value <= 8 for value in (*sharpness, cluster.network.sharpness)):
        raise AutoparError("every sharpness must be from 0.1 to 8.")
    if any(line.wave_loss > 1 for line in lines):
        raise AutoparError("wave_loss is a share from 0 to 1.")
    for index, curve in enumerate(link.curves):
        _one_of(curve.op, OPS, f"node_link.curves[{index}].op")
    for index, kernel in enumerate(cluster.kernels):
        _one_of(kernel.kind, SHAPES, f"kernels[{index}].kind")
        _one_of(kernel.dtype, DTYPE_BYTES, f"kernels[{index}].dtype")
        if len(kernel.shape) != len(SHAPES[kernel.kind]) or not all(kernel.shape[:6]):
            names = ", ".join(SHAPES[kernel.kind])
            raise AutoparError(f"kernels[{index}].shape must be [{names}], with sizes above 0.")
    for index, point in enumerate(cluster.collectives):
        _one_of(point.op, OPS, f"collectives[{index}].op")
        if point.ranks < max(2, point.nodes):
            raise AutoparError(f"collectives[{index}] needs 2 ranks or more, and one per node.")
    if topology := cluster.topology:
        size = len(topology.kinds)
        rows = (topology.bytes_per_s, *topology.kinds, *topology.bytes_per_s)
        if size < max(2, cluster.devices_per_node) or any(len(row) != size for row in rows):
            raise AutoparError("topology needs two square matrices, with a row for each device.")
