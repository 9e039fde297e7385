"""A plan from a given mesh and annotations. Completion fills in the rest, with no cost model."""

from autopar.ir.annotations import Annotations, pins_of
from autopar.ir.capture import capture
from autopar.ir.completion import complete, tp_choices
from autopar.ir.context import DistContext
from autopar.ir.job import Job
from autopar.ir.mesh import ProcessMesh
from autopar.ir.precision import Precision
from autopar.ir.stages import even_cuts, pinned_cuts
from autopar.ir.strategy import Strategy


def hand_plan(
    job: Job,
    mesh: ProcessMesh,
    strategy: Strategy,
    device_type: str,
    annotations: Annotations | None = None,
) -> DistContext:
    """Where nothing at all is annotated, tp splits columns and then rows."""
    precision = Precision.of(strategy.amp)
    graph = capture(job.model, job.compute_loss, job.batch, precision, device_type=device_type)
    tp = None
    if mesh.tp > 1:
        pins = pins_of(graph, job.model, annotations)
        along_sequence = strategy.mp_optimization.sequence_parallel
        choices = tp_choices(graph, along_sequence, pins, split_weights=not pins)
        tp = complete(choices, mesh.tp, textbook=not pins)
    stages = mesh.stages(strategy.pipeline.virtual_stages)
    cuts = pinned_cuts(graph, strategy.pipeline.split_spec, stages) or even_cuts(graph, stages)
    dtypes = {name: parameter.dtype for name, parameter in job.model.named_parameters()}
    return DistContext.of(graph, mesh, strategy, dtypes, tp, cuts)
