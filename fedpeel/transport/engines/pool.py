"""Clients on Ray's actors. An actor that dies or hangs is replaced."""

import math
import queue
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from flwr.app import Message
from ray.exceptions import GetTimeoutError, RayActorError, RayError, RayTaskError

from fedpeel.data import cache
from fedpeel.errors import RunError, describe
from fedpeel.runs.folder import RunFolder
from fedpeel.training.hardware import remote_address
from fedpeel.transport import flower, timeout
from fedpeel.transport.engines.interface import EngineApp, Workload
from fedpeel.transport.engines.local import LocalGrid
from fedpeel.transport.engines.objects import as_arrays, emptied, filled
from fedpeel.transport.engines.worker import Worker

_ATTEMPTS = 3
_SECONDS_A_CALL, _MOST_TOGETHER = 0.25, 8
_START_SECONDS = 600


@dataclass
class _ActorSlot:
    """A place for an actor, which is filled when there is work for it."""

    actor: Any = None
    configured: bool = False

    def kill(self) -> None:
        if self.actor is not None:
            ray.kill(self.actor)
        self.actor, self.configured = None, False


class _NoRoomError(Exception):
    pass


class Pool:
    """Actors that last from one run to the next."""

    def __init__(self, app: EngineApp, is_alive: Callable[[], bool]) -> None:
        self._app, self.is_alive = app, is_alive
        self._slots: list[_ActorSlot] = []
        self._resources: dict[str, float] = {}

    @contextmanager
    def grid(self, workload: Workload) -> Iterator["RayGrid"]:
        workers, resources = workload.workers, _resources_for(workload)
        if (workers, resources) != (len(self._slots), self._resources):
            self._kill_actors()
            self._slots, self._resources = [_ActorSlot() for _ in range(workers)], resources
        grid = RayGrid(self._slots, resources, _pickled(self._app, workload), workload)
        grid.is_alive = self.is_alive
        try:
            yield grid
        except BaseException:
            grid.stopping = True
            self._kill_actors()  # they may be in the middle of a client
            raise
        finally:
            grid.close()

    def _kill_actors(self) -> None:
        for slot in self._slots:
            slot.kill()


class RayGrid(LocalGrid):
    """A thread for each slot feeds its actor the next few messages, in the order of pushing."""

    def __init__(
        self,
        slots: list[_ActorSlot],
        resources: dict[str, float],
        pickled: bytes,
        workload: Workload,
    ) -> None:
        self._resources, self._pickled, self._timeout = resources, pickled, workload.timeout
        self.shares_disk, self._dataset = remote_address() is None, workload.dataset
        self._sources: dict[str, bytes] = {}
        self._stored: dict[str, bytes] = {}
        if not self.shares_disk:
            folder = RunFolder(workload.folder)
            self._sources = {file: Path(file).read_bytes() for file in workload.code}
            self._stored = folder.client_files([workload.frozen])
            self._stored[folder.split_file.name] = folder.split_file.read_bytes()
        self._slots = self._usable = len(slots)
        self._lock = threading.Lock()
        self._free: queue.SimpleQueue[_ActorSlot] = queue.SimpleQueue()
        for slot in slots:
            slot.configured = False
            self._free.put(slot)
        self._threads = futures.ThreadPoolExecutor(len(slots), "fedpeel-slot")
        self._replies: dict[str, tuple[futures.Future[list[Any]], int]] = {}
        self._slowest: dict[str, float] = {}
        """Seconds a message, in the latest exchange of each kind."""
        self._streams = workload.streams
        self._copies = workload.copies_updates
        self.stopping = False
        self.is_alive: Callable[[], bool] = lambda: True

    def push_messages(self, messages: Iterable[Any]) -> list[str]:
        """Send the messages. A payload that several share goes into the object store once."""
        payloads = {message: emptied(message)[0] for message in messages}
        distinct = {id(payload): payload for payload in payloads.values()}
        stored = {key: ray.put(as_arrays(payload)) for key, payload in distinct.items()}
        requests = {uuid.uuid4().hex: (each, stored[id(payloads[each])]) for each in payloads}
        # A call to a worker takes about as long as a very small client, so those travel together.
        kind = next((each.metadata.message_type for each in payloads), "")
        together = min(_MOST_TOGETHER, int(_SECONDS_A_CALL / self._slowest.pop(kind, math.inf)))
        for ids in dealt(list(requests), self._usable, max(self._streams, together)):
            replies = self._threads.submit(self._serve, [requests[each] for each in ids])
            self._replies |= {each: (replies, position) for position, each in enumerate(ids)}
        return list(requests)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        awaited = {each: self._replies[each][0] for each in message_ids}
        done = futures.wait(awaited.values(), timeout=1).done
        if not self.is_alive():
            raise RunError(
                "Ray's own processes have died, perhaps for lack of memory. If that happens again, "
                "lower workers, or use engine=inline.",
                code="server.ray-failed",
            )
        return [self._fetched(*self._replies.pop(at)) for at in awaited if awaited[at] in done]

    def _fetched(self, replies: futures.Future[list[Any]], position: int) -> Message:
        reply = replies.result()[position]
        if isinstance(reply, Message):
            return reply
        return filled(*ray.get(reply), copy=self._copies)

    def close(self) -> None:
        self.stopping = True
        for _ in range(self._slots):
            self._free.put(_ActorSlot())  # for the threads that wait for one
        self._threads.shutdown(cancel_futures=True)

    def _serve(self, requests: list[tuple[Message, Any]]) -> list[Any]:
        """Return the replies. A retry is safe, since a request names the state it starts from."""
        for _ in range(_ATTEMPTS):
            try:
                return self._attempt(requests)
            except RayError as error:
                last = error
            if len(requests) > 1:  # one by one, to learn whose fault it was
                return [reply for each in requests for reply in self._serve([each])]
            if isinstance(last, GetTimeoutError):
                overdue = timeout.too_slow(self._timeout)
                return [flower.error_reply(requests[0][0], flower.TIMED_OUT, overdue)]
        if isinstance(last, ray.exceptions.OutOfMemoryError):
            raise RunError(
                "The machine ran out of memory. Resume with fewer workers.",
                code="server.out-of-memory",
            )
        if not isinstance(last, RayActorError):
            raise RunError(f"Ray failed: {describe(last)[-300:]}", code="server.ray-failed")
        reason = f"its worker died {_ATTEMPTS} times, perhaps for lack of memory"
        return [flower.error_reply(requests[0][0], flower.CRASHED, reason)]

    def _attempt(self, requests: list[tuple[Message, Any]]) -> list[Any]:
        messages, payloads = zip(*requests, strict=True)
        slot = self._free.get()
        try:
            while not self._start(slot):
                slot = self._free.get()
            handle = slot.actor.handle.options(num_returns=1 + len(requests))
            kind, started = messages[0].metadata.message_type, time.perf_counter()
            done, *replies = handle.remote(messages, *payloads)
            limit = min(len(requests), self._streams) * self._timeout
            self._await(done, limit + timeout.GRACE_SECONDS)
            each = (time.perf_counter() - started) / len(requests)
            self._slowest[kind] = max(each, self._slowest.get(kind, 0))
            # On a cluster, a reply must not be lost with the machine that made it.
            return replies if self.shares_disk else [ray.put(ray.get(one)) for one in replies]
        except RayError:
            slot.kill()
            raise
        finally:
            self._free.put(slot)

    def _start(self, slot: _ActorSlot) -> bool:
        """Give the slot an actor. Return False if the cluster has no room for it any more."""
        for _ in range(_ATTEMPTS):
            if self.stopping:
                raise futures.CancelledError
            if slot.configured:
                return True
            if slot.actor is None:
                local = self.shares_disk
                home = {"HOME": str(Path.home()), "USERPROFILE": str(Path.home())} if local else {}
                actors = ray.remote(Worker).options(**self._resources)
                slot.actor = actors.remote(home, str(Path.cwd()) if local else None)
            try:
                given = sys.path, self._pickled, self._sources, self._stored
                configuring = slot.actor.configure.remote(*given)
                self._await(configuring, _START_SECONDS, self._give_up_a_surplus_slot)
                if not (self.shares_disk or ray.get(slot.actor.has_data.remote(self._dataset))):
                    ray.get(
                        slot.actor.take_data.remote(self._dataset, cache.files_of(self._dataset))
                    )
                slot.configured = True
                return True
            except _NoRoomError:
                slot.kill()
                return False
            except GetTimeoutError:
                raise RunError(
                    f"Ray found no room for a worker in {_START_SECONDS} s. Use fewer workers.",
                    code="server.ray-failed",
                ) from None
            except RayError as error:
                slot.kill()
                cause = error.cause if isinstance(error, RayTaskError) else error
        raise RunError(
            f"A worker could not start: {describe(cause)[-300:]}", code="server.ray-failed"
        )

    def _give_up_a_surplus_slot(self) -> None:
        totals = ray.cluster_resources()
        wanted = {"CPU": self._resources["num_cpus"], "GPU": self._resources["num_gpus"]}
        room = min(
            (totals.get(at, 0) // wanted[at] for at in wanted if wanted[at]), default=math.inf
        )
        with self._lock:
            if self._usable > max(1, room):
                self._usable -= 1
                raise _NoRoomError

    def _await(
        self, result: Any, seconds: float, meanwhile: Callable[[], None] | None = None
    ) -> None:
        """Wait for the result in short steps, so that a stop is noticed."""
        steps = math.ceil(seconds)
        for _ in range(steps):
            if self.stopping:
                raise futures.CancelledError
            if ray.wait([result], timeout=seconds / steps)[0]:
                return ray.get(result)  # type: ignore[no-any-return]
            if meanwhile:
                meanwhile()
        raise GetTimeoutError


def dealt(ids: list[str], workers: int, size: int) -> list[list[str]]:
    """Return groups of at most `size`. Clients come largest first, so they are dealt in turn."""
    waves = (ids[at : at + workers * size] for at in range(0, len(ids), workers * size))
    return [wave[at::workers] for wave in waves for at in range(min(workers, len(wave)))]


def _resources_for(workload: Workload) -> dict[str, float]:
    """Return what a worker asks Ray for. Only a shared cluster has to be told its cores."""
    gpus = ray.cluster_resources().get("GPU", 0) if workload.device == "cuda" else 0
    sharing = math.ceil(workload.workers / gpus) if gpus else 0
    return {
        "num_cpus": workload.threads if remote_address() else 0,
        "num_gpus": math.floor(1000 / sharing) / 1000 if sharing else 0,
    }


def _pickled(app: EngineApp, workload: Workload) -> bytes:
    try:
        return bytes(ray.cloudpickle.dumps((app, workload.live_objects)))
    except Exception as error:
        raise RunError(
            f"Your classes and functions cannot be sent to Ray's workers ({describe(error)}). "
            "Define them in a file of their own, or use engine=inline.",
            code="code.not-picklable",
        ) from None
