"""Tables of the saved models' scores with their intervals: by site and by subgroup."""

import math
from collections.abc import Iterator

import pandas as pd

from fedpeel.metrics import Metric
from fedpeel.report import views
from fedpeel.report.table import Estimate, Table
from fedpeel.runs import estimates
from fedpeel.runs.reader import Run
from fedpeel.runs.results import REPORTED_SPLITS
from fedpeel.text import listed

_MOST_SIDE_BY_SIDE = 6
_WITHHELD = (
    "A site leaves out a subgroup if that, or its difference from the site's other sums, would "
    "describe too few patients. The subgroups may therefore not add up to the whole."
)


def texts_of(metric: str, value: float | None, ends: tuple[float, float] | None) -> tuple[str, str]:
    """Return a score and its interval as text, such as `77.2%` and `71.6 to 81.9`."""
    shown = Metric(metric)
    if value is None or math.isnan(value):
        return "–", ""
    if ends is None or math.isnan(ends[0]):
        return shown.text(value), ""
    texts = [shown.text(value), *map(shown.number, ends)]
    if not shown.is_share and 1e-4 < (size := max(abs(value), ends[1] - ends[0])) < 1e12:
        decimals = min(
            2 if metric.startswith("calibration-") else 6, max(0, 2 - math.floor(math.log10(size)))
        )
        texts = [f"{each:z,.{decimals}f}" for each in (value, *ends)]
    return texts[0], f"{texts[1]} to {texts[2]}"


def with_interval(metric: str, value: float | None, low: float, high: float) -> str:
    """Return a score with its interval in brackets, if it has one."""
    return Estimate(*texts_of(metric, value, (low, high)))


def sentence(run: Run) -> str:
    """Return the summary's sentence on the saved models' headline score and its interval."""
    metric, rows = views.metric_of(run), run.estimates()
    rows = rows[(rows.metric == metric) & (rows.client == "") & (rows.domain == "")]
    if (ends := run.interval(metric)) is None:
        return ""
    score, interval = texts_of(metric, rows[rows.subgroup == ""].value.iloc[0], ends)
    found = f"The saved models' {metric} is {score} (95% interval: {interval})."
    groups = rows[rows.subgroup != ""].set_index("subgroup").dropna(subset="value")
    if len(groups) < 2:
        return found
    worst = str((metric.sign * groups.value).idxmin())
    value, low, high, samples = groups.loc[[worst], ["value", "low", "high", "samples"]].to_numpy()[
        0
    ]
    return (
        f"{found} Among {len(groups)} subgroups it is worst for {worst}: "
        f"{with_interval(metric, value, low, high)}, on {samples:,.0f} samples."
    )


def has_intervals(run: Run) -> bool:
    return any(run.estimates("post", split).low.notna().any() for split in REPORTED_SPLITS)


def tables(run: Run, stage: str = "post") -> Iterator[Table]:
    """Yield the tables of the test split, and then those of the unseen one."""
    for split in REPORTED_SPLITS:
        rows = run.estimates(stage, split)
        if rows.empty:
            continue
        title, caption = "Test scores", _caption(run, stage, rows)
        if split == "unseen" and views.is_deployed(run):
            sites = listed(rows[rows.client != ""].client.unique(), 20)
            title, caption = "External test", f"At {sites}. {_caption(run, 'global', rows)}"
        elif split == "unseen":
            title = "Scores on the unseen domain"
        pooled = rows[(rows[estimates.PLACE] == "").all(axis=1)]
        shown = [_by(rows, pooled, "client", title, caption)]
        if rows.domain.nunique() > 2:  # one of them is the empty name
            shown.append(_by(rows, pooled, "domain", f"{title} by domain", ""))
        if len(shown) > 1 and shown[0].rows == shown[1].rows:  # each client is one domain
            del shown[1]
        yield from shown
        if (rows.subgroup != "").any():
            yield _subgroups(run, rows, f"{title} by subgroup")
        elif run.settings.get("evaluate", {}).get("by") and views.is_deployed(run):
            yield Table(f"{title} by subgroup", ["subgroup"], [["none was sent"]], _WITHHELD)


def event_of(run: Run) -> str:
    """Return the class that counts as positive, or nothing if the run has no such scores."""
    rows = run.metrics
    return next(iter(rows[rows.metric == "risk-predicted"]["class"]), "")


def threshold_of(run: Run) -> float:
    return float(run.settings.get("evaluate", {}).get("threshold", 0.5))


def _caption(run: Run, stage: str, rows: pd.DataFrame) -> str:
    whose = "The global model" if stage == "global" else "The clients' saved models"
    sentences = [f"{whose} of round {run.summary['model_round']}, on held-out samples."]
    if rows.low.notna().any():
        sentences.append(
            "In brackets are 95% intervals. They allow for the choice of these samples, and not "
            "for that of the training data or the seed."
        )
    if event := event_of(run):
        sentences.append(
            f"The event is the class {event}. Sensitivity, specificity and the predictive values "
            f"(ppv, npv) count a probability of {threshold_of(run):g} or more as positive."
        )
    if views.is_deployed(run):
        sentences.append("A site whose policy has a min-count has rounded its counts.")
    return " ".join(sentences)


def _by(rows: pd.DataFrame, pooled: pd.DataFrame, column: str, title: str, caption: str) -> Table:
    parts = [(str(name), own) for name, own in rows[rows[column] != ""].groupby(column, sort=False)]
    return _side_by_side(
        title, column, [("all", pooled), *(parts if len(parts) > 1 else ())], caption
    )


def _subgroups(run: Run, rows: pd.DataFrame, title: str) -> Table:
    groups = rows[rows.subgroup != ""].groupby("subgroup", sort=False)
    caption = "Pooled over the clients. Overlapping intervals are no test of a difference."
    if views.is_deployed(run):
        caption += f" {_WITHHELD}"
    return _side_by_side(title, "subgroup", [(str(name), own) for name, own in groups], caption)


def _side_by_side(
    title: str, word: str, parts: list[tuple[str, pd.DataFrame]], caption: str = ""
) -> Table:
    """Return a table with a column for each named part of `Run.estimates`, or with many a row."""
    metrics = list(dict.fromkeys(metric for _, own in parts for metric in own.metric))
    lines = [[word, "samples", *metrics]]
    for name, own in parts:
        numbers = own[["metric", "value", "low", "high"]].to_numpy()
        cells = {each[0]: with_interval(*each) for each in numbers}
        samples = "–" if own.samples.isna().all() else f"{own.samples.max():,.0f}"
        lines.append([name, samples, *(cells.get(metric, "–") for metric in metrics)])
    if len(parts) <= _MOST_SIDE_BY_SIDE:
        lines = [list(column) for column in zip(*lines, strict=True)]
    return Table(title, lines[0], lines[1:], caption)
