"""Runs the checks on this machine's ranks or a launcher's, and outlasts those that crash."""

import json
import os
import platform
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from autopar import __version__
from autopar.costmodel.calibration.calibrate import rank_count
from autopar.costmodel.calibration.machine import cpu_model
from autopar.errors import AutoparError, CheckFailed
from autopar.runtime.checkpoint.folder import CheckpointError
from autopar.runtime.ranks.agreement import together
from autopar.runtime.ranks.faults import reporting_once
from autopar.runtime.ranks.launch import run_ranks
from autopar.runtime.ranks.process import (
    start_process_group,
    under_launcher,
    usable_gpus,
    uses_gloo,
)
from autopar.selftest.checks import COLLECTIVE, checks_for
from autopar.selftest.collectives import WrongNumbers

Outcome = dict[str, Any]
MAX_LOCAL_RANKS = 16
_TIMEOUT_S = "120"  # No check takes long, so a hang is soon named.
_SHOWN_FRAMES = 6
_SHARED = "shared GPU: "
_NOT_RUN = {"ok": False, "skipped": True, "detail": "not run, since a collective failed"}


def selftest(devices: int | None, scratch: Path | None) -> dict[str, Any] | None:
    """Prints a line for each check. Under a launcher, ranks other than 0 return None."""
    os.environ["AUTOPAR_TIMEOUT_S"] = os.environ.get("AUTOPAR_TIMEOUT_S") or _TIMEOUT_S
    if under_launcher():
        ranks, on_gpu = rank_count(devices), start_process_group().type == "cuda"
        about = _about(ranks, on_gpu, not uses_gloo(), speaks=dist.get_rank() == 0)
        with reporting_once():
            checks = _on_this_rank(scratch or Path.cwd())
        if dist.get_rank() > 0:
            return None
    else:
        gpus = usable_gpus()
        ranks = devices or max(gpus, 2)
        if ranks > max(MAX_LOCAL_RANKS, gpus):
            raise AutoparError(
                f"selftest starts at most {max(MAX_LOCAL_RANKS, gpus)} ranks here, not {ranks}. "
                "For more, run it under torchrun on each node."
            )
        about, checks = _about(min(ranks, gpus or ranks), gpus > 0, gpus > 0, speaks=True), []
        if 0 < gpus < ranks:
            about["ranks_sharing_gpus"] = ranks
            print(f"then {ranks} ranks that share, over gloo", flush=True)
        for count in (gpus, ranks) if 0 < gpus < ranks else (ranks,):
            checks += _on_new_ranks(count, 0 < gpus < count, scratch)
    failed = [check["name"] for check in checks if not check["ok"] and not check.get("skipped")]
    passed = sum(check["ok"] for check in checks)
    rest = f" {len(checks) - passed} more cannot run here." * (passed < len(checks))
    print(f"FAILED: {', '.join(failed)}." if failed else f"All {passed} checks passed.{rest}")
    return {"format": 1, "ok": not failed, **about, "checks": checks}


def _about(ranks: int, on_gpu: bool, nccl: bool, speaks: bool) -> dict[str, Any]:
    versions = {
        "autopar": __version__,
        "torch": torch.__version__,
        "python": platform.python_version(),
    }
    if on_gpu:
        versions |= {
            "CUDA": str(torch.version.cuda),
            "cuDNN": str(torch.backends.cudnn.version()),
            "NCCL": ".".join(map(str, torch.cuda.nccl.version())),
        }
    model = torch.cuda.get_device_name() if on_gpu else cpu_model()
    device, backend = "cuda" if on_gpu else "cpu", "nccl" if nccl else "gloo"
    if speaks:
        print(", ".join(f"{name} {version}" for name, version in versions.items()))
        print(f"{model} ({device}), {backend}, {ranks} rank{'s' * (ranks > 1)}", flush=True)
    return {
        "device": device,
        "backend": backend,
        "model": model,
        "ranks": ranks,
        "versions": versions,
    }


def _outcome(name: str, shared: bool, ranks: int, figures: dict[str, Any]) -> Outcome:
    return {"name": _SHARED * shared + name, "ok": True, "ranks": ranks} | figures


def _shown(outcome: Outcome) -> Outcome:
    verdict = "ok" if outcome["ok"] else "skip" if outcome.get("skipped") else "FAIL"
    print(f"{verdict:<5}{outcome['name']:<38}{outcome.get('detail', '')}".rstrip(), flush=True)
    return outcome


def _outcomes(names: Sequence[str], shared: bool, scratch: Path) -> Iterator[Outcome]:
    """On every rank. Only an error that all ranks raise together leaves them fit to go on."""
    ranks, broken = dist.get_world_size(), False
    checks = checks_for(ranks, shared, scratch)
    for name in names:
        began_s, is_collective = time.perf_counter(), name.startswith(COLLECTIVE)
        try:
            figures = _NOT_RUN if broken and not is_collective else checks[name]()
        except (WrongNumbers, CheckpointError) as error:
            figures, broken = {"ok": False, "detail": str(error)}, broken or is_collective
        outcome = _outcome(name, shared, ranks, figures)
        outcome["seconds"] = round(time.perf_counter() - began_s, 2)
        yield _shown(outcome) if dist.get_rank() == 0 else outcome


def _on_this_rank(scratch: Path) -> list[Outcome]:
    """A launcher's ranks cannot be started again, so the first crash ends the checks."""
    names, found = list(checks_for(dist.get_world_size(), False, scratch)), []
    try:
        for outcome in _outcomes(names, False, scratch):
            found.append(outcome)
    except Exception as error:
        trace = "".join(traceback.format_exception(error, limit=-_SHOWN_FRAMES)).rstrip()
        name = names[len(found)]
        raise CheckFailed(f"{name} failed on rank {dist.get_rank()}:\n{trace}") from None
    return found


def _logged(names: Sequence[str], shared: bool, scratch: Path, log: Path) -> None:
    for outcome in _outcomes(names, shared, scratch):
        if dist.get_rank() == 0:
            with open(log, "a") as file:
                print(json.dumps(outcome), file=file)
        together(int)  # No rank fails in the next check before this one is written down.


def _on_new_ranks(ranks: int, shared: bool, scratch: Path | None) -> list[Outcome]:
    """After a crash, new ranks go on with the next check."""
    found: list[Outcome] = []
    with tempfile.TemporaryDirectory(prefix="autopar-") as folder:
        place, log = scratch or Path(folder), Path(folder, "log")
        names = list(checks_for(ranks, shared, place))
        while left := names[len(found) :]:
            log.write_text("")
            crash = None
            try:
                run_ranks(
                    _logged, ranks, left, shared, place, log, share_gpus=shared, preload=[__name__]
                )
            except AutoparError as error:
                crash = {"ok": False, "detail": str(error)}
            found += map(json.loads, log.read_text().splitlines())
            if crash:
                found.append(
                    _shown(_outcome(names[min(len(found), len(names) - 1)], shared, ranks, crash))
                )
            if any(COLLECTIVE in outcome["name"] and not outcome["ok"] for outcome in found):
                found += [
                    _shown(_outcome(name, shared, ranks, _NOT_RUN)) for name in names[len(found) :]
                ]
    return found
