"""A baseline without training: each client always predicts its own largest class."""

import pandas as pd

from fedpeel.report import views
from fedpeel.runs.reader import Run


def largest_class_score(run: Run, metric: str) -> float | None:
    """Return the test score of predicting the largest class of each client's training split.

    The result is None for a task without classes, and for a metric that counts do not determine.
    """
    if views.target_of(run) != "class":
        return None
    rows = run.partition[run.partition["class"] != ""]
    train, test = (rows[rows.split == split] for split in ("train", "test"))
    answers = train.loc[train.groupby("client").samples.idxmax()].set_index("client")["class"]
    test = test.assign(answer=test.client.map(answers)).dropna(subset="answer")
    if test.empty or run.score(metric, "post") is None:
        return None
    counts = {
        "size": test.groupby("class").samples.sum(),
        "given": test.groupby("answer").samples.sum(),
        "right": test[test["class"] == test.answer].groupby("class").samples.sum(),
    }
    every = pd.DataFrame(counts).fillna(0)
    size, given, right = (every[every["size"] > 0][column] for column in counts)
    scores = {
        "accuracy": right.sum() / size.sum(),
        "balanced-accuracy": (right / size).mean(),
        "macro-f1": (2 * every.right / (every["size"] + every.given)).mean(),
        "auroc": ((right / size + 1 - (given - right) / (size.sum() - size)) / 2).mean(),
    }
    return float(scores[metric]) if metric in scores else None
