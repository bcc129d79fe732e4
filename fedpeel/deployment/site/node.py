"""`fedpeel site start`: Flower's SuperNode, which only carries messages, and the executor."""

import multiprocessing
import os
import secrets
import signal
import sys
import time
from typing import NoReturn

from flwr.supercore.app_utils import start_parent_process_monitor

from fedpeel.deployment.site import approval, audit, storage
from fedpeel.deployment.site.executor import Executor
from fedpeel.deployment.site.settings import Site
from fedpeel.errors import InputError, RunError

_POLL_SECONDS = 0.2
_BUSY_SECONDS = 30
_LEAVING_SECONDS = 8  # Docker waits 10


def serve(site: Site) -> NoReturn:
    """Answer the server's messages until the process is interrupted or the SuperNode ends."""
    if "fork" not in multiprocessing.get_all_start_methods():
        raise InputError(
            "A site needs a system that can fork. Run it in Docker or WSL.", code="site.cannot-fork"
        )
    site.node_config(site.policy())  # so that a missing setting stops the site now, not a run
    with storage.locked(site):
        storage.drop_stale_cache(site)
    audit.append(site.log, audit.Entry(kind="start", fedpeel=approval.installed_digest()))
    secret, secret_file = secrets.token_bytes(32), site.state / ".secret"
    secret_file.write_bytes(secret)
    flags = [
        f"--superlink={site.needs('server')}",
        f"--root-certificates={site.authority}",
        f"--auth-supernode-private-key={site.key}",
        "--isolation=process",
        "--host=127.0.0.1",
        f"--port={site.settings.port}",
        f"--superexec-auth-secret-file={secret_file}",
    ]
    node = multiprocessing.get_context("fork").Process(target=_supernode, args=(flags,))
    node.start()
    try:
        executor = Executor(site, f"127.0.0.1:{site.settings.port}", secret)
        while node.is_alive():
            if not executor.answer_next():
                node.join(_POLL_SECONDS)
    finally:
        node.terminate()  # the node signs off, so the server lets it reconnect at once
        node.join(_LEAVING_SECONDS)
        node.kill()
    raise RunError(
        "The SuperNode has ended. `fedpeel site check` says whether the server takes this site. "
        "After a crash, Flower refuses it for up to a minute.",
        code="site.node-ended",
    )


class _Pauses:
    """A stand-in for the SuperNode's `time` module, which shortens its pauses during a run.

    The SuperNode sleeps for 3 s between messages, and has no setting for that. It sleeps for under
    a second only while it waits for a reply, so such a pause shows that a run is under way.
    """

    def __init__(self) -> None:
        self._busy_until = 0.0

    def sleep(self, seconds: float) -> None:
        if seconds < 1:
            self._busy_until = time.monotonic() + _BUSY_SECONDS
        time.sleep(seconds / 6 if time.monotonic() < self._busy_until else seconds)


def _supernode(flags: list[str]) -> None:
    from flwr.supernode import start_client_internal
    from flwr.supernode.cli.flower_supernode import flower_supernode

    vars(start_client_internal)["time"] = _Pauses()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    start_parent_process_monitor(os.getppid())
    sys.argv = ["flower-supernode", *flags]
    flower_supernode()
