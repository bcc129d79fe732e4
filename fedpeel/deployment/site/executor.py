"""A replacement for Flower's SuperExec, which imports torch once and forks for each message.

Only the fork opens the data or starts CUDA. The parent takes the fork's reply, writes the log, and
only then passes the reply on. This module uses Flower's internals, so Flower's version is pinned.
"""

import gc
import importlib
import multiprocessing
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

import httpx
from flwr.app import Message as FlowerMessage
from flwr.common.constant import SubStatus
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

from fedpeel.deployment.site import approval, audit, guard
from fedpeel.deployment.site.audit import Entry
from fedpeel.deployment.site.settings import Site
from fedpeel.errors import describe
from fedpeel.transport import flower
from fedpeel.transport.messages import failed

_ACQUIRE = "/flwr.proto.Runtime/AcquireTask"
# Modules that each fork would otherwise import again when it first needs them.
_IMPORTED_LATE = (
    *("Crypto.Protocol.SecretSharing", "joblib", "psutil", "scipy.linalg", "threadpoolctl"),
    "torch.fx.experimental.symbolic_shapes",  # autograd imports this, and it imports SymPy
)


class Executor:
    """Takes messages from the SuperNode at `address`, and answers them one at a time.

    The SuperNode demands `secret`, so that no other user of this machine can take its messages.
    """

    def __init__(self, site: Site, address: str, secret: bytes) -> None:
        self._site, self._address = site, address
        signing = SuperExecAuthHttpInterceptor(master_secret=secret, protected_methods={_ACQUIRE})
        self._node = self._connect(signing)
        for module in _IMPORTED_LATE:
            importlib.import_module(module)
        approval.installed_digest()
        gc.freeze()  # otherwise each fork's garbage collections would copy every page

    def answer_next(self) -> bool:
        """Answer the next message, and return whether there was one."""
        try:
            task = self._node.AcquireTask(
                AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP])
            )
        except httpx.TransportError:  # the SuperNode is starting, or has ended
            return False
        if not task.token:
            return False
        with self._connect(RuntimeTokenHttpInterceptor(task.token)) as node:
            try:
                self._answer(node)
                status = SubStatus.COMPLETED
            except Exception as error:  # the SuperNode then tells the server that it has no reply
                print(f"error: A message was lost: {describe(error)}", file=sys.stderr)
                status = SubStatus.FAILED
            push_task_output(node, None, status, "")
        return True

    def _answer(self, node: RuntimeHttpClient) -> None:
        with _heartbeat(node):
            message, context, _, app = pull_task_input(node)
        reply, entry = _in_a_fork(self._site, message, app.content, node)
        try:
            audit.append(self._site.log, entry)
        except OSError as error:
            print(f"error: {self._site.log}: {error.strerror}.", file=sys.stderr)
            reply = flower.reply(message, failed("refused", "Its log cannot be written."))
        with _heartbeat(node):
            push_message(node, reply, context)

    def _connect(self, interceptor: Any) -> RuntimeHttpClient:
        return RuntimeHttpClient.from_server_address(self._address, True, None, [interceptor])


def _in_a_fork(
    site: Site, message: FlowerMessage, app: bytes, node: RuntimeHttpClient
) -> tuple[FlowerMessage, Entry]:
    """Answer a message in a forked process, and return the reply and its log entry.

    The fork is made before the heartbeat's thread starts, so it cannot inherit a held lock.
    """

    def work(sending: Connection) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        sending.send(guard.answer(site, message, app))

    forking = multiprocessing.get_context("fork")
    receiving, sending = forking.Pipe(duplex=False)
    process = forking.Process(target=work, args=(sending,))
    process.start()
    sending.close()
    try:
        with _heartbeat(node), suppress(EOFError):
            answered: tuple[FlowerMessage, Entry] = receiving.recv()
            return answered
        process.join()
        entry = guard.entry_for(message)
        reply = failed("crashed", f"its process ended with status {process.exitcode}")
        entry.failure = str(reply.header.failure)
        return guard.sealed(message, reply, entry, set()), entry
    finally:
        receiving.close()
        process.kill()
        process.join()


@contextmanager
def _heartbeat(node: RuntimeHttpClient) -> Iterator[None]:
    """Send heartbeats during the block, so that the SuperNode does not give the message up."""
    sender = HeartbeatSender(make_task_heartbeat_fn_http(node))
    sender.start()
    try:
        yield
    finally:
        with suppress(RuntimeError):  # the sender has already stopped
            sender.stop()
