"""Fit the presets' coefficients to published microbenchmarks, and score them on held-out points.

    python benchmarks/fit_presets.py DATA/micro aiconfigurator_core-0.12.0-*.whl

The folder holds gemm.csv, attention.csv and collectives.csv (docs/clusters.md names the sources).
The wheel, from `pip download`, has fp8 and the newest GPUs; reading it takes pyarrow.
Each fit is made twice: on two thirds of the points, to score on the rest, and then on all.
"""

import argparse
import csv
import io
import json
import random
import zipfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet
from scipy.optimize import least_squares

from autopar.costmodel.hardware.device import Device, Roofline, attention_work, matmul_work
from autopar.costmodel.hardware.links import Curve, HostMemory, Network, NodeLink, Spread, formula_s
from autopar.files import write_atomically

ROOT = Path(__file__).resolve().parent.parent
Row = dict[str, Any]


class Sheet(NamedTuple):
    """What the maker's data sheet says, and the name under which the GPU was measured."""

    measured_as: str
    model: str
    memory_gib: float
    memory_tb_per_s: float
    processors: int
    half_tflops: float
    fp32_tflops: float
    nic_gbps: float
    nics: int
    devices_per_node: int = 8
    domain_devices: int = 0


SHEETS = {
    "a100-80g": Sheet("A100-SXM-80GB", "A100 SXM 80GB", 79.2, 2.039, 108, 312, 19.5, 200, 8),
    "a100-40g": Sheet("A100-SXM-80GB", "A100 SXM 40GB", 39.4, 1.555, 108, 312, 19.5, 200, 8),
    "h100": Sheet("H100-SXM-80GB", "H100 SXM 80GB", 79.2, 3.35, 132, 989, 67, 400, 8),
    "h200": Sheet("H200-SXM-141GB", "H200 SXM 141GB", 139.8, 4.8, 132, 989, 67, 400, 8),
    "b200": Sheet("B200-SXM", "B200 SXM 180GB", 178.4, 8.0, 148, 2250, 75, 400, 8),
    "b300": Sheet("b300_sxm", "B300 SXM 288GB", 267.7, 7.75, 148, 2250, 75, 800, 8),
    "gb200": Sheet("gb200", "GB200 186GB", 184.0, 8.0, 152, 2500, 80, 400, 4, 4, 72),
    "gb300": Sheet("gb300", "GB300 288GB", 276.6, 8.0, 152, 2500, 80, 800, 4, 4, 72),
    "l40s": Sheet("L40S", "L40S 48GB", 44.4, 0.864, 142, 362, 91.6, 200, 2),
    "rtx4090": Sheet("L40S", "RTX 4090 24GB", 23.5, 1.008, 128, 165.2, 82.6, 25, 1),
    "rtx5090": Sheet("L40S", "RTX 5090 32GB", 31.3, 1.792, 170, 209.5, 104.8, 25, 1),
}
# The wheel's name for each GPU with fp8. Those that DATA/micro lacks are measured under that name.
IN_WHEEL = {"h100": "h100_sxm", "h200": "h200_sxm", "b200": "b200_sxm", "b300": "b300_sxm"}
IN_WHEEL |= {"gb200": "gb200", "gb300": "gb300", "l40s": "l40s"}
# The harnesses disagree, so each fit keeps to one. TensorRT-LLM's fp8 is cuBLAS's, as torch's is.
# Only in its bf16 table is a GB200, with 11% more clock, faster than a B200.
FP8_HARNESS, HARNESS, GB200_HARNESS = "trtllm", "sglang", "trtllm"
GEFORCE = ("rtx4090", "rtx5090")
# An RTX 4090's large matmuls reach 96% of its peak (mli/transformers-benchmarks#4).
GEFORCE_MATMUL_SHARE, GEFORCE_ATTENTION_SHARE = 0.96, 0.85
# GB/s of pinned copies the slower way, on PCIe 4 and 5 (NVIDIA/nvbandwidth#15 and #24); half where
# two GPUs share a switch. Then GiB of the host's memory for each GPU.
HOSTS = {
    "a100-80g": (12, 128),
    "a100-40g": (12, 128),
    "h100": (35, 256),
    "h200": (35, 256),
    "b200": (35, 256),
    "b300": (35, 256),
    "gb200": (150, 240),  # Two share a Grace's memory, over NVLink-C2C.
    "gb300": (150, 240),
    "l40s": (24, 128),
    "rtx4090": (24, 96),
    "rtx5090": (35, 96),
}
# The microbenchmarks say nothing of these.
LAUNCH_S, OVERLAP, RESERVE_BYTES = 8e-6, 0.8, 3 << 28
# An A100's is from NVIDIA/nccl#964. Faster links get more channels, and so take more (#864).
COMMUNICATOR_BYTES, FAST_LINK_COMMUNICATOR_BYTES = 688 << 20, 1 << 30
WITH_CUDNN = ("h100", "h200", "b200", "b300", "gb200", "gb300")
# FlashAttention 2 on an H100's processor (pytorch/pytorch#142132). It uses nothing newer.
FLASH_FLOPS_A_PROCESSOR, EFFICIENT_OVER_FLASH = 329e12 / 132, 2.0
# Source: the preset of its nodes, each NIC's Gb/s, and NICs per node.
FABRICS = {
    "alcf:sophia": ("a100-40g", 200, 8),
    "xxrjun:cluster01": ("h100", 400, 8),
    "alcf:polaris": ("a100-40g", 200, 2),
    "aws-efa-eks:p4d-efa": ("a100-40g", 100, 4),
    "keitaw:aws-p5-efa": ("h100", 400, 8),
    "lessizzmore:gcp-a3mega": ("h100", 200, 8),
}
DGX_LIKE = ("alcf:sophia", "xxrjun:cluster01")
OP_NAMES = {"all_reduce": "allreduce", "all_gather": "allgather"}
L40S_WARNING = (
    "the L40S preset's links were measured on one PCIe server, where 8 ranks reach only about "
    "1 GB/s. Run `autopar calibrate`, or import your own nccl-tests logs."
)
GEFORCE_WARNING = (
    "this preset is an L40S scaled to the card's data sheet, with that one's PCIe links and 96 GiB "
    "of host memory for each GPU. Run `autopar calibrate` on your own machine."
)
WARNINGS = {"l40s": [L40S_WARNING]} | {gpu: [GEFORCE_WARNING] for gpu in GEFORCE}


def read(path: Path) -> list[Row]:
    with open(path, newline="") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        row.update({key: int(value) for key, value in row.items() if value.isdecimal()})
        row["seconds"] = float(row["time_us"]) * 1e-6
        row["op"] = OP_NAMES.get(row.get("op"), row.get("op"))
    return rows


def wheel_table(wheel: Path, gpu: str, folder: str, name: str) -> list[Row]:
    """The newest version's rows, named as `read` names them."""
    with zipfile.ZipFile(wheel) as files:
        within = f"aiconfigurator_core/systems/data/{IN_WHEEL[gpu]}/{folder}/"
        path = max(p for p in files.namelist() if p.startswith(within) and p.endswith(name))
        rows = pyarrow.parquet.read_table(io.BytesIO(files.read(path))).to_pylist()
    labels = {"gpu": SHEETS[gpu].measured_as, "source": f"aiconfigurator:{HARNESS}"}
    return [row | labels | {"seconds": row["latency"] * 1e-3} for row in rows]


def wheel_gemms(wheel: Path, gpu: str, harness: str, dtype: str, like: list[Row]) -> list[Row]:
    """Thinned to the shapes of `like`."""
    shapes = {(row["m"], row["n"], row["k"]) for row in like}
    rows = wheel_table(wheel, gpu, f"gemm/{harness}", "/gemm_perf.parquet")
    return [r for r in rows if r["gemm_dtype"] == dtype and (r["m"], r["n"], r["k"]) in shapes]


def wheel_attentions(wheel: Path, gpu: str, like: list[Row]) -> list[Row]:
    names = {"batch": "batch_size", "seq_len": "isl", "heads": "num_heads", "head_dim": "head_dim"}
    names |= {"kv_heads": "num_key_value_heads"}
    shapes = {tuple(row[name] for name in names) for row in like}
    return [
        row
        | {ours: row[theirs] for ours, theirs in names.items()}
        | {"kernel": row["kernel_source"]}
        for row in wheel_table(
            wheel, gpu, f"attention/{HARNESS}", "/context_attention_perf.parquet"
        )
        if row["kv_cache_dtype"] == "bfloat16" and not row["window_size"]
        if tuple(row[name] for name in names.values()) in shapes
    ]


def wheel_collectives(wheel: Path, gpu: str) -> list[Row]:
    return [
        row
        | {"op": OP_NAMES.get(row["op_name"], row["op_name"]), "bytes": 2 * row["message_size"]}
        | {"ranks": row["num_gpus"], "nodes": 1}
        for row in wheel_table(wheel, gpu, "comm/nccl", "/nccl_perf.parquet")
        if row["nccl_dtype"] == "half"
    ]


class Fitter:
    """Robust least squares on log time. Keeps the errors at the points that it held out."""

    def __init__(self) -> None:
        self.errors: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def fit(
        self,
        label: tuple[str, str],
        rows: Sequence[Row],
        model: Callable[[Sequence[float], Row], float],
        ranges: Sequence[tuple[float, float, float]],
    ) -> list[float]:
        low, start, high = np.log(np.array(ranges)).T

        def residuals(logs: np.ndarray, rows: Sequence[Row]) -> np.ndarray:
            values = np.exp(logs).tolist()
            return np.log([model(values, row) / row["seconds"] for row in rows])

        def solve(rows: Sequence[Row]) -> np.ndarray:
            return least_squares(
                residuals, start, bounds=(low, high), args=(rows,),
                loss="soft_l1", f_scale=0.05, ftol=1e-4,
            ).x  # fmt: skip

        shuffled = random.Random(0).sample(rows, len(rows))
        held_out, kept = shuffled[: len(rows) // 3], shuffled[len(rows) // 3 :]
        errors = np.abs(np.expm1(residuals(solve(kept), held_out)))
        self.errors[label[0]][label[1]] += errors.tolist()
        return [float(f"{value:.4g}") for value in np.exp(solve(rows))]

    def report(self) -> dict[str, Any]:
        def figures(errors: list[float]) -> dict[str, float]:
            median, tail = np.percentile(errors, [50, 90]).round(4).tolist()
            return {"points": len(errors), "median_error": median, "p90_error": tail}

        both = self.errors["within_node"] | self.errors["between_nodes"]
        return {
            kind: {"all": figures([e for errors in parts.values() for e in errors])}
            | {name: figures(errors) for name, errors in parts.items()}
            for kind, parts in {**self.errors, "collectives": both}.items()
        }


def sustained_share(line: Roofline, processors: int, gemms: list[Row]) -> float:
    """Only the longest matmuls keep a GPU busy until its power limit lowers the clock."""
    shares = [
        line.seconds(*matmul_work((r["m"], r["n"], r["k"], 1), "bf16", processors, line))
        / r["seconds"]
        for r in gemms
        if r["seconds"] > 3e-3 and min(r["m"], r["n"], r["k"]) >= 2048
    ]
    return min(round(float(np.median(shares)), 3), 1.0)


def kernel_ranges(peak: float, memory_rate: float) -> list[tuple[float, float, float]]:
    """The least, the first guess and the most of each field of a Roofline."""
    return [
        (0.1 * peak, 0.7 * peak, peak),
        (0.2 * memory_rate, 0.8 * memory_rate, memory_rate),
        (5e-7, 3e-6, 5e-5),
        (1, 2, 6),
        (1, 50, 2000),
        (0.01, 0.5, 1),
    ]


def with_fp8(fitter: Fitter, gpu: str, device: Device, gemms: list[Row]) -> Device:
    """The harness also times the input's cast, which the simulator prices by itself."""
    peak = 2 * device.peak_flops["bf16"]

    def seconds(values: Sequence[float], row: Row) -> float:
        line, shape = Roofline(*values), (row["m"], row["n"], row["k"], 1)
        passes = (width * row["m"] * row["k"] for width in (2, 3))  # For the scale, then to cast.
        cast_s = sum(device.formula_s("memory", "fp32", (size,)) for size in passes)
        return cast_s + line.seconds(*matmul_work(shape, "fp8", device.processors, line))

    ranges = kernel_ranges(peak, SHEETS[gpu].memory_tb_per_s * 1e12)
    line = Roofline(*fitter.fit(("matmul_fp8", gpu), gemms, seconds, ranges))
    return replace(
        device, peak_flops=device.peak_flops | {"fp8": peak}, matmul=device.matmul | {"fp8": line}
    )


def fit_device(fitter: Fitter, gpu: str, gemms: list[Row], attentions: list[Row]) -> Device:
    sheet = SHEETS[gpu]
    peak, memory_rate = sheet.half_tflops * 1e12, sheet.memory_tb_per_s * 1e12

    def own(rows: list[Row]) -> list[Row]:
        return [r for r in rows if r["gpu"] == sheet.measured_as and HARNESS in r["source"]]

    def matmul_s(values: Sequence[float], row: Row) -> float:
        line, shape = Roofline(*values), (row["m"], row["n"], row["k"], 1)
        return line.seconds(*matmul_work(shape, "bf16", sheet.processors, line))

    def attention_s(values: Sequence[float], row: Row) -> float:
        line, length = Roofline(*values), row["seq_len"]
        shape = (row["batch"], row["heads"], row["kv_heads"], length, length, row["head_dim"], 1)
        return line.seconds(*attention_work(shape, "bf16", sheet.processors, line, False))

    ranges = kernel_ranges(peak, memory_rate)
    gemms, attentions = own(gemms), own(attentions)
    kernels = [row["kernel"] for row in attentions]
    usual = max(sorted(set(kernels)), key=kernels.count)
    attentions = [row for row in attentions if row["kernel"] == usual]
    matmul = Roofline(*fitter.fit(("matmul", gpu), gemms, matmul_s, ranges))
    attention = Roofline(*fitter.fit(("attention", gpu), attentions, attention_s, ranges))
    # A 16-row matmul streams its weight once; above 256 MB no cache helps it.
    streams = [r for r in gemms if r["m"] == 16 and r["n"] * r["k"] > 128e6]
    rate = float(np.median([2 * r["n"] * r["k"] / r["seconds"] for r in streams]))
    dtypes = ("fp32", "bf16", "fp16")
    newer = gpu in WITH_CUDNN
    flash = round(attention.flops / FLASH_FLOPS_A_PROCESSOR / sheet.processors, 2) if newer else 1.0
    device = Device(
        type="cuda",
        model=sheet.model,
        memory_bytes=int(sheet.memory_gib * 2**30),
        reserve_bytes=RESERVE_BYTES,
        launch_s=LAUNCH_S,
        memory_bytes_per_s=float(f"{rate:.4g}"),
        peak_flops=dict.fromkeys(dtypes, peak),
        matmul=dict.fromkeys(dtypes, matmul),
        attention=dict.fromkeys(dtypes, attention),
        processors=sheet.processors,
        kernel_overhead_s=float(f"{min(row['seconds'] for row in gemms):.3g}"),
        sustained=sustained_share(matmul, sheet.processors, gemms),
        communicator_bytes=FAST_LINK_COMMUNICATOR_BYTES if newer else COMMUNICATOR_BYTES,
        attention_kernel="cudnn" if newer else "flash",
        flash_slowdown=flash,
        efficient_slowdown=EFFICIENT_OVER_FLASH * flash,
    )
    return device.with_peak_flops({"fp32": sheet.fp32_tflops * 1e12})


def geforce(gpu: str, l40s: Device) -> Device:
    """Their tensor cores are throttled, so they come nearer their peak than an L40S does."""
    sheet = SHEETS[gpu]
    peak, ratio = sheet.half_tflops * 1e12, sheet.memory_tb_per_s / SHEETS["l40s"].memory_tb_per_s
    device = l40s.with_memory_rate(l40s.memory_bytes_per_s * ratio).with_peak_flops(
        {"fp32": sheet.fp32_tflops * 1e12, "bf16": peak, "fp16": peak, "fp8": 2 * peak}
    )

    def reaching(lines: dict[str, Roofline], share: float) -> dict[str, Roofline]:
        return lines | dict.fromkeys(("bf16", "fp16"), replace(lines["bf16"], flops=share * peak))

    fp8 = replace(device.matmul["fp8"], flops=GEFORCE_MATMUL_SHARE * 2 * peak)
    return replace(
        device,
        model=sheet.model,
        memory_bytes=int(sheet.memory_gib * 2**30),
        processors=sheet.processors,
        matmul=reaching(device.matmul, GEFORCE_MATMUL_SHARE) | {"fp8": fp8},
        attention=reaching(device.attention, GEFORCE_ATTENTION_SHARE),
    )


def fit_node_link(fitter: Fitter, gpu: str, collectives: list[Row]) -> NodeLink:
    series = defaultdict(list)
    for row in collectives:
        if row["gpu"] == SHEETS[gpu].measured_as and row["source"].startswith("aiconfigurator"):
            series[row["op"], row["ranks"]].append(row)

    def seconds(values: Sequence[float], row: Row) -> float:
        link = NodeLink(1, curves=(Curve(row["op"], row["ranks"], *values),))
        return formula_s(row["op"], row["bytes"], Spread(row["ranks"]), link, Network(1))

    ranges = [(1e-6, 1e-5, 1e-4), (1e8, 1e11, 1e12), (0.4, 0.9, 2)]
    curves = tuple(
        Curve(*key, *fitter.fit(("within_node", gpu), rows, seconds, ranges))
        for key, rows in sorted(series.items())
    )
    sheet = SHEETS[gpu]
    whole = next(c for c in curves if (c.op, c.ranks) == ("allgather", sheet.devices_per_node))
    return NodeLink(
        whole.bytes_per_s,
        reduces_in_switch=gpu in WITH_CUDNN,
        curves=curves,
        domain_devices=sheet.domain_devices,
    )


def network_of(values: Sequence[float], nic_gbps: float, nics: int) -> Network:
    efficiency, *latencies = values
    return Network(round(efficiency * nic_gbps * 1e9 / 8), nics, *latencies)


def fit_network(
    fitter: Fitter, sources: Sequence[str], links: dict[str, NodeLink], collectives: list[Row]
) -> list[float]:
    def seconds(values: Sequence[float], row: Row) -> float:
        gpu, nic_gbps, nics = FABRICS[row["source"]]
        group, network = Spread(row["ranks"], row["nodes"]), network_of(values, nic_gbps, nics)
        return formula_s(row["op"], row["bytes"], group, links[gpu], network)

    rows = [row for row in collectives if row["source"] in sources and row["nodes"] > 1]
    # The data has few small messages on many nodes, so hops are kept above what hardware allows.
    ranges = [
        (0.3, 0.9, 1),
        (2e-6, 5e-6, 2e-4),
        (1e-6, 1e-5, 3e-4),
        (5e-7, 2e-6, 5e-5),
        (0.4, 1, 2),
    ]
    return fitter.fit(("between_nodes", " + ".join(sources)), rows, seconds, ranges)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of microbenchmark tables")
    parser.add_argument("wheel", type=Path, help="aiconfigurator-core 0.12.0")
    parser.add_argument("--presets", type=Path, default=ROOT / "costmodel" / "presets.json")
    parser.add_argument("--out", type=Path, default=ROOT / "results" / "fit_presets.json")
    args = parser.parse_args()
    gemms, attentions, collectives = (
        read(args.data / f"{name}.csv") for name in ("gemm", "attention", "collectives")
    )
    for gpu in (gpu for gpu, name in IN_WHEEL.items() if name == SHEETS[gpu].measured_as):
        harness = GB200_HARNESS if gpu == "gb200" else HARNESS
        gemms += wheel_gemms(args.wheel, gpu, harness, "bfloat16", gemms)
        attentions += wheel_attentions(args.wheel, gpu, attentions)
        collectives += wheel_collectives(args.wheel, gpu)
    fitter = Fitter()
    measured = [gpu for gpu in SHEETS if gpu not in ("a100-40g", *GEFORCE)]
    devices = {gpu: fit_device(fitter, gpu, gemms, attentions) for gpu in measured}
    links = {gpu: fit_node_link(fitter, gpu, collectives) for gpu in measured}
    for gpu in IN_WHEEL:
        rows = wheel_gemms(args.wheel, gpu, FP8_HARNESS, "fp8", gemms)
        devices[gpu] = with_fp8(fitter, gpu, devices[gpu], rows)
    # The 40 GB A100 is the same chip on the same NVLink, with slower memory.
    small, large = SHEETS["a100-40g"], devices["a100-80g"]
    ratio = small.memory_tb_per_s / SHEETS["a100-80g"].memory_tb_per_s
    devices["a100-40g"] = replace(
        large.with_memory_rate(large.memory_bytes_per_s * ratio),
        model=small.model,
        memory_bytes=int(small.memory_gib * 2**30),
    )
    links["a100-40g"] = links["a100-80g"]
    for gpu in GEFORCE:
        devices[gpu], links[gpu] = geforce(gpu, devices["l40s"]), links["l40s"]
    network = fit_network(fitter, DGX_LIKE, links, collectives)
    for source in FABRICS:  # Other fabrics test the formulas; no preset uses their coefficients.
        if source not in DGX_LIKE:
            fit_network(fitter, [source], links, collectives)
    gpus = {
        gpu: {
            "device": asdict(devices[gpu]),
            "node_link": asdict(links[gpu]),
            "network": asdict(network_of(network, sheet.nic_gbps, sheet.nics)),
            "nic_gbps": sheet.nic_gbps,
            "devices_per_node": sheet.devices_per_node,
            "host_memory": asdict(
                HostMemory(HOSTS[gpu][0] * 1e9, capacity_bytes=HOSTS[gpu][1] << 30)
            ),
            "overlap": OVERLAP,
            "warnings": WARNINGS.get(gpu, []),
        }
        for gpu, sheet in SHEETS.items()
    }
    credit = "Fitted by benchmarks/fit_presets.py; docs/clusters.md credits the measurements."
    document = {"format": 1, "credit": credit, "gpus": gpus}
    write_atomically(args.presets, json.dumps(document, indent=1) + "\n")
    report = fitter.report()
    write_atomically(args.out, json.dumps({"format": 1, "held_out": report}, indent=1) + "\n")
    for kind, parts in report.items():
        for name, row in parts.items():
            if kind != "collectives" or name == "all":
                print(
                    f"{kind:14} {name:32} {row['points']:5} held out: "
                    f"median {row['median_error']:6.1%}, 90th percentile {row['p90_error']:6.1%}"
                )


if __name__ == "__main__":
    main()
