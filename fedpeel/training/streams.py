"""GPU streams, on which clients train side by side and graphs are captured."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Protocol

import torch

Replay = Callable[[], None]


class Stream(Protocol):
    """A queue of work on a device, which runs alongside other such queues."""

    def active(self) -> AbstractContextManager[None]:
        """Queue the block's work on this stream, after the work on the process's current stream."""

    def join(self) -> None:
        """Make the process's current stream wait for this one."""

    def capture(self, step: Callable[[], None]) -> Replay:
        """Record the step's kernels without running them, and return a function that runs them."""

    def free_memory(self) -> int:
        """Return the bytes of the device that no process has taken."""

    def empty_cache(self) -> None:
        """Give back the memory that torch has taken and no tensor uses."""


class CudaStream:
    """A `Stream` on an NVIDIA GPU, with its own state of the random generator."""

    def __init__(self, device: torch.device) -> None:
        # cuBLAS is deterministic across streams only if this is set before it starts.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        index = torch.cuda.current_device() if device.index is None else device.index
        self._stream = torch.cuda.Stream(index)
        # Older versions of torch keep a replay's random offset in the generator's state, which
        # graphs that run at the same time would overwrite for each other.
        self._generator = torch.cuda.default_generators[index]
        self._random_state = self._generator.clone_state()
        self._last_graph: torch.cuda.CUDAGraph | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        usual = self._generator.graphsafe_get_state()
        self._generator.graphsafe_set_state(self._random_state)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            self._generator.graphsafe_set_state(usual)

    def join(self) -> None:
        torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)

    def capture(self, step: Callable[[], None]) -> Replay:
        """Capture the step as a CUDA graph, and return the function that replays it.

        `torch.cuda.graph` is avoided, because it waits for the whole device and empties its cache.
        A stream's graphs share one memory pool: they run one at a time, and leave nothing in it.
        """
        graph = torch.cuda.CUDAGraph()
        collecting = gc.isenabled()
        pool = self._last_graph.pool() if self._last_graph else torch.cuda.graph_pool_handle()
        _forget_workspaces()
        # The thread that saves checkpoints may copy tensors from the GPU during the capture.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        gc.disable()  # destroying an old graph would spoil the capture
        try:
            step()
        finally:
            if collecting:
                gc.enable()
            self._end(graph, pool)
            _forget_workspaces()
        self._last_graph = graph  # a pool lives only as long as some graph that uses it
        return graph.replay

    def free_memory(self) -> int:
        return int(torch.cuda.mem_get_info(self._stream.device)[0])

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def _end(self, graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
        try:
            graph.capture_end()
        except Exception:
            # An older torch leaves the state marked as capturing, and refuses every later draw.
            self._random_state = self._generator.clone_state()
            self._generator.graphsafe_set_state(self._random_state)
            _stop_allocating_to(pool, self._stream.device.index)
            raise


def _stop_allocating_to(pool: tuple[int, int], device: int) -> None:
    """Tell torch's allocator that a failed capture is over.

    Before pytorch/pytorch#180395, `capture_end` raised before it did so. Later versions have
    already done it, and raise here.
    """
    end = getattr(torch._C, "_cuda_endAllocateToPool", None)
    with suppress(RuntimeError):
        (end or torch._C._cuda_endAllocateCurrentStreamToPool)(device, pool)  # type: ignore[attr-defined]


def _forget_workspaces() -> None:
    """Drop cuBLAS's workspaces, so that each graph gets one inside its own memory pool.

    Otherwise a graph uses the stream's workspace, which torch frees when any graph of that stream
    is destroyed (pytorch/pytorch#193402). torch's compiler does the same around its captures.
    """
    torch._C._cuda_clearCublasWorkspaces()


STREAMS: dict[str, Callable[[torch.device], Stream]] = {"cuda": CudaStream}
"""The class of stream for each type of device. Other devices have neither streams nor graphs."""
