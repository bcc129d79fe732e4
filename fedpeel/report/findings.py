"""What aggregation did in a run, in a few sentences."""

from collections.abc import Iterable

from fedpeel.report import advice, headline, views
from fedpeel.runs.reader import Run
from fedpeel.text import counted, quantity

_CLASSES = {
    "class": "",
    "numbers": " A sample's class is its quintile of the first target.",
    "labels": " A sample's class is its rarest label.",
    "mask": " The samples are pixels, each with its class.",
}


def of(run: Run) -> list[str]:
    sentences = headline.sentences(run)
    if not views.has_one_client(run):
        sentences += [_hardest_hit(run), _depth(run), *advice.sentences(run), _elsewhere(run)]
    sentences += [_unseen(run), _best(run), _probed(run), _protection(run), _cost(run)]
    sentences.append(baseline_advice([run]))
    return [sentence for sentence in sentences if sentence]


def baseline_advice(runs: Iterable[Run]) -> str:
    for run in runs:
        if run.summary["bytes_up"] == run.summary["bytes_down"] == 0 or views.has_one_client(run):
            return ""
    return "Clients that train alone often do as well: set strategy=local beside this."


def _elsewhere(run: Run) -> str:
    metric, sentences = views.metric_of(run), []
    for split, place in (("train", "its own training samples"), ("other-domains", "others' data")):
        pre, post = (run.score(metric, stage, split) for stage in ("pre", "post"))
        if pre != post:
            change = f"{metric.text(pre)} to {metric.text(post)}"
            sentences.append(f"On {place} a client went from {change}.")
    return " ".join(sentences)


def _probed(run: Run) -> str:
    if "probe-samples" not in run.settings.get("task", {}) or not run.summary["scores"]:
        return ""
    return (
        "Training used no labels. The scores are those of a linear probe that each client fits on "
        "its own classes, and `fedpeel probe` scores the global model on all of them."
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
    if views.no_layer_moved(run):
        return "It changed no layer of any client's model: every distance is exactly 0."
    change = views.last_round(views.before_and_after(run, "within_variance")).change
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
    return f"On the domain that nobody trained on, post {metric} is {metric.text(score)}."


def _best(run: Run) -> str:
    best, summary = run.summary["best"], run.summary
    if best is None:
        return ""
    metric, stage = views.metric_of(run), str(run.settings.get("stage", "post"))
    score = best["scores"].get("test", {}).get(stage, {}).get(metric)
    early: bool = summary["status"] == "finished" and summary["rounds"] != run.settings.get(
        "rounds"
    )
    return (
        f"Validation chose round {best['round']}, whose {stage} {metric} on the test split is "
        f"{metric.text(score)}."
        + f" It stopped the run after round {summary['rounds']}." * early
        + f" The saved models are those of round {summary['model_round']}."
    )


def _protection(run: Run) -> str:
    sentences = []
    if run.settings.get("secure-aggregation") and run.summary["bytes_up"]:
        sentences.append("The server saw only the sum of each round's updates.")
    if privacy := run.summary.get("privacy"):
        sentences.append(
            f"The run has spent ε = {privacy['epsilon']:.3g} at δ = {privacy['delta']:g} for each "
            f"{privacy['level']}."
        )
    return " ".join(sentences)


def _cost(run: Run) -> str:
    summary = run.summary
    left_out = int((run.clients.status != "ok").sum())
    return (
        f"{counted(summary['rounds'], 'round')} took {summary['seconds']:.0f} s and "
        f"{quantity(summary['flops'], 'FLOP')}, and sent {quantity(summary['bytes_up'], 'B')} up "
        f"and {quantity(summary['bytes_down'], 'B')} down."
        + f" A client was left out {counted(left_out, 'time')}: see clients.csv."
        * bool(left_out)
    )
