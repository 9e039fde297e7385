"""Every layout turns into every other, forwards and backwards, whatever the sizes."""

import itertools

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from autopar.ir.graph import Value
from autopar.ir.mesh import ProcessMesh
from autopar.ir.placement import PARTIAL, REPLICATE, Place, Shard, layout_of, window
from autopar.ir.sizes import BATCH
from autopar.runtime.checks.collective_log import CollectiveLog
from autopar.runtime.execute.moves import Reshard, bind_steps, run_steps
from autopar.runtime.lower.groups import wire_op
from autopar.runtime.lower.reshard import collective_of, reshard_steps
from autopar.runtime.ranks.launch import run_ranks
from autopar.runtime.ranks.links import Communicator

VALUE, ENV = Value((BATCH, 6), torch.float32), {"b": 3}
# The rows; the columns; and the columns' two factors. Some of their shards are uneven or empty.
PLACEMENTS = [
    REPLICATE,
    PARTIAL,
    Shard(0, 1, BATCH),
    Shard(1, 1, 6),
    Shard(1, 1, 2),
    Shard(1, 2, 3),
]


def possible(layout):
    shards = [placement for _, placement in layout if isinstance(placement, Shard)]
    return all(a.coexists(b) for a, b in itertools.combinations(shards, 2))


def layouts(axes):
    choices = itertools.product(PLACEMENTS, repeat=len(axes))
    return list(filter(possible, (layout_of(dict(zip(axes, choice))) for choice in choices)))


def gradient_of(layout):
    return tuple(pair for pair in layout if pair[1] is not PARTIAL)


def spread(whole, layout, place):
    """This rank's part. Partial sums get unequal addends, which cancel along each axis."""
    for axis in (axis for axis, placement in layout if placement is PARTIAL):
        ranks, index = place.degrees[axis], place.coordinates[axis]
        whole = whole * (index + 1 if index else 2 - ranks * (ranks + 1) // 2)
    return window(VALUE.shape, layout, place).take(whole).clone()


def check_pairs(mesh):
    links = Communicator(mesh, torch.device("cpu"))
    place = Place(ENV, mesh.degrees, links.coordinates)
    whole = torch.arange(1.0, 19).view(3, 6)
    pairs = list(itertools.product(layouts([a for a in ("sep", "tp") if mesh[a] > 1]), repeat=2))
    results = []
    for source, target in pairs:
        there = reshard_steps(source, target)
        back = reshard_steps(gradient_of(target), gradient_of(source))
        steps, back_steps = (bind_steps(s, VALUE, place, links) for s in (there, back))
        x = spread(whole, source, place).requires_grad_()
        with CollectiveLog() as log:
            y = Reshard.apply(x, lambda x, steps=steps: run_steps(x, steps), (back_steps,))
            y.backward(spread(-whole, gradient_of(target), place))
        listed = filter(None, (collective_of(step, VALUE, place) for step in (*there, *back)))
        sizes = [(wire_op(c.op, "cpu"), c.bytes) for c in listed]
        assert [(entry.op, entry.bytes) for entry in log.entries] == sizes, (source, target)
        assert torch.equal(x.detach(), spread(whole, source, place)), (source, target)
        assert torch.equal(x.grad, spread(-whole, gradient_of(source), place)), (source, target)
        results.append(y.detach().clone())
    for (source, target), y in zip(pairs, results):
        for axis in (axis for axis, placement in target if placement is PARTIAL):
            links[axis].all_reduce(y.view(-1) if y.is_contiguous() else (y := y.contiguous()))()
        assert torch.equal(y, spread(whole, gradient_of(target), place)), (source, target)
    dist.barrier()
    return len(pairs)


@pytest.mark.parametrize(
    ("mesh", "pairs"),
    [
        (ProcessMesh(tp=4, ranks=(2, 0, 3, 1)), 6**2),
        (ProcessMesh(tp=2, sep=2), 32**2),
        pytest.param(
            ProcessMesh(tp=3, sep=2, ranks=(5, 0, 3, 1, 4, 2)), 32**2, marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_every_pair_of_layouts(mesh, pairs):
    assert run_ranks(check_pairs, mesh.world_size, mesh) == [pairs] * mesh.world_size


AXES = ("dp", "ep", "sep", "tp")
any_layout = st.sampled_from(layouts(AXES))


@given(any_layout, any_layout, st.tuples(*[st.integers(2, 3)] * 4), st.randoms())
def test_each_step_changes_one_axis_and_divides_what_the_others_leave(
    source, target, sizes, chance
):
    degrees = dict(zip(AXES, sizes))
    at = {axis: chance.randrange(size) for axis, size in degrees.items()}
    elements = torch.arange(18).view(3, 6)

    def held(layout, **moved):
        part = window(VALUE.shape, layout, Place(ENV, degrees, at | moved))
        return part.take(elements).flatten().tolist()

    now, steps = source, reshard_steps(source, target)
    for step in steps:
        before, after = (
            layout_of({**dict(step.others), step.axis: end}) for end in (step.source, step.target)
        )
        assert before == now and possible(after)
        for layout, end in ((before, step.source), (after, step.target)):
            if isinstance(end, Shard):
                parts = [held(layout, **{step.axis: i}) for i in range(degrees[step.axis])]
                assert sorted(itertools.chain(*parts)) == sorted(held(step.others))
        now = after
    assert now == target
    assert len(steps) <= 2 * len(AXES) and (steps or source == target)
