"""Rank mapping on two "nodes": network namespaces that are joined by a 200 Mbit/s link.

    sudo python benchmarks/two_nodes.py [--out results/two_nodes.json]

Four ranks start in the worst order, 0 and 2 on one node, so that neighbours are never together.
They calibrate; then the mapped plan and the same plan without its mapping run in turn.
"""

import argparse
import json
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

import jobs
import torch.distributed as dist
from namespaces import namespaces, on_four_ranks

import autopar
from autopar.costmodel.profiles import load_cluster
from autopar.files import write_atomically
from autopar.ir.mesh import ProcessMesh
from autopar.runtime.ranks.process import start_process_group

SHAPE = jobs.Shape(hidden=128, layers=4, heads=4, vocab=512, batch=8, seq=128)
MESH = {"tp": 2, "pp": 2}
ROUNDS = 3


def time_plans(folder):
    start_process_group()
    times = {"mapped": [], "unmapped": []}
    for _ in range(ROUNDS):
        for name, seconds in times.items():
            seconds.append(jobs.run_plan(SHAPE, folder / f"{name}.pkl")["step_s"])
    if dist.get_rank() == 0:
        (folder / "times.json").write_text(
            json.dumps({n: statistics.median(t) for n, t in times.items()})
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--out")
    parser.add_argument("--rank-in", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank_in:
        return time_plans(args.rank_in)
    with namespaces() as names, tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        profile = str(folder / "cluster.json")
        on_four_ranks(names, 29500, "-m", "autopar", "calibrate", "--effort=0.5", "--out", profile)
        cluster = load_cluster(profile)
        mapped = autopar.tune(jobs.job_of(SHAPE), cluster, mesh=MESH).best
        mapped.save(folder / "mapped.pkl")
        replace(mapped, mesh=ProcessMesh(**MESH)).save(folder / "unmapped.pkl")
        on_four_ranks(names, 29501, __file__, "--rank-in", scratch)
        times = json.loads((folder / "times.json").read_text())
    figures = {
        "nodes": [host.ranks for host in cluster.hosts],
        "allreduce_1MiB_s": {
            "within": round(cluster.collective_s("allreduce", 1 << 20, (0, 2)), 4),
            "across": round(cluster.collective_s("allreduce", 1 << 20, (0, 1)), 4),
        },
        "tp_groups": mapped.mesh.groups(["tp"]),
        "step_s": {name: round(seconds, 3) for name, seconds in times.items()},
    }
    print(json.dumps(figures))
    if args.out:
        write_atomically(args.out, json.dumps(figures, indent=1) + "\n")


if __name__ == "__main__":
    main()
