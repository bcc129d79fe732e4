"""The first sentences of a summary: the score, whom it covers, and whether a change is noise."""

import math

import pandas as pd

from fedpeel.report import views
from fedpeel.report.largest_class import largest_class_score
from fedpeel.runs.reader import Run
from fedpeel.text import counted, points

_MAY_BE_NOISE = " The change may be noise."


def sentences(run: Run) -> list[str]:
    """Return the sentences on the run's last score. Some of them may be empty."""
    metric = views.metric_of(run)
    post = run.score(metric, "post")
    if post is None:
        return [_unscored(run)]
    samples = int(views.pooled(run, "samples").post.iloc[-1])
    return [*_scores(run, post, samples), _against_baseline(run, post, samples), _warm_up(run)]


def _unscored(run: Run) -> str:
    sentence = f"No round has a test {views.metric_of(run)}."
    if views.is_deployed(run) and run.summary.get("privacy", {}).get("level") == "sample":
        sentence += " Under differential privacy, sites send only the accuracy of a classifier."
    elif views.target_of(run) == "survival":
        sentence += " It takes a test sample with an event, and one of its site that lasts longer."
    elif (run.partition["class"] == "").all():
        sentence += " The data has no labels. Use `fedpeel probe` to score the model on other data."
    return sentence


def _scores(run: Run, post: float, samples: int) -> list[str]:
    metric, tested = views.metric_of(run), views.tested_clients(run)
    covered = views.coverage(run).iloc[-1]
    where = f"round {views.pooled(run, 'samples').index[-1]}, {counted(samples, 'test sample')}"
    if covered.post < tested:
        where += f" of only {covered.post:,} of the {tested:,} clients"
    score = f"{metric} is {metric.text(post)}"
    if views.aggregates_nothing(run):
        return [
            f"The {score} ({where}). The method aggregates nothing, so pre and post are the same "
            "model."
        ]
    if views.has_one_client(run):
        return [
            f"The {score} ({where}). With one client there is nothing to aggregate, so any change "
            "from pre to post comes from the method's other steps."
        ]
    if covered.pre == covered.post:
        return [_change(run, where)]
    if covered.post == tested:
        where += f", over all {tested:,} clients"
    found = [f"After aggregation, {score} ({where})."]
    if covered.pre:
        trained = counted(covered.pre, "client")
        found.append(_change(run, f"on the {trained} that trained in that round"))
    return found


def _change(run: Run, where: str) -> str:
    metric = views.metric_of(run)
    pre, post = views.last_pair(run, metric)
    if pre is None or post is None:
        return f"After aggregation, {metric} is {metric.text(run.score(metric, 'post'))} ({where})."
    if pre == post:
        return f"The {metric} is {metric.text(post)} before and after aggregation ({where})."
    sentence = (
        f"Aggregation {'lowered' if post < pre else 'raised'} {metric} from {metric.text(pre)} to "
        f"{metric.text(post)}, by {metric.change(abs(post - pre))} ({where})."
    )
    if metric.lower_is_better:
        sentence += " Lower is better."
    return f"{sentence} {_evidence(run)}"


def _evidence(run: Run) -> str:
    """Say whether the last round's change from pre to post is more than noise."""
    from scipy.special import bdtr

    rows = run.metrics
    rows = rows[(rows.stage == "pair") & (rows["round"] == views.pooled(run, "samples").index[-1])]
    if rows.empty:
        return "The run recorded no per-sample comparison, so the change cannot be told from noise."
    pair: pd.Series[float] = rows.set_index("metric").value
    low, high = pair["change-low"], pair["change-high"]
    interval = f"{points(low, '+')} to {points(high, '+')}"
    may_be_noise = low <= 0 <= high
    if "gained" in pair:
        gained, lost = int(pair.gained), int(pair.lost)
        sentence = (
            f"{counted(lost, 'sample')} went from right to wrong and {gained:,} the other way: the "
            f"95% interval of the change in accuracy is {interval} points"
        )
        if "groups" in pair:  # McNemar's test needs independent samples
            sentence += f", for {int(pair.groups):,} independent groups of samples."
        elif "rounded" in pair:
            sentence += ", which allows for the sites' rounding of these counts."
        else:
            p = min(1, 2 * bdtr(min(gained, lost), gained + lost, 0.5))
            may_be_noise = may_be_noise or p >= 0.05
            sentence += f" (McNemar's exact p {'< 1e-9' if p < 1e-9 else f'= {p:.2g}'})."
    else:
        how = "sample by sample" if views.target_of(run) == "numbers" else "within each client"
        sentence = (
            f"Compared {how}, {views.studied_metric(run)} changed by {points(pair.change, '+')} "
            f"points (95% interval: {interval})."
        )
    return sentence + _MAY_BE_NOISE if may_be_noise else sentence


def _against_baseline(run: Run, post: float, samples: int) -> str:
    """Warn if the model is within two standard errors of a prediction that needs no training."""
    metric = views.metric_of(run)
    if (r2 := run.score("r2", "post")) is not None and r2 <= 0:
        return "The post model is no better than always predicting the mean, which has an r2 of 0."
    if (index := run.score("c-index", "post")) is not None and index <= 0.5:
        return "The post model is no better than a random order, which has a c-index of 50%."
    score = largest_class_score(run, metric)
    if score is None or post > score + 2 * math.sqrt(score * (1 - score) / samples) + 1e-9:
        return ""
    return (
        f"The post model is {'no' if post <= score + 1e-9 else 'hardly'} better than answering "
        f"with each client's largest class, whose {metric} is {metric.text(score)}."
    )


def _warm_up(run: Run) -> str:
    warm, rounds = views.warm_up(run), run.summary["rounds"]
    if not warm:
        return ""
    if warm == rounds:
        return (
            "The run ended during the aggregation rule's warm-up, so this result is FedAvg's. "
            "Raise `rounds`, or lower `strategy.rule.warm-up`."
        )
    return (
        f"The method's own aggregation rule acted from round {warm + 1} on. The rounds before "
        "were a warm-up with FedAvg."
    )
