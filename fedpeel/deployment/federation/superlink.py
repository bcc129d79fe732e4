"""The operator's requests to a running SuperLink, through a client that is internal to Flower."""

import hashlib
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import httpx
from flwr.common.serde import user_config_to_proto
from flwr.proto import control_pb2 as control
from flwr.proto.fab_pb2 import Fab
from flwr.proto.node_pb2 import NodeInfo
from flwr.proto.run_pb2 import Run
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.error import FlowerError
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufRequestContext

from fedpeel.deployment.identity import Identity, fingerprint
from fedpeel.errors import InputError, RunError, describe

UNREGISTERED = "unregistered"


def failure_of(run: Run) -> str:
    """Return why the run failed, or an empty string if it did not."""
    if run.status.sub_status != "failed":
        return ""
    return run.status.details.removeprefix("ServerApp failed with exception: ")


class _Password:
    """Adds an operator's password to each request, for the proxy to check."""

    def __init__(self, operator: Identity) -> None:
        self._auth = httpx.BasicAuth(fingerprint(operator.public), operator.password)

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        next(self._auth.auth_flow(context.request))
        return call_next(context)


class SuperLink:
    def __init__(self, address: str, authority: Path, operator: Identity) -> None:
        self._address = address
        try:
            trusted = authority.read_bytes()
            self._client = ControlHttpClient.from_server_address(
                address, False, trusted, [_Password(operator)]
            )
        except (OSError, ssl.SSLError, UnicodeError):
            raise InputError(
                f"{authority} is not a certificate. Run `fedpeel enrol` again.",
                code="federation.bad-credentials",
            ) from None

    def nodes(self) -> list[NodeInfo]:
        """Return every node, including the revoked, whose keys can never be registered again."""
        with self._asking():
            return list(self._client.ListNodes(control.ListNodesRequest()).nodes_info)

    def register(self, key: bytes, name: str) -> None:
        with self._asking():
            self._client.RegisterNode(control.RegisterNodeRequest(public_key=key, name=name))

    def unregister(self, node: NodeInfo) -> None:
        with self._asking():
            self._client.UnregisterNode(control.UnregisterNodeRequest(node_id=node.node_id))

    def runs(self, number: int | None = None) -> list[Run]:
        with self._asking():
            found = self._client.ListRuns(control.ListRunsRequest(run_id=number)).run_dict
        return sorted(found.values(), key=lambda run: run.pending_at)

    def start(self, app: bytes, config: Mapping[str, str]) -> int:
        fab = Fab(hash_str=hashlib.sha256(app).hexdigest(), content=app)
        request = control.StartRunRequest(fab=fab, override_config=user_config_to_proto({**config}))
        with self._asking():
            return self._client.StartRun(request).run_id

    def stop(self, number: int) -> None:
        with self._asking():
            self._client.StopRun(control.StopRunRequest(run_id=number))

    def output(self, number: int) -> Iterator[str]:
        """Yield the run's output in pieces, until the run has ended."""
        with self._asking():
            for piece in self._client.StreamLogs(control.StreamLogsRequest(run_id=number)):
                yield piece.log_output

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """Turn a request's HTTP errors into a `RunError` that names the SuperLink."""
        try:
            yield
        except httpx.HTTPStatusError as error:
            said = FlowerError.from_json(error.response.text)
            why = str(error.response.status_code)
            if error.response.status_code == httpx.codes.UNAUTHORIZED:
                why = "it does not know this operator. Have its identity.pub enrolled."
            elif said:
                why = f"{said.message} {said.public_details or ''}".strip()
            raise RunError(
                f"The SuperLink at {self._address} refuses: {why}",
                code="federation.request-refused",
            ) from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise RunError(
                f"No SuperLink answers at {self._address} ({describe(error)}). Is it up, and is "
                "that name in its certificate?",
                code="federation.unreachable",
            ) from None
