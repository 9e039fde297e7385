"""Two "nodes" on one machine: network namespaces, joined only to each other, at 200 Mbit/s."""

import contextlib
import os
import subprocess
import sys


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


def on_ranks(count, names, port, *arguments):
    """Run Python with the ranks in the worst order: the even ones share a node."""
    shared = {"MASTER_ADDR": "192.0.2.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(count)}
    shared |= {"GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen(
            ["ip", "netns", "exec", names[rank % 2], sys.executable, *arguments],
            env=os.environ | shared | {"RANK": str(rank)},
            stdout=subprocess.DEVNULL,
        )
        for rank in range(count)
    ]
    try:
        if any(rank.wait(600) for rank in ranks):
            raise SystemExit(f"{arguments} failed")
    finally:
        for rank in ranks:
            rank.kill()
