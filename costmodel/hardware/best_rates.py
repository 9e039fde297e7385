"""A cluster whose kernels all run at the profile's best rates, for lower bounds."""

from dataclasses import replace

from autopar.costmodel.hardware.cluster import Cluster
from autopar.costmodel.hardware.device import Roofline
from autopar.costmodel.hardware.measurements import quickest_ops
from autopar.ir.graph import derived


class _Ideal(Cluster):
    unaligned_slowdown = 1


@derived
def at_best_rates(cluster: Cluster) -> Cluster:
    """Without fixed costs and idle tiles, so an op's parts take no less than the whole."""
    device = cluster.device

    def quickest(*kinds: str, dtype: str = "fp32") -> float:
        """The least that measurements correct the formula by. An unmeasured kind keeps it."""
        points = [p for p in cluster.kernels if p.kind in kinds and p.dtype == dtype]
        ratios = [p.seconds / device.formula_s(p.kind, p.dtype, p.shape) for p in points]
        return min(ratios + [1.0] * (len({p.kind for p in points}) < len(kinds)))

    def best(lines: dict[str, Roofline], *kinds: str) -> dict[str, Roofline]:
        return {
            dtype: replace(line.slower(quickest(*kinds, dtype=dtype)), overhead_s=0.0)
            for dtype, line in lines.items()
        }

    ideal = replace(
        device,
        launch_s=0.0,
        kernel_overhead_s=0.0,
        processors=0,
        memory_bytes_per_s=device.memory_bytes_per_s / quickest("memory"),
        matmul=best(device.matmul, "matmul"),
        attention=best(device.attention, "attention", "attention_backward"),
    )
    cluster = replace(cluster, waiting=None, paging=None, ops=quickest_ops(cluster.ops))
    return replace(_Ideal(**cluster.__getstate__()), device=ideal, kernels=())
