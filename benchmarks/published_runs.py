"""Predict published GPU training runs through autopar's own capture, lowering and simulator.

    python benchmarks/published_runs.py RUNS.csv... --out PREDICTIONS.csv

docs/accuracy.md has the method and the scores.
"""

import argparse
import csv
import functools
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from published_kernels import priced_as
from published_models import Decoder, Kernels, Shape
from published_scores import HALVES, halves
from published_sources import (
    Row,
    cluster_of,
    first_layers,
    keeps_half_grads,
    kernels_of,
    mesh_of,
    settings_of,
    shape_of,
    trainer_of,
    with_recompute,
)

from autopar.costmodel.hardware.allocator import TENSOR_DOUBT
from autopar.costmodel.simulate.step import Prediction, simulate
from autopar.errors import AutoparError
from autopar.frontend.capture import capture
from autopar.frontend.job import Job
from autopar.frontend.lazy.init import lazy_init
from autopar.ir.graph import Graph
from autopar.ir.plan.cuts import Cuts, even_cuts
from autopar.ir.plan.precision import Precision
from autopar.ir.plan.strategy import Strategy
from autopar.planner.search.score import Scorer
from autopar.planner.search.space import SEQUENCE, SHAPING, Candidate, Space, Variant

COLUMNS = ("step_time_s", "peak_memory_gib", "allocated_gib", "doubt_gib", "fits", "risky")
OUTCOMES = ("status", "step_time_s", "peak_memory_gib", "tokens_per_s_gpu", "tflops_per_gpu")
_FIGURES = re.compile(
    r"\b(tok_s|mfu_pct|tflops|tokens_per_s|reserved_gib|peak_gb|simumax_)\w*=[^;]*"
)


def read_layouts(path: Path) -> Iterator[Row]:
    """The rows, without anything that says how the runs turned out."""
    with open(path, newline="", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file, restval=""):
            layout = {name: cell for name, cell in row.items() if name not in OUTCOMES}
            yield layout | {"note": _FIGURES.sub("", row.get("note", ""))}


@functools.lru_cache(maxsize=2)
def captured(shape: Shape, kernels: Kernels, precision: Precision) -> tuple[Job, Graph]:
    with lazy_init():
        model = Decoder(shape, kernels)
    job = Job(model, tuple(torch.zeros(2, shape.seq_len, dtype=torch.long) for _ in range(2)))
    # The CPU's casts, which keep norms and softmax in half precision, as these trainers do.
    return job, capture(model, job.compute_loss, job.batch, precision)


@functools.lru_cache(maxsize=8)
def with_rows(graph: Graph, rows: int) -> Graph:
    """A graph's batch size is a symbol, so one capture serves every batch."""
    signature = graph.signature
    example = signature.example | {"b": rows}
    shapes = {at: (rows, *shape[1:]) for at, shape in signature.example_shapes.items()}
    signature = replace(signature, example=example, example_shapes=shapes)
    return replace(graph, signature=signature)


def cuts_of(row: Row, graph: Graph, stages: int) -> Cuts:
    starts = [at for at, block in enumerate(graph.blocks) if block.is_layer]
    starts.append(starts[-1] + 1)  # A last stage may hold the head alone.
    firsts = first_layers(row, stages)
    if len(set(firsts)) != stages - 1 or max(firsts, default=0) >= len(starts):
        return even_cuts(graph, stages)
    return tuple(starts[layer] for layer in firsts)


def with_half_grads(prediction: Prediction) -> Prediction:
    for stage in prediction.stages:
        size = stage.memory_bytes["weights"]
        stage.memory_bytes["gradients"] += size
        stage.peak_memory_bytes += size
        stage.doubt_bytes += int(TENSOR_DOUBT * size)
    peak = max(stage.peak_memory_bytes for stage in prediction.stages)
    return replace(prediction, peak_memory_bytes=peak)


def predict(row: Row) -> Prediction:
    cluster, settings, kernels = cluster_of(row), settings_of(row), kernels_of(row)
    strategy = Strategy(settings)
    settings |= {toggle: strategy[toggle] for toggle in SHAPING}
    job, graph = captured(shape_of(row), kernels, Precision.of(strategy.amp))
    graph = with_rows(graph, int(row["global_batch"]))

    class CapturedSpace(Space):
        def _graph(self, variant: Variant) -> Graph:
            return graph

    mesh = mesh_of(row)
    scorer = Scorer(CapturedSpace(job, cluster, mesh.degrees, strategy), cluster.memory_bytes)
    cuts = cuts_of(row, graph, mesh.chunks(strategy.pipeline.virtual_stages))
    tp = scorer.textbook(mesh, settings)
    if tp and not kernels.fused_loss:  # Every rank gets all the logits, of the whole sequence.
        tp = (*tp[:-1], scorer.textbook(mesh, settings | {SEQUENCE: False})[-1])
    program = scorer.program(Candidate(mesh, settings, tp, cuts))
    with priced_as(trainer_of(row)) as pricing:
        prediction = simulate(program, cluster, scorer.space.optimizer, pricing=pricing)
    if prediction.peak_memory_bytes > cluster.memory_bytes and (smaller := with_recompute(row)):
        return predict(smaller)
    return with_half_grads(prediction) if keeps_half_grads(row) else prediction


def predicted_cells(row: Row) -> list[str]:
    try:
        prediction = predict(row)
    except (AutoparError, ValueError, ZeroDivisionError) as error:
        print(f"{row['id']}: no prediction: {error}", file=sys.stderr)
        return [""] * len(COLUMNS)
    peak = prediction.peak_memory_bytes
    fits = peak <= cluster_of(row).memory_bytes
    tensors = max(s.peak_memory_bytes - s.memory_bytes["reserve"] for s in prediction.stages)
    return [
        f"{prediction.step_time_s:.6g}",
        *(f"{size / 2**30:.2f}" for size in (peak, tensors, prediction.doubt_bytes)),
        *(str(flag).lower() for flag in (fits, prediction.is_risky)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", help="tables of published runs")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--half", choices=HALVES, help="of the sources that are split")
    args = parser.parse_args()
    try:
        rows = [row for path in args.runs for row in read_layouts(path)]
    except OSError as error:
        parser.error(str(error))
    rows = [row for row, half in zip(rows, halves(rows)) if args.half in (None, half)]
    # Rows that share a capture come together.
    alike = (*Shape._fields, "precision", "note", "global_batch")
    rows.sort(key=lambda row: [row.get(name, "") for name in alike])
    with open(args.out, "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", *COLUMNS])
        writer.writerows([row["id"], *predicted_cells(row)] for row in rows)


if __name__ == "__main__":
    main()
