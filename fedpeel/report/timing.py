"""What a report says and draws of a run's clock, and of stale updates."""

import pandas as pd

from fedpeel.report import plots, views
from fedpeel.report.plots import COLOURS, Picture
from fedpeel.runs.reader import Run
from fedpeel.runs.results import CLOCK, LATE, STALENESS, STALENESS_ERROR
from fedpeel.text import counted, duration, listed, percent

_MOST_COLUMNS = 12


def clock(run: Run) -> "pd.Series[float]":
    """Return the seconds at the end of each round. It is empty for a run without a clock."""
    return run.metrics[run.metrics.metric == CLOCK].set_index("round").value


def sentences(run: Run) -> str:
    """Return the findings on the clock and on staleness, or nothing."""
    if (seconds := clock(run)).empty:
        return ""
    kind = "real" if views.is_deployed(run) else "simulated"
    found = [f"On the {kind} clock, the rounds took {duration(seconds.iloc[-1])}."]
    if len(ages := _ages(run)):
        found.append(
            f"An update was {ages.mean():.1f} rounds old on average, and {ages.max():.0f} at most."
        )
    if len(errors := _errors(run)):
        by_layer = errors.groupby("layer").value.mean()
        found.append(
            f"In {counted(errors['round'].nunique(), 'trial')}, a round's stalest update was "
            f"{percent(by_layer.mean())} away from the one that the newest model would have "
            f"given, as a mean over the layers, and {percent(by_layer.max())} in "
            f"{by_layer.idxmax()}."
        )
    return " ".join(found)


def never_counted(run: Run) -> str:
    """Return a caution on the sites that were too slow for every round, or nothing."""
    rows = run.clients
    is_waiting = not _ages(run).empty
    trainers = run.partition[run.partition.split == "train"].client
    missed = set(trainers if is_waiting else rows[rows.status == LATE].client)
    if not (slow := sorted(missed - set(rows[rows.status != LATE].client))):
        return ""
    return f"No round has waited for {listed(slow)}, so the model has learnt nothing from there."


def dominated(run: Run) -> str:
    """Return a caution if one of three or more sites sent most of the asynchronous updates."""
    senders = _ages(run).index.get_level_values("client")
    shares = senders.value_counts(normalize=True)
    if len(shares) < 3 or shares.iloc[0] <= 0.5:
        return ""
    return (
        f"{shares.index[0]} is the fastest site and sent {percent(shares.iloc[0])} of the updates, "
        "so the model leans to its data. A large buffer under `strategy=fedbuff` limits that."
    )


def against_the_clock(run: Run) -> Picture | None:
    metric, seconds = views.metric_of(run), clock(run)
    scores = views.pooled(run, metric).reindex(columns=["post"]).post.dropna()
    if seconds.empty or scores.empty:
        return None
    drawing, (axes,) = plots.panels(1, 3.2)
    axes.plot(seconds.reindex(scores.index), metric.factor * scores, "o-", color=COLOURS[1], ms=4)
    axes.set(xlabel="seconds on the clock", ylabel=f"post {metric.label}", xlim=(0, None))
    caption = "Each mark is a scored round. Scoring takes no time on a simulated clock."
    return Picture.of(drawing, "clock", "Score against the clock", caption)


def staleness(run: Run) -> Picture | None:
    if (errors := _errors(run)).empty:
        return None
    ages = _ages(run).reindex(errors.set_index(["round", "client"]).index).to_numpy()
    errors = errors.assign(age=ages.astype(int), value=100 * errors.value)
    if errors.age.nunique() > _MOST_COLUMNS:
        groups = pd.qcut(errors.age, _MOST_COLUMNS, duplicates="drop")
        errors["age"] = errors.age.groupby(groups, observed=True).transform("max")
    table = errors.pivot_table(index=["depth", "layer"], columns="age", values="value")
    drawing, (axes,) = plots.panels(1, plots.height_for(table))
    plots.heat_map(axes, table.droplevel("depth"), "distance from the fresh update (%)")
    axes.set_xlabel("staleness in rounds")
    return Picture.of(
        drawing,
        "staleness",
        "What staleness costs each layer",
        "In each analysed round, the client with the stalest update trains a second time, on the "
        "same batches but from the newest model. Each cell is the mean distance between its two "
        "updates, relative to the fresh one. Sending no update at all would give 100%.",
    )


def _ages(run: Run) -> "pd.Series[float]":
    return run.metrics[run.metrics.metric == STALENESS].set_index(["round", "client"]).value


def _errors(run: Run) -> pd.DataFrame:
    return run.layers[run.layers.metric == STALENESS_ERROR].dropna(subset="value")
