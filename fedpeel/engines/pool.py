"""Clients on Ray's actors. An actor that dies or hangs is replaced."""

import math
import queue
import sys
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from flwr.app import Message
from flwr.clientapp import ClientApp
from ray.exceptions import GetTimeoutError, RayActorError, RayError, RayTaskError

from fedpeel.data import cache
from fedpeel.engines.cluster import remote_address
from fedpeel.engines.local import LocalGrid
from fedpeel.engines.worker import Worker
from fedpeel.errors import RunError, describe
from fedpeel.experiment import Experiment
from fedpeel.federation import deadline, wire
from fedpeel.federation.plan import Plan
from fedpeel.settings import code, sources

_ATTEMPTS = 3
_START_SECONDS = 600


@dataclass
class _Seat:
    """A place for an actor, which is filled when there is work for it."""

    actor: Any = None
    equipped: bool = False

    def vacate(self) -> None:
        if self.actor is not None:
            ray.kill(self.actor)
        self.actor, self.equipped = None, False


class _NoRoomError(Exception):
    pass


class Pool:
    """Actors that last from one run to the next."""

    def __init__(self, app: ClientApp) -> None:
        self._app = app
        self._seats: list[_Seat] = []
        self._resources: dict[str, float] = {}

    @contextmanager
    def grid(self, plan: Plan) -> Iterator["RayGrid"]:
        experiment = plan.experiment
        workers, resources = experiment.workers or 1, _resources_for(experiment)
        if (workers, resources) != (len(self._seats), self._resources):
            self._vacate()
            self._seats, self._resources = [_Seat() for _ in range(workers)], resources
        parcel = _parcel(self._app, experiment)
        grid = RayGrid(self._seats, resources, parcel, plan)
        try:
            yield grid
        except BaseException:
            grid.stopping = True
            self._vacate()  # they may be in the middle of a client
            raise
        finally:
            grid.close()

    def _vacate(self) -> None:
        for seat in self._seats:
            seat.vacate()


class RayGrid(LocalGrid):
    """A thread for each seat feeds its actor the next message, in the order of pushing."""

    def __init__(
        self, seats: list[_Seat], resources: dict[str, float], parcel: bytes, plan: Plan
    ) -> None:
        self._resources, self._parcel, self._timeout = resources, parcel, plan.experiment.timeout
        self.shares_disk, self._dataset = remote_address() is None, plan.roster.dataset
        self._sources = {} if self.shares_disk else {at: Path(at).read_bytes() for at in plan.code}
        self._seated, self._lock = len(seats), threading.Lock()
        self._free: queue.SimpleQueue[_Seat] = queue.SimpleQueue()
        for seat in seats:
            seat.equipped = False
            self._free.put(seat)
        self._threads = futures.ThreadPoolExecutor(len(seats), "fedpeel-seat")
        self._replies: dict[str, futures.Future[Any]] = {}
        self.stopping = False

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        pushed = {uuid.uuid4().hex: self._threads.submit(self._serve, each) for each in messages}
        self._replies |= pushed
        return list(pushed)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        ids = list(message_ids)
        done = futures.wait([self._replies[message_id] for message_id in ids], timeout=1).done
        replies = [self._replies.pop(each).result() for each in ids if self._replies[each] in done]
        return [reply if isinstance(reply, Message) else ray.get(reply) for reply in replies]

    def close(self) -> None:
        self.stopping = True
        for _ in range(self._threads._max_workers):
            self._free.put(_Seat())  # for the threads that wait for one
        self._threads.shutdown(cancel_futures=True)

    def _serve(self, message: Message) -> Any:
        """A retry is safe, since a request names the state that it starts from."""
        seat = self._free.get()
        try:
            for _ in range(_ATTEMPTS):
                while not self._fill(seat):
                    seat = self._free.get()
                try:
                    done, reply = seat.actor.handle.remote(message)
                    self._await(done, self._timeout + deadline.GRACE_SECONDS)
                    # On a cluster, the reply must not be lost with the machine that made it.
                    return reply if self.shares_disk else ray.put(ray.get(reply))
                except GetTimeoutError:
                    seat.vacate()
                    return wire.error_reply(
                        message, wire.TIMED_OUT, deadline.too_slow(self._timeout)
                    )
                except RayError as error:
                    seat.vacate()
                    last = error
            if isinstance(last, ray.exceptions.OutOfMemoryError):
                raise RunError("The machine ran out of memory. Resume with fewer workers.")
            if not isinstance(last, RayActorError):
                raise RunError(f"Ray failed: {describe(last)[-300:]}")
            reason = f"its worker died {_ATTEMPTS} times, perhaps for lack of memory"
            return wire.error_reply(message, wire.CRASHED, reason)
        finally:
            self._free.put(seat)

    def _fill(self, seat: _Seat) -> bool:
        """False if the seat is given up, since the cluster has shrunk."""
        for _ in range(_ATTEMPTS):
            if self.stopping:
                raise futures.CancelledError
            if seat.equipped:
                return True
            if seat.actor is None:
                local = self.shares_disk
                home = {"HOME": str(Path.home()), "USERPROFILE": str(Path.home())} if local else {}
                actors = ray.remote(Worker).options(**self._resources)
                seat.actor = actors.remote(home, str(Path.cwd()) if local else None)
            try:
                equipping = seat.actor.equip.remote(sys.path, self._parcel, self._sources)
                self._await(equipping, _START_SECONDS, self._give_up_a_surplus_seat)
                if not (self.shares_disk or ray.get(seat.actor.has_data.remote(self._dataset))):
                    ray.get(
                        seat.actor.take_data.remote(self._dataset, cache.files_of(self._dataset))
                    )
                seat.equipped = True
                return True
            except _NoRoomError:
                seat.vacate()
                return False
            except GetTimeoutError:
                raise RunError(
                    f"Ray found no room for a worker in {_START_SECONDS} s. Use fewer workers."
                ) from None
            except RayError as error:
                seat.vacate()
                cause = error.cause if isinstance(error, RayTaskError) else error
        raise RunError(f"A worker could not start: {describe(cause)[-300:]}")

    def _give_up_a_surplus_seat(self) -> None:
        totals = ray.cluster_resources()
        wanted = {"CPU": self._resources["num_cpus"], "GPU": self._resources["num_gpus"]}
        room = min(
            (totals.get(at, 0) // wanted[at] for at in wanted if wanted[at]), default=math.inf
        )
        with self._lock:
            if self._seated > max(1, room):
                self._seated -= 1
                raise _NoRoomError

    def _await(
        self, result: Any, seconds: float, meanwhile: Callable[[], None] | None = None
    ) -> None:
        """`ray.get`, in short steps so that a stop is noticed."""
        steps = math.ceil(seconds)
        for _ in range(steps):
            if self.stopping:
                raise futures.CancelledError
            if ray.wait([result], timeout=seconds / steps)[0]:
                return ray.get(result)  # type: ignore[no-any-return]
            if meanwhile:
                meanwhile()
        raise GetTimeoutError


def _resources_for(experiment: Experiment) -> dict[str, float]:
    """Our own cluster was sized for these workers. A shared one has to be told what they take."""
    gpus = ray.cluster_resources().get("GPU", 0) if experiment.device == "cuda" else 0
    sharing = math.ceil((experiment.workers or 1) / gpus) if gpus else 0
    return {
        "num_cpus": (experiment.threads or 1) if remote_address() else 0,
        "num_gpus": math.floor(1000 / sharing) / 1000 if sharing else 0,
    }


def _parcel(app: ClientApp, experiment: Experiment) -> bytes:
    """The app, and those classes and functions of the experiment that were given in Python."""
    named = set(map(str, sources.flatten(experiment.as_table()).values()))
    live_objects = {name: thing for name, thing in code.live_objects.items() if name in named}
    try:
        return bytes(ray.cloudpickle.dumps((app, live_objects)))
    except Exception as error:
        raise RunError(
            f"Your classes and functions cannot be sent to Ray's workers ({describe(error)}). "
            "Define them in a file of their own, or use engine=inline."
        ) from None
