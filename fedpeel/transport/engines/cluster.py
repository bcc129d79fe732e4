"""Starting Ray so that it listens on loopback alone, calls nobody, and leaves nothing behind."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from fedpeel.errors import RunError, describe
from fedpeel.training.hardware import remote_address

_QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Workers use this environment as it is. Under `uv run`, Ray would install it again for each.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}
_LOCAL = {
    # Despite its name, this is what makes Ray bind to loopback on every system.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # At Ray's own 15, a worker gets a thirtieth of a core that another program wants too.
    "RAY_worker_niceness": "0",
}
_ABRUPT = (
    "warning: The run ended abruptly: it was killed, or one of Ray's own processes died. The "
    "finished rounds are saved, and `fedpeel resume` goes on from them."
)
_MAX_OBJECT_STORE_BYTES = 2 * 2**30  # replies beyond it wait on disk
_MAX_SOCKET_PREFIX = 30  # a socket's path has about 100 characters, and Ray uses 70 of them


@contextmanager
def connected(workers: int) -> Iterator[Callable[[], bool]]:
    """Join the cluster that RAY_ADDRESS names, or else start a private one.

    It gives a function that tells whether a private one is still alive.
    """
    address = remote_address()
    with ExitStack() as stack:
        stack.enter_context(environment(_QUIET if address else _QUIET | _LOCAL))
        import ray

        if ray.is_initialized():  # the caller's own, to be left running
            yield lambda: True
            return
        options: dict[str, Any] = {"address": address, "logging_level": logging.ERROR}
        start: dict[str, str] = {}
        if address is None:
            scratch = stack.enter_context(_scratch_home())
            options |= _local_options(workers, scratch)
            start = {"HOME": str(scratch), "USERPROFILE": str(scratch)}
            known = set(psutil.Process().children(recursive=True))
        stack.enter_context(_warning_of_an_abrupt_end())
        stack.callback(lambda: _shut_down(None if address else known))
        try:
            with environment(start), _keeping_sigterm_handler(), _without_idle_helpers():
                ray.init(**options)
        except Exception as error:
            raise RunError(
                f"Ray did not start ({describe(error)[:300]}). engine=inline runs without it.",
                code="server.ray-failed",
            ) from None
        daemons = [] if address else _daemons(known)
        yield lambda: all(map(_is_alive, daemons))


@contextmanager
def _warning_of_an_abrupt_end() -> Iterator[None]:
    """Start a small process that says how to resume if Ray ends this one without warning."""
    script = f"import sys; sys.stdin.read(1) or print({_ABRUPT!r}, file=sys.stderr)"
    command = [sys.executable, "-I", "-S", "-c", script]
    watcher = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    try:
        yield
    finally:
        watcher.communicate(b".")


def _daemons(known: set[psutil.Process]) -> list[psutil.Process]:
    found = []
    for child in set(psutil.Process().children(recursive=True)) - known:
        with suppress(psutil.Error):
            if child.name() in ("raylet", "gcs_server"):
                found.append(child)
    return found


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _local_options(workers: int, scratch: Path) -> dict[str, Any]:
    return {
        "address": "local",  # not whatever cluster an earlier `ray start` left a note of
        "num_cpus": workers,
        "include_dashboard": False,
        "object_store_memory": min(_MAX_OBJECT_STORE_BYTES, psutil.virtual_memory().total // 8),
        "_node_ip_address": "127.0.0.1",
        "_temp_dir": str(scratch),
    }


@contextmanager
def _scratch_home() -> Iterator[Path]:
    """Give Ray a home folder with the file that stops it from asking cloud metadata addresses."""
    parent = tempfile.gettempdir()
    if len(parent) + len("/fedpeel-12345678") > _MAX_SOCKET_PREFIX and os.name == "posix":
        parent = "/tmp"
    with tempfile.TemporaryDirectory(
        prefix="fedpeel-", dir=parent, ignore_cleanup_errors=True
    ) as at:
        (Path(at) / "ray_bootstrap_config.yaml").write_text("{}\n")
        yield Path(at)


def _shut_down(known: set[psutil.Process] | None) -> None:
    """Stop Ray, and end the agents and workers that outlive its own `shutdown`."""
    import ray

    started = []
    for daemon in [] if known is None else _daemons(known):
        with suppress(psutil.Error):
            started += [daemon, *daemon.children(recursive=True)]
    ray.shutdown()
    for process in started:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(started, timeout=1)


@contextmanager
def _without_idle_helpers() -> Iterator[None]:
    """Keep `ray.init` from starting the autoscaler, and the process that reports usage.

    A private cluster needs neither, they take a third of its start, and Ray has no option for it.
    """
    from ray._private.node import Node

    with ExitStack() as undo:
        for name in {"start_monitor", "start_api_server"} & vars(Node).keys():
            undo.callback(setattr, Node, name, getattr(Node, name))
            setattr(Node, name, lambda *_, **__: None)
        yield


@contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
