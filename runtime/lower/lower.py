"""From a graph and a plan to a Program."""

from collections.abc import Collection, Sequence

from autopar.errors import PlanError
from autopar.ir.graph import Graph
from autopar.ir.plan.context import DistContext
from autopar.ir.plan.strategy import Strategy
from autopar.runtime.lower.buckets import Bucket, plan_buckets
from autopar.runtime.lower.passes import run_passes
from autopar.runtime.lower.program import Program


def lower(
    graph: Graph,
    context: DistContext,
    frozen: Collection[str] = (),
    strategy: Strategy | None = None,
    buckets: Sequence[Bucket] | None = None,
) -> Program:
    """`strategy` replaces the plan's; it may differ only in what leaves the buckets alone."""
    buckets = buckets or plan_buckets(
        context.weights, context.stages, frozen, context.mesh, context.strategy
    )
    attrs, cuts = context.attrs_for(graph), context.cuts_for(graph)
    strategy = strategy or context.strategy
    program = run_passes(
        Program(
            graph,
            context.mesh,
            strategy,
            attrs,
            context.weights,
            cuts,
            tuple(buckets),
        )
    )
    _check_stages(program)
    return program


def _check_stages(program: Program) -> None:
    """Another batch may take the model down a path that the plan's stages do not hold."""
    uses, pp = program.uses, program.mesh.pp
    readers: dict[int, set[int]] = {}
    for index, chunk in enumerate(program.chunks):
        for at in (at for block in chunk.blocks for at in uses[block]):
            readers.setdefault(at, set()).add(index)
    for at, chunks in readers.items():
        planned = set(program.buckets[at].traits.chunks)
        if pp > 1 and (chunks != planned if program.graph.trains else not chunks <= planned):
            raise PlanError(
                f"this batch uses {next(iter(program.buckets[at].offsets))} in other pipeline "
                "stages than the example batch did. Tune again with an example like this one."
            )
