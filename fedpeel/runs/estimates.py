"""Finding the saved models' scores, intervals and curves among the rows of metrics.csv."""

import pandas as pd

from fedpeel.runs.results import FINAL, FINAL_GLOBAL, OF_SUBGROUP

PLACE = ["client", "domain", "subgroup"]
"""The columns that say which samples a score is of."""
_DERIVED = ("worst-client-", "domain-mean-", "domain-std-")


def of_saved_models(metrics: pd.DataFrame, round: int, stage: str, split: str) -> pd.DataFrame:
    """Return the rows of the models of this round, from the stage that has most about them.

    The clients' models have the stage `final`, unless sites sent no final scores.
    """
    rows = metrics[(metrics["round"] == round) & (metrics.split == split)]
    final, post = (rows[rows.stage == each] for each in (FINAL, "post"))
    clients = final if len(final) else post
    if stage in ("post", FINAL):
        return clients
    if stage == "global" and len(final_global := rows[rows.stage == FINAL_GLOBAL]):
        return final_global
    own = rows[rows.stage == stage]
    # If every client has the global model, it is scored only once.
    has_intervals = own.metric.str.endswith("-low").any()
    is_shared = own.value.reset_index(drop=True).equals(post.value.reset_index(drop=True))
    return clients if stage == "global" and len(own) and is_shared and not has_intervals else own


def side_by_side(rows: pd.DataFrame) -> pd.DataFrame:
    """Return one row for each score, with its number of samples and its interval."""
    is_subgroup = rows.metric.str.startswith(OF_SUBGROUP)
    rows = rows[is_subgroup | ((rows["class"] == "") & (rows["item"] == ""))]
    rows = rows.assign(subgroup=rows["item"], metric=rows.metric.str.removeprefix(OF_SUBGROUP))
    rows = rows[~rows.metric.str.startswith(_DERIVED) & (rows.metric != "clients")]
    values = dict(zip(map(tuple, rows[[*PLACE, "metric"]].to_numpy()), rows.value, strict=True))
    found = []
    for (*place, metric), value in values.items():
        name, _, end = metric.rpartition("-")
        if metric != "samples" and not (end in ("low", "high") and (*place, name) in values):
            wanted = "samples", f"{metric}-low", f"{metric}-high"
            samples, low, high = (values.get((*place, each), float("nan")) for each in wanted)
            found.append([*place, samples, metric, value, low, high])
    return pd.DataFrame(found, columns=[*PLACE, "samples", "metric", "value", "low", "high"])


def curve(rows: pd.DataFrame, name: str) -> pd.DataFrame:
    """Return the points of the curve `roc` or `risk`, with a column for each of its quantities."""
    rows = rows[rows.metric.str.startswith(f"{name}-") & (rows["item"] != "")]
    rows = rows.assign(metric=rows.metric.str.removeprefix(f"{name}-"))
    points = rows.pivot_table(index="item", columns="metric", values="value", sort=False)
    return points.reset_index(drop=True).rename_axis(columns=None)
