"""Answering one message within the site's policy, and describing the reply for the log."""

import json
import sys
from dataclasses import replace
from typing import Any

from flwr.app import Message as FlowerMessage

from fedpeel.client import handlers
from fedpeel.client.context import ClientContext
from fedpeel.client.failures import failure_of
from fedpeel.client.runtime import runtime_for
from fedpeel.config import code, sources
from fedpeel.data import Dataset, Share, identifiers
from fedpeel.data.shares import whole_share
from fedpeel.deployment.site import approval, counts, outputs, storage
from fedpeel.deployment.site.audit import Entry
from fedpeel.deployment.site.policy import Policy
from fedpeel.deployment.site.settings import Site
from fedpeel.errors import InputError, RefusedError
from fedpeel.strategies import STRATEGIES, Strategy
from fedpeel.strategies.traits import sends_nothing
from fedpeel.text import listed, printable
from fedpeel.transport import flower
from fedpeel.transport.enrolment import ENROL_AGAIN
from fedpeel.transport.messages import (
    EVALUATE,
    EXPORT,
    REGISTER,
    SECURE,
    STUDY,
    TRAIN,
    MeasureRequest,
    Message,
    ModelRequest,
    RegisterReply,
    Reply,
    Request,
    SecureRequest,
    TrainReply,
    TrainRequest,
)

_KINDS = (REGISTER, TRAIN, *SECURE, EVALUATE, STUDY, EXPORT)
_ONLY_MASKED = "The site's policy lets an update leave only masked. Set secure-aggregation=true."
_NOT_ROUNDED = (
    "The site's min-count cannot be applied to class means under secure aggregation. Choose a "
    "strategy that sends none."
)


def answer(site: Site, message: FlowerMessage, app: bytes) -> tuple[FlowerMessage, Entry]:
    """Return the reply to a message, and its log entry. `app` is the run's bundle.

    If anything goes wrong, the reply holds nothing but a failure.
    """
    entry, policy = entry_for(message), Policy(outputs=())
    try:
        with storage.locked(site):
            policy = _policy(site, entry)
            reply = _checked(site, policy, message, app, entry)
    except Exception as error:
        reply = Message(Reply(failure=failure_of(error), site=site.settings.name or ""))
    failure = reply.header.failure
    if isinstance(reply.header, TrainReply):
        failure = failure or reply.header.unmeasured
    if failure:
        entry.failure = f"{failure} {failure.at_site}".strip()
        print(failure.traceback or printable(str(failure)), file=sys.stderr)
    if "errors" not in policy.outputs:
        reply = outputs.without_errors(reply)
    return sealed(message, reply, entry), entry


def entry_for(message: FlowerMessage) -> Entry:
    about = message.metadata
    return Entry(
        kind=about.message_type,
        submission=about.run_id,
        message=about.message_id,
        fedpeel=approval.installed_digest(),
    )


def sealed(to: FlowerMessage, reply: Message[Reply], entry: Entry) -> FlowerMessage:
    """Return the reply as a Flower message, and record its size and hash in `entry`."""
    sent = flower.reply(to, reply)
    content, sizes = flower.bytes_of(sent), outputs.sizes(entry.kind, reply)
    entry.sent = {**sizes, "header": len(content) - sizes.total()}
    entry.sha256 = approval.digest(content)
    return sent


def check_data(context: ClientContext, dataset: Dataset, share: Share, policy: Policy) -> None:
    """Refuse data whose training split, or any named class or domain, is below `min-count`.

    A name reveals that some sample has it, so it counts as a small count too.
    """
    least = policy.min_count
    if len(share["train"]) < least:
        raise RefusedError(
            f"It has fewer training samples than its min-count of {least}.", code="site.min-count"
        )
    held = (pair for each in identifiers.names_of_samples(dataset) for pair in each.items())
    context.withhold([name for name, n in held if n < least], f"have fewer than {least} samples")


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
) -> Message[Reply]:
    """Check the request against the policy, answer it, and check the reply."""
    bundle, kind = approval.Bundle(app, policy, site.code), entry.kind
    bundle.check_app()
    request = replace(flower.read(message, Request), node_config=site.node_config(policy))
    setup = request.header.setup
    tables = [json.loads(text) for text in (setup.planned, setup.experiment) if text]
    entry.run, entry.round = setup.folder, _round_of(request.header)
    entry.strategy = str(tables[0]["strategy"]["name"]).removeprefix(f"{flower.BUNDLE}/")
    named = bundle.digests_of(dict(setup.code))
    entry.files = named if policy.approves_file("") else named | bundle.approved()

    if not _is_legitimate(kind, request.header):
        raise RefusedError(
            "No server of a deployed run sends such a request.", code="site.bad-request"
        )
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
    if not policy.allows_strategy(entry.strategy):
        raise RefusedError(
            f"The site's policy does not allow strategy={entry.strategy}. It allows "
            f"{listed(policy.strategies, 20) or 'none'}.",
            code="site.forbidden",
        )
    storage.drop_stale_cache(site)
    with bundle.importable(ClientContext.of(request.node_config).data.name):
        _check_experiment(json.loads(flower.localised(json.dumps(tables[0]))), policy, entry)
        reply = _reply(kind, request, policy)
    if "scores" not in policy.outputs:
        reply = outputs.without_scores(reply)
    sent = set(outputs.sizes(kind, reply))
    outputs.require_allowed(sent, policy, f"strategy={entry.strategy}")
    masked = outputs.holds_secrets(reply) and reply.payload.keys() <= {"keys", "weight"}
    if policy.secure_aggregation and kind == TRAIN and reply.payload and not masked:
        raise RefusedError(_ONLY_MASKED, code="site.masks-required")
    if policy.min_count > 1 and outputs.masked("class-means") in sent:
        raise RefusedError(_NOT_ROUNDED, code="site.min-count")
    return reply


def _round_of(request: Request) -> int:
    """Return the round that the log shows for a request, or 0 for one before any round."""
    if isinstance(request, TrainRequest | SecureRequest):
        return request.round
    if isinstance(request, ModelRequest):
        # A request to measure or export has the number of the round that its model would begin.
        return max(0, request.round - 1)
    return 0


def _is_legitimate(kind: str, request: Request) -> bool:
    """Return whether the server of a deployed run could have sent this request."""
    setup = request.setup
    if kind not in _KINDS or setup.inline:
        return False
    # The server names the hook, so it could otherwise call any of the strategy's methods.
    hook = request.hook if isinstance(request, TrainRequest) else "train"
    if hook != "train" and (hasattr(Strategy, hook) or hook.startswith("_")):
        return False
    # Without an agreement, the client would simulate a run on data that the server names.
    return kind == REGISTER or bool(setup.agreement and not setup.planned)


def _check_experiment(table: dict[str, Any], policy: Policy, entry: Entry) -> None:
    """Refuse a forbidden experiment when it registers its sites, and not in a later round."""
    for reference in code.references_in(sources.flatten(table | {"data": None}).values()):
        code.load(reference)
    strategy, masks = STRATEGIES.build(table["strategy"]), table.get("secure-aggregation")
    if policy.secure_aggregation and not (masks or sends_nothing(strategy)):
        raise RefusedError(_ONLY_MASKED, code="site.masks-required")
    sends = outputs.declared(strategy)
    if "class-means" in sends and masks and policy.min_count > 1:
        raise RefusedError(_NOT_ROUNDED, code="site.min-count")
    outputs.require_allowed(sends, policy, f"strategy={entry.strategy}")
    if outputs.declares_means(strategy) and table.get("local-steps") and policy.min_count > 1:
        raise RefusedError(
            "Under `local-steps` a class's mean may be of fewer samples than the site's min-count. "
            "Use `epochs`.",
            code="site.min-count",
        )


def _reply(kind: str, request: Message[Request], policy: Policy) -> Message[Reply]:
    """Answer a request, without the analysis that the policy forbids and with rounded counts."""
    header, context = request.header, ClientContext.of(request.node_config)
    if kind == REGISTER:
        experiment = context.experiment(header.setup)
        dataset = context.load_data(experiment, header.setup)
        share = whole_share(dataset, experiment.data, experiment.partition_seed, context.name)
    else:
        runtime = runtime_for(header.setup, request.node_config)
        experiment, dataset = runtime.experiment, runtime.dataset
        share = runtime.shares[context.name]
    check_data(context, dataset, share, policy)
    enough = min(len(share["test"]), experiment.analysis.samples) >= policy.min_count
    if isinstance(header, TrainRequest | MeasureRequest) and not enough:
        header = header.model_copy(update={"analyse": False})
    if isinstance(header, TrainRequest) and "studies" not in policy.outputs:
        header = header.model_copy(update={"studied": []})
    if kind == STUDY and "studies" not in policy.outputs:
        return Message(Reply())
    reply = handlers.handle(kind, replace(request, header=header))
    if isinstance(reply.header, RegisterReply) and (told := reply.header.registration):
        told = told.model_copy(update={"notes": _notes(policy)})
        reply = replace(reply, header=reply.header.model_copy(update={"registration": told}))
    if policy.min_count > 1 and kind not in SECURE:
        return counts.rounded(reply, dataset, share, policy.min_count)
    return reply


def _notes(policy: Policy) -> list[str]:
    """Return what the policy withholds or alters, as sentences that follow the site's name."""
    notes = []
    if "scores" not in policy.outputs:
        notes.append("sends no scores.")
    # The server has its own note for a site without analysis, which covers the studies.
    if "analysis" in policy.outputs and "studies" not in policy.outputs:
        notes.append("sends no studies.")
    if policy.min_count > 1:
        notes.append(f"rounds its counts, and so its scores, to multiples of {policy.min_count}.")
    return notes
