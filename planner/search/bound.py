"""A step time that no plan in the space can beat."""

from autopar.costmodel.hardware.cluster import Cluster
from autopar.costmodel.simulate.step import block_costs
from autopar.ir.ops.cost import dtype_name
from autopar.runtime.lower.program import Program

ASSUMPTIONS = (
    "The matmuls with weights are shared evenly by all devices, and run at the profile's peak "
    "rate; attention, other ops, communication, bubbles and the optimizer are free."
)


def lower_bound_s(one_device: Program, cluster: Cluster) -> float | None:
    """No plan does fewer of those FLOPs than one device, and no matmul is priced above the peak."""
    flops = sum(cost.flops for cost in block_costs(one_device, cluster)[1])
    dtypes = {
        dtype_name(value.dtype) for node in one_device.graph.nodes() for value in node.outputs
    }
    return flops / (cluster.devices * max(map(cluster.peak_flops, dtypes))) or None
