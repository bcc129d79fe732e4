"""report.html of one run."""

from functools import partial
from pathlib import Path

import tomli_w

from fedpeel.metrics import Metric
from fedpeel.report import (
    attached,
    findings,
    layer_figures,
    plots,
    run_figures,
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
    """Write report.html and the figures. Several `cores` need a process that may be forked."""
    summary, metric = run.summary, views.metric_of(run)
    warnings = list(summary["notes"])
    if summary["status"] != "finished":
        state = (
            f"failed: {summary.get('error')}" if summary["status"] == "failed" else "not finished."
        )
        warnings.insert(0, f"This run has {state} The page shows the rounds that it completed.")
    tables = [
        _scores(run),
        _breakdown(run, "client", metric),
        _breakdown(run, "domain", metric),
        _breakdown(run, "class", Metric("recall")),
    ]
    if tables[1].rows == tables[2].rows:  # one domain a client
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
    moved = not (views.no_layer_moved(run) or views.aggregates_nothing(run))
    weighs_by_angle = "warm-up" in run.settings.get("strategy", {}).get("rule", {})
    others = [
        *[layer_figures.agreement] * weighs_by_angle,
        layer_figures.by_depth,
        *[layer_figures.heat_map, layer_figures.change] * moved,
        *[study_figures.causes, study_figures.attribution] * moved,
        explorer,
        study_figures.probes,
        study_figures.own_embeddings,
        study_figures.joint_embedding,
        *[layer_figures.correlation] * moved,
        *[layer_figures.agreement] * (not weighs_by_angle),
        *(run_figures.confusion, run_figures.partition, run_figures.cost),
    ]
    with plots.style():  # what is the method's own follows the scores
        jobs = [partial(draw, run) for draw in (run_figures.scores, attached.sections, *others)]
        scores, own, *rest = in_forks(jobs, cores)
    return list(filter(None, [scores, *own, *rest]))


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
            row[1:3] = row[2], None  # only clients that trained are studied
    return Table(
        "All scores",
        ["split", "score", *stages.values()],
        [
            [*key, *(Metric(key[1]).text(each) for each in row)]
            for key, row in scores.items()
            if row != [None] * len(row)
        ],
        "At the last evaluation, pooled over the clients that were scored. A dash means "
        "undefined: there is no global model where a part of it is private. The splits train "
        "and other-domains cover only the clients and samples that were studied.",
        text_columns=2,
    )


def _stages(run: Run) -> dict[str, str]:
    """Their headings."""
    if not any(POST_OF_TRAINED in split for split in run.summary["scores"].values()):
        return {stage: stage for stage in STAGES}
    trained = {"pre": "pre, those that trained", POST_OF_TRAINED: "post, those that trained"}
    return trained | {"post": "post, all", "global": "global, all"}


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
