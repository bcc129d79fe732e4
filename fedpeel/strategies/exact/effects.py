"""A linear model's coefficients in the columns' own units, with their intervals."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fedpeel.data.preparation import Column
from fedpeel.runs.attachments import Listing
from fedpeel.strategies.exact.design import is_linear, width_of
from fedpeel.strategies.exact.iteration import Iteration, ridge
from fedpeel.strategies.exact.likelihoods import Cox, Linear, Multinomial
from fedpeel.strategies.server import Server

_MOST_INPUTS = 300
INTERCEPT = "(intercept)"


class Effect(NamedTuple):
    outcome: str
    term: str
    estimate: float
    error: float
    """The standard error, or NaN if the samples cannot tell this term from others."""
    freedom: float
    """The degrees of freedom of its t distribution."""


def are_reported(model: nn.Module) -> bool:
    """Return whether the model's coefficients belong to inputs that a reader could go through."""
    return is_linear(model) and width_of(model) <= _MOST_INPUTS


def input_names(server: Server, width: int) -> list[str]:
    """Return the name of each of the model's inputs."""
    names = []
    for column in _columns(server, width):
        if column.kind == "number":
            names.append(column.name)
        names += [f"{column.name} = {each}" for each in column.categories]
        if column.flag_missing:
            names.append(f"{column.name} missing")
    return names


def record(server: Server, iteration: Iteration) -> None:
    """Add the coefficients and their standard errors to metrics.csv."""
    found = [effect for effect in _effects(server, iteration) if not math.isnan(effect.error)]
    several = len({effect.outcome for effect in found}) > 1
    for effect in found:
        name = f"{effect.outcome}: {effect.term}" if several else effect.term
        server.record("coefficient", {name: effect.estimate})
        server.record("standard-error", {name: effect.error})


def listings(server: Server, iteration: Iteration) -> list[Listing]:
    """Return a table for each outcome: its odds ratios, hazard ratios or coefficients."""
    by_outcome: dict[str, list[Effect]] = {}
    for effect in _effects(server, iteration):
        by_outcome.setdefault(effect.outcome, []).append(effect)
    return [_listing(outcome, own, iteration) for outcome, own in by_outcome.items()]


def _columns(server: Server, width: int) -> list[Column]:
    """Return the table's columns, followed by a numbered one for each further input."""
    columns = list(server.facts.preparation.columns) if is_linear(server.modules["model"]) else []
    numbered = range(sum(column.width for column in columns), width)
    return columns + [Column(name=f"input {at + 1}", kind="number") for at in numbered]


def _terms(columns: list[Column], width: int) -> dict[str, Tensor]:
    """Return each term as a combination of a predictor's coefficients.

    A number's term is the change for one of its units, and a category's that from the first.
    """
    units, terms, first = torch.eye(width, dtype=torch.float64), {}, 0
    intercept = units[-1].clone()
    for column in columns:
        own, first = units[first : first + column.width], first + column.width
        if column.kind == "number":
            terms[column.name] = own[0] / column.scale
            intercept -= column.mean * terms[column.name]
            if column.flag_missing:
                terms[f"{column.name}: missing against its mean"] = own[1]
        elif column.categories:
            levels = (*column.categories, "missing")[: column.width]
            intercept += own[0]
            for level, unit in zip(levels[1:], own[1:], strict=True):
                terms[f"{column.name}: {level} against {levels[0]}"] = unit - own[0]
    return terms | {INTERCEPT: intercept}


def _outcomes(server: Server, iteration: Iteration) -> Iterator[tuple[str, int, Tensor]]:
    """Yield each outcome's name, its block, and the combination of the block's predictors."""
    likelihood, classes = iteration.likelihood, server.classes
    if isinstance(likelihood, Multinomial):
        reference = int(len(classes) == 2 and classes[0] == server.facts.event)
        for at, name in enumerate(classes):
            if at != reference:
                contrast = likelihood.contrasts[at] - likelihood.contrasts[reference]
                yield f"{name} against {classes[reference]}", 0, contrast
    else:
        names = ["the event"] if isinstance(likelihood, Cox) else classes
        yield from ((name, at, torch.ones(1).double()) for at, name in enumerate(names))


def _effects(server: Server, iteration: Iteration) -> Iterator[Effect]:
    likelihood, width = iteration.likelihood, iteration.likelihood.width
    if not are_reported(server.modules["model"]):
        return
    terms = _terms(_columns(server, width - 1), width)
    if isinstance(likelihood, Cox):
        del terms[INTERCEPT]
    (covariance, freedom), flat = _covariance(iteration), iteration.flat_directions()
    target = server.facts.preparation.target
    for outcome, block, contrast in _outcomes(server, iteration):
        shift, scale = 0.0, 1.0
        if isinstance(likelihood, Linear) and target:
            shift, scale = target.means[block], target.scales[block]
        for term, weights in terms.items():
            weights = torch.kron(contrast, weights)
            estimate = scale * float(weights @ iteration.coefficients[block])
            if term == INTERCEPT:
                estimate += shift
            error = scale * float((weights @ covariance[block] @ weights).abs().sqrt())
            overlap = (weights @ flat[block]).abs() / flat[block].norm(dim=0).clamp(min=1e-300)
            is_constant = weights @ iteration.state["first-hessian"][block] @ weights < 1e-8 * (
                weights @ weights
            )
            if is_constant or (not iteration.penalty and overlap.max() > 1e-4 * weights.norm()):
                error = math.nan
            yield Effect(outcome, term, estimate, error, freedom)


def _has_repeats(iteration: Iteration) -> bool:
    return bool(iteration.state["patients"] < iteration.state["samples"] - 0.5)


def _covariance(iteration: Iteration) -> tuple[Tensor, float]:
    """Return each block's covariance of the coefficients, and the degrees of freedom.

    If a patient has several samples, it is the sandwich estimate with patients as clusters.
    """
    state, inverse = iteration.state, iteration.inverse_hessian()
    freedom = math.inf
    if _has_repeats(iteration):
        scatter = state["scatter"] + ridge(iteration.likelihood, iteration.penalty).diag()
        return inverse @ scatter @ inverse, freedom
    if isinstance(iteration.likelihood, Linear):
        freedom = max(1.0, float(state["samples"] - (inverse[0] * state["hessian"][0]).sum()))
        inverse = inverse * (2 * state["loss"] / freedom)[:, None, None]
    return inverse, freedom


def _listing(outcome: str, found: list[Effect], iteration: Iteration) -> Listing:
    from scipy.stats import t

    ratio = iteration.likelihood.effect
    rows, ratios = [], list[tuple[float, float, float] | None]()
    for _, term, estimate, error, freedom in found:
        ends = None
        if math.isnan(error):
            cells = ["collinear", "", ""]
        else:
            reach = t.ppf(0.975, freedom) * error
            values = estimate, estimate - reach, estimate + reach
            if ratio:
                values = _exp(values[0]), _exp(values[1]), _exp(values[2])
                ends = None if term == INTERCEPT else values
            p = 2 * t.sf(abs(estimate) / error, freedom) if error else 0.0
            shown = [f"{value:#.4g}".rstrip(".") for value in values]
            cells = [shown[0], f"{shown[1]} to {shown[2]}", "< 0.001" if p < 1e-3 else f"{p:.3f}"]
        rows.append([term, *cells])
        ratios.append(ends)
    return Listing(
        title=f"{(ratio or 'coefficient').capitalize()}s for {outcome}",
        caption=_caption(iteration, any(math.isnan(effect.error) for effect in found)),
        header=["term", ratio or "coefficient", "95% interval", "p"],
        rows=rows,
        ratios=ratios if any(ratios) else [],
    )


def _exp(value: float) -> float:
    return math.exp(min(700.0, max(-700.0, value)))


def _caption(iteration: Iteration, has_collinear: bool) -> str:
    sentences = [
        f"Fitted to all {int(iteration.state['samples'].round()):,} training samples. Each term is "
        "adjusted for the others, and a number's is for one of its units."
    ]
    if isinstance(iteration.likelihood, Cox):
        sentences.append("Each site has its own baseline hazard.")
    if _has_repeats(iteration):
        patients = int(iteration.state["patients"].round())
        sentences.append(f"The intervals allow for their being of only {patients:,} patients.")
    if iteration.penalty:
        sentences.append(
            f"The penalty of {iteration.penalty:.3g} shrinks the estimates and their intervals. "
            "strategy.penalty=0 gives maximum likelihood."
        )
    else:
        sentences.append("These are maximum-likelihood estimates with Wald intervals.")
    if has_collinear:
        sentences.append(
            "A collinear term is constant or follows from others, so its own effect cannot be "
            "told. The predictions do not depend on that. To estimate it, drop one such column."
        )
    return " ".join(sentences)
