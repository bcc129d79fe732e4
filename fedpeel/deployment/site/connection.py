"""The checks of `fedpeel site check` that reach the server."""

import socket
import ssl
import stat
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from urllib.parse import urlsplit

import httpx
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from flwr.common.constant import SYSTEM_TIME_TOLERANCE, TIMESTAMP_TOLERANCE
from flwr.proto.fleet_pb2 import ActivateNodeRequest
from flwr.supercore.error import ApiErrorCode, FlowerError
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedpeel.deployment.site.settings import Site
from fedpeel.errors import InputError
from fedpeel.text import counted

_SECONDS = 10
_FEW_DAYS = 30


def _socket(site: Site) -> tuple[socket.socket, str]:
    """Return an open connection to the server, and the server's host name."""
    address = urlsplit(f"//{site.needs('server')}")
    host = str(address.hostname)
    try:
        return socket.create_connection((host, address.port), _SECONDS), host
    except OSError as error:
        raise InputError(
            f"{address.netloc} does not answer: {error.strerror or error}. Check `server`, that "
            "the server is up, and that the firewalls pass this port.",
            code="federation.unreachable",
        ) from None


def check_connection(site: Site) -> str:
    _socket(site)[0].close()
    return f"{site.settings.server} answers."


def _trusting(site: Site) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=site.authority)
    except ssl.SSLError:
        raise InputError(
            f"{site.authority} is not a certificate. Copy it again.", code="site.bad-credentials"
        ) from None


def check_certificate(site: Site) -> str:
    trusting = _trusting(site)
    plain, host = _socket(site)
    try:
        with plain, trusting.wrap_socket(plain, server_hostname=host) as secured:
            found = x509.load_der_x509_certificate(secured.getpeercert(binary_form=True) or b"")
    except ssl.SSLCertVerificationError as error:
        raise InputError(
            f"The server's certificate is not accepted: {error.verify_message.rstrip('.')}. Its "
            f"operator renews it with `fedpeel enrol server={host}`. Check this machine's date and "
            "ca.crt too.",
            code="site.bad-credentials",
        ) from None
    days = (found.not_valid_after_utc - datetime.now(UTC)).days
    finding = f"It is valid for {counted(days, 'more day')}."
    if days < _FEW_DAYS:
        finding += " Ask the server's operator to renew it."
    return finding


def check_clock(site: Site) -> str:
    url = f"https://{site.settings.server}/health"
    told = httpx.get(url, verify=_trusting(site), timeout=_SECONDS).headers.get("date")
    if told is None:
        raise InputError(
            f"{url} sends no date. Is `server` the address of the proxy?",
            code="federation.unreachable",
        )
    # The server's time is rounded down to a whole second, which loses half a second on average.
    ahead = (datetime.now(UTC) - parsedate_to_datetime(told)).total_seconds() - 0.5
    found = f"It is {abs(ahead):.0f} s {'ahead of' if ahead > 0 else 'behind'} the server's"
    if not -TIMESTAMP_TOLERANCE < ahead < SYSTEM_TIME_TOLERANCE - 1:
        raise InputError(
            f"{found}, so Flower refuses this site. Set both clocks by NTP.",
            code="site.wrong-clock",
        )
    return f"{found}."


def check_key(site: Site) -> str:
    """Check the site's key file, and ask the server whether it knows the key.

    The request is an activation with an impossible heartbeat interval. It changes nothing at the
    server, whose error tells a known key from an unknown one.
    """
    try:
        key = load_ssh_private_key(site.key.read_bytes(), None)
    except (OSError, ValueError, TypeError):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise InputError(
            f"{site.key} is missing or damaged. Delete it, make a new one with `fedpeel keys`, and "
            "have that enrolled.",
            code="site.bad-credentials",
        )
    if site.key.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise InputError(
            f"Other users can read {site.key}: chmod 600 it.", code="site.bad-credentials"
        )
    signing = NodeAuthHttpInterceptor(key, key.public_key())
    request = ActivateNodeRequest(public_key=public_key_to_bytes(key.public_key()))
    address, trusted = site.needs("server"), site.authority.read_bytes()
    with FleetHttpClient.from_server_address(address, False, trusted, [signing]) as server:
        try:
            server.ActivateNode(request)
        except httpx.HTTPStatusError as error:
            said = FlowerError.from_json(error.response.text)
            if said and said.code == ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED:
                raise InputError(
                    "The server does not know this key, or has revoked it. Ask its operator.",
                    code="site.bad-credentials",
                ) from None
            if not said or said.code != ApiErrorCode.FLEET_INVALID_HEARTBEAT_INTERVAL:
                status = error.response.status_code
                raise InputError(
                    f"The server answers {status}. Is its SuperLink up?",
                    code="federation.unreachable",
                ) from None
    return "The server knows it."
