import subprocess
import sys

import pytest

SCRIPT = """
import multiprocessing, os, signal, sys
from autopar.runtime.data.workers import read_in_workers

if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[1])
    reads = read_in_workers(range(99), 2, sampler=range(99))
    print(next(reads), next(reads), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_workers_end_with_a_killed_rank(tmp_path, method):
    (script := tmp_path / "rank.py").write_text(SCRIPT)
    # A worker that is left would hold the pipe open.
    done = subprocess.run([sys.executable, script, method], stdout=subprocess.PIPE, timeout=120)
    assert done.stdout.split() == [b"0", b"1"]
