"""Score a hand-written layout: its step time and memory, and what they are made of.

Axes that --mesh leaves out are 1, and Strategy fields that are not set take their defaults.

example: autopar predict examples/gpt.py --cluster 8xh100 --mesh dp=4,tp=2 --set sharding.stage=1
"""

import argparse
import sys
from typing import Any

from autopar.cli import planning
from autopar.cli.model_file import read_job
from autopar.cli.terminal import warn


def configure(parser: argparse.ArgumentParser) -> None:
    planning.add_flags(parser)
    parser.add_argument("--out", metavar="FILE", help="also save the layout as a dist context")


def execute(args: argparse.Namespace) -> dict[str, Any]:
    from autopar.cli.tables import show_plan
    from autopar.costmodel.profiles import load_cluster
    from autopar.ir.mesh import ProcessMesh
    from autopar.planner.predict import predict
    from autopar.planner.results.result import entry

    pins = planning.pins_of(args)
    job = read_job(args)
    devices = args.devices
    if devices is None and args.cluster is None:
        devices = ProcessMesh(**pins["mesh"]).world_size
    cluster = load_cluster(args.cluster, devices)
    plan = predict(job, cluster, **pins)
    if args.out:
        plan.check_replaceable(args.out)
        plan.save(args.out)
    if not args.json:
        show_plan(plan)
    warn(cluster.warnings)
    if args.out:
        print(f"wrote {args.out}", file=sys.stderr)
    return entry(plan)
