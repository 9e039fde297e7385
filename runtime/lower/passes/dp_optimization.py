"""Places each bucket's reduction after the last block that adds to it."""

from dataclasses import replace

from autopar.runtime.lower.program import Program, Task, Tasks


def reduce_gradients(program: Program) -> Program:
    """Up to stage 1 gradients add up locally, and are reduced once. Above, once a micro-batch."""
    options = program.strategy.dp_optimization
    if not program.graph.trains:
        return program
    parameters, buckets = program.graph.parameters, program.buckets
    uses = program.uses
    active = {
        at
        for at in {at for used in uses.values() for at in used}
        if any(parameters[name].requires_grad for name in buckets[at].offsets)
    }

    def during_backward(at: int) -> bool:
        bucket = buckets[at]
        one_chunk_a_rank = len(bucket.traits.chunks) == len(bucket.holders)
        return bucket.sharding >= 2 or (options.overlap_comm_calc and one_chunk_a_rank)

    early = set(filter(during_backward, active))

    def with_reductions(action: str, tasks: Tasks) -> Tasks:
        kind = {"B": "backward", "BW": "weight_grads"}.get(action)
        final = {
            at: task
            for task in tasks
            if task.kind == kind
            for at in uses[task.target]
            if at in early
        }
        listed: list[Task] = []
        under_way: list[int] = []
        for task in tasks:
            listed.append(task)
            if task.kind != kind:
                continue
            # A whole gradient buffer lives until its reduction is settled: one block later.
            listed += [Task("settle", at) for at in under_way]
            done = [at for at in reversed(uses[task.target]) if final.get(at) == task]
            listed += [Task("reduce", at, last_only=buckets[at].sharding < 2) for at in done]
            under_way = [at for at in done if buckets[at].sharding >= 2]
            if not options.overlap_comm_calc:
                listed += [Task("settle", at) for at in under_way]
                under_way = []
        return (*listed, *(Task("settle", at) for at in under_way))

    order = sorted(active, reverse=True)
    after = [Task(kind, at) for at in order if at not in early for kind in ("reduce", "settle")]
    after += [Task("settle", at) for at in order if at in early and buckets[at].sharding < 2]
    after += [Task("finish", at) for at in order]
    return replace(program.with_tasks(with_reductions), after=tuple(after))
