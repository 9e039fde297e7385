"""Clusters of common GPUs, from the coefficients that benchmarks/fit_presets.py writes."""

import json
import math
import re
from dataclasses import replace
from functools import cache
from importlib import resources
from typing import Any

from autopar.costmodel.hardware.cluster import Cluster, uniform_hosts
from autopar.costmodel.hardware.device import Device
from autopar.costmodel.hardware.links import HostMemory, Network, NodeLink
from autopar.errors import AutoparError, did_you_mean
from autopar.records import checked

GPUS: tuple[str, ...] = ("a100-40g", "a100-80g", "h100", "h200", "b200", "b300", "gb200", "gb300")
GPUS += ("l40s", "rtx4090", "rtx5090")
_ALIASES = {"a100": "a100-80g", "h100-80g": "h100", "h200-141g": "h200", "l40s-48g": "l40s"}
_ALIASES |= {form + n: f"rtx{n}" for form in ("", "rtx-") for n in ("4090", "5090")}
SPEC = re.compile(r"(\d{1,9})\s*[x×]\s*([a-z][a-z0-9_ -]*)", re.IGNORECASE)


@cache
def _coefficients() -> dict[str, Any]:
    text = resources.files("autopar.costmodel").joinpath("presets.json").read_text("utf-8")
    gpus: dict[str, Any] = json.loads(text)["gpus"]
    return gpus


def gpu_name(gpu: str) -> str:
    """The preset's own name for `gpu`, which may be spelt as in `A100_80GB`."""
    name = re.sub(r"gb$", "g", re.sub(r"[_ ]", "-", gpu.strip().lower()))
    name = _ALIASES.get(name, name)
    if counted := re.fullmatch(r"\d+x(.+)", name):
        raise AutoparError(f"{gpu!r} has a count. Give only the GPU's name here: {counted[1]}.")
    if name not in GPUS:
        raise AutoparError(
            f"there is no preset for {gpu!r}.{did_you_mean(name, GPUS)} The presets are "
            f"{', '.join(GPUS)}; for other hardware run `autopar calibrate` on it."
        )
    return name


def gpu_for_model(model: str) -> str | None:
    """The preset for a name that the driver prints, such as `NVIDIA A100-SXM4-40GB`."""
    words = re.split(r"[^a-z0-9]+", model.lower().replace("rtx ", "rtx"))
    if "laptop" in words:  # Another chip, with less memory.
        return None
    if "a100" in words:
        return "a100-40g" if "40gb" in words else "a100-80g"
    return next((gpu for gpu in GPUS if gpu in words), None)


def preset(
    gpu: str,
    devices: int,
    devices_per_node: int | None = None,
    network_gbps_per_node: float | None = None,
) -> Cluster:
    """`devices` GPUs in DGX-like nodes. The network's rate is the sum over a node's NICs."""
    gpu = gpu_name(gpu)
    entry = _coefficients()[gpu]
    usual = entry["devices_per_node"]
    devices_per_node = usual if devices_per_node is None else devices_per_node
    hosts = uniform_hosts(devices, devices_per_node)
    network = checked(Network, entry["network"])
    nics = min(network.nics, devices_per_node) if network.nics < usual else devices_per_node
    network = replace(network, nics=nics)
    if network_gbps_per_node is not None:
        if not 0 < network_gbps_per_node < math.inf:
            raise AutoparError(
                f"the network's rate must be above 0 Gb/s, not {network_gbps_per_node}."
            )
        usual_nics = network_gbps_per_node / entry["nic_gbps"]
        nics = min(math.ceil(usual_nics), devices_per_node)
        network = replace(network.scaled(1, usual_nics / nics), nics=nics)
    host = checked(HostMemory, entry["host_memory"])  # Its capacity is for one GPU.
    return Cluster(
        name=f"{devices}x{gpu}",
        device=checked(Device, entry["device"]),
        hosts=hosts,
        node_link=checked(NodeLink, entry["node_link"]),
        network=network,
        host_memory=replace(host, capacity_bytes=host.capacity_bytes * len(hosts[0].ranks)),
        overlap=entry["overlap"],
        warnings=tuple(entry["warnings"]),
    )
