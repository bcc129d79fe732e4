"""The checks of `fedpeel site check`, which look for anything that would stop a first run.

Each check returns a sentence about what it found, or raises an error that names the cure.
"""

import json
import shutil
import socket
import ssl
import stat
import tempfile
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from enum import StrEnum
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
from fedpeel.data import leaks
from fedpeel.data.shares import whole_share
from fedpeel.deployment.site import guard, storage
from fedpeel.deployment.site.policy import ANY
from fedpeel.deployment.site.settings import Site
from fedpeel.errors import InputError, RefusedError, describe
from fedpeel.experiment import Experiment
from fedpeel.experiment.building import load_part
from fedpeel.text import counted, listed, quantity
from fedpeel.training import gpus, hardware
from fedpeel.transport.messages import Setup

_SECONDS = 10
_FEW_DAYS = 30
# A check is skipped if one that it needs has failed.
_NEEDS = {
    "data": ("policy", "state"),
    "certificate": ("connection",),
    "clock": ("connection", "certificate"),
    "key": ("connection", "certificate", "clock"),
}


class Outcome(StrEnum):
    OK = "ok"
    SKIPPED = "skipped"
    FAILED = "FAILED"


def run_all(site: Site, task: str) -> Iterator[tuple[str, Outcome, str]]:
    """Run the checks in turn, and yield each one's name, outcome and finding."""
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
        if causes := [needed for needed in _NEEDS.get(name, ()) if needed in failed]:
            yield name, Outcome.SKIPPED, f"It needs the {causes[0]}."
            continue
        try:
            yield name, Outcome.OK, check(site)
        except (InputError, OSError, httpx.HTTPError) as error:
            failed.add(name)
            yield name, Outcome.FAILED, describe(error)


def _policy(site: Site) -> str:
    policy = site.policy()
    files = "any file" if policy.approves_file("") else counted(len(policy.files), "file")
    named = ["anything installed" if each == ANY else each for each in policy.references]
    sentences = [
        f"Code: the installed fedpeel, {listed([files, *named], 20)}.",
        f"Strategies: {listed(policy.strategies, 20).replace('*', 'any') or 'none'}.",
        f"Outputs: {listed(policy.outputs) or 'none'}.",
        f"Smallest count: {policy.min_count}.",
    ]
    if not site.policy_file.exists():
        sentences.insert(0, "There is no policy.toml, so the default holds.")
    if policy.secure_aggregation:
        sentences.append("Updates leave only masked.")
    return " ".join(sentences)


def _state(site: Site) -> str:
    try:
        with storage.locked(site), tempfile.TemporaryFile(dir=site.state):
            return f"{site.state} has {quantity(shutil.disk_usage(site.state).free, 'B')} free."
    except OSError as error:
        raise InputError(
            f"Could not write to {site.state}: {error.strerror}. Set `state`.",
            code="site.not-set-up",
        ) from None


def _data(site: Site, task: str) -> str:
    policy = site.policy()
    context = ClientContext.of(site.node_config(policy))
    plain = Experiment.from_flat({"task": task, "device": "cpu"})
    experiment = context.experiment(Setup(experiment=json.dumps(plain.as_table())))
    with storage.locked(site):
        storage.drop_stale_cache(site)
        dataset = load_part(experiment)
    share = whole_share(dataset, experiment.data, experiment.partition_seed, context.name)
    try:
        context.check_names(dataset)
        guard.check_data(context, dataset, share, policy)
    except RefusedError as error:
        raise InputError(error.at_site or str(error), code=error.code) from None
    sizes = ", ".join(f"{len(rows):,} {split}" for split, rows in share.items() if len(rows))
    names = {"classes": dataset.classes, "domains": filter(None, dataset.domain_names)}
    leaving = [f"{kind} {text}" for kind in names if (text := listed(names[kind], 12))]
    warnings = [
        f"Warning: {each}"
        for each in dataset.notes + leaks.notes_on(dataset, experiment.data, {context.name: share})
    ]
    return " ".join([f"{sizes}. Names that leave: {'; '.join(leaving) or 'none'}.", *warnings])


def _gpu(site: Site) -> str:
    if torch.cuda.is_available():
        return f"It trains on {torch.cuda.get_device_name(hardware.choose_device('cuda'))}."
    if cause := gpus.why_unusable():
        return f"It trains on the CPU. {cause}"
    return "It trains on the CPU: no GPU is visible."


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


def _connection(site: Site) -> str:
    _socket(site)[0].close()
    return f"{site.settings.server} answers."


def _trusting(site: Site) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=site.authority)
    except ssl.SSLError:
        raise InputError(
            f"{site.authority} is not a certificate. Copy it again.", code="site.bad-credentials"
        ) from None


def _certificate(site: Site) -> str:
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


def _clock(site: Site) -> str:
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


def _key(site: Site) -> str:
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
            f"{site.key} is missing, unreadable or not an ECDSA key. Copy it again.",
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
