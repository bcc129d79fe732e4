"""The table of the cohort by site, which a clinical paper has as its Table 1."""

import math
from collections.abc import Iterator

import pandas as pd

from fedpeel.report import views
from fedpeel.report.table import Table
from fedpeel.runs.reader import Run
from fedpeel.text import natural_order

_MOST_CLIENTS, _MOST_LEVELS = 12, 20
_Line = tuple[str, dict[str, str]]
"""A row's name, and its cell for each client."""


def table(run: Run) -> Table | None:
    """Return the table, or None if the run has no cohort.csv."""
    rows = run.cohort
    if rows.empty:
        return None
    clients = list(rows.client.unique())
    caption = (
        "Numbers are mean ± standard deviation, or a count with its share of the known values. "
        "The columns are described on the training samples."
    )
    if len(clients) > _MOST_CLIENTS + 1:
        caption += f" cohort.csv has each of the {len(clients) - 1:,} clients."
    if not 2 < len(clients) <= _MOST_CLIENTS + 1:
        clients = [""]
    if views.is_deployed(run):
        caption += (
            " Sites with a min-count round their counts, and count a rare class or category with "
            "the largest. A dash marks what a site has not sent."
        )
    if run.summary.get("privacy", {}).get("level") == "sample" and views.is_deployed(run):
        caption += " Under differential privacy the sizes have noise."
    rows = rows[rows.client.isin(clients)]
    cells = [[name, *(own.get(at, "–") for at in clients)] for name, own in _lines(rows)]
    return Table("The cohort", ["", *(name or "all" for name in clients)], cells, caption)


def _lines(rows: pd.DataFrame) -> Iterator[_Line]:
    for split, own in rows[rows.variable == ""].groupby("split", sort=False):
        sizes = own[own.kind == "all"].set_index("client").samples
        yield f"{split} samples", {str(client): f"{size:,.0f}" for client, size in sizes.items()}
        yield from _levels(own[own.kind == "outcome"], f"{split} outcome")
    for (kind, name), own in rows[rows.variable != ""].groupby(["kind", "variable"], sort=False):
        label = f"{name} (outcome)" if kind == "outcome" else str(name)
        whole, levels = own[own.level == ""].set_index("client"), own[own.level != ""]
        is_counted = "" in set(levels.client) and levels.level.nunique() <= _MOST_LEVELS
        numbers = whole.dropna(subset="mean")
        if len(numbers) and not is_counted:
            yield (
                label,
                dict(zip(numbers.index, map(_mean, numbers["mean"], numbers.sd), strict=True)),
            )
        elif not is_counted:
            yield f"{label} known", {str(at): f"{size:,.0f}" for at, size in whole.samples.items()}
        else:
            yield from _levels(levels, label)
        if whole.missing.any():
            shares = map(_share, whole.missing, whole.missing + whole.samples)
            yield f"{label} missing", dict(zip(whole.index, shares, strict=True))


def _levels(rows: pd.DataFrame, label: str) -> Iterator[_Line]:
    if not 0 < rows.level.nunique() <= _MOST_LEVELS:
        return
    counts = rows.pivot_table(index="level", columns="client", values="samples", fill_value=0)
    for level in sorted(counts.index, key=natural_order):
        shares = map(_share, counts.loc[level], counts.sum())
        yield f"{label} = {level}", dict(zip(counts.columns, shares, strict=True))


def _share(count: float, whole: float) -> str:
    return f"{count:,.0f} ({100 * count / whole:.0f}%)" if whole else "–"


def _mean(mean: float, deviation: float) -> str:
    """Return a mean with as many decimals as give its deviation two digits, and one below 100."""
    if not deviation > 0:
        return f"{mean:,.6g}"
    decimals = max(1 - math.floor(math.log10(deviation)), 1 if deviation < 100 else 0)
    return f"{mean:z,.{decimals}f} ± {deviation:,.{decimals}f}"
