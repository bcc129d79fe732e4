"""The number of threads that torch computes with."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def pinned_threads(count: int) -> Iterator[None]:
    """Run the block with `count` threads.

    The last bits of sums and decompositions depend on that number. Small work should take one
    thread: on a busy machine, each of its operations would wait for a thread that is not running.
    """
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
