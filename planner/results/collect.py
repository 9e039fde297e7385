"""Gathers what a search found: the front, each plan's prediction, and the facts for reports."""

import math
import shlex
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from autopar.costmodel.routing_sample import RoutingSample
from autopar.costmodel.simulate.compiled import compile_s
from autopar.costmodel.simulate.step import Prediction, pricer_for
from autopar.costmodel.throughput import throughput
from autopar.errors import CheckFailed
from autopar.ir.mesh import ProcessMesh
from autopar.ir.ops.base import STAGED
from autopar.ir.ops.expert_loads import busiest_load
from autopar.ir.plan.context import DistContext
from autopar.ir.plan.precision import Precision
from autopar.ir.plan.strategy import Strategy
from autopar.ir.sharding.coupling import split_in_time
from autopar.ir.sizes import concrete
from autopar.planner.expert_layouts import expert_layouts
from autopar.planner.report.answers import EXPECTED_ERROR, why_it_wins
from autopar.planner.report.phrases import describe, plural
from autopar.planner.results.rank_mapping import rank_mapping
from autopar.planner.results.result import FORMAT, Result, entry
from autopar.planner.search.score import Scored, Scorer
from autopar.planner.search.space import (
    DEGREE,
    LEVEL,
    MICRO_BATCHES,
    MODE,
    SEQUENCE,
    STAGE,
    VIRTUAL,
    Candidate,
    Space,
)
from autopar.runtime.lower.collectives import count_collectives
from autopar.runtime.lower.partition import Call
from autopar.units import format_bytes, format_seconds

MAX_FRONT = 12
_MAX_TRACED_ACTIONS = 6000
_WORTH_A_RISK = 0.995  # Of the winner's time.


def pareto_front(scored: Iterable[Scored], most: int = MAX_FRONT) -> list[Scored]:
    """Fastest first. A point must save 2% of memory, unless it is the smallest of all."""
    ranked = sorted(scored, key=lambda s: (s.time_s, s.memory_bytes))
    front, smallest = ranked[:1], min(ranked, key=lambda s: s.peak_bytes)
    for one in ranked:
        if one.peak_bytes < 0.98 * front[-1].peak_bytes or (one is smallest is not front[0]):
            front.append(one)

    def gain(at: int) -> float:
        before, one, after = front[at - 1 : at + 2]
        return math.log(before.peak_bytes / one.peak_bytes) * math.log(after.time_s / one.time_s)

    while len(front) > most:
        del front[min(range(1, len(front) - 1), key=gain)]
    return front


def plan_of(scorer: Scorer, scored: Scored) -> DistContext:
    plan, space = scorer.context(scored), scorer.space
    predicted = _predicted(scorer, scored.candidate, scored.prediction) | {
        "cluster": space.cluster.name,
        "memory_cap_bytes": scorer.memory_cap,
    }
    program = scorer.program(scored.candidate, folded=False)
    predicted["compile_s"] = compile_s(program, space.cluster)
    counts, sizes = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    rank, device_type = plan.mesh.rank_at({}), space.cluster.device_type
    sent = count_collectives(program, rank, device_type)
    for (op, group, size), count in sent.items():
        counts[op, str(group)] += count
        sizes[op, str(group)] += count * size
    predicted["collectives"] = [
        {"op": op, "group": group, "count": count, "bytes": sizes[op, group]}
        for (op, group), count in counts.items()
    ]
    return replace(plan, predicted=predicted, rank_mapping=rank_mapping(plan.mesh, space.cluster))


def _plain(scorer: Scorer, mesh: ProcessMesh) -> Candidate:
    """What a script without a plan does: every Strategy field at its default but precision."""
    defaults = {k: v for k, v in Strategy().to_dict().items() if not k.startswith("amp.")}
    return Candidate(
        mesh, defaults | {LEVEL: scorer.space.first_variant.level, DEGREE: mesh.dp}, None, ()
    )


def _replicated_ops(scorer: Scorer, best: Scored) -> list[dict[str, Any]]:
    """Ops without a rule, and the time that they and the moves into them take in a step."""
    program = scorer.program(best.candidate)
    pricer = pricer_for(program, scorer.space.cluster)
    seconds: dict[str, float] = defaultdict(float)
    places: dict[str, str] = {}
    for (kind, lowered), repeats in Counter(
        (b.pattern, p) for b, p in zip(program.graph.blocks, program.blocks)
    ).items():
        moves = {move.outputs[0]: move for move in lowered.moves()}
        calls = (step for step in lowered.body if isinstance(step, Call))
        for call in (c for c in calls if not (c.op.whole or c.op).node.rule.known):
            cost = pricer.op(kind, call.op, False)
            each = cost.forward.plus(cost.backward).seconds(pricer.cluster)
            each += sum(
                pricer.collectives_s(moves[r], back)
                for r in call.inputs
                if r in moves
                for back in (False, True)
            )
            seconds[call.op.node.op_name] += each * repeats * program.micro_batches
            places.setdefault(call.op.node.op_name, call.op.node.module)
    return [
        {"op": op, "module": places[op], "seconds": total}
        for op, total in sorted(seconds.items(), key=lambda pair: -pair[1])
    ]


def _routing_notes(scorer: Scorer, best: Scored) -> Iterator[str]:
    graph, strategy = scorer.space.example_graph, scorer.strategy(best.candidate)
    if first_s := best.prediction.first_pass_s:
        yield (
            f"{split_in_time(graph).meeting} needs all rows of the batch, so each step starts with "
            f"a first forward pass: {format_seconds(first_s)}, or {first_s / best.time_s:.0%} of "
            "it. A loss that is a sum over rows needs none."
        )
    mesh, options = best.candidate.mesh, strategy.ep_optimization
    ranks, experts = mesh.ep * mesh.tp**options.fold_tp, scorer.space.limits["ep"][0]
    if min(ranks, experts) > 1:
        ids = next(node.inputs[1] for node in graph.nodes() if node.op in STAGED)
        choices = concrete(ids.shape, graph.example)[1]
        excess = busiest_load(options.load_spread, experts, ranks, choices) - 1
        sample = scorer.space.routing
        basis = "is priced with" if sample else "is assumed to get"
        yield (
            f"the busiest of the {ranks} ranks that share a layer's experts {basis} "
            f"{excess:.0%} more than an even load (ep_optimization.load_spread="
            f"{options.load_spread:g}{_sampled(sample)}). autopar run reports what it sees."
        )


def _riskier(scorer: Scorer, best: Scored) -> list[Scored]:
    """The fastest plan that fits only if the doubt comes to nothing, if that gains."""
    fastest = min(filter(scorer.may_fit, scorer.scored.values()), key=lambda one: one.time_s)
    return [fastest] * (fastest.time_s < _WORTH_A_RISK * best.time_s)


def _risk_notes(scorer: Scorer, best: Scored, riskier: list[Scored]) -> Iterator[str]:
    def margin(one: Scored) -> str:
        spare = scorer.space.cluster.memory_bytes - one.peak_bytes
        doubt = format_bytes(one.prediction.doubt_bytes)
        return f"it leaves {format_bytes(spare)} free, and {doubt} is in doubt"

    if best.prediction.is_risky:
        yield f"the winner may run out of memory: {margin(best)}. More devices would make room."
    for one in riskier:
        yield (
            f"plan 0 takes {1 - one.time_s / best.time_s:.1%} less time than the winner, but may "
            f"run out of memory: {margin(one)}. The report has its command."
        )


def _sampled(sample: RoutingSample | None) -> str:
    if not sample:
        return ""
    tokens, routers = plural(sample.tokens, "token"), plural(sample.layers, "router")
    return f", measured on {tokens} of the example batch in the first {routers}"


def _owner_notes(scorer: Scorer, best: Scored) -> Iterator[str]:
    mesh, whole = best.candidate.mesh, scorer.space.optimizer.whole
    said = f"the optimizer steps {plural(len(whole), 'weight')} whole"
    if whole and (mesh.tp > 1 or mesh.ep > 1 or best.candidate.settings[STAGE]):
        yield f"{said}: each that is split has one owner, which keeps its state."
    elif whole and mesh.replicas > 1:
        yield f"{said}, on every replica; sharding would share that work."


def _compile_notes(scorer: Scorer, best: DistContext) -> Iterator[str]:
    if seconds := best.predicted["compile_s"]:
        is_assumed = scorer.space.cluster.compiler is None
        yield (
            f"the first step takes about {seconds:.0f} s more, to compile."
            + " That time and the gain are assumed: autopar calibrate measures both." * is_assumed
        )


def _timeline(scorer: Scorer, scored: Scored) -> dict[str, Any]:
    """A long schedule is cut short, since its middle only repeats."""
    candidate, count = scored.candidate, scored.candidate.settings[MICRO_BATCHES]
    events = scorer.predict(candidate, trace=True).timeline
    played = len({event[3] for event in events})
    kept = max(_MAX_TRACED_ACTIONS * played // len(events) // 2, 1)
    kept = kept if played == count else min(kept, played // 2 - 1)
    shown = [e for e in events if e[3] < kept or e[3] >= count - kept]
    complete = played == count and len(shown) == len(events)
    return {"micro_batches": count, "complete": complete, "events": shown}


def _predicted(scorer: Scorer, candidate: Candidate, prediction: Prediction) -> dict[str, Any]:
    space, devices = scorer.space, candidate.mesh.world_size
    rates = throughput(space.example_graph, space.cluster, devices, prediction.step_time_s)
    return prediction.to_dict(scorer.memory_cap) | rates


def _without_stages(scorer: Scorer, candidate: Candidate, prediction: Prediction) -> dict[str, Any]:
    return {k: v for k, v in _predicted(scorer, candidate, prediction).items() if k != "stages"}


def _beside_experts(scorer: Scorer, best: DistContext, search: Mapping[str, Any]) -> dict[str, Any]:
    """A search that was cut short, or only drew plans, spends no more time on them."""
    found = expert_layouts(
        scorer, not search["stopped_early"] and search.get("sampler") != "random"
    )
    layouts: list[Mapping[str, Any]] = [
        {
            "name": name + " × ep" * (one.candidate.mesh.ep > 1),
            "mesh": one.candidate.mesh.degrees,
            "strategy": scorer.strategy(one.candidate).to_dict(),
            "predicted": _without_stages(scorer, one.candidate, one.prediction),
        }
        for name, one in found.items()
        if one
    ]
    unfit = [name for name, one in found.items() if not one]
    return {"expert_layouts": layouts, "why": why_it_wins(entry(best), layouts, unfit)}


def assumptions(space: Space) -> Iterator[str]:
    """What the user left out, and is unlikely to mean."""
    job, on_gpu = space.job, space.cluster.device_type == "cuda"
    if left := [f"{flag} {size}" for flag, size in job.assumed_sizes.items()]:
        yield f"this assumes {' '.join(left)}. Give your own: the plan depends on it."
    if on_gpu and "amp.dtype" not in space.pinned and {*space.dtypes.values()} == {torch.float32}:
        yield "this is planned in fp32, the model's own. --precision bf16 is far faster on a GPU."


def model_facts(space: Space) -> dict[str, Any]:
    job = space.job
    sizes = [f"--{name} {size}" for name, size in zip(("batch", "seq"), job.sizes) if size]
    return {
        "name": job.name,
        "arguments": " ".join([shlex.quote(job.source or "model.py"), *sizes]),
        "parameters": sum(p.numel() for p in job.model.parameters()),
        "blocks": len(space.example_graph.blocks),
        "distinct_blocks": len(space.example_graph.patterns),
    }


def collect(scorer: Scorer, search: Mapping[str, Any]) -> Result:
    space, cluster = scorer.space, scorer.space.cluster
    fitting = sorted(filter(scorer.fits, scorer.scored.values()), key=scorer.order)
    best, riskier = fitting[0], _riskier(scorer, fitting[0])
    front = riskier + pareto_front(fitting, MAX_FRONT - len(riskier))
    kinds = {
        (str(s.candidate.mesh), s.candidate.settings[STAGE], s.candidate.settings[SEQUENCE]): s
        for s in reversed(fitting)
    }
    plans = [plan_of(scorer, scored) for scored in front]
    winner = plans[len(riskier)]
    alone, parallel = (
        _plain(scorer, ProcessMesh()),
        _plain(scorer, space.mesh({"dp": cluster.devices})),
    )
    baselines = {
        name: _without_stages(scorer, plain, scorer.predict(plain))
        for name, plain in (("data_parallel", parallel), ("one_device", alone))
    }

    def remarks_on(scored: Scored, plan: DistContext) -> dict[str, Any]:
        """The facts that depend on which plan wins."""
        notes = [*cluster.warnings, *assumptions(space), *filter(None, [space.coupling])]
        notes += [*_routing_notes(scorer, scored), *_owner_notes(scorer, scored)]
        notes += [*_risk_notes(scorer, scored, riskier), *_compile_notes(scorer, plan)]
        single = baselines["one_device"]
        is_safe = single["fits"] and not single["risky"]
        if cluster.devices > 1 and is_safe and single["step_time_s"] < scored.time_s:
            notes.append(
                f"one device would be faster than these {cluster.devices}: "
                "try --devices 1, or a larger batch."
            )
        return {"replicated_ops": _replicated_ops(scorer, scored), "notes": notes}

    facts: dict[str, Any] = {
        "search": {
            "evaluations": len(scorer.scored),
            "pinned": {"mesh": space.degrees, "strategy": space.pinned},
            **search,
        },
        "model": model_facts(space),
        "cluster": {
            "name": cluster.name,
            "devices": cluster.devices,
            "nodes": cluster.nodes,
            "basis": cluster.basis,
            "memory_bytes": cluster.memory_bytes,
            "memory_cap_bytes": scorer.memory_cap,
        },
        "baselines": baselines,
        **_beside_experts(scorer, winner, search),
        "expected_error": EXPECTED_ERROR[cluster.device_type],
        **remarks_on(best, winner),
    }
    details = {
        "format": FORMAT,
        "timelines": [_timeline(scorer, scored) for scored in front],
        "limits": {
            axis: {"at_most": size, "why": why} for axis, (size, why) in space.limits.items()
        },
        "meshes": [str(mesh) for mesh in space.meshes],
        "tried": [
            {
                "mesh": scored.candidate.mesh.degrees,
                "strategy": dict(scored.candidate.settings),
                "source": scored.source,
                "at_s": round(scored.at_s, 3),
                "predicted": _without_stages(scorer, scored.candidate, scored.prediction),
            }
            for scored in scorer.scored.values()
        ],
    }
    facts["search"]["seconds"] = time.monotonic() - scorer.started

    def finalists(count: int) -> list[tuple[DistContext, dict[str, Any]]]:
        chosen = sorted(kinds.values(), key=scorer.order)[:count]
        return [(plan := plan_of(scorer, one), remarks_on(one, plan)) for one in chosen]

    return Result(plans, winner, facts, details, cluster, finalists)


def nothing_fits(scorer: Scorer, other_way: str | None = None) -> CheckFailed:
    space = scorer.space
    smallest = min(scorer.scored.values(), key=lambda s: s.peak_bytes)
    kinds = smallest.prediction.to_dict(scorer.memory_cap)["memory_bytes"]
    parts = ", ".join(
        f"{format_bytes(size)} {kind}" for kind, size in Counter(kinds).most_common() if size
    )
    ways = [other_way or f"{2 * space.cluster.devices} devices"]
    if max(kinds, key=kinds.get) == "activations":
        ways.insert(0, "a smaller batch or sequence")
    if space.coupling:
        ways.insert(0, "a model whose rows meet only in its loss, which allows micro-batches")
    if not Precision.of(space.strategy.amp).mixed and any(
        d.itemsize >= 4 for d in space.dtypes.values()
    ):
        ways.insert(0, "--precision bf16")
    if space.degrees or {STAGE, MODE, MICRO_BATCHES, VIRTUAL} & space.pinned.keys():
        ways.insert(0, "fewer pins")
    if scorer.memory_cap < 1024:
        ways = [f"--memory {scorer.memory_cap}GiB: a number without a unit counts bytes"]
    elif smallest.peak_bytes <= space.cluster.memory_bytes:
        ways.append("a higher --memory")
    plan = describe(smallest.candidate.mesh, scorer.strategy(smallest.candidate))
    why = f"       It has one micro-batch, since {space.coupling}\n" if space.coupling else ""
    return CheckFailed(
        f"no plan fits in {format_bytes(scorer.memory_cap)} on {space.cluster.name}. "
        f"The smallest needs {format_bytes(smallest.peak_bytes)}, "
        f"{format_bytes(smallest.peak_bytes - scorer.memory_cap)} more\n"
        f"       ({plan}; {parts}).\n"
        f"{why}"
        f"       Try {', '.join(ways[:-1])}{' or ' * (len(ways) > 1)}{ways[-1]}."
    )
