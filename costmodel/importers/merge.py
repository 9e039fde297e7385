"""One profile from several files: a preset, overlaid with all that the files say."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from autopar.costmodel.calibration.fitting import fit_links
from autopar.costmodel.hardware.cluster import DEFAULT_PORT, Cluster, Host, uniform_hosts
from autopar.costmodel.hardware.device import Device, mixed_warning, slowest_and_smallest
from autopar.costmodel.hardware.links import OPS, NodeLink, Topology
from autopar.costmodel.hardware.measurements import CollectivePoint
from autopar.costmodel.importers import nccl_tests, paddle, topo
from autopar.costmodel.presets import SPEC, gpu_for_model, gpu_name, preset
from autopar.costmodel.profile_format import decode
from autopar.errors import AutoparError
from autopar.files import read_text

_ESCAPE = re.compile(r"(?:\x1b|\^\[)\[[04]m|\[4m(?=GPU0)|\x1b\[[\d;]*[A-Za-z]")
_NVLINKS = {"a100-40g": 12, "a100-80g": 12}
_NVLINKS |= dict.fromkeys(("h100", "h200", "b200", "b300", "gb200", "gb300"), 18)
_FALLBACK = "a100-80g"


@dataclass
class _Found:
    tables: list[nccl_tests.LogTable] = field(default_factory=list)
    matrices: list[topo.Matrix] = field(default_factory=list)
    described: paddle.PaddleCluster | None = None
    warnings: list[str] = field(default_factory=list)


def clean_text(path: str | Path) -> str:
    """The file without terminal escapes, or the odd spaces that pasting from a page leaves."""
    return re.sub("[\u00a0\u202f\ufeff]", " ", _ESCAPE.sub("", read_text(path)))


def import_files(
    paths: Sequence[str | Path],
    base: str | None = None,
    op: str | None = None,
    devices: int | None = None,
) -> Cluster:
    """`base` is the preset that fills the gaps; `devices` resizes the cluster to so many."""
    if op is not None and not (op := nccl_tests.op_named(op)):
        raise AutoparError(f"--op must be one of {', '.join(OPS)}.")
    if base and (sized := SPEC.fullmatch(base)):
        base, devices = sized[2], devices or int(sized[1])
    found = _Found()
    for path in paths:
        _read(str(path), op, found)
    if not (found.tables or found.matrices or found.described):
        raise AutoparError(f"nothing to import. Give a log of one of {', '.join(OPS)}.")
    hosts = _hosts(found)
    per_node = max(len(host.ranks) for host in hosts)
    if devices is not None and devices != sum(len(host.ranks) for host in hosts):
        hosts = uniform_hosts(devices, per_node)
    gpu, device = _device(found, gpu_name(base) if base else None)
    cluster = replace(preset(gpu, per_node, per_node), device=device, hosts=hosts)
    if found.matrices:
        cluster = _with_matrix(cluster, gpu, found)
    if found.described:
        cluster = _with_described_links(cluster, found.described)
    if cluster.topology and len(cluster.topology.kinds) < per_node:
        raise AutoparError(
            f"the topology has {len(cluster.topology.kinds)} GPUs, but a node of the other files "
            f"has {per_node}. Import only files from one cluster."
        )
    points = [
        CollectivePoint(table.op, table.ranks, row.bytes, row.seconds, table.nodes, table.sharing)
        for table in found.tables
        for row in table.rows
        if row.bytes
    ]
    cluster = replace(
        cluster,
        name=f"{cluster.devices} x {device.model}",
        basis="mixed" if points else "preset",
        collectives=tuple(dict.fromkeys(points)),
        warnings=tuple(dict.fromkeys(found.warnings)) + (() if points else cluster.warnings),
    )
    return decode(fit_links(cluster).to_dict(), "the imported profile")


def _read(path: str, op: str | None, found: _Found) -> None:
    text = clean_text(path)
    if not text.strip():
        raise AutoparError(
            f"{path}:1: this is not an nccl-tests log or any other: it is empty. "
            "Run the command again, and save its output."
        )
    is_log, is_matrix = nccl_tests.looks_like_log(text), topo.looks_like_matrix(text)
    if is_matrix:  # A job script may print the matrix and then run the tests.
        found.matrices += topo.parse_matrices(text, path)
    for table in nccl_tests.parse_log(text, path, op) if is_log else ():
        where = f"{path}:{table.line}"
        if table.op not in OPS:
            found.warnings.append(f"{where}: left out {table.op}, which no plan uses.")
            continue
        if op not in (None, table.op):
            found.warnings.append(f"{where}: this table is {table.op}, whatever --op says.")
        found.tables.append(table)
    if is_log or is_matrix:
        return
    if not paddle.looks_like_json(text):
        raise AutoparError(
            f"{path}:1: this is not an nccl-tests or rccl-tests log, the output of "
            "`nvidia-smi topo -m`, or Paddle's cluster JSON."
        )
    if found.described:
        raise AutoparError(f"{path} is a second cluster description. Import one at a time.")
    found.described = paddle.parse_cluster(text, path)


def _hosts(found: _Found) -> tuple[Host, ...]:
    """The machines of the description, else of the widest run, filled up to the matrix's GPUs."""
    if found.described:
        machines = [(m.hostname, m.addr, m.port, len(m.gpus)) for m in found.described.machines]
    elif found.tables:
        runs = []
        for table in found.tables:
            ranks = defaultdict(list)
            for rank, member in sorted(table.members.items()):
                ranks[member.hostname].append(rank)
            runs.append(ranks)
        widths = [max(map(len, run.values())) for run in runs] + [m.gpus for m in found.matrices]
        widest = max(runs, key=lambda run: (len(run), sum(map(len, run.values()))))
        if max(map(len, widest.values())) == max(widths):
            return tuple(Host(name, name, DEFAULT_PORT, tuple(r)) for name, r in widest.items())
        machines = [(name, name, DEFAULT_PORT, max(widths)) for name in widest]
    else:
        return uniform_hosts(found.matrices[0].gpus, found.matrices[0].gpus)
    hosts, first = [], 0
    for hostname, addr, port, count in machines:
        hosts.append(Host(hostname, addr, port, tuple(range(first, first + count))))
        first += count
    return tuple(hosts)


def _device(found: _Found, base: str | None) -> tuple[str, Device]:
    """The preset that supplies the links, and the device that stands for all."""
    described = [gpu for m in found.described.machines for gpu in m.gpus] if found.described else []
    logged = [member.gpu for table in found.tables for member in table.members.values()]
    models = sorted({gpu.model for gpu in described} | set(logged) - {""})
    known = [gpu_for_model(model) for model in models]
    guess = "h100" if any("NV18" in m.link_kinds for m in found.matrices) else _FALLBACK
    gpus = [gpu or base or guess for gpu in known] if len(models) > 1 or not base else []
    gpus = gpus or [base or guess]
    if base and len(models) == 1 and known[0] not in (None, base):
        found.warnings.append(f"the files show {models[0]}, but --base prices it as {base}.")
    if not base and (not models or None in known):
        unknown = ", ".join(model for model, gpu in zip(models, known) if not gpu)
        cause = f"there is no preset for {unknown}" if unknown else "the files name no GPU"
        found.warnings.append(
            f"{cause}, so {guess} fills in what the files do not say. Choose another with --base."
        )
    devices = {gpu: preset(gpu, 1).device for gpu in gpus}
    slowest = min(devices, key=lambda gpu: devices[gpu].matmul["bf16"].flops)
    device, _ = slowest_and_smallest(list(devices.values()))
    if described:
        device = _as_described(device, described, trusted=None not in known, found=found)
    if len(models) > 1:
        found.warnings.append(mixed_warning(models, device.memory_bytes))
    return slowest, replace(device, model=" + ".join(models) or device.model)


def _as_described(device: Device, gpus: list[paddle.Gpu], trusted: bool, found: _Found) -> Device:
    """`trusted` says that the preset is of these very GPUs, and so knows their rates best."""
    memory_bytes = min(gpu.memory_bytes for gpu in gpus)
    if trusted:
        return replace(device, memory_bytes=min(memory_bytes, device.memory_bytes))
    peaks = {}
    if fp32 := min(gpu.fp32_flops for gpu in gpus):
        peaks["fp32"] = fp32
    if half := min(gpu.half_flops for gpu in gpus):
        peaks |= {"bf16": half, "fp16": half}
    elif fp32:
        peaks |= {"bf16": fp32, "fp16": fp32}
        found.warnings.append("the file gives no hp_gflops, so half precision is priced as fp32.")
    return replace(device.with_peak_flops(peaks), memory_bytes=memory_bytes)


def _with_topology(cluster: Cluster, topology: Topology) -> Cluster:
    if len(topology.kinds) < 2:
        return cluster
    link = NodeLink(topology.rate(range(len(topology.kinds))))
    return replace(cluster, topology=topology, node_link=link)


def _with_matrix(cluster: Cluster, gpu: str, found: _Found) -> Cluster:
    nvlinks = _NVLINKS.get(gpu)
    one_link = cluster.node_link.bytes_per_s / nvlinks if nvlinks else 20e9
    matrix = min(
        found.matrices,
        key=lambda m: m.topology(one_link).rate(range(m.gpus)) if m.gpus > 1 else 0,
    )
    if len(set(found.matrices)) > 1:
        found.warnings.append("the topology matrices differ: all nodes are priced as the slowest.")
    if matrix.link_kinds == {f"NV{nvlinks}"}:  # The preset was measured on this very fabric.
        topology = matrix.topology(one_link)
        cluster = replace(cluster, topology=topology if matrix.gpus > 4 else None)
    else:
        cluster = _with_topology(cluster, matrix.topology(one_link))
    return replace(
        cluster, network=replace(cluster.network, nics=matrix.nics or cluster.network.nics)
    )


def _with_described_links(cluster: Cluster, described: paddle.PaddleCluster) -> Cluster:
    cluster = _with_topology(cluster, described.topology())
    link, across = cluster.node_link, described.links_on_level(across=True)
    if latency_s := max((v.latency_s for v in described.links_on_level(across=False)), default=0):
        link = replace(link, latency_s=latency_s)
    network = replace(
        cluster.network,
        bytes_per_s=min((v.bytes_per_s for v in across), default=paddle.MISSING_LINK_BYTES_PER_S),
        nics=max(min(machine.nics for machine in described.machines), 1),
        latency_s=max((v.latency_s for v in across), default=0) or cluster.network.latency_s,
    )
    return replace(cluster, node_link=link, network=network)
