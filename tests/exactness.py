"""Runs plans on real ranks beside the unmodified model in one process."""

import random
import warnings

import torch
import torch.distributed as dist

from autopar.ir.capture import capture
from autopar.ir.completion import complete, tp_choices
from autopar.ir.context import DistContext
from autopar.ir.job import default_loss
from autopar.ir.mesh import ProcessMesh, parse_degrees
from autopar.ir.precision import Precision
from autopar.ir.stages import even_cuts
from autopar.ir.strategy import Strategy
from autopar.runtime.engine import Engine

TOLERANCE = 1e-4


def hand_plan(model, batch, mesh, strategy=None, compute_loss=None, seed=None):
    """Textbook dist attrs and even cuts on `mesh`; with a `seed`, random dist attrs and cuts."""
    mesh, strategy = ProcessMesh(**parse_degrees(mesh)), Strategy.of(strategy)
    graph = capture(model, compute_loss or default_loss, batch, Precision.of(strategy.amp))
    stages = mesh.pp * (strategy.pipeline.virtual_stages if mesh.pp > 1 else 1)
    parallel = strategy.mp_optimization.sequence_parallel
    choices = tp_choices(graph, parallel, split_weights=seed is None)
    if seed is None:
        tp, cuts = complete(choices, mesh.tp, textbook=True), even_cuts(graph, stages)
    else:
        chance = random.Random(seed)
        tp = tuple(tuple(map(chance.choice, block.allowed)) for block in choices)
        cuts = tuple(sorted(chance.sample(range(1, len(graph.blocks)), stages - 1)))
    dtypes = {name: p.dtype for name, p in model.named_parameters()}
    return DistContext.of(graph, mesh, strategy, dtypes, tp, cuts)


def built(build):
    torch.manual_seed(0)
    return build()


def relative_error(ours, theirs, floor):
    assert ours.shape == theirs.shape
    if not theirs.numel():
        return 0.0
    return float((ours.double() - theirs.double()).abs().max() / max(theirs.abs().max(), floor))


def assert_tensors_match(ours, theirs, tolerance=TOLERANCE, what=""):
    """Relative to each tensor's largest element; a gradient that is zero but for rounding is
    measured against a thousandth of the largest of all."""
    assert ours.keys() == theirs.keys(), f"{what}: {ours.keys() ^ theirs.keys()}"
    floats = [t for t in theirs.values() if t.numel() and t.is_floating_point()]
    floor = max(1e-3 * max(float(t.abs().max()) for t in floats), 1e-12)
    for name, expected in theirs.items():
        error = relative_error(ours[name], expected, floor)
        assert error <= tolerance, f"{what}: {name} is off by {error:.1e}"


def assert_matches_one_process(build, batches, context, compute_loss=None, lr=0.1, clip=1.0):
    """On every rank. Compares each step's loss, gradients and norm, and the final weights."""
    what = f"{context.mesh} {context.strategy}"
    model, serial = built(build), built(build)
    optimizer, serial_optimizer = (torch.optim.SGD(m.parameters(), lr=lr) for m in (model, serial))
    engine = Engine(model, compute_loss, optimizer, context, max_grad_norm=clip)
    for batch in batches:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the whole model is in eval mode")
            loss = engine.forward_backward(batch)
        gradients = engine.full_gradients()
        engine.update()
        if dist.get_rank() != 0:
            continue
        serial_loss = (compute_loss or default_loss)(serial, batch)
        serial_loss.backward()
        expected = {n: p.grad for n, p in serial.named_parameters() if p.grad is not None}
        norm = torch.cat([g.double().flatten() for g in expected.values()]).norm()
        assert relative_error(loss, serial_loss.detach(), 1e-6) <= TOLERANCE, (
            what,
            loss,
            serial_loss,
        )
        assert_tensors_match(gradients, expected, what=what)
        assert relative_error(engine.grad_norm, norm, 1e-6) <= TOLERANCE, (
            what,
            engine.grad_norm,
            norm,
        )
        if clip is not None:
            torch.nn.utils.clip_grads_with_norm_(serial.parameters(), clip, norm.float())
        serial_optimizer.step()
        serial_optimizer.zero_grad()
    state = engine.full_state_dict()
    if dist.get_rank() == 0:
        assert_tensors_match(state, serial.state_dict(), what=what)
    return engine


def check_plans(build, batches, plans, compute_loss=None):
    """For `run_ranks`. Each plan is a DistContext, or `hand_plan`'s (mesh, strategy, seed)."""
    for plan in plans:
        if not isinstance(plan, DistContext):
            mesh, strategy, seed = plan
            plan = hand_plan(built(build), batches[0], mesh, strategy, compute_loss, seed)
        assert_matches_one_process(build, batches, plan, compute_loss)
