"""What a rank can say about the machine and the device that it runs on."""

import contextlib
import os
import platform
import re
import socket
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Seat:
    hostname: str
    # Ranks on one machine share its cores and memory.
    machine: str
    # Ranks on one node also share a network stack. Namespaces make several nodes of a machine.
    node: str
    cores: frozenset[int]
    model: str
    memory_bytes: int
    processors: int
    host_memory_bytes: int


def _read(path: str) -> str:
    with contextlib.suppress(OSError):
        return Path(path).read_text().strip()
    return ""


def cpu_model() -> str:
    for line in _read("/proc/cpuinfo").splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine() or "CPU"


def host_memory_bytes() -> int:
    """The machine's memory, or a container's limit if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        if (text := _read(f"/sys/fs/cgroup/{name}")).isdecimal():
            limits.append(int(text))
    return min(limits)


def free_host_bytes() -> int:
    """What this process can still take, within a container's limit too."""
    found = re.search(r"MemAvailable:\s*(\d+)", _read("/proc/meminfo"))
    anonymous = re.search(r"^anon (\d+)", _read("/sys/fs/cgroup/memory.stat"), re.MULTILINE)
    left = host_memory_bytes() - (int(anonymous[1]) if anonymous else 0)
    return min(left, int(found[1]) << 10) if found else left // 2


def this_seat(device: torch.device) -> Seat:
    hostname = socket.gethostname()
    machine = _read("/proc/sys/kernel/random/boot_id") or hostname
    namespace = ""
    with contextlib.suppress(OSError):
        namespace = os.readlink("/proc/self/ns/net")
    affinity = getattr(os, "sched_getaffinity", None)
    cores = frozenset(affinity(0) if affinity else range(os.cpu_count() or 1))
    node = f"{hostname} {machine} {namespace}"
    host_bytes = host_memory_bytes()
    if device.type != "cuda":
        return Seat(hostname, machine, node, cores, cpu_model(), host_bytes, 0, host_bytes)
    gpu = torch.cuda.get_device_properties(device)
    own = gpu.name, gpu.total_memory, gpu.multi_processor_count
    return Seat(hostname, machine, node, cores, *own, host_bytes)


def own_address() -> str:
    """The address from which this node reaches the launcher's first node."""
    master = os.environ.get("MASTER_ADDR", "127.0.0.1")
    with contextlib.suppress(OSError):
        family, _, _, _, target = socket.getaddrinfo(master, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # Only picks a route; nothing is sent.
            return str(probe.getsockname()[0])
    return socket.gethostname()
