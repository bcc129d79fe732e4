"""The slices of a run's tables that findings and figures share."""

import pandas as pd

from fedpeel.metrics import Metric
from fedpeel.runs import AT_SITES
from fedpeel.runs.reader import Run
from fedpeel.runs.results import POST_OF_TRAINED, STAGES
from fedpeel.text import short_name

_FEWEST_BLOCKS, _MOST_BLOCKS, _MOST_LAYERS = 4, 20, 16
_STUDIED = {"class": "accuracy", "numbers": "r2", "labels": "auroc", "mask": "dice"}
_CLASS_WORDS = {"class": "class", "numbers": "quintile", "labels": "rarest label", "mask": "class"}


def metric_of(run: Run) -> Metric:
    return Metric.of(run.settings)


def studied_metric(run: Run) -> Metric:
    """The one that paired intervals and attribution are in, whichever is the headline."""
    return Metric(_STUDIED[target_of(run)])


def target_of(run: Run) -> str:
    return str(run.summary.get("target", "class"))


def class_word(run: Run) -> str:
    """What stands for a class in the partition and the analysis."""
    return _CLASS_WORDS[target_of(run)]


def by_client(run: Run, metric: str) -> pd.DataFrame:
    """Round and client × `pre` and `post`, on the test split, of the clients that trained."""
    rows = run.metrics
    rows = rows[(rows.metric == metric) & (rows.split == "test") & (rows.client != "")]
    scores = rows.pivot_table(index=["round", "client"], columns="stage", values="value")
    trained = run.clients.set_index(["round", "client"]).index
    return scores.reindex(index=trained, columns=["pre", "post"])


def name_of(run: Run, component: str) -> str:
    """A component's name, without the folders of a path."""
    table = run.settings.get(component)
    name = str(table.get("name", "") if isinstance(table, dict) else table)
    if name == AT_SITES:
        return "the sites' data"
    return short_name(name).replace("\\", "/").rpartition("/")[2]


def pooled(run: Run, metric: str, split: str = "test") -> pd.DataFrame:
    """Round × stage, over the clients that were scored: see `coverage`."""
    rows = run.metrics
    rows = rows[(rows.metric == metric) & (rows.split == split) & (rows.stage != "final")]
    rows = rows[(rows.client == "") & (rows.domain == "")]
    return rows.pivot_table(index="round", columns="stage", values="value")


def paired(scores: pd.DataFrame) -> pd.DataFrame:
    """Of a table with stages across, `pre` and `post` on the same clients."""
    scores = scores.reindex(columns=["pre", "post", POST_OF_TRAINED])
    return scores[["pre"]].assign(post=scores[POST_OF_TRAINED].fillna(scores.post))


def last_pair(run: Run, metric: str) -> tuple[float | None, float | None]:
    """The last round's pre and post, on the same clients."""
    post = run.score(metric, POST_OF_TRAINED)
    return run.score(metric, "pre"), run.score(metric, "post") if post is None else post


def coverage(run: Run) -> pd.DataFrame:
    """Round × stage: the clients that have a test score."""
    rows = run.metrics
    rows = rows[(rows.split == "test") & (rows.client != "") & rows.stage.isin(STAGES)]
    counts = rows.groupby(["round", "stage"]).client.nunique().unstack()
    return counts.reindex(columns=STAGES).fillna(0).astype(int)


def tested_clients(run: Run) -> int:
    return int(run.partition[run.partition.split == "test"].client.nunique())


def warm_up(run: Run) -> int:
    """The rounds in which the strategy's rule was FedAvg's."""
    rule = run.settings.get("strategy", {}).get("rule", {})
    return int(min(rule.get("warm-up", 0), run.summary["rounds"]))


def latest_by(run: Run, column: str, metric: str) -> pd.DataFrame:
    """Client, domain or class × stage, on the test split at the latest evaluation."""
    rows = run.metrics
    rows = rows[(rows.metric == metric) & (rows.split == "test") & (rows.stage != "final")]
    rows = rows[(rows[column] != "") & (rows["round"] == rows["round"].max())]
    return rows.pivot_table(index=column, columns="stage", values="value", sort=False)


def before_and_after(run: Run, metric: str, blocks: bool = False) -> pd.DataFrame:
    """Round, depth and layer → `pre`, `post`, the relative `change` and its `size`.

    They are means over clients. With `blocks`, a deep network has a row for each block.
    """
    rows = by_block(run) if blocks else by_depth(run)
    return _by_client(rows, metric).groupby(["round", "depth", "layer"]).mean().fillna(0)


def _by_client(rows: pd.DataFrame, metric: str) -> pd.DataFrame:
    """The change is (post − pre) / (|pre| + |post|) · 100.

    It is undefined where both are 0, as the variance within a client's classes of one sample is.
    """
    values = rows[rows.metric == metric].pivot_table(
        index=["round", "depth", "layer", "client"], columns="stage", values="value"
    )
    values = values.reindex(columns=["pre", "post"]).dropna()
    change = 100 * (values.post - values.pre) / (values.pre.abs() + values.post.abs())
    return values.assign(change=change, size=change.abs())


def block_names(run: Run) -> "pd.Series[str] | None":
    """By depth. None unless the network is deep, and its layers were not chosen."""
    names = by_depth(run).groupby("depth").layer.first()
    if len(names) <= _MOST_LAYERS or "layers" in run.settings.get("analysis", {}):
        return None
    parts = names.str.split(".")
    cuts = (parts.str[:count].str.join(".") for count in range(parts.str.len().max(), 0, -1))
    fitting = (
        cut for cut in cuts if _FEWEST_BLOCKS <= cut.nunique() <= min(_MOST_BLOCKS, len(names) / 2)
    )
    return next(fitting, None)


def by_block(run: Run) -> pd.DataFrame:
    """A block has the features of its first layer, and the parameters of all."""
    rows, names = by_depth(run), block_names(run)
    if names is None:
        return rows
    rows = rows.assign(layer=rows.depth.map(names)).dropna(subset="value")
    first = rows.depth == rows.groupby(["layer", "metric"]).depth.transform("min")
    depths = rows.groupby("layer").depth.transform("min")
    return rows.assign(depth=depths)[first | rows.metric.str.startswith("parameter_")]


def by_depth(run: Run) -> pd.DataFrame:
    """layers.csv, with one name for each depth even where the clients' models differ."""
    rows = run.layers
    if rows.empty or rows.groupby("depth").layer.nunique().max() == 1:
        return rows
    return rows.assign(layer="depth " + rows.depth.astype(str))


def degradation_and_loss(run: Run) -> pd.DataFrame:
    """Round and client → the `change` at its last layer, and the points `lost`."""
    changes = _by_client(by_depth(run), "within_variance").change
    change = changes.groupby(["round", "client"]).last(skipna=False)
    scores = by_client(run, studied_metric(run))
    lost = 100 * (scores.pre - scores.post)
    return pd.DataFrame({"change": change, "lost": lost.reindex(change.index)}).dropna()


def correlation(points: pd.DataFrame) -> float | None:
    if len(points) < 5 or points.nunique().min() < 2:
        return None
    return float(points.change.corr(points.lost))


def restored(run: Run, kind: str) -> "pd.Series[float]":
    """The score with each `part`, `block` or `prefix` put back, in the last round studied.

    Clients weigh as their studied samples do. Of different models, it has what all have.
    """
    rows = _last_studied(run, [f"restored-{kind}"])
    table = rows.pivot_table(index="item", columns="client", values="value", sort=False).dropna()
    sizes = run.clients.groupby("client").test_samples.first().reindex(table.columns)
    sizes = sizes.clip(upper=run.settings.get("analysis", {}).get("samples"))
    return table.mul(sizes).sum(axis=1) / sizes.sum()


def estimates(run: Run, metric: str) -> pd.DataFrame:
    """Name → the `value` of a metric such as `gain-block`, and its interval, `low` to `high`."""
    columns = {metric: "value", f"{metric}-low": "low", f"{metric}-high": "high"}
    rows = _last_studied(run, list(columns))
    table = rows.pivot_table(index="item", columns="metric", values="value", sort=False)
    return table.reindex(columns=list(columns)).rename(columns=columns)


def causes(run: Run) -> list[tuple[str, str]]:
    """The kind and name of the largest, and of any that cannot be told from it."""
    rows = _last_studied(run, ["cause-part", "cause-block"])
    return list(zip(rows.metric.str.removeprefix("cause-"), rows["item"], strict=True))


def _last_studied(run: Run, metrics: list[str]) -> pd.DataFrame:
    rows = run.metrics
    last = rows[rows.metric == "restored-part"]["round"].max()
    return rows[rows.metric.isin(metrics) & (rows["round"] == last)]


def distances(run: Run, blocks: bool = False) -> pd.DataFrame:
    """Round, depth and layer → each distance between pre and post, as a mean over clients."""
    rows = by_block(run) if blocks else by_depth(run)
    rows = rows[rows.stage == "pair"]
    return rows.pivot_table(index=["round", "depth", "layer"], columns="metric", values="value")


def last_round(by_round: pd.DataFrame) -> pd.DataFrame:
    """Indexed by depth and layer."""
    if by_round.empty:
        return by_round
    return by_round.xs(by_round.index.get_level_values("round").max(), level="round")


def aggregates_nothing(run: Run) -> bool:
    """No client has sent anything, and pre and post are one model."""
    if run.summary["bytes_up"]:
        return False
    trained = by_client(run, studied_metric(run))[(run.clients.status == "ok").to_numpy()]
    return bool(trained.pre.equals(trained.post))


def is_deployed(run: Run) -> bool:
    return bool(run.settings.get("data", {}).get("name") == AT_SITES)


def has_one_client(run: Run) -> bool:
    return bool(run.clients.client.nunique() == 1)


def stages(run: Run) -> list[str]:
    return ["post"] if aggregates_nothing(run) else ["pre", "post"]


def no_layer_moved(run: Run) -> bool:
    moved = distances(run)
    return not moved.empty and not moved.any(axis=None)


def metric_names(run: Run) -> list[str]:
    """The task's own, without those that are derived from them."""
    splits = run.summary["scores"].values()
    named = {metric: None for split in splits for stage in split.values() for metric in stage}
    return [each for each in named if not each.startswith(("worst-client-", "domain-"))]
