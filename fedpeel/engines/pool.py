"""Clients on Ray's actors. An actor that dies or hangs is replaced."""

import math
import os
import queue
import sys
import uuid
from collections.abc import Iterable, Iterator
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from flwr.app import Message
from flwr.clientapp import ClientApp
from ray.exceptions import GetTimeoutError, RayActorError, RayError, RayTaskError

from fedpeel.engines.cluster import remote_address
from fedpeel.engines.local import LocalGrid
from fedpeel.errors import RunError, describe
from fedpeel.experiment import Experiment
from fedpeel.federation import deadline, wire
from fedpeel.settings import code, sources

_ATTEMPTS = 3
_START_SECONDS = 600


class Worker:
    """The actor."""

    def __init__(self, home: dict[str, str], folder: str | None) -> None:
        os.environ.update(home)  # Ray itself was started with a scratch home
        if folder:
            os.chdir(folder)

    def equip(self, import_path: list[str], parcel: bytes) -> None:
        sys.path += [entry for entry in import_path if entry not in sys.path]
        self._app, live_objects = ray.cloudpickle.loads(parcel)
        code.live_objects.update(live_objects)

    @ray.method(num_returns=2)
    def handle(self, message: Message) -> tuple[None, Message]:
        """The first result tells that it is done, while the reply stays in the object store."""
        return None, self._app(message, wire.local_context())


@dataclass
class _Seat:
    """A place for an actor, which is filled when there is work for it."""

    actor: Any = None
    equipped: bool = False

    def vacate(self) -> None:
        if self.actor is not None:
            ray.kill(self.actor)
        self.actor, self.equipped = None, False


class Pool:
    """Actors that last from one run to the next."""

    def __init__(self, app: ClientApp) -> None:
        self._app = app
        self._seats: list[_Seat] = []
        self._resources: dict[str, float] = {}

    @contextmanager
    def grid(self, experiment: Experiment) -> Iterator["RayGrid"]:
        workers, resources = experiment.workers or 1, _resources_for(experiment)
        if (workers, resources) != (len(self._seats), self._resources):
            self._vacate()
            self._seats, self._resources = [_Seat() for _ in range(workers)], resources
        parcel = _parcel(self._app, experiment)
        grid = RayGrid(self._seats, resources, parcel, experiment.timeout)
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
        self, seats: list[_Seat], resources: dict[str, float], parcel: bytes, timeout: float
    ) -> None:
        self._resources, self._parcel, self._timeout = resources, parcel, timeout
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
        self._threads.shutdown(cancel_futures=True)

    def _serve(self, message: Message) -> Any:
        """A retry is safe, since a request names the state that it starts from."""
        seat = self._free.get()
        try:
            for _ in range(_ATTEMPTS):
                self._fill(seat)
                try:
                    done, reply = seat.actor.handle.remote(message)
                    self._await(done, self._timeout + deadline.GRACE_SECONDS)
                    return reply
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

    def _fill(self, seat: _Seat) -> None:
        for _ in range(_ATTEMPTS):
            if self.stopping:
                raise futures.CancelledError
            if seat.equipped:
                return
            if seat.actor is None:
                local = remote_address() is None
                home = {"HOME": str(Path.home()), "USERPROFILE": str(Path.home())} if local else {}
                actors = ray.remote(Worker).options(**self._resources)
                seat.actor = actors.remote(home, str(Path.cwd()) if local else None)
            try:
                self._await(seat.actor.equip.remote(sys.path, self._parcel), _START_SECONDS)
                seat.equipped = True
                return
            except GetTimeoutError:
                raise RunError(
                    f"Ray found no room for a worker in {_START_SECONDS} s. Use fewer workers."
                ) from None
            except RayError as error:
                seat.vacate()
                cause = error.cause if isinstance(error, RayTaskError) else error
        raise RunError(f"A worker could not start: {describe(cause)[-300:]}")

    def _await(self, result: Any, seconds: float) -> None:
        """`ray.get`, in short steps so that a stop is noticed."""
        steps = math.ceil(seconds)
        for _ in range(steps):
            if self.stopping:
                raise futures.CancelledError
            if ray.wait([result], timeout=seconds / steps)[0]:
                return ray.get(result)  # type: ignore[no-any-return]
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
