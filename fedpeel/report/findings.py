"""A run's findings in full: what aggregation did, with the evidence, and what the run cost."""

from collections.abc import Iterable

from fedpeel.report import (
    adapter_error,
    advice,
    headline,
    layer_views,
    saved_scores,
    suspects,
    timing,
    views,
)
from fedpeel.runs.reader import Run
from fedpeel.runs.results import LATE
from fedpeel.text import counted, listed, quantity

_CLASSES = {
    "class": "",
    "numbers": " Here, samples are grouped into classes by the quintile of their first target.",
    "labels": " Here, samples are grouped into classes by their rarest label.",
    "mask": " Here, the variance is measured over pixels, each with its own class.",
    "survival": " Here, the two classes are the samples with an event and the censored ones.",
    "tokens": " Here, positions in the texts are grouped by their next token, if that is frequent.",
}
_ALONE = "Here the model before aggregation is each client's exact fit to its own samples alone."


def of(run: Run) -> list[str]:
    """Return the paragraphs of the findings, the most important first."""
    kept_best = run.summary["model_round"] != run.summary["rounds"]
    best, run = _best(run), views.as_of_last_round(run)
    sentences = [best, *headline.sentences(run)] if kept_best else headline.sentences(run)
    is_alone = views.pre_is_alone(run)
    sentences.append(saved_scores.sentence(run))
    if is_alone:
        sentences += [_hardest_hit(run), _ALONE]
    elif not views.has_one_client(run):
        sentences += [_hardest_hit(run), _depth(run), adapter_error.sentence(run)]
        sentences += [*advice.sentences(run), _elsewhere(run)]
    sentences += [
        _unseen(run),
        "" if kept_best else best,
        _probed(run),
        _protection(run),
        _cost(run),
        timing.sentences(run),
        _left_out(run),
    ]
    if not is_alone and not views.is_flower_app(run):
        sentences.append(baseline_advice([run]))
    return [sentence for sentence in sentences if sentence]


def cautions(run: Run) -> list[str]:
    """Return the findings that bear on correctness or privacy, which are never folded away."""
    kept_best = run.summary["model_round"] != run.summary["rounds"]
    last = views.as_of_last_round(run)
    sentences = [*headline.cautions(last), _best(run) if kept_best else "", _unseen(last)]
    sentences += [_probed(last), _left_out(last), timing.never_counted(last)]
    sentences += [timing.dominated(last), _protection(last)]
    sentences = suspects.paragraphs(run) + sentences
    return [sentence for sentence in sentences if sentence]


def baseline_advice(runs: Iterable[Run]) -> str:
    """Suggest training alone as a baseline, unless one of the runs is such a baseline."""
    for run in runs:
        if run.summary["bytes_up"] == run.summary["bytes_down"] == 0 or views.has_one_client(run):
            return ""
    return (
        "Clients that train alone often score as well as a federation. To check, set "
        "strategy=local in another run, and compare the two."
    )


def _elsewhere(run: Run) -> str:
    """Describe the change on the splits that only the studies score."""
    metric, sentences = views.metric_of(run), []
    places = {"train": "the clients' own training samples", "other-domains": "other clients' data"}
    for split, place in places.items():
        pre, post = (run.score(metric, stage, split) for stage in ("pre", "post"))
        if pre != post:
            change = f"{metric.text(pre)} to {metric.text(post)}"
            sentences.append(f"On {place}, aggregation took the score from {change}.")
    return " ".join(sentences)


def _probed(run: Run) -> str:
    if not views.is_self_supervised(run) or not run.summary["scores"]:
        return ""
    return (
        "Training used no labels, so the scores come from a linear classifier that each client "
        "fits on its own labelled samples. To score the global model on all clients' classes, use "
        "`fedpeel probe`."
    )


def _hardest_hit(run: Run) -> str:
    metric = views.metric_of(run)
    scores = views.latest_by(run, "client", metric)
    scores = scores.reindex(columns=["pre", "post"]).dropna()
    loss = metric.sign * (scores.pre - scores.post)
    if len(loss) < 2 or loss.max() <= 0:
        return ""
    client = loss.idxmax()
    return (
        f"{int((loss > 0).sum())} of {len(loss)} clients lost by aggregation, {client} the most: "
        f"{metric.text(scores.pre[client])} to {metric.text(scores.post[client])}."
    )


def _depth(run: Run) -> str:
    if views.aggregates_nothing(run):
        return ""
    if layer_views.no_layer_moved(run):
        return "Aggregation changed no layer of any client's model: every distance is exactly 0."
    variances = layer_views.last_round(layer_views.before_and_after(run, "within_variance"))
    change = (100 * (variances.post / variances.pre - 1))[variances.pre > 0]
    if len(change) < 2:
        return ""
    first, last = change.index[0][1], change.index[-1][1]
    return (
        f"It changed the within-class variance by {change.iloc[0]:+z.1f}% at the first layer "
        f"({first}) and by {change.iloc[-1]:+z.1f}% at the last ({last}). A rise is damage."
        + _CLASSES[views.target_of(run)]
    )


def _unseen(run: Run) -> str:
    metric = views.metric_of(run)
    score = run.score(metric, "post", "unseen")
    if score is None:
        return ""
    if views.is_deployed(run):
        sites = listed(run.partition[run.partition.split == "unseen"].client.unique(), 20)
        return (
            f"In the external test at {sites}, the global model's {metric} is {metric.text(score)}."
        )
    return f"On the domain that no client trained on, post {metric} is {metric.text(score)}."


def _best(run: Run) -> str:
    best, summary = run.summary["best"], run.summary
    if best is None:
        return ""
    metric, stage = views.metric_of(run), str(run.settings.get("stage", "post"))
    score = best["scores"].get("test", {}).get(stage, {}).get(metric)
    sentences = [
        f"Round {best['round']} scored best on the validation split. Its {stage} {metric} on the "
        f"test split is {metric.text(score)}."
    ]
    if summary["status"] == "finished" and summary["rounds"] != run.settings.get("rounds"):
        sentences.append(f"Early stopping ended the run after round {summary['rounds']}.")
    sentences.append(f"The saved models are those of round {summary['model_round']}.")
    return " ".join(sentences)


def _protection(run: Run) -> str:
    sentences = []
    if run.settings.get("secure-aggregation") and run.summary["bytes_up"]:
        sentences.append(
            "With secure aggregation, the server saw only the sum of each round's updates."
        )
    if run.settings.get("secure-aggregation") and views.is_deployed(run):
        sentences.append("No site has sent a loss or layer statistics of its own.")
    if privacy := run.summary.get("privacy"):
        protected = privacy.get("unit", privacy["level"])
        sentences.append(
            f"Under differential privacy for each {protected}, the run has spent "
            f"ε = {privacy['epsilon']:.3g} at δ = {privacy['delta']:g}."
        )
    return " ".join(sentences)


def _cost(run: Run) -> str:
    summary = run.summary
    effort = f"{summary['seconds']:.0f} s"
    if summary["flops"]:
        effort += f" and {quantity(summary['flops'], 'FLOP')}"
    return (
        f"{counted(summary['rounds'], 'round')} took {effort}. The clients uploaded "
        f"{quantity(summary['bytes_up'], 'B')} and downloaded "
        f"{quantity(summary['bytes_down'], 'B')}."
    )


def _left_out(run: Run) -> str:
    if not (times := int((~run.clients.status.isin(["ok", LATE])).sum())):
        return ""
    often = counted(times, "time")
    return f"A client was left out of a round {often}. The reasons are in clients.csv."
