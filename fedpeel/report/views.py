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
    """Round, depth and layer → `pre`, `post` and the relative `change`, as means over clients."""
    return _by_client(run, metric).groupby(["round", "depth", "layer"]).mean()


def _by_client(run: Run, metric: str) -> pd.DataFrame:
    """The change is |post − pre| / (|pre| + |post|) · 100."""
    rows = by_depth(run)
    rows = rows[rows.metric == metric]
    values = rows.pivot_table(
        index=["round", "depth", "layer", "client"], columns="stage", values="value"
    )
    values = values.reindex(columns=["pre", "post"]).dropna()
    change = 100 * (values.post - values.pre).abs() / (values.pre.abs() + values.post.abs())
    return values.assign(change=change.fillna(0))


def by_depth(run: Run) -> pd.DataFrame:
    """layers.csv, with one name for each depth even where the clients' models differ."""
    rows = run.layers
    if rows.empty or rows.groupby("depth").layer.nunique().max() == 1:
        return rows
    return rows.assign(layer="depth " + rows.depth.astype(str))


def degradation_and_loss(run: Run) -> pd.DataFrame:
    """Round and client → the `change` at its last layer, and the points of accuracy `lost`."""
    change = _by_client(run, "within_variance").change.groupby(["round", "client"]).last()
    clients = run.clients.set_index(["round", "client"])
    lost = 100 * (clients.accuracy_pre - clients.accuracy_post)
    return pd.DataFrame({"change": change, "lost": lost.reindex(change.index)}).dropna()


def correlation(points: pd.DataFrame) -> float | None:
    if len(points) < 5 or points.nunique().min() < 2:
        return None
    return float(points.change.corr(points.lost))


def restored(run: Run, kind: str) -> "pd.Series[float]":
    """The accuracy with each `part`, `block` or `prefix` put back, in the last round studied.

    Clients weigh as their test samples do. Where their models differ, it is what all of them have.
    """
    rows = run.metrics[run.metrics.metric == f"restored-{kind}"]
    rows = rows[rows["round"] == rows["round"].max()]
    table = rows.pivot_table(index="item", columns="client", values="value", sort=False).dropna()
    sizes = run.clients.groupby("client").test_samples.first().reindex(table.columns)
    return table.mul(sizes).sum(axis=1) / sizes.sum()


def distances(run: Run) -> pd.DataFrame:
    """Round, depth and layer → each distance between pre and post, as a mean over clients."""
    rows = by_depth(run)
    rows = rows[rows.stage == "pair"]
    return rows.pivot_table(index=["round", "depth", "layer"], columns="metric", values="value")


def last_round(by_round: pd.DataFrame) -> pd.DataFrame:
    """Indexed by depth and layer."""
    if by_round.empty:
        return by_round
    return by_round.xs(by_round.index.get_level_values("round").max(), level="round")


def aggregates_nothing(run: Run) -> bool:
    """No client has sent anything, and pre and post are one model."""
    same = run.clients.accuracy_pre.equals(run.clients.accuracy_post)
    return bool(run.summary["bytes_up"] == 0 and same)


def stages(run: Run) -> list[str]:
    return ["post"] if aggregates_nothing(run) else ["pre", "post"]


def no_layer_moved(run: Run) -> bool:
    moved = distances(run)
    return not moved.empty and not moved.any(axis=None)
