"""The slices of a run's tables that findings and figures share."""

import pandas as pd

from fedpeel.runs.reader import Run


def metric_of(run: Run) -> str:
    return str(run.settings.get("metric", "accuracy"))


def name_of(run: Run, component: str) -> str:
    """A component's name, without the folders of a path."""
    table = run.settings.get(component)
    name = str(table.get("name", "") if isinstance(table, dict) else table)
    return name.replace("\\", "/").rpartition("/")[2]


def pooled(run: Run, metric: str, split: str = "test") -> pd.DataFrame:
    """Round × stage, over the clients that trained."""
    rows = run.metrics
    rows = rows[(rows.metric == metric) & (rows.split == split) & (rows.stage != "final")]
    rows = rows[(rows.client == "") & (rows.domain == "")]
    return rows.pivot_table(index="round", columns="stage", values="value")


def latest_by(run: Run, column: str, metric: str) -> pd.DataFrame:
    """Client, domain or class × stage, on the test split at the latest evaluation."""
    rows = run.metrics
    rows = rows[(rows.metric == metric) & (rows.split == "test") & (rows.stage != "final")]
    rows = rows[(rows[column] != "") & (rows["round"] == rows["round"].max())]
    return rows.pivot_table(index=column, columns="stage", values="value", sort=False)


def before_and_after(run: Run, metric: str) -> pd.DataFrame:
    """Round, depth and layer → `pre`, `post` and the relative `change`, as means over clients.

    The change is |post − pre| / (|pre| + |post|) · 100, taken for each client first.
    """
    rows = run.layers[run.layers.metric == metric]
    values = rows.pivot_table(
        index=["round", "depth", "layer", "client"], columns="stage", values="value"
    )
    values = values.reindex(columns=["pre", "post"]).dropna()
    change = 100 * (values.post - values.pre).abs() / (values.pre.abs() + values.post.abs())
    return values.assign(change=change.fillna(0)).groupby(["round", "depth", "layer"]).mean()


def distances(run: Run) -> pd.DataFrame:
    """Round, depth and layer → each distance between pre and post, as a mean over clients."""
    rows = run.layers[run.layers.stage == "pair"]
    return rows.pivot_table(index=["round", "depth", "layer"], columns="metric", values="value")


def last_round(by_round: pd.DataFrame) -> pd.DataFrame:
    """Indexed by depth and layer."""
    if by_round.empty:
        return by_round
    return by_round.xs(by_round.index.get_level_values("round").max(), level="round")


def no_layer_moved(run: Run) -> bool:
    moved = distances(run)
    return not moved.empty and not moved.any(axis=None)
