"""Rounding every count that leaves a site to a multiple of its policy's `min-count`.

Dropping small cells would bias the scores, and their totals would give them away. Instead the
running total is rounded, which keeps any run of neighbouring cells within one step of the truth.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedpeel.analysis.paired import Discordant, Paired
from fedpeel.data import UNLABELLED, Dataset, Share
from fedpeel.data.source import Rows
from fedpeel.data.statistics import ColumnSummary
from fedpeel.tasks.scores import packed, unpacked
from fedpeel.transport.messages import EvaluateReply, Message, RegisterReply, Reply, TrainReply
from fedpeel.transport.pooling import ALL_DOMAINS
from fedpeel.transport.population import Registration
from fedpeel.trees import Tensors, Tree


def nearest(count: Any, step: int) -> Any:
    """Return the multiple of `step` that is nearest to `count`, a number or a tensor."""
    return (count + step // 2) // step * step


def in_turn(counts: Tensor, step: int) -> Tensor:
    """Round counts to multiples of `step` by their running total along the last dimension."""
    totals: Tensor = nearest(counts.cumsum(-1), step)
    return totals.diff(prepend=torch.zeros_like(totals[..., :1]))


def patients(dataset: Dataset, rows: Rows) -> int:
    """Return the number of patients among these rows. Without groups, each row is one."""
    return len(np.unique(dataset.groups[rows]))


def holders(dataset: Dataset, rows: Rows, codes: NDArray[Any], count: int) -> NDArray[np.int64]:
    """Return how many patients have each code. `codes` has one for each row, or −1 or NaN."""
    known = codes >= 0
    pairs = np.unique([codes[known].astype(np.int64), dataset.groups[rows][known]], axis=1)
    return np.bincount(pairs[0], minlength=count)


def rare_names(dataset: Dataset, step: int) -> list[str]:
    """Return the classes and domains that some patients have, but fewer than `step`."""
    rows, named = np.arange(len(dataset.labels)), []
    if dataset.targets is None:
        named.append((dataset.classes, dataset.labels))
    if dataset.has_domains:
        named.append((dataset.domain_names, dataset.domains))
    return [
        name
        for names, codes in named
        for name, count in zip(names, holders(dataset, rows, codes, len(names)), strict=True)
        if 0 < count < step
    ]


def rare_labels(dataset: Dataset, step: int) -> list[str]:
    """Return those of several labels for each sample that fewer than `step` patients have."""
    if not dataset.targets or dataset.targets.kind != "labels":
        return []
    rows = np.arange(len(dataset.labels))
    applies = dataset.targets.take(rows, dataset.classes).T > 0
    held = (patients(dataset, rows[own]) for own in applies)
    return [name for name, count in zip(dataset.classes, held, strict=True) if 0 < count < step]


def _rare_classes(dataset: Dataset, step: int) -> list[int]:
    """Return the classes of so few patients that no count may show whether the site has them."""
    if dataset.targets:
        return []
    held = holders(dataset, np.arange(len(dataset.labels)), dataset.labels, len(dataset.classes))
    return [int(label) for label in np.flatnonzero((held > 0) & (held < step))]


def rounded(reply: Message[Reply], dataset: Dataset, share: Share, step: int) -> Message[Reply]:
    """Return the reply with its counts rounded, and without what rests on under `step` patients."""
    header, changes, payload = reply.header, dict[str, Any](), reply.payload
    is_tested = patients(dataset, share["test"]) >= step
    if isinstance(header, RegisterReply) and header.registration:
        changes["registration"] = _registration(header.registration, dataset, share, step)
    if isinstance(header, TrainReply):
        size = len(share["train"])
        changes["flops"] = int(float(f"{header.flops * nearest(size, step) / size:.2g}"))
        payload = rounded_update(payload, dataset, share, step)
    if isinstance(header, EvaluateReply) and header.discordant:
        changes["discordant"] = _discordant(header.discordant, step) if is_tested else None
    if isinstance(header, EvaluateReply) and header.paired:
        changes["paired"] = _paired(header.paired, step) if is_tested else None
    statistics = {
        stage: _splits(splits, dataset, share, step) for stage, splits in reply.statistics.items()
    }
    header = header.model_copy(update=changes)
    return replace(reply, header=header, payload=payload, statistics=statistics)


def _registration(told: Registration, dataset: Dataset, share: Share, step: int) -> Registration:
    rows, rare = np.sort(share["train"]), _rare_classes(dataset, step)

    def by_class(split: str, counts: dict[int, int]) -> dict[int, int]:
        if patients(dataset, share[split]) < step:
            return {}
        common = {label: count for label, count in counts.items() if label not in rare}
        largest = max(common, key=common.__getitem__, default=UNLABELLED)
        hidden = sum(counts.values()) - sum(common.values())
        counts = common | {largest: common.get(largest, 0) + hidden}
        found = in_turn(torch.tensor(list(counts.values())), step).tolist()
        return {label: count for label, count in zip(counts, found, strict=True) if count}

    def column(name: str, own: ColumnSummary) -> ColumnSummary:
        missing, count = nearest(own.missing, step), nearest(own.count, step)
        values = dataset.values_of(name, rows)
        if patients(dataset, rows[~np.isnan(values)]) < step:
            return ColumnSummary(missing=missing)
        names = dataset.categories.get(name, [])
        held = holders(dataset, rows, values, len(names)) if names else np.zeros(0, np.int64)
        common = tuple(each for each in own.categories if held[names.index(each)] >= step)
        squares = own.squares * count / own.count
        return ColumnSummary(
            count=count, missing=missing, mean=own.mean, squares=squares, categories=common
        )

    counts = {split: by_class(split, own) for split, own in told.info.class_counts.items()}
    changes = {"class_counts": counts, "groups": nearest(told.info.groups, step)}
    summary = {name: column(name, own) for name, own in told.summary.items()}
    return told.model_copy(
        update={"info": told.info.model_copy(update=changes), "summary": summary}
    )


def rounded_update(payload: Tree, dataset: Dataset, share: Share, step: int) -> Tree:
    """Return the update with rounded counts, as if the site lacked its rare classes and domains."""
    rows, new = share["train"], dict(payload)
    rare = torch.from_numpy(
        holders(dataset, rows, dataset.labels[rows], len(dataset.classes)) < step
    )
    if "counts" in new:
        new["counts"] = _without(nearest(new["counts"], step), rare)
    if "means" in new:
        new["means"] = _without(new["means"], rare)
    if "h" in new.get("before", ()):
        new["before"] = new["before"] | {"h": _without(new["before"]["h"], rare)}
    if "domains" in new:
        new["domains"] = {
            domain: own | {"samples": nearest(own["samples"], step)}
            for domain, own in new["domains"].items()
            if own["samples"] >= step
        }
    return new


def _without(by_class: Tensor, rare: Tensor) -> Tensor:
    """Return the tensor with zeros in the rows of the rare classes."""
    return by_class.index_fill(0, rare.nonzero()[:, 0].to(by_class.device), 0)


def _splits(splits: Tree, dataset: Dataset, share: Share, step: int) -> Tree:
    found: Tree = {}
    rare = _rare_classes(dataset, step)
    for split, domains in splits.items():
        for domain, sent in domains.items():
            rows, total = share[split], unpacked(sent)
            if domain != ALL_DOMAINS:
                rows = rows[dataset.domains[rows] == int(domain)]
            if min(int(total["samples"]), patients(dataset, rows)) >= step:
                total = _without_classes(total, rare)
                if "confusion" not in total or torch.sparse.sum(total["confusion"]) >= step:
                    found.setdefault(split, {})[domain] = _statistics(total, step)
    return found


def _without_classes(total: Tensors, rare: list[int]) -> Tensors:
    """Return a classifier's statistics without the rows that only these classes' samples fill."""
    if not (rare and "confusion" in total):
        return total
    confusion, histogram = total["confusion"].to_dense(), total["histogram"].clone()
    confusion[rare], histogram[rare, 1] = 0, 0
    return total | {"confusion": confusion.to_sparse(), "histogram": histogram}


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


def _discordant(told: Discordant, step: int) -> Discordant:
    """Round both counts, and widen the change's interval by the most that this can add."""
    samples = nearest(told.samples, step)
    gained = nearest(told.gained, step)
    lost = min(nearest(told.lost, step), samples - gained)
    excess, repeats = _grouping(told, samples, step)
    return Discordant(gained, lost, samples, max(0.0, excess) + step**2 / 2, repeats)


def _paired(told: Paired, step: int) -> Paired:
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
