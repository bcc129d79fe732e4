"""Rounding every count that leaves a site to a multiple of its policy's `min-count`.

Dropping small cells would bias the scores, and their totals would give them away. Instead the
running total is rounded, which keeps any run of neighbouring cells within one step of the truth.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedpeel.analysis.paired import Discordant, Paired
from fedpeel.data import Dataset, Share, identifiers
from fedpeel.data.statistics import ColumnSummary
from fedpeel.tasks.scores import packed, unpacked
from fedpeel.transport.messages import EvaluateReply, Message, RegisterReply, Reply
from fedpeel.transport.population import Registration
from fedpeel.trees import Tensors, Tree


def nearest(count: Any, step: int) -> Any:
    """Return the multiple of `step` that is nearest to `count`, a number or a tensor."""
    return (count + step // 2) // step * step


def in_turn(counts: Tensor, step: int) -> Tensor:
    """Round counts to multiples of `step` by their running total along the last dimension."""
    totals: Tensor = nearest(counts.cumsum(-1), step)
    return totals.diff(prepend=torch.zeros_like(totals[..., :1]))


def rounded(reply: Message[Reply], dataset: Dataset, share: Share, step: int) -> Message[Reply]:
    """Return the reply with its counts rounded, and without what rests on under `step` samples."""
    header, changes = reply.header, dict[str, Any]()
    if isinstance(header, RegisterReply) and header.registration:
        changes["registration"] = _registration(header.registration, dataset, share, step)
    if isinstance(header, EvaluateReply) and header.discordant:
        changes["discordant"] = _discordant(header.discordant, step)
    if isinstance(header, EvaluateReply) and header.paired:
        changes["paired"] = _paired(header.paired, step)
    labels = torch.from_numpy(dataset.labels[share["train"]])
    rare = labels[labels >= 0].bincount(minlength=len(dataset.classes)) < step
    return replace(
        reply,
        header=header.model_copy(update=changes),
        payload=_update(reply.payload, rare, step),
        statistics={stage: _splits(splits, step) for stage, splits in reply.statistics.items()},
    )


def _registration(told: Registration, dataset: Dataset, share: Share, step: int) -> Registration:
    def by_class(counts: dict[int, int]) -> dict[int, int]:
        if sum(counts.values()) < step:
            return {}
        found = in_turn(torch.tensor(list(counts.values())), step).tolist()
        return {label: count for label, count in zip(counts, found, strict=True) if count}

    def column(name: str, own: ColumnSummary) -> ColumnSummary:
        missing, count = nearest(own.missing, step), nearest(own.count, step)
        if own.count < step:
            return ColumnSummary(missing=missing)
        common = tuple(each for each in own.categories if held[name][each] >= step)
        squares = own.squares * count / own.count
        return ColumnSummary(
            count=count, missing=missing, mean=own.mean, squares=squares, categories=common
        )

    held = identifiers.categories(dataset, np.sort(share["train"]))
    counts = {split: by_class(own) for split, own in told.info.class_counts.items()}
    info = told.info.model_copy(update={"class_counts": counts})
    summary = {name: column(name, own) for name, own in told.summary.items()}
    return told.model_copy(update={"info": info, "summary": summary})


def _update(payload: Tree, rare: Tensor, step: int) -> Tree:
    """Return the update with rounded counts, as if the site lacked its rare classes and domains."""
    new = dict(payload)
    if "counts" in new:
        new["counts"] = nearest(new["counts"], step).masked_fill(rare, 0)
    if "means" in new:
        new["means"] = new["means"].masked_fill(rare[:, None], 0)
    if "h" in new.get("before", ()):
        new["before"] = new["before"] | {"h": new["before"]["h"].masked_fill(rare[:, None], 0)}
    if "domains" in new:
        new["domains"] = {
            domain: own | {"samples": nearest(own["samples"], step)}
            for domain, own in new["domains"].items()
            if own["samples"] >= step
        }
    return new


def _splits(splits: Tree, step: int) -> Tree:
    found: Tree = {}
    for split, domains in splits.items():
        for domain, sent in domains.items():
            if (total := unpacked(sent))["samples"] >= step:
                found.setdefault(split, {})[domain] = _statistics(total, step)
    return found


def _statistics(total: Tensors, step: int) -> Tree:
    def one(name: str, values: Tensor) -> Tensor:
        if name == "confusion":
            return _confusion(values, step)
        if values.is_floating_point():  # a sum, scaled to keep its mean
            return values * float(nearest(samples, step) / samples)
        if name == "histogram":
            return in_turn(values, step)
        return torch.as_tensor(nearest(values, step))

    samples = int(total["samples"])
    return {name: packed(one(name, values)) for name, values in total.items()}


def _confusion(matrix: Tensor, step: int) -> Tensor:
    """Round a confusion matrix, its diagonal first, so the right answers are rounded only once."""
    matrix = matrix.coalesce()
    true, predicted = matrix.indices()
    order = (true != predicted).argsort(stable=True)
    counts = in_turn(matrix.values()[order], step)
    cells = matrix.indices()[:, order[counts > 0]]
    with torch.sparse.check_sparse_tensor_invariants():
        return torch.sparse_coo_tensor(cells, counts[counts > 0], matrix.shape)


def _discordant(told: Discordant, step: int) -> Discordant | None:
    if told.samples < step:
        return None
    gained, changed, samples = (
        nearest(count, step) for count in (told.gained, told.gained + told.lost, told.samples)
    )
    return Discordant(gained, changed - gained, samples, *_grouping(told, samples, step))


def _paired(told: Paired, step: int) -> Paired | None:
    if told.samples < step:
        return None
    samples = nearest(told.samples, step)
    scale = samples / told.samples
    return Paired(
        told.total * scale, told.squares * scale, samples, *_grouping(told, samples, step)
    )


def _grouping(told: Discordant | Paired, samples: int, step: int) -> tuple[float, int]:
    """Return what groups add to an interval, with one digit, and with their number rounded."""
    if not told.repeats:
        return 0.0, 0
    groups = min(samples, max(step, nearest(told.samples - told.repeats, step)))
    return float(f"{told.excess:.1g}"), samples - groups
