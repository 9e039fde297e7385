"""Each toggle leaves the same mark on the Program, whatever the others are."""

import itertools
import random

from exactness import built, capture_here, plan_for
from small_models import mixtral, tokens

from autopar.frontend.job import default_loss
from autopar.ir.ops.base import Stage
from autopar.ir.ops.fused_loss import linear_cross_entropy
from autopar.runtime.lower.lower import lower
from autopar.runtime.lower.partition import Call


def layers(program):
    return [own for own, block in zip(program.blocks, program.graph.blocks) if block.is_layer]


def is_whole(call):
    return not isinstance(call.op.node, Stage)


def calls(program, test):
    """In each layer, by name. The experts' stages are their own toggle's mark."""
    return [
        sorted(
            step.op.node.op_name
            for step in layer.body
            if isinstance(step, Call) and is_whole(step) and test(step)
        )
        for layer in layers(program)
    ]


def compiled(program):
    """Up to the experts, whose overlap reorders what follows, and so which ops are neighbours."""
    every = ([step for step in layer.body if isinstance(step, Call)] for layer in layers(program))
    return [
        [call.op.node.op_name for call in itertools.takewhile(is_whole, some) if call.run]
        for some in every
    ]


def tasks(program, kind):
    return [
        sum(task.kind == kind for some in chunk.tasks.values() for task in some) > 0
        for chunk in program.chunks
    ]


MARKS = {
    ("compile.enable", True): compiled,
    ("fused_passes.linear_cross_entropy", True): lambda p: sum(
        node.op is linear_cross_entropy for node in p.graph.nodes()
    ),
    ("recompute.mode", "selective"): lambda p: (
        [layer.recompute for layer in layers(p)],
        calls(p, lambda call: call.keep),
    ),
    ("pipeline.schedule", "zero_bubble"): lambda p: tasks(p, "weight_grads"),
    ("mp_optimization.allreduce_matmul_grad_overlapping", True): lambda p: calls(
        p, lambda call: call.defer
    ),
    ("ep_optimization.overlap", True): lambda p: [
        sum(isinstance(step, Call) and step.overlap for step in layer.body) for layer in layers(p)
    ],
    ("sharding.stage", 3): lambda p: {bucket.sharding for bucket in p.buckets},
    ("offload.optimizer", True): lambda p: {bucket.offloads for bucket in p.buckets},
    ("offload.activations", True): lambda p: [layer.offload for layer in layers(p)],
    ("gradient_merge.micro_batches", 2): lambda p: p.micro_batches,
}


def test_no_toggle_changes_what_another_does():
    model = built(mixtral)
    graph = capture_here(model, default_loss, tokens())

    def marks(chosen):
        program = lower(graph, plan_for(model, graph, "dp=2,tp=2,pp=2,ep=2", dict(chosen)))
        return {toggle: mark(program) for toggle, mark in MARKS.items()}

    off, alone = marks([]), {toggle: marks([toggle])[toggle] for toggle in MARKS}
    assert [toggle for toggle in MARKS if alone[toggle] == off[toggle]] == []
    larger = [random.Random(count).sample([*MARKS], count) for count in range(3, len(MARKS) + 1)]
    for chosen in [*itertools.combinations(MARKS, 2), *larger]:
        assert marks(chosen) == off | {toggle: alone[toggle] for toggle in chosen}, chosen
