"""Sorting a reply's content into the kinds of output that a policy and the log name."""

import sys
from collections import Counter
from dataclasses import replace
from typing import Any

from fedpeel.deployment.site.policy import OUTPUTS, Policy
from fedpeel.errors import RefusedError
from fedpeel.strategies import Auto, Strategy
from fedpeel.strategies.payload import SUMS
from fedpeel.strategies.traits import declared_payload
from fedpeel.text import listed, printable
from fedpeel.transport.messages import (
    EVALUATE,
    MASK,
    SHARE,
    STUDY,
    UNMASK,
    Failure,
    Message,
    Reply,
    SecureReply,
    TrainReply,
)
from fedpeel.transport.pooling import POOLED
from fedpeel.trees import size_in_bytes
from fedpeel.updates.compression import CODED

_OF_PAYLOAD = {
    **dict.fromkeys(("weights", CODED, "rule"), "weights"),
    **dict.fromkeys(("means", "counts", "before"), "class-means"),
    **dict.fromkeys((SUMS, "covariance"), SUMS),
}
_OF_HEADER = {
    "registration": "description",
    "layers": "analysis",
    **dict.fromkeys(("discordant", "paired"), "scores"),
    **dict.fromkeys(("restorations", "decomposition", "embedded"), "studies"),
    **dict.fromkeys(("failure", "unmeasured"), "failure"),
}

SAFE_CODES = frozenset({
    "model.missing-package",
    "run.data-changed",
    "settings.unknown-key",
    "settings.unknown-name",
    "site.bad-request",
    "strategy.missing-package",
})  # fmt: skip
"""The errors whose messages quote neither a site's data nor another library's error."""


def declared(strategy: Strategy, masks: bool) -> set[str]:
    """Return the outputs that are known before any training, and without which a run is refused.

    Other tensors are not among them. They are found when each reply is checked.
    """
    payload = declared_payload(strategy)
    outputs = {_OF_PAYLOAD[key] for key in payload.keys if key in _OF_PAYLOAD} if payload else set()
    if strategy.shared:
        outputs.add("weights")
    if masks or isinstance(strategy, Auto):  # `auto` can do without them
        outputs.discard(SUMS)
    return outputs


def declares_means(strategy: Strategy) -> bool:
    """Return whether the strategy says that its clients send each class's mean."""
    payload = declared_payload(strategy)
    return payload is not None and "means" in payload.keys


def masked(output: str) -> str:
    """Return the log's name for an output that leaves under the masks of secure aggregation."""
    return f"masked {output}"


def holds_secrets(reply: Message[Reply]) -> bool:
    """Return whether the client has kept secrets for the next step of a secure aggregation."""
    return isinstance(reply.header, TrainReply | SecureReply) and bool(reply.header.secrets)


def sizes(kind: str, reply: Message[Reply]) -> Counter[str]:
    """Return the bytes of each kind of output in a reply, not counting their framing."""
    found = Counter({"scores": size_in_bytes(reply.statistics)})
    for key, part in reply.payload.items():
        is_key = kind in (SHARE, UNMASK) or (key == "keys" and holds_secrets(reply))
        output = "keys" if is_key else _OF_PAYLOAD.get(key, "other-tensors")
        if key == POOLED and kind in (EVALUATE, STUDY):
            output = masked("measurements")
        elif kind == STUDY:
            output = "points"
        elif kind == MASK:
            output = masked(output)
        found[output] += size_in_bytes({key: part})
    found["other-tensors"] += sum(map(len, reply.files.values()))
    for field, output in _OF_HEADER.items():
        if _has_content(getattr(reply.header, field, None)):
            found[output] += len(reply.header.model_dump_json(include={field}).encode())
    if kind == STUDY:
        found["studies"] += found.pop("scores") + found.pop("analysis", 0)
    return +found


def require_allowed(outputs: set[str], policy: Policy, sender: str) -> None:
    """Refuse if any of `outputs`, masked or not, is one that the policy does not allow."""
    if SUMS in outputs and SUMS not in policy.outputs:
        raise RefusedError(
            f"{sender} sends exact sums, which can give away a patient. The site's policy lets "
            "them leave only masked: set secure-aggregation=true. Or the site adds `sums` to its "
            "`outputs`.",
            code="site.masks-required",
        )
    # Under masks, sums take the place of the weights that other methods send.
    outputs = {masked("weights") if each == masked(SUMS) else each for each in outputs}
    sent = [each for each in OUTPUTS if each in outputs or masked(each) in outputs]
    if forbidden := [each for each in sent if each not in policy.outputs]:
        raise RefusedError(
            f"{sender} sends {listed(forbidden)}, which the site's policy does not allow. It "
            f"allows {listed(policy.outputs) or 'no output'}.",
            code="site.forbidden",
        )


def failure_in(reply: Message[Reply]) -> Failure | None:
    header = reply.header
    return header.failure or (header.unmeasured if isinstance(header, TrainReply) else None)


def print_what_stays(reply: Message[Reply]) -> None:
    """Print a reply's notes and its whole failure, of which the server may learn less."""
    for note in reply.header.notes:
        print(f"warning: {printable(note)}", file=sys.stderr)
    if failure := failure_in(reply):
        print(failure.traceback or printable(str(failure)), file=sys.stderr)


def without_errors(reply: Message[Reply]) -> Message[Reply]:
    """Return the reply without any traceback, error or note that could quote a sample."""
    changes: dict[str, object] = {}
    if reply.header.notes:
        changes["notes"] = ["A site has a note on its training, in its own log."]
    for field in ("failure", "unmeasured"):
        if failure := getattr(reply.header, field, None):
            message = _text_for_the_server(failure)
            changes[field] = Failure(kind=failure.kind, message=message, code=failure.code)
    return replace(reply, header=reply.header.model_copy(update=changes))


def _text_for_the_server(failure: Failure) -> str:
    """Return the failure's message if it is known to be safe, and a fixed sentence otherwise.

    A refusal is written for the server, and has its details in `at_site`. The message of a timeout
    or a crash holds only the time limit or the exit status.
    """
    if failure.kind in ("refused", "timeout", "crashed"):
        return failure.message
    if failure.kind != "error" and failure.code in SAFE_CODES:
        return failure.message
    if failure.kind == "non-finite":
        return "Its loss or its update holds NaN or infinity. The site's log says which."
    if failure.kind == "fatal" and not failure.code:
        return "It ran out of memory or disk space, or its code exited. The site's log says which."
    cause = f" ({failure.code})" if "." in failure.code else ""  # a generic code has no area
    return f"The site's log says what went wrong{cause}."


def _has_content(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_has_content, value.values()))
    return value is not None and value != ""
