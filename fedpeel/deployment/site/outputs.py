"""What a reply holds, by the kinds that a policy and the log speak of."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any

from fedpeel.deployment.site.policy import OUTPUTS, Policy
from fedpeel.errors import RefusedError
from fedpeel.strategies import Strategy
from fedpeel.text import listed
from fedpeel.transport.messages import MASK, SHARE, STUDY, UNMASK, Failure, Message, Reply
from fedpeel.trees import size_in_bytes
from fedpeel.updates.compression import CODED

_OF_PAYLOAD = {
    **dict.fromkeys(("weights", CODED, "rule"), "weights"),
    **dict.fromkeys(("means", "counts", "before"), "class-means"),
}
_OF_HEADER = {
    "registration": "description",
    "layers": "analysis",
    **dict.fromkeys(("discordant", "paired"), "scores"),
    **dict.fromkeys(("restorations", "decomposition", "embedded"), "studies"),
    **dict.fromkeys(("failure", "unmeasured"), "failure"),
}


def declared(strategy: Strategy) -> set[str]:
    """What is known before any training. Each reply is checked too."""
    by_class = "each class's" in strategy.uploads
    return {*("weights",) * bool(strategy.shared), *("class-means",) * by_class}


def sizes(kind: str, reply: Message[Reply]) -> Counter[str]:
    """In bytes, without what only frames the rest."""
    found = Counter({"scores": size_in_bytes(reply.statistics)})
    for key, part in reply.payload.items():
        is_key = kind in (SHARE, UNMASK) or (key == "keys" and reply.header.secrets)
        output = "keys" if is_key else _OF_PAYLOAD.get(key, "other-tensors")
        found["masked " * (kind == MASK) + output] += size_in_bytes({key: part})
    found["other-tensors"] += sum(map(len, reply.files.values()))
    for field, output in _OF_HEADER.items():
        if _has_content(getattr(reply.header, field)):
            found[output] += len(reply.header.model_dump_json(include={field}).encode())
    if kind == STUDY:
        found = Counter(failure=found.pop("failure", 0), studies=found.total())
    return +found


def require_allowed(outputs: set[str], policy: Policy, sender: str) -> None:
    outputs = {each.removeprefix("masked ") for each in outputs}
    if forbidden := [at for at in OUTPUTS if at in outputs and at not in policy.outputs]:
        raise RefusedError(
            f"{sender} sends {listed(forbidden)}, which the site's policy does not allow. It "
            f"allows {listed(policy.outputs) or 'no output'}."
        )


def without_scores(reply: Message[Reply]) -> Message[Reply]:
    header = reply.header.model_copy(update={"discordant": None, "paired": None})
    return replace(reply, header=header, statistics={})


def without_errors(reply: Message[Reply]) -> Message[Reply]:
    """Our own messages stay, unless they quote another's, which may quote a sample."""
    changes = {}
    for field in ("failure", "unmeasured"):
        if failure := getattr(reply.header, field):
            foreign = failure.kind == "error" or re.search(
                r"(Error|Exception|failed): ", failure.message
            )
            text = "The site's log says what went wrong." if foreign else failure.message
            changes[field] = Failure(kind=failure.kind, message=text)
    return replace(reply, header=reply.header.model_copy(update=changes))


def _has_content(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_has_content, value.values()))
    return value is not None and value != ""
