"""A run's score in words: on whom it was measured, and whether a change is more than noise."""

import math

import pandas as pd

from fedpeel.report import views
from fedpeel.report.largest_class import largest_class_score
from fedpeel.runs.reader import Run
from fedpeel.text import counted, points


def sentences(run: Run) -> list[str]:
    metric = views.metric_of(run)
    if (post := run.score(metric, "post")) is None:
        unlabelled = bool((run.partition["class"] == "").all())
        cure = " The data has no labels: `fedpeel probe` scores the model on data that has."
        return [f"No round has a test {metric}.{cure * unlabelled}"]
    sizes, covered = views.pooled(run, "samples").iloc[-1], views.coverage(run).iloc[-1]
    tested, found = views.tested_clients(run), []
    where = f"round {sizes.name}, {counted(int(sizes.post), 'test sample')}"
    if covered.post < tested:
        where += f" of only {covered.post:,} of the {tested:,} clients"
    if views.aggregates_nothing(run):
        found.append(
            f"The {metric} is {metric.text(post)} ({where}). The method aggregates nothing, so pre "
            "and post are the same model."
        )
    elif views.has_one_client(run):
        found.append(
            f"The {metric} is {metric.text(post)} ({where}). With one client there is nothing to "
            "aggregate, so any change from pre to post is the method's own."
        )
    elif covered.pre == covered.post:
        found.append(_change(run, where))
    else:
        everybody = f", over all {tested:,} clients" * bool(covered.post == tested)
        found.append(f"The post {metric} is {metric.text(post)} ({where}{everybody}).")
        if covered.pre:
            found.append(
                _change(run, f"on the {counted(covered.pre, 'client')} that trained in that round")
            )
    return [*found, _against_largest_class(run, post, int(sizes.post)), _warm_up(run)]


def _change(run: Run, where: str) -> str:
    metric = views.metric_of(run)
    pre, post = views.last_pair(run, metric)
    if pre is None or post is None:
        return f"The post {metric} is {metric.text(run.score(metric, 'post'))} ({where})."
    if pre == post:
        return f"The {metric} is {metric.text(post)} before and after aggregation ({where})."
    return (
        f"Aggregation {'lowered' if post < pre else 'raised'} {metric} from {metric.text(pre)} to "
        f"{metric.text(post)}, by {metric.change(abs(post - pre))} ({where}). "
        + "Lower is better. " * metric.lower_is_better
        + _evidence(run)
    )


def _evidence(run: Run) -> str:
    from scipy.special import bdtr

    rows = run.metrics
    rows = rows[(rows.stage == "pair") & (rows["round"] == views.pooled(run, "samples").index[-1])]
    if rows.empty:
        return "The run has no paired counts to tell that from noise."
    pair: pd.Series[float] = rows.set_index("metric").value
    low, high = pair["change-low"], pair["change-high"]
    if "gained" not in pair:
        where = "Sample by sample" if views.target_of(run) == "numbers" else "Within the clients"
        verdict = " That may be noise." * bool(low <= 0 <= high)
        return (
            f"{where}, {views.studied_metric(run)} changed by {points(pair.change, '+')} points "
            f"(95% interval: {points(low, '+')} to {points(high, '+')}).{verdict}"
        )
    gained, lost = int(pair.gained), int(pair.lost)
    p = min(1, 2 * bdtr(min(gained, lost), gained + lost, 0.5))
    verdict = " That may be noise." * bool(p >= 0.05 or low <= 0 <= high)
    return (
        f"{counted(lost, 'sample')} went from right to wrong and {gained:,} the other way: the 95% "
        f"interval of the change in accuracy is {points(low, '+')} to {points(high, '+')} points "
        f"(McNemar's exact p {'< 1e-9' if p < 1e-9 else f'= {p:.2g}'}).{verdict}"
    )


def _against_largest_class(run: Run, post: float, samples: int) -> str:
    metric = views.metric_of(run)
    if (r2 := run.score("r2", "post")) is not None and r2 <= 0:
        return "The post model is no better than answering with the mean, whose r2 is 0."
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
            "Every round was the rule's warm-up, so this result is FedAvg's. Raise rounds, or "
            "lower strategy.rule.warm-up."
        )
    return f"The rule acted from round {warm + 1} on. Before that it warmed up, as FedAvg."
