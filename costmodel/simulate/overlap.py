"""How long a block waits for its collectives, where some run beside its other work."""

from collections import deque
from collections.abc import Mapping, Sequence

from autopar.costmodel.hardware.cluster import Cluster
from autopar.ir.ops.base import Stage
from autopar.ir.ops.cost import Work
from autopar.runtime.lower.partition import Call, Move


def exposed_s(
    body: Sequence[Call | Move],
    works: Sequence[Work],
    collectives_s: Mapping[int, float],
    cluster: Cluster,
    backward: bool = False,
    weight_grads: Sequence[Work] = (),
) -> float:
    """In one direction. `weight_grads` are given where they run within backward."""
    if not any(body[at].overlap for at in collectives_s):
        return sum(collectives_s.values())
    now = stream = exposed = deferred = 0.0
    under_way = deque[float]()
    for at in range(len(body))[:: -1 if backward else 1]:
        step, seconds = body[at], collectives_s.get(at, 0.0)
        node = step.op.node if isinstance(step, Call) else None
        if isinstance(node, Stage) and step.overlap:
            starts, awaits = (node.awaits, node.starts) if backward else (node.starts, node.awaits)
            if awaits and not node.carries:
                now, deferred = now + deferred, 0.0
            ready = max([now, *(under_way.popleft() for _ in range(awaits))])
            now, exposed = ready + works[at].device_s, exposed + ready - now
            for _ in range(starts):
                under_way.append(stream := max(stream, now) + seconds / starts)
            seconds *= 1 - cluster.overlap
        else:
            now += works[at].device_s
            if step.overlap:
                hidden = cluster.overlap * min(seconds, deferred)
                seconds, now, deferred = seconds - hidden, now + deferred, 0.0
            elif weight_grads and isinstance(step, Call):
                deferred += weight_grads[at].device_s * step.defer
                now += weight_grads[at].device_s * (not step.defer)
        now, exposed = now + seconds, exposed + seconds
    return exposed
