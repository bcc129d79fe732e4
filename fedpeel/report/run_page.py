"""The page of one run, report.html."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import tomli_w

from fedpeel.metrics import Metric
from fedpeel.report import (
    attached,
    cohort,
    curves,
    findings,
    layer_figures,
    plots,
    run_figures,
    saved_scores,
    study_figures,
    views,
)
from fedpeel.report.explorer import Explorer, explorer
from fedpeel.report.forks import in_forks
from fedpeel.report.page import Page
from fedpeel.report.plots import Picture
from fedpeel.report.table import Table
from fedpeel.runs.reader import Run
from fedpeel.runs.results import POST_OF_TRAINED, STAGES
from fedpeel.text import counted


def write_report(run: Run, cores: int = 1) -> Path:
    """Write report.html and the figures, and return the page's path.

    With several `cores`, the process is forked to draw the figures in parallel.
    """
    summary, metric = run.summary, views.metric_of(run)
    warnings = list(summary["notes"])
    shown = "The page shows the rounds that it completed."
    if summary["status"] == "failed":
        warnings.insert(0, f"This run has failed: {summary.get('error')} {shown}")
    elif summary["status"] != "finished":
        warnings.insert(0, f"This run has not finished. {shown}")
    tables = [
        _scores(views.as_of_last_round(run)),
        _breakdown(run, "client", metric),
        _breakdown(run, "domain", metric),
        _breakdown(run, "class", Metric("recall")),
    ]
    if tables[1].rows == tables[2].rows:  # each client is one domain
        del tables[2]
    page = Page(
        title=f"{views.name_of(run, 'strategy')} on {views.name_of(run, 'data')}",
        subtitle=f"{counted(run.partition.client.nunique(), 'client')} · "
        f"{views.name_of(run, 'model')} · {counted(summary['rounds'], 'round')} · "
        f"seed {run.settings.get('seed')} · fedpeel {summary['versions'].get('fedpeel')}",
        findings=findings.of(run),
        warnings=warnings,
        sections=[*_figures(run, cores), *(table for table in tables if table.rows)],
        settings=tomli_w.dumps(run.settings),
    )
    return page.write(run.path)


def _figures(run: Run, cores: int) -> list[Picture | Table | Explorer]:
    """Return the scores, then the strategy's own figures, and then the analysis."""
    drawers: list[Callable[[Run], object]] = [run_figures.scores, curves.roc, curves.calibration]
    drawers.append(attached.sections)
    drawers += [*_analysis(run), run_figures.confusion, run_figures.partition, run_figures.cost]
    with plots.style():
        scores, roc, calibration, own, *rest = in_forks([partial(at, run) for at in drawers], cores)
    saved = saved_scores.tables(run) if saved_scores.has_intervals(run) else ()
    return list(filter(None, [scores, *saved, roc, calibration, cohort.table(run), *own, *rest]))


def _analysis(run: Run) -> list[Callable[[Run], object]]:
    """Return the functions that draw the analysis, in the order of the page."""
    moved = not (views.no_layer_moved(run) or views.aggregates_nothing(run))
    drawers: list[Callable[[Run], object]] = [layer_figures.by_depth]
    if moved:
        drawers += [layer_figures.heat_map, layer_figures.change]
        drawers += [study_figures.causes, study_figures.restoration]
    drawers += [explorer, study_figures.probes]
    drawers += [study_figures.own_embeddings, study_figures.joint_embedding]
    if moved:
        drawers.append(layer_figures.correlation)
    # L-DAWA's rule, the one with a warm-up, weights clients by these angles, so they come first.
    if "warm-up" in run.settings.get("strategy", {}).get("rule", {}):
        return [layer_figures.agreement, *drawers]
    return [*drawers, layer_figures.agreement]


def _scores(run: Run) -> Table:
    headline = views.metric_of(run)
    metrics = views.metric_names(run)
    metrics += [f"{kind}-{headline}" for kind in ("worst-client", "domain-mean", "domain-std")]
    stages = _stages(run)
    scores = {
        (split, metric): [run.score(metric, stage, split) for stage in stages]
        for split in ("test", "validation", "unseen", "train", "other-domains")
        for metric in metrics
    }
    for (split, _), row in scores.items():
        if POST_OF_TRAINED in stages and split in ("train", "other-domains"):
            row[1:3] = row[2], None  # the studies cover only clients that trained
    return Table(
        "All scores",
        ["split", "score", *stages.values()],
        [
            [*key, *(Metric(key[1]).text(each) for each in row)]
            for key, row in scores.items()
            if row != [None] * len(row)
        ],
        "The last evaluation, pooled over the clients that were scored. A dash marks a score that "
        "does not exist. For example, there is no global model if each client keeps some layers "
        "private. The splits train and other-domains cover only the clients and samples that the "
        "studies used.",
        text_columns=2,
    )


def _stages(run: Run) -> dict[str, str]:
    """Return the column heading of each stage that the run has."""
    if not any(POST_OF_TRAINED in split for split in run.summary["scores"].values()):
        return {stage: stage for stage in STAGES}
    return views.SAMPLED_STAGES


def _breakdown(run: Run, column: str, metric: Metric) -> Table:
    stages = {stage: stage for stage in STAGES} if column == "client" else _stages(run)
    scores = views.latest_by(run, column, metric).reindex(columns=list(stages))
    pair = views.paired(scores)
    return Table(
        f"{metric.capitalize()} by {column}",
        [column, *stages.values(), "post − pre"],
        [
            [name, *map(metric.text, row), metric.number(change, "+")]
            for (name, row), change in zip(scores.iterrows(), pair.post - pair.pre, strict=True)
        ],
    )
