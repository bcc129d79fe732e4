"""`fedpeel site check`: what would stop a first run. Each check returns what it has found."""

import json
import shutil
import socket
import ssl
import stat
import tempfile
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import partial
from urllib.parse import urlsplit

import httpx
import torch
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from flwr.common.constant import SYSTEM_TIME_TOLERANCE, TIMESTAMP_TOLERANCE
from flwr.proto.fleet_pb2 import ActivateNodeRequest
from flwr.supercore.error import ApiErrorCode, FlowerError
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedpeel.client.context import ClientContext
from fedpeel.data.leaks import leaks
from fedpeel.data.shares import whole_share
from fedpeel.deployment.site import guard, storage
from fedpeel.deployment.site.policy import ANY
from fedpeel.deployment.site.settings import Site
from fedpeel.errors import InputError, RefusedError, describe
from fedpeel.experiment import Experiment
from fedpeel.text import counted, listed, quantity
from fedpeel.training import gpus, hardware
from fedpeel.transport.messages import Setup

_SECONDS = 10
_FEW_DAYS = 30
_OF_THE_SERVER = ("connection", "certificate", "clock", "key")


def run_all(site: Site, task: str) -> Iterator[tuple[str, str, str]]:
    """Each check's name, its outcome and its finding. Those of the server depend on each other."""
    checks: dict[str, Callable[[Site], str]] = {
        "policy": _policy,
        "state": _state,
        "data": partial(_data, task=task),
        "gpu": _gpu,
        "connection": _connection,
        "certificate": _certificate,
        "clock": _clock,
        "key": _key,
    }
    failed: set[str] = set()
    for name, check in checks.items():
        needed = (
            {"policy", "state"} if name == "data" else _OF_THE_SERVER * (name in _OF_THE_SERVER)
        )
        if causes := sorted(failed.intersection(needed)):
            yield name, "skipped", f"It needs the {causes[0]}."
            continue
        try:
            yield name, "ok", check(site)
        except (InputError, OSError, httpx.HTTPError) as error:
            failed.add(name)
            yield name, "FAILED", describe(error)


def _policy(site: Site) -> str:
    policy = site.policy()
    whose = "" if site.policy_file.exists() else "There is no policy.toml, so the default holds. "
    files = "any file" if policy.approves_file("") else counted(len(policy.files), "file")
    named = ["anything installed" if each == ANY else each for each in policy.references]
    return (
        f"{whose}Code: the installed fedpeel, {listed([files, *named], 20)}. "
        f"Strategies: {listed(policy.strategies, 20).replace('*', 'any') or 'none'}. "
        f"Outputs: {listed(policy.outputs) or 'none'}. Smallest count: {policy.min_count}."
        + " Updates leave only masked."
        * policy.secure_aggregation
    )


def _state(site: Site) -> str:
    try:
        with storage.locked(site), tempfile.TemporaryFile(dir=site.state):
            return f"{site.state} has {quantity(shutil.disk_usage(site.state).free, 'B')} free."
    except OSError as error:
        raise InputError(
            f"Could not write to {site.state}: {error.strerror}. Set `state`."
        ) from None


def _data(site: Site, task: str) -> str:
    policy = site.policy()
    context = ClientContext.of(site.node_config(policy))
    plain = Experiment.from_flat({"task": task, "device": "cpu"})
    experiment = context.experiment(Setup(experiment=json.dumps(plain.as_table())))
    with storage.locked(site):
        storage.drop_stale_cache(site)
        dataset = experiment.load_data(part=True)
    share = whole_share(dataset, experiment.data, experiment.partition_seed, context.name)
    try:
        context.check_names(dataset)
        guard.check_data(context, dataset, share, policy)
    except RefusedError as error:
        raise InputError(error.at_site or str(error)) from None
    sizes = ", ".join(f"{len(rows):,} {split}" for split, rows in share.items() if len(rows))
    names = {"classes": dataset.classes, "domains": filter(None, dataset.domain_names)}
    leaving = [f"{kind} {text}" for kind in names if (text := listed(names[kind], 12))]
    warnings = [
        f"Warning: {each}" for each in dataset.notes + leaks(dataset, {context.name: share})
    ]
    return " ".join([f"{sizes}. Names that leave: {'; '.join(leaving) or 'none'}.", *warnings])


def _gpu(site: Site) -> str:
    if torch.cuda.is_available():
        return f"It trains on {torch.cuda.get_device_name(hardware.choose_device('cuda'))}."
    if cause := gpus.why_unusable():
        return f"It trains on the CPU. {cause}"
    return "It trains on the CPU: no GPU is visible."


def _socket(site: Site) -> tuple[socket.socket, str]:
    address = urlsplit(f"//{site.needs('server')}")
    try:
        return socket.create_connection((address.hostname, address.port), _SECONDS), str(
            address.hostname
        )
    except OSError as error:
        raise InputError(
            f"{address.netloc} does not answer: {error.strerror or error}. Check `server`, that "
            "the server is up, and that the firewalls pass this port."
        ) from None


def _connection(site: Site) -> str:
    _socket(site)[0].close()
    return f"{site.settings.server} answers."


def _trusting(site: Site) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=site.authority)
    except ssl.SSLError:
        raise InputError(f"{site.authority} is no certificate. Copy it again.") from None


def _certificate(site: Site) -> str:
    trusting, (plain, host) = _trusting(site), _socket(site)
    try:
        with plain, trusting.wrap_socket(plain, server_hostname=host) as secured:
            found = x509.load_der_x509_certificate(secured.getpeercert(binary_form=True) or b"")
    except ssl.SSLCertVerificationError as error:
        raise InputError(
            f"The server's certificate is not accepted: {error.verify_message.rstrip('.')}. Its "
            f"operator renews it with `fedpeel enrol server={host}`. Check this machine's date and "
            "ca.crt too."
        ) from None
    days = (found.not_valid_after_utc - datetime.now(UTC)).days
    advice = " Ask the server's operator to renew it." * (days < _FEW_DAYS)
    return f"It is valid for {counted(days, 'more day')}.{advice}"


def _clock(site: Site) -> str:
    url = f"https://{site.settings.server}/health"
    told = httpx.get(url, verify=_trusting(site), timeout=_SECONDS).headers.get("date")
    if told is None:
        raise InputError(f"{url} tells no time. Is `server` the address of the proxy?")
    ahead = (datetime.now(UTC) - parsedate_to_datetime(told)).total_seconds() - 0.5  # whole seconds
    found = f"It is {abs(ahead):.0f} s {'ahead of' if ahead > 0 else 'behind'} the server's"
    if not -TIMESTAMP_TOLERANCE < ahead < SYSTEM_TIME_TOLERANCE - 1:
        raise InputError(f"{found}, so Flower refuses this site. Set both clocks by NTP.")
    return f"{found}."


def _key(site: Site) -> str:
    """An activation with an impossible heartbeat changes nothing, and tells if a key is known."""
    try:
        key = load_ssh_private_key(site.key.read_bytes(), None)
    except (OSError, ValueError, TypeError):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise InputError(f"{site.key} is missing, unreadable or no ECDSA key. Copy it again.")
    if site.key.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise InputError(f"Other users can read {site.key}: chmod 600 it.")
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
                    "The server does not know this key, or has revoked it. Ask its operator."
                ) from None
            if not said or said.code != ApiErrorCode.FLEET_INVALID_HEARTBEAT_INTERVAL:
                status = error.response.status_code
                raise InputError(f"The server answers {status}. Is its SuperLink up?") from None
    return "The server knows it."
