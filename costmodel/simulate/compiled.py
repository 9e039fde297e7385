"""A compiled run's time: one pass over what enters and leaves it. Its memory stays its ops' own."""

import socket
from dataclasses import replace

from autopar.costmodel.hardware.cluster import Cluster
from autopar.costmodel.hardware.compiler import Compiler
from autopar.ir.ops.cost import OpCost, Work
from autopar.runtime.lower.partition import BlockProgram, Call
from autopar.runtime.lower.program import Program
from autopar.torch_internals import has_compiler


def may_compile(cluster: Cluster) -> bool:
    """Unasked. A GPU's preset counts on Triton, which comes with torch."""
    if cluster.basis == "measured" or cluster.device_type != "cuda":
        is_here = any(host.hostname == socket.gethostname() for host in cluster.hosts)
        return cluster.compiler is not None and (not is_here or has_compiler(cluster.device_type))
    return True


def compile_s(program: Program, cluster: Cluster) -> float:
    """What the first step adds. A pipeline's stages compile in turn, as the batch gets to them."""
    runs = {
        (tuple((step.op.node.op, len(step.inputs)) for step in calls if isinstance(step, Call)), on)
        for block in {*program.blocks, *program.collectors}
        for calls in (block.body[run.places.start : run.places.stop] for run in block.runs)
        for on in {not block.only_collects, not block.only_collects and block.recompute == "none"}
    }
    shares = sum(1 if has_backward else 0.5 for _, has_backward in runs)
    return shares * program.mesh.pp * (cluster.compiler or Compiler()).compile_s


def with_compiled_runs(block: BlockProgram, costs: list[OpCost], cluster: Cluster) -> list[OpCost]:
    """A run's last op bears it all. Backward reads the inputs again, and writes their gradients."""
    costs, compiler = list(costs), cluster.compiler or Compiler()

    def kernel(nbytes: int, apart: list[Work]) -> Work:
        """Its ops may read only a slice of an input."""
        seconds = min(cluster.memory_s(nbytes), sum(work.device_s for work in apart))
        return Work(compiler.slowdown * seconds, compiler.calls * any(w.calls for w in apart))

    for places, inputs, outputs in block.runs:
        own = costs[places.start : places.stop]
        sizes = {
            register: size
            for at, cost in zip(places, own)
            for register, size in zip((*block.body[at].inputs, *block.body[at].outputs), cost.sizes)
        }
        read, written = (sum(map(sizes.__getitem__, side)) for side in (inputs, outputs))
        for at in places:
            costs[at] = replace(costs[at], forward=Work(), backward=Work())
        costs[at].forward = kernel(read + written, [cost.forward for cost in own])
        costs[at].backward = kernel(2 * read + written, [cost.backward for cost in own])
    return costs
