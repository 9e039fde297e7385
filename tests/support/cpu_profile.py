"""A fixed profile of CPU ranks, so that tests of the planner need no calibration."""

import functools
from dataclasses import replace

from autopar.costmodel.presets import preset


@functools.cache
def cpu_cluster(ranks):
    gpus = preset("a100-80g", ranks)
    slow = gpus.device.with_peak_flops(
        dict.fromkeys(("fp32", "bf16", "fp16"), 6e10)
    ).with_memory_rate(1e10)
    device = replace(slow, type="cpu", model="cpu", reserve_bytes=0, processors=0, launch_s=3e-6)
    return replace(
        with_slower_links(gpus, 30),
        name=f"{ranks} CPU ranks",
        device=device,
        overlap=0.0,
        kernels=(),
    )


def with_slower_links(cluster, factor):
    return replace(
        cluster,
        node_link=cluster.node_link.scaled(factor, 1 / factor),
        network=cluster.network.scaled(factor, 1 / factor),
        collectives=tuple(replace(p, seconds=p.seconds * factor) for p in cluster.collectives),
    )
