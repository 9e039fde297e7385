"""Run a plan beside the unmodified model on one device. Exit status 1 if they differ.

Both take SGD steps on the example batch, from the same weights and with dropout off. Rank 0 holds
the whole model too, so verify a small version of one that is larger than a device.

example: autopar verify examples/gpt.py --context results/gpt
"""

import argparse
import dataclasses
import math
from typing import Any

from autopar.cli.launching import add_job_arguments, count, on_ranks, positive
from autopar.cli.terminal import print_rows
from autopar.rows import Rows


def configure(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    parser.add_argument("--steps", type=count, default=3, metavar="N", help="steps to compare (3)")
    parser.add_argument(
        "--tolerance",
        type=positive,
        metavar="X",
        help="the largest relative error; default 1e-4, or more if one device rounds by more",
    )


def execute(args: argparse.Namespace) -> dict[str, Any] | None:
    from autopar.runtime.checks.verify import TOLERANCE, verify

    result = on_ranks(verify, args, args.steps, args.tolerance)
    if result is None:
        return None
    checks, notes = result["checks"], result["notes"]
    ok = all(check.ok for check in checks)
    if args.tolerance is None and any(check.limit > TOLERANCE for check in checks):
        notes.append(
            f"Limits above {TOLERANCE:g} follow from how much one device rounds in this precision."
        )
    if not args.json:
        _show(checks, notes, ok)
    rows = [dataclasses.asdict(check) | {"ok": check.ok} for check in checks]
    rows = [row if math.isfinite(row["error"]) else row | {"error": None} for row in rows]
    return {"format": 1, "ok": ok, "checks": rows, "losses": result["losses"], "notes": notes}


def _show(checks: list[Any], notes: list[str], ok: bool) -> None:
    body, failed = [], []
    for what in dict.fromkeys(check.what for check in checks):
        worst = max((c for c in checks if c.what == what), key=lambda c: c.error / c.limit)
        where = f"step {worst.step}" + (f", {worst.name}" if worst.name and worst.error else "")
        body.append([what, f"{worst.error:.1e}", f"{worst.limit:.1e}", where])
        failed.append(not worst.ok)
    print_rows(Rows(["", "relative error", "limit", "worst in"], body, range(1, 3)), failed)
    print(*notes)
    print("The plan matches one device." if ok else "The plan does NOT match one device.")
