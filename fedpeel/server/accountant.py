"""The noise that a budget of differential privacy allows, and what has been spent of it."""

from collections import Counter
from collections.abc import Iterable, Sequence

from fedpeel.accounting import (
    Mechanism,
    counts_mechanism,
    epsilon_at,
    epsilon_of,
    least_noise,
    score_mechanism,
)
from fedpeel.errors import InputError
from fedpeel.runs.folder import RunFolder
from fedpeel.runs.manifest import Manifest
from fedpeel.runs.spending import Spending
from fedpeel.runs.store import as_bad_input
from fedpeel.server import private_runs, scheduler
from fedpeel.server.plan import Plan
from fedpeel.text import listed
from fedpeel.training.client import Profile

_SPENT = 0.999  # of the budget. What is left then would need noise that only ruins the model.


class Accountant:
    """Plans the rounds that are left, so that each client's last one ends at the budget."""

    def __init__(self, plan: Plan, folder: RunFolder, manifest: Manifest | None) -> None:
        self._experiment = experiment = plan.experiment
        self._folder, dp, done = folder, experiment.dp, manifest.last.round if manifest else 0
        with as_bad_input():
            self._spending = folder.spending(required=done > 0) or _unspent(plan)
        assert dp.epsilon is not None
        self._beside: tuple[Mechanism, ...] = ()
        """What a site releases beside its updates: its sizes, and its last score."""
        if plan.population.agreement and dp.level == "sample":
            self._beside = counts_mechanism(dp.epsilon), score_mechanism(dp.epsilon)
        for client in plan.clients:
            for mechanism in self._beside:
                if mechanism not in self._history(client.name):
                    self._spending.add(client.name, mechanism)
        self.groups = {
            client.name: client.groups or client.samples("train")
            for client in plan.clients
            if self._spending.unit or plan.population.agreement
        }
        """The number of each client's patients, if those are sampled. A site always does that."""
        clients = [who for who in plan.profiles if plan.trains(who.name)]
        rounds = self._rounds_left(clients, done)
        self.spent = [at.name for at in rounds if self._spent(at.name) > _SPENT * dp.epsilon]
        """The clients that have no budget for their further rounds, and so sit them out."""
        rounds = Counter({who: rounds[who] for who in rounds if who.name not in self.spent})
        is_extended = manifest is not None and experiment.rounds > manifest.settings["rounds"]
        if self.spent and not rounds and (is_extended or not done):
            cure = f"To finish with the models of round {done}, resume without `rounds`."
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
        return f"ε = {dp.epsilon:g}, δ = {dp.delta:g} for each {self._spending.protected}{noise}"

    def notes(self) -> list[str]:
        history = self._spending.charges
        rises = [
            planned.noise / history[name][-1][0]
            for name, planned in self._planned.items()
            if history.get(name) and history[name][-1] not in self._beside
        ]
        notes = []
        if max(rises, default=1) >= 1.01:
            notes.append(
                f"From now on the noise is up to {max(rises):.3g} times what it was, so that the "
                "rounds which are left, or run again, stay within the budget."
            )
        if self._spending.earlier:
            notes.append("The stated ε includes that of the run whose models this one starts from.")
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
        spending = self._spending
        if spending.earlier:
            spending.epsilon = epsilon_at(spending.curve(), spending.delta)
        else:
            spending.epsilon = max([spending.epsilon, *map(self._spent, spending.charges)])
        self._folder.write_spending(spending)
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
            rate = min(1.0, experiment.batch_size / (self.groups.get(who.name) or who.samples))
            steps = experiment.local_steps or round(experiment.epochs / rate)
        history = self._history(who.name)
        noise = least_noise(history, rate, steps * rounds, spending.budget, spending.delta)
        return Mechanism(noise, rate, steps)


def _unspent(plan: Plan) -> Spending:
    """Return the account of a run that has not begun."""
    dp = plan.experiment.dp
    protected = private_runs.protected(plan.experiment, plan.population)
    return Spending(
        budget=dp.epsilon,
        delta=dp.delta,
        level=dp.level,
        unit=None if protected == dp.level else protected,
        earlier=private_runs.inherited(plan.experiment, plan.population),
    )
