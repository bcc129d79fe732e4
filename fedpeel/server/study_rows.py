"""From the clients' studies to rows of metrics.csv and embeddings.csv."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fedpeel.analysis import causes, decomposition
from fedpeel.analysis.embedding import tsne
from fedpeel.analysis.paired import Estimate
from fedpeel.server.participant import Participant
from fedpeel.threads import pinned_threads

Row = dict[str, Any]
_JOINT_POINTS = 800


def attribution(round: int, clients: Sequence[Participant]) -> Iterator[Row]:
    """Yield the rows of the `restoration` study: each client's scores, and the pooled gains."""
    studied = {each.who.name: each.restorations for each in clients if each.restorations}
    place: Row = {"round": round, "split": "test"}
    for client, own in studied.items():
        for kind, accuracies in own.accuracies().items():
            for name, value in accuracies.items():
                row = {"metric": f"restored-{kind}", "item": name, "value": value}
                yield place | {"client": client} | row
    if not studied:
        return
    pooled = causes.pooled(list(studied.values()))
    for at, (kind, name) in enumerate(pooled.names):
        gain = pooled.between(0, at)
        low, high = gain.interval()
        for suffix, value in {"": gain.change, "-low": low, "-high": high}.items():
            yield place | {"metric": f"gain-{kind}{suffix}", "item": name, "value": value}
    for at in causes.largest(pooled):
        (kind, name), gain = pooled.names[at], pooled.between(0, at)
        yield place | {"metric": f"cause-{kind}", "item": name, "value": gain.change}


def loss_by_cause(round: int, clients: Sequence[Participant]) -> Iterator[Row]:
    """Yield the pooled loss, its parts, and what each remedy recovers."""
    if not (studied := [each.decomposition for each in clients if each.decomposition]):
        return
    pooled = causes.pooled(studied)
    estimates: dict[str, dict[str, Estimate]] = {
        "lost-part": {"everything": decomposition.whole(pooled), **decomposition.parts(pooled)},
        "lost-block": decomposition.feature_parts(pooled),
        "gain-remedy": {
            name: pooled.contrast([(kind, name)], pooled.names[:1])
            for kind, name in pooled.names
            if kind == "remedy"
        },
    }
    for metric, named in estimates.items():
        for name, estimate in named.items():
            for suffix, value in zip(("", "-low", "-high"), estimate, strict=True):
                row = {"metric": metric + suffix, "item": name, "value": value}
                yield {"round": round, "split": "test"} | row


def embeddings(round: int, clients: Sequence[Participant], classes: Sequence[str]) -> Iterator[Row]:
    """Yield each client's `own` t-SNE, and a `joint` one if their features can be pooled."""
    for stage in ("pre", "post"):
        having = [client for client in clients if stage in client.embeddings]
        each = _JOINT_POINTS // max(1, len(having))
        pictures = {"own": [client.embeddings[stage]["points"] for client in having]}
        features = [
            client.embeddings[stage].get("features", torch.zeros(0))[:each] for client in having
        ]
        if len(having) > 1 and len({own.shape[1:] for own in features}) == 1:
            with pinned_threads(1):
                joint = tsne(torch.cat(features))
            pictures["joint"] = joint.split(list(map(len, features))) if len(joint) else []
        for picture, parts in pictures.items():
            for client, points in zip(having, parts, strict=False):
                place = {"round": round, "client": client.who.name, "layer": client.embedded}
                labels = client.embeddings[stage]["labels"].tolist()
                for label, (x, y) in zip(
                    labels, points.double().round(decimals=3).tolist(), strict=False
                ):
                    point = {"class": classes[label], "x": x, "y": y}
                    yield place | {"picture": picture, "stage": stage} | point
