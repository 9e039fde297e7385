"""Plans drawn from all valid ones, unrefined: a baseline for the search, and a source of tests."""

import random
from typing import Any

from autopar.ir.stages import pinned_cuts
from autopar.planner.scoring import Candidate
from autopar.planner.space import LAYERS, LEVEL, MODE, TOGGLES, VIRTUAL, Space


def random_candidate(space: Space, chance: random.Random) -> Candidate:
    mesh = chance.choice(space.meshes)
    settings: dict[str, Any] = {}
    for toggle in TOGGLES:
        settings[toggle] = chance.choice(space.values(toggle, mesh, settings))
    graph, stages = space.graph(settings[LEVEL]), mesh.stages(settings[VIRTUAL])
    cuts = pinned_cuts(graph, space.strategy.pipeline.split_spec, stages)
    if settings[MODE] != "none" and space.chooses_layers:
        settings[LAYERS] = chance.randint(1, -(-len(graph.blocks) // mesh.pp))
    tp = None
    if mesh.tp > 1:
        choices = space.choices(settings)
        drawn = {one: tuple(map(chance.choice, one.allowed)) for one in dict.fromkeys(choices)}
        tp = tuple(drawn[one] for one in choices)
    cuts = cuts or tuple(sorted(chance.sample(range(1, len(graph.blocks)), stages - 1)))
    return Candidate(mesh, settings, tp, cuts)
