"""Whether joining paid: each site's score under a method, less its score when it trains alone."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from fedpeel.metrics import Metric
from fedpeel.report import views
from fedpeel.report.standings import Difference, Standing, seeds_of, student
from fedpeel.report.table import Table
from fedpeel.text import counted, listed, natural_order

_Z = statistics.NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Joining:
    """The methods of one condition, against `local`."""

    alone: Standing
    methods: Sequence[Standing]

    @classmethod
    def of(cls, rivals: Sequence[Standing]) -> "Joining | None":
        """The mark is the best of the methods under which the same sites send nothing."""
        methods = [each for each in rivals if each.cost().bytes_up + each.cost().bytes_down]
        sites = {site for each in methods for site in _scores(each)}
        alone = [each for each in rivals if each not in methods and sites & _scores(each).keys()]
        return cls(_best(alone), methods) if alone else None

    @cached_property
    def gains(self) -> dict[str, dict[str, Difference]]:
        """By method and site. An interval that cannot be had is NaN."""
        alone = _scores(self.alone)
        sizes = self.alone.runs[0].partition.query("split == 'test'").groupby("client").samples
        return {
            method.label: {
                site: _gain(own, alone[site], sizes.sum().get(site, 0), method.metric)
                for site, own in _scores(method).items()
                if site in alone
            }
            for method in self.methods
        }

    def finding(self) -> str:
        best = _best(self.methods)
        gains, where = (
            self.gains[best.label],
            f"With {best.condition}, under" * bool(best.condition),
        )
        opening = f"{where or 'Under'} {best.label}"
        if not (losers := _losers(gains)):
            clear = sum(gain.low > 0 for gain in gains.values())
            return (
                f"{opening} no site scored worse than alone, and {clear:,} of {len(gains):,} "
                "gain beyond noise."
            )
        each = (f"{site} {self._cell(gains[site])}" for site in losers)
        return (
            f"{opening}, {len(losers):,} of {counted(len(gains), 'site')} scored worse than "
            f"alone: {listed(each, 4)}."
        )

    def summary(self) -> Table:
        rows = []
        for method, gains in self.gains.items():
            clear = [site for site in _losers(gains) if gains[site].high < 0]
            others = [site for site in _losers(gains) if site not in clear]
            gained = sum(gain.mean > 1e-12 for gain in gains.values())
            mean = statistics.fmean([gain.mean for gain in gains.values()] or [0])
            names = (listed(sites) or "–" for sites in (clear, others))
            share = f"{gained:,} of {len(gains):,}"
            rows.append([method, *names, share, self.alone.metric.number(mean, "+")])
        header = ["method", "lost", "lost, perhaps by noise", "gained", "mean gain"]
        caption = f"Sites against training alone ({self.alone.label}). table.md has each gain."
        return Table(self._titled("Whether joining paid"), header, rows, caption, text_columns=3)

    def by_site(self) -> Table:
        alone = _scores(self.alone)
        rows = [
            [
                site,
                self.alone.metric.text(statistics.fmean(alone[site].values())),
                *(self._cell(own[site]) if site in own else "–" for own in self.gains.values()),
            ]
            for site in sorted(alone, key=natural_order)
        ]
        caption = (
            f"By how much each site's {self.alone.stage} {self.alone.metric} is better than that "
            f"of {self.alone.label}{', in points' * self.alone.metric.is_share}. The 95% interval "
            "is over the seeds, paired by seed. With one seed only an accuracy has one: over the "
            "test samples, unpaired, which errs on the wide side."
        )
        if self._is_dealt_anew():
            caption += (
                " Each seed dealt the samples anew, so a name is not one site throughout: set "
                "partition.seed."
            )
        header = ["site", "alone", *self.gains]
        return Table(self._titled("Each site's gain over training alone"), header, rows, caption)

    def _cell(self, gain: Difference) -> str:
        mean, low, high = (self.alone.metric.number(each, "+") for each in gain)
        return mean if math.isnan(gain.low) else f"{mean} ({low} to {high})"

    def _titled(self, title: str) -> str:
        return f"{title}, with {self.alone.condition}" if self.alone.condition else title

    def _is_dealt_anew(self) -> bool:
        """A site that is a domain stays that domain."""
        dealings = {seeds_of(run)[1] for run in self.alone.runs}
        return len(dealings) > 1 and bool((self.alone.runs[0].clients.domain == "").any())


def _best(standings: Sequence[Standing]) -> Standing:
    return max(standings, key=lambda each: each.merit(each.stage))


def _scores(standing: Standing) -> dict[str, dict[object, float]]:
    """By site and seed."""
    found: dict[str, dict[object, float]] = {}
    for run in standing.runs:
        latest = views.latest_by(run, "client", standing.metric).reindex(columns=[standing.stage])
        for site, score in latest[standing.stage].dropna().items():
            found.setdefault(str(site), {})[seeds_of(run)] = score
    return found


def _gain(
    joined: dict[object, float], alone: dict[object, float], samples: int, metric: Metric
) -> Difference:
    joined, alone = (alone, joined) if metric.lower_is_better else (joined, alone)
    if over_seeds := student(joined, alone):
        return over_seeds
    scores = [statistics.fmean(each.values()) for each in (joined, alone)]
    if metric != "accuracy":
        return Difference(scores[0] - scores[1], math.nan, math.nan)
    # Agresti and Caffo (2000): Wald's, with one more right and one more wrong answer for each.
    first, second = ((score * samples + 1) / (samples + 2) for score in scores)
    reach = _Z * math.sqrt((first * (1 - first) + second * (1 - second)) / (samples + 2))
    return Difference(scores[0] - scores[1], first - second - reach, first - second + reach)


def _losers(gains: dict[str, Difference]) -> list[str]:
    """The worst first."""
    return sorted((at for at in gains if gains[at].mean < -1e-12), key=lambda at: gains[at].mean)
