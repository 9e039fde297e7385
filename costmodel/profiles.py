"""From what the user names, a file, a preset or nothing, to a Cluster."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from autopar.costmodel.hardware.cluster import Cluster
from autopar.costmodel.presets import GPUS, SPEC, gpu_name, preset
from autopar.errors import AutoparError
from autopar.files import read_text
from autopar.typed_text import RepeatedKey, plain, strict_json, unique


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


def read_profile(path: str | Path) -> Cluster:
    text = read_text(path)
    if not text.strip():
        raise AutoparError(f"{path} is empty. Write a profile in it, or run `autopar calibrate`.")
    try:
        document = _parse(text)
    except RepeatedKey as error:
        raise AutoparError(f"{path}: {error}") from None
    except json.JSONDecodeError as error:
        advice = (
            "Check the commas and quotes there, and write numbers with no unit, as in 24e9."
            if error.doc.lstrip().startswith("{")
            else "A profile is one JSON object. If this is a log or a topology matrix, make a "
            "profile of it with `autopar cluster import`."
        )
        raise AutoparError(
            f"{path}:{error.lineno}: not valid JSON ({error.msg}). {advice}"
        ) from None
    except (RecursionError, ValueError):
        raise AutoparError(f"{path} is not a cluster profile. Check the path.") from None
    return Cluster.from_dict(document, str(path))


def _parse(text: str) -> Any:
    try:  # As it stands first: a name may hold curly quotes on purpose.
        return json.loads(text, object_pairs_hook=unique)
    except json.JSONDecodeError:
        return json.loads(strict_json(plain(text)), object_pairs_hook=unique)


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
