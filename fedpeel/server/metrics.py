"""From what the clients reported to a round's scores and rows."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any, get_args

import torch

from fedpeel.analysis.embedding import tsne
from fedpeel.runs.results import STAGES, RoundResult, Scores
from fedpeel.server.participant import Participant
from fedpeel.strategies.rules.cosines import Baseline
from fedpeel.strategies.server import Update
from fedpeel.training.hardware import pinned_threads
from fedpeel.training.scores import Metric, added, dense, recalls
from fedpeel.training.tasks import Task
from fedpeel.transport.messages import Population
from fedpeel.trees import Tensors, Tree

Row = dict[str, Any]
_SCORED = ("validation", "test", "unseen", "train", "other-domains")
_JOINT_POINTS = 800


class RoundMetrics:
    """The scores of one round, for each client, each domain, each class, and all together."""

    def __init__(
        self, round: int, task: Task, population: Population, clients: Sequence[Participant]
    ) -> None:
        self._round, self._task, self._population = round, task, population
        self._clients = sorted(clients, key=lambda client: client.who.index)
        self._accuracies: dict[tuple[str, str], float | None] = {}
        self.scores: Scores = {}
        self.confusion: Tree = {}
        """By split and stage."""
        self.rows: list[Row] = []
        # Pre and post are pooled over the same clients.
        scored = [c for c in self._clients if ("pre" in c.statistics) == ("post" in c.statistics)]
        for split in _SCORED:
            for stage in (*STAGES, "final"):
                having = [client for client in scored if split in client.statistics.get(stage, {})]
                if having:
                    place = {"round": round, "split": split, "stage": stage}
                    self.rows += [place | row for row in self._score(split, stage, having)]

    def result(self, lr: float, records: list[Row]) -> RoundResult:
        trained = [client for client in self._clients if client.ok and client.task_loss is not None]
        weights = [client.who.samples for client in trained]
        loss = statistics.fmean([c.task_loss or 0 for c in trained], weights) if trained else None
        training = [
            {"round": self._round, "split": "train", "metric": name, "value": value}
            for name, value in (("loss", loss), ("lr", lr))
        ]
        return RoundResult(
            self._round,
            loss,
            self.scores,
            clients=[self._client_row(client) for client in self._clients],
            layers=[row for client in self._clients for row in self._layer_rows(client)],
            metrics=training + self.rows + list(self._attribution_rows()) + records,
        )

    def _score(self, split: str, stage: str, clients: Sequence[Participant]) -> Iterator[Row]:
        classes, domain_names = self._population.classes, self._population.domains
        domains: dict[int, Tensors] = {}
        by_client = []
        for client in clients:
            parts = {int(at): dense(sent) for at, sent in client.statistics[stage][split].items()}
            for domain, part in parts.items():
                domains[domain] = added([domains.get(domain, {}), part])
            by_client.append(self._metrics(added(parts.values())))
            if split == "test":
                self._accuracies[client.who.name, stage] = by_client[-1].get("accuracy")
            yield from _rows(by_client[-1], client=client.who.name)
        pooled = added(domains.values())
        by_domain = {domain_names[at]: self._metrics(domains[at]) for at in sorted(domains)}
        scores = self._metrics(pooled)
        for metric in [each for each in get_args(Metric) if each in scores]:  # higher is better
            defined = [value for each in by_client if (value := each[metric]) is not None]
            scores[f"worst-client-{metric}"] = min(defined, default=None)
            defined = [value for each in by_domain.values() if (value := each[metric]) is not None]
            if len(defined) > 1:
                scores[f"domain-mean-{metric}"] = statistics.fmean(defined)
                scores[f"domain-std-{metric}"] = statistics.pstdev(defined)
        self.scores.setdefault(split, {})[stage] = scores
        yield from _rows(scores | {"samples": int(pooled["samples"])})
        for name in filter(None, by_domain):
            yield from _rows(by_domain[name], domain=name)
        if "confusion" in pooled:
            self.confusion.setdefault(split, {})[stage] = pooled["confusion"]
            for label, recall in recalls(pooled).items():
                yield {"metric": "recall", "class": classes[label], "value": recall}

    def _metrics(self, total: Tensors) -> dict[str, float | None]:
        scores = self._task.metrics(total)
        return {name: None if score is None else float(score) for name, score in scores.items()}

    def _client_row(self, client: Participant) -> Row:
        name, info = client.who.name, self._population.clients[client.who.index]
        return {
            "round": self._round,
            "client": name,
            "domain": info.domain,
            "status": client.status,
            "train_samples": info.samples("train"),
            "test_samples": info.samples("test"),
            "loss": client.task_loss if client.ok else None,
            **{f"accuracy_{stage}": self._accuracies.get((name, stage)) for stage in STAGES},
            "bytes_up": client.bytes_up,
            "bytes_down": client.bytes_down,
            "flops": client.flops,
            "seconds": round(client.seconds, 4),
        }

    def _attribution_rows(self) -> Iterator[Row]:
        for client in self._clients:
            place = {"round": self._round, "client": client.who.name, "split": "test"}
            for kind, accuracies in client.attribution.items():
                for name, value in accuracies.items():
                    yield place | {"metric": f"restored-{kind}", "item": name, "value": value}

    def _layer_rows(self, client: Participant) -> Iterator[Row]:
        for stage, layers in client.layers.items():
            for depth, (layer, values) in enumerate(layers.items(), start=1):
                place = {"round": self._round, "client": client.who.name, "stage": stage}
                yield from _rows(values, depth=depth, layer=layer, **place)


def agreement_rows(round: int, update: Update, before: Baseline) -> Iterator[Row]:
    """δ: the cosine of each uploaded tensor with the global one that the round began with."""
    alike = {
        name: tensor
        for name, tensor in update.payload.get("weights", {}).items()
        if name in before and tensor.is_floating_point() and tensor.shape == before[name].shape
    }
    place = {"round": round, "client": update.who.name, "metric": "delta"}
    return (place | {"item": name, "value": delta} for name, delta in before.cosines(alike).items())


def embedding_rows(
    round: int, clients: Sequence[Participant], classes: Sequence[str]
) -> Iterator[Row]:
    """Each client's `own` t-SNE, and a `joint` one where their features came and are alike."""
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


def confusion_rows(round: int, confusion: Tree, classes: Sequence[str]) -> Iterator[Row]:
    """The cells that are not zero. `class` is the true class and `item` the predicted one."""
    for split, stages in confusion.items():
        for stage, matrix in stages.items():
            place = {"round": round, "split": split, "stage": stage, "metric": "confusion"}
            for true, predicted in matrix.nonzero().tolist():
                value = int(matrix[true, predicted])
                yield place | {"class": classes[true], "item": classes[predicted], "value": value}


def partition_rows(population: Population) -> Iterator[Row]:
    for client in population.clients:
        for split, counts in client.class_counts.items():
            for label, samples in counts.items():
                name = population.classes[label] if label >= 0 else ""
                yield {"client": client.name, "split": split, "class": name, "samples": samples}


def _rows(values: dict[str, Any], **place: Any) -> Iterator[Row]:
    return (place | {"metric": metric, "value": value} for metric, value in values.items())
