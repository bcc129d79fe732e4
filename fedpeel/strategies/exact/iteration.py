"""Newton's method on the sums of a likelihood, one step for each set of sums."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedpeel.strategies.exact.design import Design
from fedpeel.strategies.exact.likelihoods import Likelihood
from fedpeel.trees import Tensors

MOST_VALUES = 2048**2
"""The most values that a Hessian may have."""
NEGLIGIBLE = 1e-9
"""The share of the largest curvature below which a direction has none."""
_ON_INTERCEPTS = 1e-8  # keeps the intercept of a class without samples finite
_TOLERANCE = 1e-10  # of the mean squared change of the predictors
_PENALTIES = torch.logspace(-1, 4, 21, dtype=torch.float64).tolist()
_STEPS_TO_CHOOSE, _MOST_STEPS_ALONE = 4, 30


@dataclass(frozen=True)
class Iteration:
    """A fit in progress. All that it remembers is in `state`, so a server can save it."""

    likelihood: Likelihood
    state: Tensors

    def begin(self, penalty: float | None) -> None:
        """Start at zero. Without a `penalty`, the first steps choose one."""
        self.state["coefficients"] = torch.zeros(self.likelihood.shape, dtype=torch.float64)
        self.state["penalty"] = torch.tensor(penalty or 0.0, dtype=torch.float64)
        self.state["steps-to-choose"] = torch.tensor(_STEPS_TO_CHOOSE if penalty is None else 0)

    @property
    def coefficients(self) -> Tensor:
        return self.state["coefficients"]

    @property
    def penalty(self) -> float:
        return float(self.state["penalty"])

    @property
    def has_converged(self) -> bool:
        """Whether the last step was so small that one more reaches the limit of float64."""
        change = float(self.state.get("change", 1))
        return change < _TOLERANCE and not self.state["steps-to-choose"]

    def step(self, sums: Tensors) -> bool:
        """Move on, given the sums at `coefficients`. Return whether those were accepted.

        A step that has raised the loss is halved instead.
        """
        state = self.state
        if self._has_overshot(sums):
            state["coefficients"] = (self.coefficients + state["origin"]) / 2
            return False
        state |= {"origin": self.coefficients, **sums}
        state.setdefault("first-hessian", sums["hessian"])
        if state["steps-to-choose"]:
            state["steps-to-choose"] = state["steps-to-choose"] - 1
            best = max(_PENALTIES, key=self._log_evidence)
            state["penalty"] = torch.tensor(best, dtype=torch.float64)
        step = self._step_at(self.penalty)
        state["coefficients"] = self.coefficients + step
        state["change"] = _form(state["first-hessian"], step).sum() / sums["samples"]
        return True

    def inverse_hessian(self) -> Tensor:
        """Return the inverse of the penalised Hessian, for each block."""
        return inverse(self.state["hessian"], ridge(self.likelihood, self.penalty))

    def flat_directions(self) -> Tensor:
        """Return the directions that change no prediction, as columns, for each block."""
        scales, values, vectors = _spectrum(self.state["first-hessian"])
        return scales[..., None] * vectors * (values <= NEGLIGIBLE)[:, None]

    def separating_direction(self) -> Tensor | None:
        """Return a direction whose curvature has vanished on the way, as under separation."""
        scales, values, vectors = _spectrum(self.state["first-hessian"])
        lengths = torch.where(values > NEGLIGIBLE, values.rsqrt(), 0)
        whitening = scales[..., None] * vectors * lengths[:, None]
        flat = (values <= NEGLIGIBLE).double().diag_embed()
        left, directions = torch.linalg.eigh(
            whitening.mT @ self.state["hessian"] @ whitening + flat
        )
        block = int(left[:, 0].argmin())
        if left[block, 0] > 100 * NEGLIGIBLE:
            return None
        found: Tensor = whitening[block] @ directions[block, :, 0] / scales[block]
        return found

    def _has_overshot(self, sums: Tensors) -> bool:
        state = self.state
        if "origin" not in state or sums["samples"] != state["samples"]:
            return False
        before = self._penalised(state["loss"], state["origin"], self.penalty)
        return bool(self._penalised(sums["loss"], self.coefficients, self.penalty) > before + 1e-6)

    def _penalised(self, loss: Tensor, coefficients: Tensor, penalty: float) -> Tensor:
        return loss.sum() + (ridge(self.likelihood, penalty) * coefficients.square()).sum() / 2

    def _step_at(self, penalty: float) -> Tensor:
        penalties = ridge(self.likelihood, penalty)
        gradient = self.state["gradient"] + penalties * self.state["origin"]
        return -solved(self.state["hessian"], penalties, gradient)

    def _gain(self, step: Tensor) -> Tensor:
        return (self.state["gradient"] * step).sum(1) + _form(self.state["hessian"], step) / 2

    def _log_evidence(self, penalty: float) -> float:
        """Return the log marginal likelihood in Laplace's approximation, but for a constant."""
        step, penalties = self._step_at(penalty), ridge(self.likelihood, penalty)
        loss = self._penalised(self._gain(step), self.state["origin"] + step, penalty)
        volume = (self.state["hessian"] + penalties.diag()).logdet() - penalties.log().sum()
        return float(-loss - volume.sum() / 2)


def fitted_alone(likelihood: Likelihood, design: Design, penalty: float) -> Tensor:
    """Return the coefficients that one client's samples give by themselves."""
    iteration = Iteration(likelihood, {})
    iteration.begin(penalty)
    for _ in range(_MOST_STEPS_ALONE):
        iteration.step(likelihood.sums(iteration.coefficients, design))
        if iteration.has_converged:
            break
    return iteration.coefficients


def ridge(likelihood: Likelihood, penalty: float) -> Tensor:
    """Return the penalty on each of a block's values."""
    penalties = torch.full((likelihood.shape[1],), _ON_INTERCEPTS if penalty else 0.0).double()
    return penalties.masked_fill(likelihood.slopes, penalty)


def solved(hessian: Tensor, penalties: Tensor, vector: Tensor) -> Tensor:
    """Return the penalised Hessian's inverse times the vector, for each block."""
    if penalties.any():
        solution: Tensor = torch.linalg.solve(hessian + penalties.diag(), vector)
        return solution
    return (inverse(hessian, penalties) @ vector[..., None])[..., 0]


def inverse(hessian: Tensor, penalties: Tensor) -> Tensor:
    """Return the penalised Hessian's inverse. Without a penalty it ignores collinear directions."""
    if penalties.any():
        whole: Tensor = torch.linalg.inv(hessian + penalties.diag())
        return whole
    scales, values, vectors = _spectrum(hessian)
    scaled = scales[..., None] * vectors
    return scaled * torch.where(values > NEGLIGIBLE, 1 / values, 0)[:, None] @ scaled.mT


def _spectrum(hessian: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the scales that give the Hessian a unit diagonal, and its eigensystem after that."""
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    scales = torch.where(diagonal > NEGLIGIBLE, diagonal.rsqrt(), 1)
    values, vectors = torch.linalg.eigh(hessian * scales[:, None] * scales[..., None])
    return scales, values, vectors


def _form(hessian: Tensor, vector: Tensor) -> Tensor:
    return (vector[:, None] @ hessian @ vector[..., None]).flatten()
