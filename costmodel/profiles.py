"""From what the user names, a file, a preset or nothing, to a Cluster."""

from dataclasses import replace
from pathlib import Path

from autopar.costmodel.hardware.cluster import Cluster
from autopar.costmodel.presets import GPUS, SPEC, gpu_name, preset
from autopar.costmodel.profile_format import read_profile
from autopar.errors import AutoparError


def load_cluster(spec: str | Path | Cluster | None = None, devices: int | None = None) -> Cluster:
    """A profile file, a preset such as `64xh100`, or this machine, calibrated on first use.

    With a profile or a preset, `devices` takes its first so many ranks.
    """
    if devices is not None and devices < 1:
        raise AutoparError(f"the number of devices must be 1 or more, not {devices}.")
    if spec is None:
        from autopar.costmodel.calibration.calibrate import local_cluster  # Presets need no torch.

        return local_cluster(devices)
    cluster = spec if isinstance(spec, Cluster) else _named(str(spec), devices)
    return cluster if devices in (None, cluster.devices) else _first(cluster, devices or 0)


def _named(spec: str, devices: int | None) -> Cluster:
    if Path(spec).is_file():
        return read_profile(spec)
    if match := SPEC.fullmatch(spec.strip()):
        return preset(match[2], int(match[1]))
    try:
        gpu = gpu_name(spec)
    except AutoparError:
        raise AutoparError(
            f"{spec!r} is neither a profile file nor a preset such as 64xh100. "
            f"The presets are {', '.join(GPUS)}, in any count."
        ) from None
    if devices is None:
        raise AutoparError(f"{spec!r} lacks a count. Write it as in 8x{gpu}.")
    return preset(gpu, devices)


def _first(cluster: Cluster, devices: int) -> Cluster:
    if devices > cluster.devices:
        raise AutoparError(
            f"{cluster.name} has {cluster.devices} devices, not {devices}. "
            "Ask for fewer, or name a larger cluster."
        )
    hosts = (replace(h, ranks=tuple(r for r in h.ranks if r < devices)) for h in cluster.hosts)
    name = f"{devices} of {cluster.name}"
    return replace(cluster, name=name, hosts=tuple(host for host in hosts if host.ranks))
