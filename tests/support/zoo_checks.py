"""What is checked for each model of the zoo, by the tests and by benchmarks/zoo.py."""

import math
from dataclasses import replace

from exactness import assert_exact, built, capture_here, plan_for, random_plan

from autopar.frontend.job import Job, default_loss
from autopar.ir.ops.experts import experts
from autopar.ir.placement import Place, Shard, window
from autopar.ir.sharding.data_axes import mentions_batch, split_rows
from autopar.ir.sizes import Sym
from autopar.planner.tune import tune
from autopar.runtime.lower.lower import lower
from autopar.runtime.lower.passes.gradient_merge import RowsCoupled

MICRO_BATCHES = "gradient_merge.micro_batches"


class Subject:
    """One entry of the zoo, captured once."""

    def __init__(self, entry):
        self.entry, self.model = entry, built(entry.build)
        self.batches = [entry.batch(seed) for seed in range(2)]
        self.graph = capture_here(self.model, default_loss, self.batches[0])

    def plan(self, mesh, strategy=None, seed=None):
        return plan_for(self.model, self.graph, mesh, strategy, seed)

    def fixed_sizes(self):
        """Which of rows and sequence length would need a new capture if they changed."""
        fixed = set()
        for value in self.graph.inputs:
            if not isinstance(value.shape[0], Sym):
                fixed.add("rows")
            if value.ndim == 2 and not value.dtype.is_floating_point:
                fixed |= set() if isinstance(value.shape[1], Sym) else {"length"}
        return sorted(fixed)

    def ops_that_gather_rows(self):
        """Those that run whole under dp, on something that was split or has a dim of rows."""
        split, found = set(), set()
        for block, options in zip(self.graph.blocks, split_rows(self.graph)):
            for node, option in zip(block.nodes, options):
                sizes = [size for value in node.inputs for size in value.shape]
                if option is not None:
                    placed = zip(node.outputs, option.outputs)
                    split.update(value for value, where in placed if isinstance(where, Shard))
                elif not split.isdisjoint(node.inputs) or any(map(mentions_batch, sizes)):
                    found.add(node.op_name)
        return sorted(found)

    def couples_rows(self):
        try:
            lower(self.graph, self.plan("dp=1", {MICRO_BATCHES: 2}))
        except RowsCoupled:
            return True
        return False

    def block_weight_share(self):
        """Of the layers' weights, what the fuller rank holds under the textbook tp=2."""
        layers = {block.name for block in self.graph.blocks if block.is_layer}
        weights = [w for w in self.plan("tp=2").weights.values() if layers & set(w.blocks)]
        held = sum(window(w.shape, w.layout, Place({}, {"tp": 2}, {})).numel for w in weights)
        return held / sum(math.prod(w.shape) for w in weights)

    def searched_plan(self, ranks):
        return tune(Job(self.model, self.batches[0]), f"{ranks}xa100-80g", trials=4).best

    def random_plans(self, ranks, seeds):
        routed = any(node.op is experts for node in self.graph.nodes())
        axes = ("dp", "tp", "tp", "pp", "sep", *["ep"] * routed)
        plans = [random_plan(self.plan, s, ranks, len(self.graph.blocks), axes) for s in seeds]
        if self.couples_rows():
            return [replace(p, strategy=p.strategy.updated({MICRO_BATCHES: 1})) for p in plans]
        return plans

    def assert_exact(self, plans):
        assert_exact(self.entry.build, self.batches, plans, collectives=False)
