"""The noise that a budget of differential privacy allows, and what has been spent of it."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache

from fedpeel.errors import InputError
from fedpeel.runs.folder import RunFolder
from fedpeel.runs.spending import Spending
from fedpeel.runs.store import as_bad_input
from fedpeel.server import scheduler
from fedpeel.server.plan import Plan
from fedpeel.text import listed
from fedpeel.training.client import Profile
from fedpeel.training.noise import Mechanism

_HIGHER_ORDERS = (*range(3, 13), 14, 17, 20, 24, 28, 32, 40, 48, 64, 96, 128, 192, 256, 384, 512)
_LOWER_ORDERS = (1.75, 1.5, 1.25, 1.1)
_SPENT = 0.999  # of the budget. What is left then would need noise that only ruins the model.


class Accountant:
    """Plans the rounds after `done`, so that each client's last one ends at the budget."""

    def __init__(self, plan: Plan, folder: RunFolder, done: int) -> None:
        self._experiment = experiment = plan.experiment
        self._folder, dp = folder, experiment.dp
        assert dp.epsilon is not None
        with as_bad_input():
            earlier = folder.spending(required=done > 0)
        self._spending = earlier or Spending(budget=dp.epsilon, delta=dp.delta, level=dp.level)
        clients = [who for who in plan.profiles if plan.takes_part(who.name)]
        rounds = self._rounds_left(clients, done)
        self.spent = [at.name for at in rounds if self._spent(at.name) > _SPENT * dp.epsilon]
        """The clients that have no budget for their further rounds, and so sit them out."""
        rounds = Counter({who: rounds[who] for who in rounds if who.name not in self.spent})
        if self.spent and not rounds:
            cure = f"To finish with the models of round {done}, resume with rounds={done}."
            raise InputError(
                f"The privacy budget of {listed(self.spent, 3)} is spent: "
                f"dp.epsilon={dp.epsilon:g}. A round that was cut short counts too. "
                f"{cure if done else 'Start a new run.'}",
                code="privacy.budget-spent",
            )
        self._planned = {who.name: self._calibrated(who, count) for who, count in rounds.items()}
        if dp.level == "client" and self._planned:  # one noise covers the sum
            self._planned = dict.fromkeys(self._planned, max(self._planned.values()))

    def outline(self) -> str:
        dp, noises = self._experiment.dp, sorted(each.noise for each in self._planned.values())
        span = " to ".join(dict.fromkeys(f"{each:.3g}" for each in noises[:1] + noises[-1:]))
        noise = f", noise {span} × the clip of {dp.clip:g}" if noises else ""
        return f"ε = {dp.epsilon:g}, δ = {dp.delta:g} for each {dp.level}{noise}"

    def notes(self) -> list[str]:
        history = self._spending.charges
        rises = [
            planned.noise / history[name][-1][0]
            for name, planned in self._planned.items()
            if history.get(name)
        ]
        notes = []
        if max(rises, default=1) >= 1.01:
            notes.append(
                f"From now on the noise is up to {max(rises):.3g} times what it was, so that the "
                "rounds which are left, or run again, stay within the budget."
            )
        if self.spent:
            notes.append(f"The budget of {listed(self.spent, 3)} is spent, so they train no more.")
        return notes

    def charge(self, clients: Iterable[str]) -> dict[str, Mechanism]:
        """Charge the clients for one round, and return the noise and steps of each.

        The charge is on the disk before any client is asked, and no roll-back undoes it.
        """
        charged = {name: self._planned[name] for name in clients}
        for name, mechanism in charged.items():
            self._spending.add(name, mechanism)
        spent = (self._spent(name) for name in charged)
        self._spending.epsilon = max([self._spending.epsilon, *spent])
        self._folder.write_spending(self._spending)
        return charged

    def _spent(self, name: str) -> float:
        return epsilon_of(self._history(name), self._spending.delta)

    def _history(self, name: str) -> tuple[Mechanism, ...]:
        return tuple(map(Mechanism._make, self._spending.charges.get(name, ())))

    def _rounds_left(self, clients: Sequence[Profile], done: int) -> Counter[Profile]:
        """Return the number of rounds in which each client is still going to be sampled.

        Sampling is public, so it gives no privacy amplification. But it is known in advance, so a
        client is charged only for its own rounds.
        """
        experiment, left = self._experiment, range(done + 1, self._experiment.rounds + 1)
        if experiment.fraction == 1 or experiment.join:
            return +Counter(dict.fromkeys(clients, len(left)))
        return Counter(who for at in left for who in scheduler.sample(experiment, clients, at))

    def _calibrated(self, who: Profile, rounds: int) -> Mechanism:
        experiment, spending, rate, steps = self._experiment, self._spending, 1.0, 1
        if experiment.dp.level == "sample":
            rate = min(1.0, experiment.batch_size / who.samples)
            steps = experiment.local_steps or round(experiment.epochs / rate)
        history = self._history(who.name)
        noise = least_noise(history, rate, steps * rounds, spending.budget, spending.delta)
        return Mechanism(noise, rate, steps)


@lru_cache(4096)
def epsilon_of(history: tuple[Mechanism, ...], delta: float) -> float:
    """Return the ε of these steps, by Rényi differential privacy.

    Every order gives a valid bound, so the search stops at the first local minimum.
    """
    if not history:
        return 0.0
    best = _bound(history, 2, delta)
    for orders in (_HIGHER_ORDERS, _LOWER_ORDERS):
        first = best
        for order in orders:
            if (bound := _bound(history, order, delta)) >= best:
                break
            best = bound
        if best < first:
            break
    return max(0.0, best)


@lru_cache(4096)
def least_noise(
    history: tuple[Mechanism, ...], rate: float, steps: int, budget: float, delta: float
) -> float:
    """Return the smallest noise multiplier that keeps ε within `budget` after `steps` more."""
    from scipy.optimize import brentq

    def excess(log_noise: float) -> float:
        spent = epsilon_of((*history, Mechanism(math.exp(log_noise), rate, steps)), delta)
        return math.log(max(spent, 1e-9) / budget)

    low, high = 0.0, 0.0
    while excess(low) < 0:
        low, high = low - 1, low
    while excess(high) > 0:
        low, high = high, high + 1
        if high > 25:
            raise InputError(
                f"No noise keeps within dp.epsilon={budget:g}: raise it, or dp.delta.",
                code="privacy.budget-too-small",
            )
    return math.exp(brentq(excess, low, high, xtol=1e-6) + 2e-6)


def _bound(history: tuple[Mechanism, ...], order: float, delta: float) -> float:
    from opacus.accountants.analysis import rdp

    total = sum(steps * _divergence(noise, rate, order) for noise, rate, steps in history)
    # Opacus warns if the best order is the first or the last that it is given.
    orders, totals = [1.01, order, 1e9], [math.inf, total, math.inf]
    return float(rdp.get_privacy_spent(orders=orders, rdp=totals, delta=delta)[0])


@lru_cache(2**16)
def _divergence(noise: float, rate: float, order: float) -> float:
    from opacus.accountants.analysis import rdp

    return float(rdp.compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=[order])[0])
