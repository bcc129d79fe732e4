"""The saved models' ROC and calibration curves. Only two classes have them."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedpeel.report import plots, saved_scores, views
from fedpeel.report.plots import COLOURS, Picture
from fedpeel.runs import estimates, tables
from fedpeel.runs.reader import Run
from fedpeel.runs.results import REPORTED_SPLITS


def roc(run: Run) -> Picture | None:
    if not (curves := _curves(run, "roc")):
        return None
    figure, axes = _square("1 − specificity", "sensitivity")
    threshold = saved_scores.threshold_of(run)
    for (split, points), colour in zip(curves.items(), COLOURS, strict=False):
        scores = _pooled(run, split)
        label = _label(run, split, scores, ["auroc"])
        axes.plot(
            1 - points.specificity, points.sensitivity, color=colour, label=label, clip_on=False
        )
        x, y = 1 - scores.value["specificity"], scores.value["sensitivity"]
        label = _label(run, split, scores, ["sensitivity", "specificity"], f" at {threshold:g}")
        axes.plot(x, y, "o", color=colour, mfc="white", mew=1.5, ms=7, label=label, clip_on=False)
    caption = (
        f"How well the saved models tell the class {saved_scores.event_of(run)} from the other, "
        "pooled over the clients. The circle marks evaluate.threshold, and the diagonal is chance."
    )
    return _picture(figure, axes, curves, "roc", "ROC curve", caption)


def calibration(run: Run) -> Picture | None:
    if not (curves := _curves(run, "risk")):
        return None
    figure, axes = _square("predicted probability", "observed share")
    for (split, points), colour in zip(curves.items(), COLOURS, strict=False):
        names = ["calibration-intercept", "calibration-slope", "brier"]
        label = _label(run, split, _pooled(run, split), names)
        ends = points["observed-low"], points["observed-high"]
        axes.vlines(points.predicted, *ends, color=colour, lw=1, clip_on=False)
        axes.plot(points.predicted, points.observed, "o-", color=colour, label=label, clip_on=False)
    caption = (
        f"Samples are grouped by their predicted probability of the class "
        f"{saved_scores.event_of(run)}. Each point has the share that is of that class, with its "
        "95% interval. A calibrated model lies on the diagonal, with an intercept of 0 and a slope "
        "of 1. A slope below 1 means that its probabilities are too extreme."
    )
    return _picture(figure, axes, curves, "calibration", "Calibration", caption)


def _curves(run: Run, name: str) -> dict[str, pd.DataFrame]:
    """Return the curve's points on each split that has any."""
    found = {}
    for split in REPORTED_SPLITS:
        rows = estimates.of_saved_models(run.metrics, run.summary["model_round"], "post", split)
        if len(points := estimates.curve(rows, name)):
            found[split] = points
    return found


def _pooled(run: Run, split: str) -> pd.DataFrame:
    rows = run.estimates("post", split)
    return rows[(rows[estimates.PLACE] == "").all(axis=1)].set_index("metric")


def _label(run: Run, split: str, scores: pd.DataFrame, names: list[str], more: str = "") -> str:
    def lines() -> Iterator[str]:
        yield ("external test" if split == "unseen" and views.is_deployed(run) else split) + more
        for name in (name for name in names if name in scores.index):
            text = saved_scores.with_interval(name, *scores.loc[name, ["value", "low", "high"]])
            yield f"{name.removeprefix('calibration-')} {text}"

    return "\n".join(lines())


def _square(across: str, up: str) -> tuple[Figure, Axes]:
    figure, (axes,) = plots.panels(1, 4.2)
    axes.plot([0, 1], [0, 1], "--", color="#999", lw=1)
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel=across, ylabel=up, aspect="equal")
    return figure, axes


def _picture(
    figure: Figure, axes: Axes, curves: dict[str, pd.DataFrame], name: str, title: str, caption: str
) -> Picture:
    axes.legend(loc="center left", bbox_to_anchor=(1.05, 0.5), labelspacing=1.2)
    points = pd.concat(curves, names=["split"]).reset_index("split")
    rows = [dict(zip(points.columns, row, strict=True)) for row in points.to_numpy()]
    content = tables.encode(points.columns, rows, header=True)
    return replace(Picture.of(figure, name, title, caption), csv=content)
