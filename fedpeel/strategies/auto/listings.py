"""The tables in which `auto` says what it tried, and what each site kept."""

from collections import Counter

from fedpeel.runs.attachments import Listing
from fedpeel.strategies.auto.progress import Progress, Trial

_LOSSES = {"class": "Brier score", "labels": "Brier score", "numbers": "squared error"}


def tried(progress: Progress, kind: str) -> Listing:
    kept = Counter(name for name, _ in progress.choices.values())
    rows = [
        [
            name,
            trial.outcome
            or ("`rounds` ended it" if trial.rounds else "not tried: `rounds` ran out"),
            str(trial.rounds or ""),
            ", ".join(f"{rate:.2g}" for rate in trial.rates),
            "" if trial.loss is None else f"{trial.loss:.4g}",
            _difference(trial),
            str(kept[name]) if kept and trial.rounds else "",
        ]
        for name, trial in progress.trials.items()
    ]
    caption = (
        f"The held-out loss is the {_LOSSES.get(kind, 'loss')} on training samples that the sites "
        "set aside, so no test sample made a choice. The change is from the models that they had "
        "kept until then, with its standard error. Below 0 is better."
    )
    header = ["trial", "outcome", "rounds", "lr", "held-out loss", "change", "kept by sites"]
    return Listing(
        title="What auto tried", caption=caption, header=header, rows=rows, text_columns=2
    )


def kept(progress: Progress) -> Listing:
    rows = [
        [site, name, "" if weight is None else f"{weight:.2f}"]
        for site, (name, weight) in sorted(progress.choices.items())
    ]
    caption = (
        "w is the weight of the other sites' samples in a site's exact fit: 1 is the pooled fit, "
        "and 0 the site's alone."
    )
    header = ["site", "model", "w"]
    return Listing(
        title="What each site kept", caption=caption, header=header, rows=rows, text_columns=2
    )


def _difference(trial: Trial) -> str:
    return f"{trial.verdict.mean:+.2g} ± {trial.verdict.error:.1g}" if trial.verdict else ""
