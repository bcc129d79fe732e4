from collections.abc import Iterable

import torch
from pydantic import NonNegativeInt

from fedpeel.strategies.rules.cosines import Baseline
from fedpeel.strategies.rules.mean import Mean, RunningMean, Weighting
from fedpeel.strategies.server import Server, Update
from fedpeel.trees import Tensors, Tree, numbers

_COLLAPSED = 0.25  # a matrix has collapsed below this share of its norm after the warm-up


class LayerDivergence(Mean):
    """Scale each client's tensor by its cosine with the previous global tensor, and average.

    For each tensor, g ← Σ_k a_k · δ_k · w_k, where δ_k = cos(w_k, g).

    As in the authors' code, the sum is not renormalised, a negative δ stays negative, BatchNorm's
    statistics are treated like any other tensor, and counters are averaged without δ. Two choices
    are ours: δ is 1 for a tensor of zero norm, and a running variance keeps its value if the new
    one would not be positive.
    """

    weighting: Weighting = "uniform"
    """The clients' weights a_k: equal, by training samples, or by softmax(−loss)."""
    warm_up: NonNegativeInt = 3
    """The number of first rounds that use FedAvg's mean instead."""
    renormalize: bool = False
    """Clamp δ at 0 and divide by Σ a_k δ_k, so that weights cannot shrink. Not in the paper."""

    def agreement(self, current: Baseline, weights: Tensors) -> dict[str, float]:
        """Return δ for each floating-point tensor."""
        return current.cosines(weights)

    def in_round(self, round: int) -> Mean:
        return Mean() if round <= self.warm_up else self

    def terms(self, current: Tensors, weights: Tensors) -> Tree:
        floating = {name: current[name] for name in weights if weights[name].is_floating_point()}
        delta = self._deltas(Baseline(floating), weights)
        scaled = weights | {name: delta[name] * weights[name] for name in delta}
        if self.renormalize:
            return {"weights": scaled, "rule": _as_tensors(delta)}
        return {"weights": scaled}

    def combine(self, server: Server, current: Tensors, updates: Iterable[Update]) -> Tensors:
        if server.round <= self.warm_up:
            return Mean().combine(server, current, updates)
        floating = Baseline({name: t for name, t in current.items() if t.is_floating_point()})
        scaled, scales = RunningMean(), RunningMean()
        for update in updates:
            weights, log_weight = update.payload["weights"], self.log_weight(update)
            delta = {} if update.summed else self._deltas(floating, weights)
            if self.renormalize:
                scales.add(
                    update.payload["rule"] if update.summed else _as_tensors(delta), log_weight
                )
            scaled.add(weights, log_weight, delta)
        new = scaled.mean
        for name, scale in scales.mean.items():
            new[name] = new[name] / scale if scale > 0 else current[name]
        for name in new.keys() & floating.keys():
            if name.endswith("running_var"):
                new[name] = torch.where(new[name] > 0, new[name], current[name])
        self._watch_for_collapse(server, floating, new)
        return new

    def _deltas(self, current: Baseline, weights: Tensors) -> dict[str, float]:
        delta = self.agreement(current, weights)
        return {name: max(0.0, delta[name]) for name in delta} if self.renormalize else delta

    def _watch_for_collapse(self, server: Server, old: Tensors, new: Tensors) -> None:
        """Warn once about each weight matrix that has shrunk to a fraction of its first norm."""
        first = {name: tensor.norm() for name, tensor in old.items() if tensor.ndim > 1}
        norms = server.state.setdefault("rule", first)
        names = sorted(norms)
        collapsed = numbers([new[name].norm() < _COLLAPSED * norms[name] for name in names])
        for name, has_collapsed in zip(names, collapsed, strict=True):
            if has_collapsed:
                server.warn(
                    f"{name} has shrunk to {new[name].norm() / norms.pop(name):.0%} of its norm. "
                    "Try strategy.rule.renormalize=true, or a lower lr."
                )


class ModelDivergence(LayerDivergence):
    """L-DAWA's rule with one δ for each client: the cosine over all its floating-point tensors."""

    def agreement(self, current: Baseline, weights: Tensors) -> dict[str, float]:
        return dict.fromkeys(current, current.joint_cosine(weights))


def _as_tensors(values: dict[str, float]) -> Tensors:
    return {name: torch.tensor(value) for name, value in values.items()}
