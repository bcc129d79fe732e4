"""Drawing a report's figures on several cores."""

import multiprocessing
import sys
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

_MOST_PROCESSES = 4
_jobs: list[Callable[[], Any]] = []


def in_forks(jobs: Sequence[Callable[[], Any]], cores: int) -> list[Any]:
    """Run the jobs, and return their results in order.

    Only Linux runs them in parallel, by forking. Starting new interpreters would take too long.
    """
    if cores < 2 or sys.platform != "linux":
        return [job() for job in jobs]
    _jobs[:] = jobs
    context = multiprocessing.get_context("fork")
    with (
        warnings.catch_warnings(),
        ProcessPoolExecutor(min(cores, _MOST_PROCESSES), context) as pool,
    ):
        # The forks use none of the locks of torch's or Ray's threads.
        warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
        return list(pool.map(_run, range(len(jobs))))


def _run(index: int) -> Any:
    return _jobs[index]()
