"""The error for a job that would fit its devices, if only their hosts had more memory."""

from autopar.errors import CheckFailed
from autopar.planner.report.phrases import describe
from autopar.planner.search.score import Scorer
from autopar.units import format_bytes


def host_falls_short(scorer: Scorer) -> CheckFailed | None:
    """Call when nothing fits. None if no plan that was scored fits the devices either."""
    cluster, cap = scorer.space.cluster, scorer.memory_cap
    near = [one for one in scorer.scored.values() if one.peak_bytes <= cap]
    if not near:
        return None
    least, host = min(near, key=lambda one: (one.host_bytes, one.time_s)), cluster.host_memory
    needed = (least.host_bytes + host.reserve_bytes) * cluster.devices_per_node
    plan = describe(least.candidate.mesh, scorer.strategy(least.candidate))
    if host.capacity_bytes:
        cause = f"the host's memory falls short: a node has {format_bytes(host.capacity_bytes)}"
        advice = f"Try more memory, or {2 * cluster.devices} devices. If a node has more, say so"
    else:
        cause = "only offload would, and the profile does not give the host's memory"
        advice = "Run autopar calibrate again, or give a node's memory"
    return CheckFailed(
        f"no plan fits in {format_bytes(cap)} on {cluster.name}; {cause}.\n"
        f"       The plan that offloads least needs {format_bytes(needed)} in each node: "
        f"{format_bytes(least.host_bytes)} for each GPU, and {format_bytes(host.reserve_bytes)} "
        f"for its process\n       ({plan}).\n"
        f"       {advice}, as in --host-memory {-(-needed // 2**30)}GiB."
    )
