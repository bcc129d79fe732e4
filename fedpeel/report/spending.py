"""What the private runs of a comparison have spent together."""

from collections.abc import Iterator, Sequence

from fedpeel import accounting
from fedpeel.report import views
from fedpeel.runs.folder import RunFolder
from fedpeel.runs.reader import Run
from fedpeel.runs.spending import Spending


def totals(runs: Sequence[Run]) -> Iterator[str]:
    """Yield a sentence for each data set that several runs have spent a budget on."""
    spent: dict[tuple[str, str], list[Spending]] = {}
    for run in runs:
        if spending := RunFolder(run.path).spending():
            spent.setdefault((views.name_of(run, "data"), spending.protected), []).append(spending)
    for (data, protected), own in spent.items():
        if len(own) < 2:
            continue
        curves = [accounting.worst_curve(each.charges.values()) for each in own]
        curves += map(list, {tuple(each.earlier) for each in own})
        delta = min(each.delta for each in own)
        epsilon = accounting.epsilon_at(accounting.composed(curves), delta)
        others = "" if len(own) == len(runs) else " That does not cover the other runs."
        yield (
            f"Together, the {len(own)} private runs on {data} have spent ε = {epsilon:.3g} at "
            f"δ = {delta:g} for each {protected}. A model that is chosen among them has that "
            f"guarantee, and not its own run's.{others}"
        )
