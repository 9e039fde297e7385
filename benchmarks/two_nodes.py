"""Rank mapping on two "nodes": network namespaces that are joined by a 200 Mbit/s link.

    sudo python benchmarks/two_nodes.py [--out results/two_nodes.json]

Four ranks start in the worst order, 0 and 2 on one node, so that neighbours are never together.
They calibrate; then the mapped plan and the same plan without its mapping run in turn.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import jobs
import torch.distributed as dist

import autopar
from autopar.costmodel.profiles import load_cluster
from autopar.ir.files import write_atomically
from autopar.ir.mesh import ProcessMesh
from autopar.runtime.process import start_process_group

SHAPE = jobs.Shape(hidden=128, layers=4, heads=4, vocab=512, batch=8, seq=128)
MESH = {"tp": 2, "pp": 2}
ROUNDS = 3


@contextlib.contextmanager
def namespaces():
    names = [f"autopar{os.getpid()}{side}" for side in "ab"]
    commands = [f"ip netns add {name}" for name in names]
    commands.append(f"ip link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
    for index, name in enumerate(names):
        commands += [
            f"ip -n {name} addr add 192.0.2.{index + 1}/24 dev wire",
            f"ip -n {name} link set wire up",
            f"ip -n {name} link set lo up",
            f"tc -n {name} qdisc add dev wire root tbf rate 200mbit burst 32kb latency 100ms",
        ]
    try:
        for command in commands:
            subprocess.run(command.split(), check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def on_four_ranks(names, port, *arguments):
    shared = {"MASTER_ADDR": "192.0.2.1", "MASTER_PORT": str(port), "WORLD_SIZE": "4"}
    shared |= {"GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen(
            ["ip", "netns", "exec", names[rank % 2], sys.executable, *arguments],
            env=os.environ | shared | {"RANK": str(rank)},
            stdout=subprocess.DEVNULL,
        )
        for rank in range(4)
    ]
    try:
        if any(rank.wait(600) for rank in ranks):
            raise SystemExit(f"{arguments} failed")
    finally:
        for rank in ranks:
            rank.kill()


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
