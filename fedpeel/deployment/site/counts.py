"""Rounding every count that leaves a site to a multiple of its policy's `min-count`.

Dropping small cells would bias the scores, and their totals would give them away. Instead the
running total is rounded, which keeps any run of neighbouring cells within one step of the truth.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedpeel.analysis.paired import Discordant, Paired
from fedpeel.data import UNLABELLED, Dataset, Share
from fedpeel.data.cohort import rows_by_level
from fedpeel.data.source import Rows
from fedpeel.data.statistics import ColumnSummary
from fedpeel.data.subgroups import Subgroup
from fedpeel.deployment.site import differences
from fedpeel.tasks.binary import DECISIONS
from fedpeel.tasks.intervals import MOMENTS, STEPS
from fedpeel.tasks.scores import BRIER, binned_errors, packed, unpacked, zeroed
from fedpeel.tasks.scoring import EFFECT
from fedpeel.transport.messages import EvaluateReply, Message, RegisterReply, Reply, TrainReply
from fedpeel.transport.pooling import ALL_DOMAINS
from fedpeel.transport.population import Registration
from fedpeel.trees import Tensors, Tree

_STEPS_FOR_MOMENTS = 4
"""Sums of several powers could be solved for a few values, so they need this many `min-count`s."""
_EFFECTS = (1.0, 1.5, 2.0, 3.0, 4.0, 5.0, 7.0, 10.0)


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
            count=count,
            missing=missing,
            mean=own.mean,
            squares=squares,
            categories=common,
            levels=_levels(dataset, name, rows, step) if own.levels else {},
        )

    counts = {split: by_class(split, own) for split, own in told.info.class_counts.items()}
    changes = {"class_counts": counts, "groups": nearest(told.info.groups, step)}
    summary = {name: column(name, own) for name, own in told.summary.items()}
    return told.model_copy(
        update={"info": told.info.model_copy(update=changes), "summary": summary}
    )


def _levels(dataset: Dataset, column: str, rows: Rows, step: int) -> dict[str, int]:
    """Return a column's rounded counts by value. A rare category is counted with the largest.

    Numbers with a rare value get no counts, since their mean would then give that value away.
    """
    every = rows_by_level(dataset, column, rows)
    common = {at: len(own) for at, own in every.items() if patients(dataset, own) >= step}
    if not common or (len(common) < len(every) and column not in dataset.categories):
        return {}
    largest = max(common, key=common.__getitem__)
    common[largest] += sum(map(len, every.values())) - sum(common.values())
    names = sorted(common)  # the order of the codes is that of the first rows
    found = in_turn(torch.tensor([common[name] for name in names]), step).tolist()
    return dict(zip(names, found, strict=True))


def rounded_update(payload: Tree, dataset: Dataset, share: Share, step: int) -> Tree:
    """Return the update with rounded counts, as if the site lacked its rare classes and domains."""
    rows, new = share["train"], dict(payload)
    rare = torch.from_numpy(
        holders(dataset, rows, dataset.labels[rows], len(dataset.classes)) < step
    )
    if "counts" in new:
        rare |= new["counts"].cpu() < step  # a method may have held some of the samples out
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
    rare, keys = _rare_classes(dataset, step), {key: Subgroup.of(key) for key in splits}

    def coarse(sent: Tree, rows: Rows) -> Tree | None:
        total, held = unpacked(sent), patients(dataset, rows)
        if min(int(total["samples"]), held) < step:
            return None
        total = _without_classes(total, rare)
        if "confusion" in total and torch.sparse.sum(total["confusion"]) < step:
            return None
        if MOMENTS in total and held < _STEPS_FOR_MOMENTS * step:
            total[MOMENTS] = torch.zeros_like(total[MOMENTS])
        return _statistics(total, step)

    for split in (key for key in keys if not keys[key][1]):
        rows, leaving = share[split], []
        for domain, sent in splits[split].items():
            members = (dataset.domains[rows] == int(domain)) | (domain == ALL_DOMAINS)
            if own := coarse(sent, rows[members]):
                found.setdefault(split, {})[domain] = own
                leaving.append(members)
        wanted = {
            key: subgroup.holds(dataset, rows)
            for key, (whole, subgroup) in keys.items()
            if subgroup and whole == split and leaving
        }
        allowed = differences.harmless(leaving, [*wanted.values()], dataset.groups[rows], step)
        for (key, members), may_leave in zip(wanted.items(), allowed, strict=True):
            sent = splits[key][ALL_DOMAINS]
            own = coarse(sent, rows[members]) if may_leave else None
            found[key] = {ALL_DOMAINS: own or zeroed(sent)}  # as if the subgroup were empty
    return found


def _without_classes(total: Tensors, rare: list[int]) -> Tensors:
    """Return a classifier's statistics without the rows that only these classes' samples fill."""
    if not (rare and "confusion" in total):
        return total
    confusion, histogram = total["confusion"].to_dense(), total["histogram"].clone()
    confusion[rare], histogram[rare, 1] = 0, 0
    changes = {"confusion": confusion.to_sparse(), "histogram": histogram}
    if DECISIONS in total:
        changes[DECISIONS] = total[DECISIONS].index_fill(0, torch.tensor(rare), 0)
    return total | changes


def _statistics(total: Tensors, step: int) -> Tree:
    def one(name: str, values: Tensor) -> Tensor:
        if name == "confusion":
            return _confusion(values, step)
        if name == DECISIONS:
            return _confusion(values.to_sparse(), step).to_dense()
        if name == STEPS:
            return torch.tensor(step)
        if name == BRIER and "histogram" in total:
            # The exact sum could show one confident mistake, and so a patient's diagnosis.
            return binned_errors(in_turn(total["histogram"], step))
        if name == EFFECT:
            # Rounding adds step² / 12 to a count's variance, about as step² more samples would.
            allowance = step**2 if "histogram" in total else 0
            effect = _coarse_effect(float(values) / samples)
            return values.new_tensor(effect * nearest(samples, step) + allowance)
        if values.is_floating_point():  # a sum, scaled to keep its mean
            if name == MOMENTS:
                values = (values / samples).apply_(lambda mean: float(f"{mean:.3g}"))
                return values * float(nearest(samples, step))
            return values * float(nearest(samples, step) / samples)
        if name == "histogram":
            return in_turn(values, step)
        return torch.as_tensor(nearest(values, step))

    samples = int(total["samples"])
    return {name: packed(one(name, values)) for name, values in total.items()}


def _coarse_effect(effect: float) -> float:
    """Return a design effect rounded up, so that it does not show a patient's number of rows."""
    power = 10.0 ** math.floor(math.log10(effect))
    return power * min(each for each in _EFFECTS if 1.05 * each * power >= effect)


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
