"""Answering one message of an operator's run with approved code, and describing it for the log."""

from dataclasses import replace

from flwr.app import Message as FlowerMessage

from fedpeel.client.context import ClientContext
from fedpeel.client.failures import failure_of
from fedpeel.config import sources
from fedpeel.deployment import signing
from fedpeel.deployment.identity import fingerprint
from fedpeel.deployment.site import admission, approval, gate, outputs, storage
from fedpeel.deployment.site.audit import Entry
from fedpeel.deployment.site.enforcement import Enforcement
from fedpeel.deployment.site.ledger import Ledger, Record
from fedpeel.deployment.site.policy import Policy
from fedpeel.deployment.site.settings import Site
from fedpeel.errors import InputError, RefusedError
from fedpeel.transport import flower
from fedpeel.transport.enrolment import ENROL_AGAIN
from fedpeel.transport.messages import (
    REGISTER,
    Message,
    ModelRequest,
    Reply,
    Request,
    SecureRequest,
    TrainRequest,
)


def answer(site: Site, message: FlowerMessage, app: bytes) -> tuple[FlowerMessage, Entry]:
    """Return the reply to a message, and its log entry. `app` is the run's bundle.

    If anything goes wrong, the reply holds nothing but a failure.
    """
    entry, bare = entry_for(message), set[str]()
    try:
        with storage.locked(site):
            policy = _policy(site, entry)
            bare = {"errors"}.intersection(policy.outputs)
            reply, bare = _checked(site, policy, message, app, entry)
    except Exception as error:
        reply = Message(Reply(failure=failure_of(error), site=site.settings.name or ""))
    if failure := outputs.failure_in(reply):
        entry.failure = f"{failure} {failure.at_site}".strip()
    outputs.print_what_stays(reply)
    return sealed(message, reply, entry, bare), entry


def entry_for(message: FlowerMessage) -> Entry:
    about = message.metadata
    return Entry(
        kind=about.message_type,
        submission=about.run_id,
        message=about.message_id,
        fedpeel=approval.installed_digest(),
    )


def sealed(to: FlowerMessage, reply: Message[Reply], entry: Entry, bare: set[str]) -> FlowerMessage:
    """Return what the gate lets pass as a Flower message, and record its size and hash."""
    reply = gate.passed(entry.kind, reply, bare)
    sent = flower.reply(to, reply)
    content, sizes = flower.bytes_of(sent), outputs.sizes(entry.kind, reply)
    entry.sent = {**sizes, "header": len(content) - sizes.total()}
    entry.sha256 = approval.digest(content)
    return sent


def _policy(site: Site, entry: Entry) -> Policy:
    try:
        if site.policy_file.exists():
            entry.policy = approval.digest(site.policy_file.read_bytes())
        return site.policy()
    except (InputError, OSError) as error:
        told = "Its policy cannot be read. The site's log says why."
        raise RefusedError(told, at_site=str(error), code="site.bad-policy") from None


def _checked(
    site: Site, policy: Policy, message: FlowerMessage, app: bytes, entry: Entry
) -> tuple[Message[Reply], set[str]]:
    """Check who asks and with which code. Return the reply, and what of it may leave bare."""
    bundle, kind, ledger = approval.Bundle(app, policy, site.code), entry.kind, Ledger(site.state)
    request = replace(flower.read(message, Request), node_config=site.node_config(policy))
    setup = request.header.setup
    table = admission.table_of(setup)
    entry.run, entry.round = setup.folder, _round_of(request.header)
    entry.strategy = admission.strategy_name(table)
    named = bundle.digests_of(dict(setup.code))
    entry.files = named if policy.approves_file("") else named | bundle.approved()
    if kind == REGISTER or ledger.get(f"settings {entry.run}") != fingerprint(table):
        entry.settings = sources.flatten(table)

    roster = admission.pinned_roster(site.folder, policy)
    entry.operator, signature = bundle.signed_by(roster)
    signing.require_terms(signature, table)
    if entry.run and ledger.first(f"submission {signature.nonce}", entry.run) != entry.run:
        raise RefusedError(
            "The operator has signed this for another run.", code="site.not-as-signed"
        )
    bundle.check_app()
    admission.check_request(kind, request.header, policy)
    if kind == REGISTER and not request.header.client:  # the server sends the key's name
        raise RefusedError(
            f"Its key is registered without a name. {ENROL_AGAIN}",
            code="federation.key-without-name",
        )
    if storage.is_purged(site, setup.folder):
        raise RefusedError(
            "It has purged this run, and takes no further part in it.", code="site.run-purged"
        )
    bundle.check_files(named)
    storage.drop_stale_cache(site)
    with bundle.importable(ClientContext.of(request.node_config).data.name):
        enforcement = Enforcement(kind, request, policy, ledger, site.folder)
        reply = enforcement.answer(signature.nonce)
    if kind == REGISTER:
        _describe_study(enforcement, entry)
    elif entry.settings:
        ledger.add(Record(key=f"settings {entry.run}", value=fingerprint(table)))
    return reply, enforcement.bare()


def _describe_study(enforcement: Enforcement, entry: Entry) -> None:
    """Record the label and the columns, as the site has read them."""
    layout, guesses = enforcement.dataset.unfitted, enforcement.dataset.guesses
    guessed = (at.removeprefix("label: ") for at in guesses if at.startswith("label: "))
    entry.label = ", ".join(enforcement.experiment.data.labels or guessed).replace("`", "")
    entry.columns = [*(column.name for column in layout.columns), *layout.text]


def _round_of(request: Request) -> int:
    """Return the round that the log shows for a request, or 0 for one before any round."""
    if isinstance(request, TrainRequest | SecureRequest):
        return request.round
    if isinstance(request, ModelRequest):
        # A request to measure or export has the number of the round that its model would begin.
        return max(0, request.round - 1)
    return 0
