"""Differential privacy at a site: each release is charged to its ledger before it leaves."""

import math
import secrets
from dataclasses import dataclass, replace

import numpy as np
import torch

from fedpeel import accounting
from fedpeel.accounting import Mechanism, epsilon_of, least_noise
from fedpeel.cipher import derived
from fedpeel.data import UNLABELLED, Dataset, DataSettings, Share
from fedpeel.data.settings import DEALING_KEYS
from fedpeel.deployment.identity import fingerprint
from fedpeel.deployment.site.ledger import Ledger, Record
from fedpeel.deployment.site.policy import Budget
from fedpeel.errors import RefusedError
from fedpeel.experiment import Experiment
from fedpeel.training.noise import GaussianNoise, PrivacySettings

_ROUNDING = 1 + 1e-6
_LEAST_EPSILON = 0.05


def require_terms(
    budget: Budget, dp: PrivacySettings, run: DataSettings, own: DataSettings
) -> None:
    """Refuse a run without noise, or a site whose own settings leave a gap in its guarantee."""
    if not dp.protects("sample"):
        raise RefusedError(
            "The site's policy demands differential privacy for each sample. Set dp.epsilon.",
            code="site.noise-required",
        )
    require_own_settings(budget, own)
    if run.group and not own.group:
        raise RefusedError(
            "The site's budget is for each row. Leave out data.group.", code="site.forbidden"
        )


def require_own_settings(budget: Budget, own: DataSettings) -> None:
    """Refuse a site that would leave its names or its patients for the server to choose."""
    gaps = {
        "its own data.schema": not own.study,
        'its own data.group, or else dp.unit = "sample" in its policy': (
            budget.unit == "patient" and not own.group
        ),
    }
    for needed in filter(gaps.get, gaps):
        raise RefusedError(f"A site with a privacy budget needs {needed}.", code="site.not-set-up")


def require_declared(dataset: Dataset, own: DataSettings) -> None:
    """Refuse data whose classes or columns would be chosen by what its samples hold."""
    assert own.study is not None
    label, kind = own.study.label, dataset.target_reader
    lacks_classes = not (label.classes or kind.continuous or len(label.column) > 1)
    if lacks_classes or (dataset.unfitted.columns and not own.study.columns):
        raise RefusedError(
            "A site with a privacy budget needs a schema that names its classes and its columns.",
            code="site.not-set-up",
        )


def splits_of(dataset: Dataset, experiment: Experiment) -> str:
    """Return a hash of all that decides a site's splits, but of none of their rows."""
    dealing = experiment.data.model_dump(include={*DEALING_KEYS, "leaks"})
    return fingerprint([dataset.digest, dealing, experiment.partition_seed])


def left(budget: Budget, ledger: Ledger, delta: float) -> float:
    """Return the largest ε that a new run with this δ can have, or 0."""
    history = ledger.charges()
    if epsilon_of(history, budget.delta) > 0.999 * budget.epsilon:
        return 0.0
    noise = least_noise(history, 1.0, 1, budget.epsilon, budget.delta)
    return epsilon_of((Mechanism(noise, 1.0, 1),), delta)


@dataclass(frozen=True)
class Account:
    """One private run's access to the ledger. `run` is empty while a new run registers."""

    ledger: Ledger
    budget: Budget | None
    experiment: Experiment
    run: str

    def charge(self, mechanism: Mechanism | None, key: str = "") -> None:
        """Record a release, or refuse it if it would overspend. A `key` is charged only once."""
        if key and self.ledger.get(key) is not None:
            return
        if not (mechanism and min(mechanism) > 0 and mechanism.rate <= 1):
            raise RefusedError("It is told to train without noise.", code="privacy.no-noise-given")
        limits = {"the run's": (self._of_the_run(), self._epsilon, self.experiment.dp.delta)}
        if self.budget:
            limits["the site's"] = self.ledger.charges(), self.budget.epsilon, self.budget.delta
        for whose, (history, epsilon, delta) in limits.items():
            if not epsilon_of((*history, mechanism), delta) <= epsilon * _ROUNDING:
                raise RefusedError(
                    f"With that little noise it would exceed {whose} privacy budget of "
                    f"ε = {epsilon:g}.",
                    code="privacy.budget-spent",
                )
        self.ledger.add(Record(key=key or secrets.token_hex(8), run=self.run, charge=mechanism))

    def noisy_counts(self, dataset: Dataset, share: Share) -> dict[str, dict[int, int]]:
        """Return the number of patients in each split, with noise and under no class."""
        if self.budget and not self.run:
            self._require_room(self.budget)
        counted, sizes = np.zeros(0, np.int64), {}
        for split, rows in share.items():  # each patient counts in one split only
            patients = np.setdiff1d(dataset.groups[rows], counted)
            counted = np.union1d(counted, patients)
            if len(rows):
                sizes[split] = len(patients)
        question = splits_of(dataset, self.experiment)
        mechanism = accounting.counts_mechanism(self._epsilon)
        # They come before the run has a name, so `_of_the_run` adds them to every run.
        noisy = replace(self, run="")._released([*sizes.values()], mechanism, question)
        found = dict(zip(sizes, noisy, strict=True))
        return {at: {UNLABELLED: max(1, found[at])} if at in found else {} for at in share}

    def noisy_answers(self, right: torch.Tensor, groups: np.ndarray, model: str) -> list[int]:
        """Return the numbers of right and of wrong answers with noise. A patient counts once."""
        patients = np.unique(groups, return_inverse=True)[1]
        shares = np.bincount(patients, right.numpy()) / np.bincount(patients)
        counts = [float(shares.sum()), float((1 - shares).sum())]
        return self._released(counts, accounting.score_mechanism(self._epsilon), (self.run, model))

    @property
    def _epsilon(self) -> float:
        assert self.experiment.dp.epsilon is not None
        return self.experiment.dp.epsilon

    def _of_the_run(self) -> tuple[Mechanism, ...]:
        if not self.run:
            return ()
        return accounting.counts_mechanism(self._epsilon), *self.ledger.charges(self.run)

    def _require_room(self, budget: Budget) -> None:
        room = left(budget, self.ledger, self.experiment.dp.delta)
        if self._epsilon > 1.001 * room:
            cure = f"Set dp.epsilon={math.floor(room * 98) / 100:g} or less."
            raise RefusedError(
                f"The site's privacy budget has no room for ε = {self._epsilon:g}. "
                + (cure if room > 1.1 * _LEAST_EPSILON else "It is spent."),
                code="privacy.budget-spent",
            )

    def _released(self, counts: list[float], mechanism: Mechanism, question: object) -> list[int]:
        """Return the counts with noise. The same question gets the same noise, at no new cost."""
        key = f"release {fingerprint([question, mechanism, self.ledger.secret.hex()])}"
        self.charge(mechanism, key)
        noise = torch.zeros(len(counts), dtype=torch.float64)
        stream = GaussianNoise(derived(self.ledger.secret, key), noise.device, len(counts))
        stream.fill(noise, mechanism.noise)
        return [max(0, round(sum(pair))) for pair in zip(counts, noise.tolist(), strict=True)]
