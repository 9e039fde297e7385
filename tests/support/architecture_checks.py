"""Runs tiny architectures on two ranks, under dp, tp and pp, beside one process."""

import contextlib
import copy
import json
import time
import warnings

import torch.distributed as dist
import transformers
from architectures import DoesNotTrain, tiny
from exactness import TOLERANCE, assert_tensors_match, capture_here, plan_for, relative_error

from autopar.engine import Engine
from autopar.errors import CaptureError, PlanError
from autopar.frontend.job import default_loss
from autopar.ir.batch import map_tensors
from autopar.runtime.ranks.launch import run_ranks

PLANS = {
    "dp=2": {"sharding.stage": 3},
    "tp=2": {},
    "pp=2": {"gradient_merge.micro_batches": 2},  # Where rows meet, the Engine runs one.
}


class Wrong(Exception):
    pass


def _compare(model, batch):
    graph = capture_here(model, default_loss, batch)
    serial = copy.deepcopy(model)
    expected_loss = default_loss(serial, copy.deepcopy(batch))
    expected_loss.backward()
    expected = {n: p.grad for n, p in serial.named_parameters() if p.grad is not None}
    # Capture guards these, so they must hold after it.
    is_guarded = bool(graph.signature.values.calls)
    for mesh, strategy in PLANS.items():
        context = plan_for(model, graph, mesh, strategy)
        engine = Engine(copy.deepcopy(model), context=context)
        if mesh != "dp=2":  # One plan captures for itself, as a user's would.
            engine.programs["train"].add(graph)
        loss, gradients, error = engine.forward_backward(batch), engine.full_gradients(), [None]
        if dist.get_rank() == 0:
            try:
                assert relative_error(loss, expected_loss.detach(), 1e-6) <= TOLERANCE, "the loss"
                assert_tensors_match(gradients, expected, what=mesh)
            except AssertionError as difference:
                error = [str(difference)[:300]]
        dist.broadcast_object_list(error, 0)
        if error[0]:
            raise Wrong(error[0])
    return is_guarded


def outcome_of(name):
    """On every rank."""
    try:
        subject = tiny(name)
    except DoesNotTrain as error:
        return {"outcome": "does not train", "reason": str(error)}
    found = {"outcome": "exact", "lacks_media": subject.lacks_media}
    try:
        with contextlib.suppress(Wrong):
            return found | {"reads_values": _compare(subject.model, subject.batch)}
        # A gradient that is zero but for rounding, as before a batch norm, needs more digits.
        wide = map_tensors(subject.batch, lambda x: x.double() if x.is_floating_point() else x)
        return found | {"reads_values": _compare(subject.model.double(), wide), "in": "fp64"}
    except Wrong as error:
        return found | {"outcome": "wrong", "reason": str(error)}
    except (CaptureError, PlanError) as error:
        is_named = "Check that the loss runs" not in str(error)
        return found | {"outcome": "refused" if is_named else "crash", "reason": str(error)}


def _run(names, log):
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    for name in names:
        began_s = time.monotonic()
        found = outcome_of(name) | {"name": name, "seconds": round(time.monotonic() - began_s, 1)}
        if dist.get_rank() == 0:
            with log.open("a") as file:
                print(json.dumps(found), file=file)


def sweep(names, log, at_once=40):
    """Each name's outcome. `log` is a new file, which keeps them if the ranks crash."""
    log.touch()
    while True:
        done = {row.pop("name"): row for row in map(json.loads, log.read_text().splitlines())}
        if not (left := [name for name in names if name not in done]):
            return done
        try:
            run_ranks(_run, 2, left[:at_once], log, share_gpus=True)
        except Exception as error:
            name = left[len(log.read_text().splitlines()) - len(done)]
            notes = "\n".join(getattr(error, "__notes__", ()))[-1500:]
            found = {"name": name, "outcome": "crash", "reason": f"{error!r}\n{notes}"}
            with log.open("a") as file:
                print(json.dumps(found), file=file)
