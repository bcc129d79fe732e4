"""Which methods can have secure aggregation, differential privacy and compression."""

from collections.abc import Callable

from fedpeel.strategies import STRATEGIES, Strategy, traits
from fedpeel.strategies.adaptations import Adaptation
from fedpeel.strategies.base import is_built_in
from fedpeel.strategies.rules import Mean, Yogi
from fedpeel.tasks.labelled import Labelled
from fedpeel.text import listed
from fedpeel.training.recipe import Recipe

Obstacle = Callable[[Strategy], str]
"""Why a strategy cannot have it, or nothing."""


def check(recipe: Recipe, strategy: Strategy, secure: bool, compresses: bool) -> None:
    if secure and compresses:
        raise ValueError(
            "A masked update cannot be compressed: leave out `compression` or `secure-aggregation`."
        )
    wanted: list[tuple[str, bool, Obstacle]] = [
        ("secure-aggregation", secure and not traits.sends_nothing(strategy), _of_sums),
        ("compression", compresses and not traits.sends_nothing(strategy), _of_compression),
        ("dp.level=sample", recipe.dp.protects("sample"), _of_dp_sgd),
        ("dp.level=client", recipe.dp.protects("client"), _of_noisy_means),
    ]
    for key, is_on, obstacle in wanted:
        if is_on and (reason := obstacle(strategy)):
            able = [name for name, cls in STRATEGIES.entries.items() if not obstacle(cls())]
            raise ValueError(
                f"{key} does not work with strategy={strategy.name}: {reason}. With their defaults "
                f"it works with: {listed(able, 50)}."
            )
    if recipe.dp.protects("sample"):
        _check_dp_sgd(recipe)


def _of_sums(strategy: Strategy) -> str:
    rule = strategy.rule
    if not (is_built_in(rule) and isinstance(rule, Mean)):
        return f"strategy.rule={rule.name} needs each client's update"
    if strategy.packs_weights and type(rule) not in (Mean, Yogi):
        return f"its clients lack the whole model, which strategy.rule={rule.name} compares with"
    if not traits.aggregates_sums(strategy):
        return "its server needs each client's update, and not only their sum"
    return strategy.why_not_summed()


def _of_compression(strategy: Strategy) -> str:
    if strategy.shared is None:
        return "it sends no weights"
    return "it makes its updates smaller in a way of its own" * strategy.packs_weights


def _of_dp_sgd(strategy: Strategy) -> str:
    if type(strategy.adapt).apply is not Adaptation.apply:
        return f"strategy.adapt={strategy.adapt.name} changes the trained model without noise"
    if getattr(strategy.rule, "weighting", "") in ("loss", "reported"):
        return "it weighs clients by a figure of their training data that has no noise"
    return "it uses the training data beyond one plain `fit`" * (not traits.fits_once(strategy))


def _of_noisy_means(strategy: Strategy) -> str:
    rule = strategy.rule
    if strategy.shared is None:
        return "it sends no weights"
    if strategy.packs_weights or not traits.only_combines(strategy):
        return "its server does more than combine whole weights"
    plain = type(rule) in (Mean, Yogi) and getattr(rule, "weighting", "") in ("samples", "uniform")
    return "its rule is no plain mean" * (not plain)


def _check_dp_sgd(recipe: Recipe) -> None:
    task = recipe.task
    if not isinstance(task, Labelled) or type(task).objective is not Labelled.objective:
        raise ValueError(
            f"DP-SGD needs a loss for each sample, which task={task.name} does not give. "
            "Use dp.level=client."
        )
    if task.loss == "class-weighted":
        raise ValueError(
            f"task.loss={task.loss} counts the training samples without noise: under dp, give "
            "your own function with fixed weights."
        )
    if recipe.precision != "fp32":
        raise ValueError("DP-SGD needs exact norms of gradients: use precision=fp32.")


def caveats(recipe: Recipe, strategy: Strategy, analyses: bool, inherits: bool) -> list[str]:
    """What a run with differential privacy does not cover."""
    if recipe.dp.epsilon is None:
        return []
    outside = ["the scores on held-out samples", "the clients' counts by class", "any scaling"]
    outside += ["the layer analysis and its studies"] * analyses
    outside += ["the run that this one starts from"] * inherits
    if recipe.dp.level == "client":
        covered = "the aggregate, in which all clients weigh the same"
        outside += ["the losses", "the clients' own models", "what the server receives"]
    else:
        covered = "the updates, and the models trained from them"
        outside += ["the personalised post models"] * traits.personalises(strategy)
    return [f"ε covers {covered}. Outside it: {listed(outside, 9)}. No seed repeats this run."]
