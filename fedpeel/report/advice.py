"""From the causes of a run's loss to words, and to the command to try next."""

import shlex

import pandas as pd

from fedpeel.analysis.decomposition import FEATURES, HEAD, PRIOR, STATISTICS
from fedpeel.report import views
from fedpeel.runs.reader import Run
from fedpeel.text import listed, points

NAMES = {
    PRIOR: "the class prior",
    STATISTICS: "BatchNorm's statistics",
    FEATURES: "the features",
    HEAD: "the head",
}
REMEDIES = {PRIOR: "prior", STATISTICS: "recalibrate", FEATURES: "average", HEAD: "fine-tune"}
_MEANINGS = {
    PRIOR: "the sites have the classes in different shares, and the aggregate has nobody's",
    STATISTICS: "those of the aggregate do not fit a site's own inputs",
    FEATURES: "the layers before the head have ceased to suit a site's own data",
    HEAD: "the features still serve, but the last layer reads them wrongly",
}


def sentences(run: Run) -> list[str]:
    if not (found := causes(run)):
        return [_restoration(run)]
    parts, cause = views.estimates(run, "lost-part"), found[0]
    ranked = parts.drop("everything").sort_values("value", ascending=False)
    ranked = ranked[(ranked.index != STATISTICS) | (ranked.high > ranked.low)]
    each = [f"{NAMES[str(name)]} {_interval(part)}" for name, part in ranked.iterrows()]
    split = (
        f"The {points(parts.value['everything'])} {_unit(run)} lost on the studied samples split, "
        f"with 95% intervals, into {', '.join(each[:-1])} and {each[-1]}."
        + " A part below 0 is one in which the aggregate is better."
        * bool(ranked.high.min() < 0)
    )
    named = f"The largest cause is {NAMES[cause]}: {_MEANINGS[cause]}."
    if block := block_behind_statistics(run):
        gain = _interval(views.estimates(run, "gain-block").loc[block])
        named += (
            f" That comes from {block}: put back by itself it recovers {gain}, which is more than "
            "the pre models' statistics do."
        )
    return [split, named + _blocks(run) * (cause == FEATURES), _next(run)]


def causes(run: Run) -> list[str]:
    """The parts that are beyond noise, of a loss that is too. The largest comes first."""
    parts = views.estimates(run, "lost-part")
    clear = parts[parts.low > 0].sort_values("value", ascending=False).index
    return list(clear.drop("everything")) if "everything" in clear else []


def block_behind_statistics(run: Run) -> str | None:
    """Spoilt weights leave the statistics after them unfit, and new ones hide much of the harm."""
    match causes(run)[:1] == [STATISTICS] and views.causes(run):
        case [("block", name)]:
            return str(name)
    return None


def remedy_for(run: Run) -> str | None:
    """That of the largest cause, if it was seen to help beyond noise."""
    remedy = next(map(REMEDIES.get, causes(run)), None)
    return remedy if views.estimates(run, "gain-remedy").low.get(remedy, 0) > 0 else None


def _blocks(run: Run) -> str:
    blocks = views.estimates(run, "lost-block").sort_values("value", ascending=False)
    each = [f"{name} {_interval(part)}" for name, part in blocks[blocks.low > 0].iterrows()]
    return f" By block, it lies in {listed(each, 3)}." if each else " No one block stands out."


def _restoration(run: Run) -> str:
    """All that can be said without a cause, or of a run from before the loss was split."""
    loss = views.estimates(run, "gain-part")
    if loss.empty or loss.low["everything"] <= 0:
        return ""
    lost = f"the {points(loss.value['everything'])} {_unit(run)} lost on the studied samples"
    each = [
        f"{name} {_interval(views.estimates(run, f'gain-{kind}').loc[name])}"
        for kind, name in views.causes(run)
    ]
    if not each:
        return f"No one cause of {lost} is beyond noise."
    return f"Of {lost}, these recover most when put back, with 95% intervals: {listed(each, 4)}."


def _next(run: Run) -> str:
    """A run has only one adaptation, so one that has its own already is pointed to `auto`."""
    adaptation = run.settings.get("strategy", {}).get("adapt", {}).get("name")
    if adaptation is None:
        return ""
    gains = views.estimates(run, "gain-remedy")
    change, expected = "strategy=auto", "`auto` lets each site choose among the remedies."
    if adaptation == "none" and (remedy := remedy_for(run)):
        change = f"strategy.adapt={remedy}"
        expected = f"Its remedy should recover about {_interval(gains.loc[remedy])} points."
    elif views.target_of(run) != "class":  # `auto` needs classes
        return ""
    if views.is_deployed(run):
        return f"{expected} To try next: submit the same experiment with {change}."
    words = [str(run.path / "experiment.toml"), change, f"out={run.path}-next"]
    return f"{expected} To try next: fedpeel run {shlex.join(words)}"


def _unit(run: Run) -> str:
    return "points" if views.target_of(run) == "class" else f"points of {views.studied_metric(run)}"


def _interval(estimate: "pd.Series[float] | pd.DataFrame") -> str:
    return "{} ({} to {})".format(*map(points, estimate.to_numpy()))
