"""report.html of one run."""

from pathlib import Path

import tomli_w

from fedpeel.report import findings, run_figures, views
from fedpeel.report.page import Page
from fedpeel.report.table import Table
from fedpeel.runs.reader import Run
from fedpeel.runs.results import STAGES
from fedpeel.text import counted, percent


def write_report(run: Run) -> Path:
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
        _breakdown(run, "class", "recall"),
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
        sections=[*run_figures.pictures(run), *(table for table in tables if table.rows)],
        settings=tomli_w.dumps(run.settings),
    )
    return page.write(run.path)


def _scores(run: Run) -> Table:
    headline = views.metric_of(run)
    metrics = ["accuracy", "balanced-accuracy", "macro-f1", "auroc"]
    metrics += [f"{kind}-{headline}" for kind in ("worst-client", "domain-mean", "domain-std")]
    scores = {
        (split, metric): [run.score(metric, stage, split) for stage in STAGES]
        for split in ("test", "validation", "unseen")
        for metric in metrics
    }
    return Table(
        "All scores",
        ["split", "score", *STAGES],
        [[*key, *map(percent, row)] for key, row in scores.items() if row != [None] * len(row)],
        "At the last evaluation, pooled over the clients that trained in that round. A dash means "
        "undefined: there is no global model where a part of it is private.",
        text_columns=2,
    )


def _breakdown(run: Run, column: str, metric: str) -> Table:
    scores = views.latest_by(run, column, metric).reindex(columns=STAGES)
    return Table(
        f"{metric.capitalize()} by {column}",
        [column, *STAGES, "post − pre"],
        [
            [name, *map(percent, row), f"{100 * (row.post - row.pre):+.1f}".replace("+nan", "–")]
            for name, row in scores.iterrows()
        ],
    )
