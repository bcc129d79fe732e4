"""From a run's attribution to the layers at fault, and the command to try next."""

import shlex

from fedpeel.report import views
from fedpeel.runs import AT_SITES
from fedpeel.runs.reader import Run

_EXPLAINS = 1 / 3
_NAMES = {
    "head": "the head",
    "norm": "the normalisation layers",
    "norm statistics": "BatchNorm's statistics",
}


def sentences(run: Run) -> list[str]:
    parts = views.restored(run, "part")
    if parts.empty or (gap := parts["everything"] - parts["nothing"]) <= 0:
        return []
    post, spanning = parts["nothing"], parts.drop(["nothing", "everything"])
    gains = {**(views.restored(run, "block") - post), **(spanning - post)}
    if not gains:
        return []
    best = max(gains, key=lambda name: gains[name])
    if gains.get("norm statistics", -1) >= 0.9 * gains[best] > 0:
        best = "norm statistics"  # its remedy is the mildest
    if gains[best] >= _EXPLAINS * gap:
        found = (
            f"The largest single cause is {_NAMES.get(best, f'the block {best}')}: putting that "
            f"back recovers {100 * gains[best]:.1f} of {100 * gap:.1f} points."
        )
    else:
        found, best = f"No single part recovers a third of the {100 * gap:.1f} points lost.", ""
    prefixes = views.restored(run, "prefix")
    enough = prefixes[prefixes - post >= 0.8 * gap]
    if len(enough) and enough.index[0] not in (prefixes.index[-1], best):
        found += f" The blocks up to {enough.index[0]} together recover four fifths."
    return [found, *_command(run, best)]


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
