"""The checks. All ranks run each. It returns its figures, and whether it passed, on rank 0."""

import functools
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from autopar.costmodel.calibration.calibrate import calibrate
from autopar.costmodel.hardware.cluster import Cluster
from autopar.costmodel.simulate.step import Prediction, simulate
from autopar.costmodel.simulate.update.state import OptimizerModel
from autopar.errors import AutoparError, PlanError
from autopar.frontend.capture import capture
from autopar.frontend.job import Job, default_optimizer
from autopar.ir.mesh import ProcessMesh
from autopar.ir.ops.scaled import check_fp8, scaled_product, to_fp8
from autopar.ir.plan.context import DistContext
from autopar.ir.plan.precision import Precision
from autopar.ir.plan.strategy import Strategy
from autopar.planner.hand_plan import hand_plan
from autopar.planner.measure import measure_here
from autopar.runtime.checkpoint.folder import writing
from autopar.runtime.checks.verify import verify
from autopar.runtime.engine import PlannedEngine
from autopar.runtime.lower.lower import lower
from autopar.runtime.ranks.agreement import from_rank_zero, gather_on_rank_zero, together
from autopar.runtime.ranks.process import start_process_group
from autopar.selftest.collectives import TRIALS, check_collective
from autopar.selftest.jobs import decoder_job
from autopar.torch_internals import has_compiler

Figures = dict[str, Any]
MachineCheck = Callable[[], Figures]
COLLECTIVE = "collective "
_MICRO = "gradient_merge.micro_batches"
_MEMORY_ERROR = 0.15
_FP8_ERROR = 2.0**-4  # The most that one element rounds by.
_TIME_FACTOR = 3.0  # A short step on a shared machine can differ by half from run to run.
_LONGEST_STEP_S = 0.4
# Width, length, and rows for each rank.
_TIMED_SIZES = ((128, 128, 4), (256, 128, 8), (512, 512, 8), (512, 2048, 16))


def checks_for(ranks: int, share_a_gpu: bool, scratch: Path) -> dict[str, MachineCheck]:
    """In order. Ranks that share a GPU are not timed."""
    found: dict[str, MachineCheck] = {
        COLLECTIVE + name: functools.partial(check_collective, name)
        for name in TRIALS
        if ranks > 1 or name not in ("send", "reduce_scatter")
    }
    for name, degrees, settings, options in _plans(ranks):
        found[name] = functools.partial(_beside_one_device, degrees, settings, options)
    found["fp8 matmul"] = _fp8_matmul
    found["checkpoint"] = functools.partial(_checkpoint, scratch)
    if not share_a_gpu:
        found |= {"calibration": _calibration, "predicted time": _time, "predicted memory": _memory}
    return found


def _degree(ranks: int) -> int:
    """Of the axis that a check is about. The ranks that are left over go to dp."""
    return next((n for n in range(2, ranks + 1) if ranks % n == 0), 1)


def _plans(ranks: int) -> Iterator[tuple[str, dict[str, int], dict[str, Any], dict[str, Any]]]:
    """Each one's name, degrees, Strategy fields and options of the job."""
    n = _degree(ranks)
    yield "data parallel" if ranks > 1 else "one device", {}, {}, {}
    yield "micro-batches", {}, {_MICRO: 2}, {"padded": True}
    for mode in ("selective", "full"):
        yield f"{mode} recompute", {"tp": n}, {"recompute.mode": mode}, {}
    yield "packed rows", {}, {}, {"packed": True}
    yield "packed rows in bf16", {}, {"amp.dtype": "bf16"}, {"packed": True}
    yield "offloaded activations", {"tp": n}, {"offload.activations": True}, {"layers": 3}
    yield "offloaded optimizer", {}, {"offload.optimizer": True}, {}
    offloaded = {"offload": {"optimizer": True, "activations": True}, "recompute.mode": "selective"}
    sharded = {"sharding.stage": 3, _MICRO: 2, "amp": {"dtype": "bf16", "level": "O2"}}
    yield "all offloaded", {}, offloaded | sharded, {}
    routed = {"expert_count": 2 * n, "length": 16}
    yield "experts", {"ep": n}, {}, routed
    yield "grouped experts", {"ep": n}, {"amp.dtype": "bf16"}, routed  # A GPU's kernel needs bf16.
    if ranks > 1:
        folded = {"ep_optimization": {"fold_tp": True, "overlap": True}}
        yield "folded experts", {"tp": n}, folded, routed
        for stage in (1, 2, 3):
            yield f"sharding {stage}", {}, {"sharding.stage": stage, _MICRO: 2}, {}
        overlap = {"mp_optimization.allreduce_matmul_grad_overlapping": True}
        yield "tensor parallel", {"tp": n}, overlap, {"padded": True}
        yield "sequence parallel", {"tp": n}, {"mp_optimization.sequence_parallel": True}, {}
        yield "sep", {"sep": n}, {}, {}
        ring = {"sep_optimization.method": "ring"}
        yield "ring", {"sep": n}, ring, {}
        yield "packed ring in bf16", {"sep": n}, ring | {"amp.dtype": "bf16"}, {"packed": True}
        for schedule in ("1f1b", "gpipe", "interleaved", "zero_bubble", "zbv"):
            virtual = 1 + (schedule in ("interleaved", "zbv"))
            settings = {"pipeline": {"schedule": schedule, "virtual_stages": virtual}, _MICRO: 4}
            yield f"pipeline {schedule}", {"pp": n}, settings, {"layers": virtual * n}
    if ranks % 4 == 0:
        yield "several axes", {"tp": 2, "pp": 2}, {"sharding.stage": 1, _MICRO: 2}, {}
    for dtype, level, axis in (
        ("bf16", "O1", "tp"),
        ("bf16", "O2", "dp"),
        ("fp16", "O1", "dp"),
        ("fp16", "O2", "pp"),
    ):
        settings = {"amp": {"dtype": dtype, "level": level, "init_loss_scaling": 1024}}
        options = {"layers": max(n, 2), "padded": level == "O1"}
        yield f"{dtype} {level}", {} if axis == "dp" else {axis: n}, settings, options
    yield "fused loss", {"tp": n}, {"fused_passes.linear_cross_entropy": True}, {"padded": True}
    yield "compiled", {}, {"compile.enable": True, "recompute.mode": "selective"}, {"layers": 1}
    yield "fp8", {"tp": n}, {"amp": {"dtype": "fp8", "level": "O2"}}, {"padded": True}
    yield "fp8 experts", {"ep": n}, {"amp.dtype": "fp8"}, routed


def _rows() -> int:
    return min(4 * dist.get_world_size(), 512)


def _plan(job: Job, degrees: Mapping[str, int], settings: Mapping[str, Any]) -> DistContext:
    mesh: dict[str, Any] = {"dp": dist.get_world_size() // math.prod(degrees.values()), **degrees}
    return hand_plan(job, ProcessMesh(**mesh), Strategy(settings), start_process_group().type)


def _skipped(settings: Mapping[str, Any]) -> Figures:
    """If a rank lacks what these Strategy fields need, which is no fault."""
    strategy, device = Strategy(settings), start_process_group()

    def check() -> None:
        if strategy.amp.dtype == "fp8":
            check_fp8(device)
        if strategy.compile.enable and not has_compiler(device.type):
            raise PlanError("torch.compile finds no compiler here.")

    try:
        together(check)
    except AutoparError as lack:
        return {"ok": False, "skipped": True, "detail": str(lack)}
    return {}


def _fp8_matmul() -> Figures:
    """A plan's limit in fp8 is wide, so the casts and the kernel are held to the host's alone."""
    if skipped := _skipped({"amp.dtype": "fp8"}):
        return skipped
    torch.manual_seed(0)
    rows, errors = torch.randn(2, 200, 72) * torch.logspace(-3, 3, 200)[:, None], []
    for transpose in (False, True):
        ours, theirs = (
            scaled_product(to_fp8(pair[0], transpose), to_fp8(pair[1], transpose)).cpu().float()
            for pair in (rows.to(start_process_group()), rows)
        )
        exact = rows[0].mT @ rows[1] if transpose else rows[0] @ rows[1].mT
        errors.append([float((ours - x).norm() / x.norm()) for x in (theirs, exact)])
    everyone = gather_on_rank_zero(errors) or [errors]
    of_kernel, of_recipe = torch.tensor(everyone).amax((0, 1)).tolist()
    return {
        "ok": of_kernel <= torch.finfo(torch.bfloat16).eps and of_recipe <= _FP8_ERROR,
        "detail": f"off the host's by {of_kernel:.1e}, and off fp32's by {of_recipe:.1e}",
        "relative_error": of_kernel,
    }


def _beside_one_device(
    degrees: Mapping[str, int], settings: Mapping[str, Any], options: Mapping[str, Any]
) -> Figures:
    if skipped := _skipped(settings):
        return skipped
    job = decoder_job(_rows(), **options)
    context = _plan(job, degrees, settings)
    checks = verify(job, context, steps=2, tolerance=None)["checks"]
    if not checks:
        return {}
    worst = max(checks, key=lambda check: check.error / check.limit)
    text = f"{context.mesh}: {worst.what} off by {worst.error:.1e}, limit {worst.limit:.1e}"
    ok = all(check.ok for check in checks)
    return {"ok": ok, "detail": text, "relative_error": worst.error, "limit": worst.limit}


def _checkpoint(scratch: Path) -> Figures:
    """Saved under one plan, it must give another the same weights, and the same next steps."""

    def started(
        degrees: Mapping[str, int], settings: Mapping[str, Any]
    ) -> tuple[PlannedEngine, Any]:
        job = decoder_job(_rows(), length=16)
        return PlannedEngine(job.model, context=_plan(job, degrees, settings)), job.batch

    def new_folder() -> str:
        with writing(scratch):
            return tempfile.mkdtemp(prefix="autopar-selftest-", dir=scratch)

    first, batch = started({}, {"sharding.stage": 1})
    second = started({"tp": _degree(dist.get_world_size())}, {})[0]
    first.step(batch)
    folder = from_rank_zero(new_folder)
    try:
        first.save(folder)
        second.load(folder)
    finally:
        if first.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
    saved, loaded = first.full_state_dict(), second.full_state_dict()
    changed = [name for name in saved if not torch.equal(saved[name], loaded[name])]
    ours, theirs = ([float(engine.step(batch)) for _ in range(2)][-1] for engine in (first, second))
    error = abs(theirs / ours - 1)
    text = (
        f"{changed[0]} has changed" if changed else f"the loss two steps on is off by {error:.1e}"
    )
    return {"ok": not changed and error <= 1e-4, "detail": text, "relative_error": error}


@functools.cache
def _cluster() -> Cluster:
    return calibrate(effort=0.5, progress=False)


def _calibration() -> Figures:
    cluster = _cluster()
    dtype, size = ("bf16", 4096) if cluster.device_type == "cuda" else ("fp32", 512)
    rates = {
        f"{dtype} matmul TFLOP/s": 2 * size**3 / cluster.matmul_s(size, size, size, dtype) / 1e12,
        "memory GB/s": cluster.device.memory_bytes_per_s / 1e9,
    }
    if cluster.device_type == "cuda":
        rates["GB/s to the host"] = cluster.host_memory.bytes_per_s / 1e9
    if cluster.devices > 1:
        everyone = tuple(range(cluster.devices))
        rates["all-reduce GB/s"] = 2**24 / cluster.collective_s("allreduce", 2**24, everyone) / 1e9
    text = ", ".join(f"{rate:.3g} {name}" for name, rate in rates.items())
    ok = all(0 < rate < math.inf for rate in rates.values())
    return {"ok": ok, "detail": text, "rates": rates, "warnings": list(cluster.warnings)}


@functools.cache
def _predicted_and_measured() -> tuple[Prediction, float, int]:
    """The largest of a few jobs whose step is short, under plain data parallelism."""
    cluster = _cluster()
    settings = {"amp": {"dtype": "bf16", "level": "O2"}} if cluster.device_type == "cuda" else {}
    chosen = None
    for width, length, rows in _TIMED_SIZES:
        job = decoder_job(rows * cluster.devices, 4, width, length)
        job.optimizer, context = default_optimizer(job.model), _plan(job, {}, settings)
        precision = Precision.of(context.strategy.amp)
        graph = capture(
            job.model, job.compute_loss, job.batch, precision, device_type=cluster.device_type
        )
        predicted = simulate(lower(graph, context), cluster, OptimizerModel.of(job.optimizer))
        too_large = predicted.peak_memory_bytes > cluster.memory_bytes / 2
        if chosen and (too_large or predicted.step_time_s > _LONGEST_STEP_S):
            break
        chosen = job, context, predicted
    assert chosen is not None
    measured = gather_on_rank_zero(measure_here(*chosen[:2])) or [(math.nan, 0)]
    return chosen[2], max(seconds for seconds, _ in measured), max(peak for _, peak in measured)


def _time() -> Figures:
    prediction, measured_s, _ = _predicted_and_measured()
    predicted_s = prediction.step_time_s
    return {
        "ok": 1 / _TIME_FACTOR <= measured_s / predicted_s <= _TIME_FACTOR,
        "detail": f"{predicted_s * 1e3:.3g} ms predicted, {measured_s * 1e3:.3g} ms measured",
        "predicted_s": predicted_s,
        "measured_s": measured_s,
    }


def _memory() -> Figures:
    prediction, _, measured = _predicted_and_measured()
    predicted = prediction.peak_memory_bytes - prediction.stages[0].memory_bytes.get("reserve", 0)
    return {
        "ok": abs(measured / predicted - 1) <= _MEMORY_ERROR,
        "detail": f"{predicted / 2**20:,.1f} MiB predicted, {measured / 2**20:,.1f} MiB measured",
        "predicted_bytes": predicted,
        "measured_bytes": measured,
    }
