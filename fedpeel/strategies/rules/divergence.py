from collections.abc import Iterable

import torch
from pydantic import NonNegativeInt

from fedpeel.strategies.rules.cosines import Baseline
from fedpeel.strategies.rules.mean import Mean, RunningMean, Weighting
from fedpeel.strategies.server import Server, Update
from fedpeel.trees import Tensors, Tree, numbers

_COLLAPSED = 0.25  # of a matrix's norm when the rule first saw it


class LayerDivergence(Mean):
    """g ← Σ_k a_k · δ_k · w_k for each tensor, with δ_k = cos(w_k, g) against the previous g.

    As in the authors' code, the sum is not renormalised, a negative δ stays negative, BatchNorm's
    statistics are tensors like any other, and counters are averaged plainly. Ours: δ is 1 for a
    tensor of zero norm, and a running variance that would not be positive keeps its value.
    """

    weighting: Weighting = "uniform"
    """a_k: equal, by training samples, or by softmax(−loss)."""
    warm_up: NonNegativeInt = 3
    """The first rounds are FedAvg."""
    renormalize: bool = False
    """Not in the paper: clamp δ at 0 and divide by Σ a_k δ_k, so that weights cannot shrink."""

    def agreement(self, current: Baseline, weights: Tensors) -> dict[str, float]:
        """δ for each floating-point tensor."""
        return current.cosines(weights)

    def in_round(self, round: int) -> Mean:
        return Mean() if round <= self.warm_up else self

    def terms(self, current: Tensors, weights: Tensors) -> Tree:
        floating = {name: current[name] for name in weights if weights[name].is_floating_point()}
        delta = self._deltas(Baseline(floating), weights)
        scaled = weights | {name: delta[name] * weights[name] for name in delta}
        return {"weights": scaled} | ({"rule": _as_tensors(delta)} if self.renormalize else {})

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
    """The same with one δ a client: the cosine over all its floating-point tensors together."""

    def agreement(self, current: Baseline, weights: Tensors) -> dict[str, float]:
        return dict.fromkeys(current, current.joint_cosine(weights))


def _as_tensors(values: dict[str, float]) -> Tensors:
    return {name: torch.tensor(value) for name, value in values.items()}
