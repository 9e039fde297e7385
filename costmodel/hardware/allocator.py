"""What torch's CUDA allocator needs beside a stage's tensors, and how much more is in doubt.

With expandable segments it maps pages as tensors need them, and gives back whole free pages before
it fails. So only the gaps beside live tensors are lost. A script, a user's setting or another
trainer may keep fixed segments, which lose more. benchmarks/allocator.py replays both.
"""

from typing import NamedTuple

PAGE_BYTES = 20 << 20
TENSOR_DOUBT = 0.03  # The largest error of predicted tensors, against runs on CPU ranks.
_MOST_FOR_LARGEST = 0.1  # Of all tensors.
_FIXED_SEGMENT_WASTE = 0.085  # Of the working memory: the most in a replay, but for one temporary.


class Overhead(NamedTuple):
    wasted_bytes: int = 0
    doubt_bytes: int = 0


def overhead(tensor_bytes: int, working_bytes: int, blocks: int, largest_bytes: int) -> Overhead:
    """A block's temporaries fill the gaps of the last one's, but for about half a page.

    With fixed segments, the largest needs a new one whenever a small tensor settles in its last.
    """
    wasted = min(blocks * PAGE_BYTES // 2, working_bytes)
    second_segment = min(largest_bytes, _MOST_FOR_LARGEST * tensor_bytes)
    stranded = max(second_segment, _FIXED_SEGMENT_WASTE * working_bytes)
    return Overhead(wasted, int(TENSOR_DOUBT * tensor_bytes + stranded))
