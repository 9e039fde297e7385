import os
import subprocess
import sys

import pytest
import torch

from autopar.runtime.data.workers import read_in_workers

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


class Reads(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        yield self.rows


def test_a_streams_rows_arrive_alike_without_their_base_or_a_file_each():
    base = torch.randn(500, 6)
    odd = [base.t()[1], base[0, 0], base[:0], base[::2, 0][:1], base[0].bfloat16(), base[0] > 0]
    before = len(os.listdir("/dev/fd"))
    (rows,) = read_in_workers(Reads([*base, *odd]), 1)
    assert len(os.listdir("/dev/fd")) < before + 50
    torch.testing.assert_close(rows, [*base, *odd], rtol=0, atol=0)
    assert all(row.untyped_storage().nbytes() == row.nbytes for row in rows)
    assert rows[0].zero_().sum() == 0
