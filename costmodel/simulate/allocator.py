"""What torch's CUDA allocator needs beside a stage's tensors, and how much more is in doubt.

With expandable segments it maps pages as tensors need them, and gives back whole free pages before
it fails. So only the gaps beside live tensors are lost; benchmarks/allocator.py replays that.
"""

from typing import NamedTuple

PAGE_BYTES = 20 << 20
TENSOR_DOUBT = 0.03  # The largest error of predicted tensors, against runs on CPU ranks.
_LARGEST_DOUBT = 0.1


class Overhead(NamedTuple):
    wasted_bytes: int = 0
    doubt_bytes: int = 0


def overhead(tensor_bytes: int, working_bytes: int, blocks: int, largest_bytes: int) -> Overhead:
    """A block's temporaries fill the gaps of the last one's, but for about half a page.

    The largest temporary is in doubt. A kernel may copy it, and without expandable segments it
    needs a new segment whenever a small tensor has settled in its last one.
    """
    wasted = min(blocks * PAGE_BYTES // 2, working_bytes)
    doubt = TENSOR_DOUBT * tensor_bytes + min(largest_bytes, _LARGEST_DOUBT * tensor_bytes)
    return Overhead(wasted, int(doubt))
