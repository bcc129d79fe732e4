"""From a run's attribution to the layers at fault, and the command to try next."""

import shlex

from fedpeel.report import views
from fedpeel.runs import AT_SITES
from fedpeel.runs.reader import Run
from fedpeel.text import listed, points

_NAMES = {
    "head": "the head",
    "norm": "the normalisation layers",
    "norm statistics": "BatchNorm's statistics",
}


def sentences(run: Run) -> list[str]:
    gains = {kind: views.gains(run, kind) for kind in ("part", "block")}
    if gains["part"].empty or (loss := gains["part"].loc["everything"]).low <= 0:
        return []
    causes = views.causes(run)
    names = [
        _NAMES.get(name, f"the block {name}" if kind == "block" else name) for kind, name in causes
    ]
    recovered = [gains[kind].loc[name] for kind, name in causes]
    intervals = [f"{points(at.low)} to {points(at.high)}" for at in recovered]
    lost = f"the {points(loss.gain)} points lost on the studied samples"
    if not causes:
        found = f"No one cause stands apart: no part clearly recovers a third of {lost}."
    elif len(causes) == 1:
        found = (
            f"The largest single cause is {names[0]}: putting that back recovers "
            f"{points(recovered[0].gain)} of {lost} (95% interval: {intervals[0]})."
        )
    else:
        each = map("{} {} ({})".format, names, (points(at.gain) for at in recovered), intervals)
        found = (
            f"No one cause stands apart. Of {lost}, these recover most when put back, with 95% "
            f"intervals: {listed(each, 4)}."
        )
    return [found, *_command(run, causes[0][1] if len(causes) == 1 else "")]


def _command(run: Run, culprit: str) -> list[str]:
    """Only the remedies that docs/results.md has measured to help, for a model that is merged."""
    adaptation = run.settings.get("strategy", {}).get("adapt", {}).get("name")
    if adaptation is None:
        return []
    mild = culprit == "norm statistics" and adaptation == "none"
    change = "strategy.adapt=recalibrate" if mild else "strategy=peel"
    if run.settings.get("data", {}).get("name") == AT_SITES:
        return [f"To try next: submit the same experiment with {change}."]
    words = [str(run.path / "experiment.toml"), change, f"out={run.path}-next"]
    return [f"To try next: fedpeel run {shlex.join(words)}"]
