"""From the settings of secure aggregation, differential privacy and compression to a pipeline."""

from collections.abc import Callable, Iterable

from fedpeel.errors import InputError
from fedpeel.tasks.labelled import Labelled
from fedpeel.text import listed
from fedpeel.training.recipe import Recipe
from fedpeel.updates.capabilities import Capabilities
from fedpeel.updates.codecs import Codec
from fedpeel.updates.compression import Compress
from fedpeel.updates.pipeline import Pipeline, Stage
from fedpeel.updates.privacy import ClientNoise, Clip, SampleNoise
from fedpeel.updates.secure.stage import Mask

_OBSTACLES: dict[type[Stage], tuple[str, Callable[[Capabilities], str | None]]] = {
    Mask: ("secure-aggregation", lambda strategy: strategy.why_not_summed),
    Compress: ("compression", lambda strategy: strategy.why_not_compressed),
    SampleNoise: ("dp.level=sample", lambda strategy: strategy.why_not_sample_private),
    ClientNoise: ("dp.level=client", lambda strategy: strategy.why_not_client_private),
}
"""For each stage, the setting that asks for it and the reason why a strategy cannot have it."""


def pipeline_of(recipe: Recipe, strategy: Capabilities, codec: Codec, secure: bool) -> Pipeline:
    """Return the stages that these settings ask for."""
    stages: list[Stage] = []
    if recipe.dp.protects("sample"):
        stages.append(SampleNoise())
    if recipe.dp.protects("client"):
        stages += [Clip(recipe.dp.clip), ClientNoise(recipe.dp.clip)]
    if type(codec) is not Codec and not strategy.sends_nothing:
        stages.append(Compress(codec))
    if secure and not strategy.sends_nothing:
        stages.append(Mask())
    return Pipeline(tuple(stages))


def check(
    recipe: Recipe, pipeline: Pipeline, strategy: Capabilities, others: Iterable[Capabilities]
) -> None:
    """Refuse a stage that the strategy cannot have, and name the `others` that can have it."""
    kinds = {type(stage) for stage in pipeline.stages}
    if kinds >= {Compress, Mask}:
        raise InputError(
            "A masked update cannot be compressed: leave out `compression` or "
            "`secure-aggregation`.",
            code="settings.conflict",
        )
    for kind, (setting, obstacle) in _OBSTACLES.items():
        if kind in kinds and (reason := obstacle(strategy)):
            able = [other.name for other in others if obstacle(other) is None]
            raise InputError(
                f"{setting} does not work with strategy={strategy.name}: {reason}. With their "
                f"defaults it works with: {listed(able, 50)}.",
                code="strategy.cannot-be-protected",
            )
    if SampleNoise in kinds and (reason := _why_not_dp_sgd(recipe)):
        raise InputError(reason, code="privacy.unsupported")


def _why_not_dp_sgd(recipe: Recipe) -> str | None:
    task = recipe.task
    is_plain = type(task).objective is Labelled.objective
    if not isinstance(task, Labelled) or not is_plain or task.compares_samples:
        return (
            f"DP-SGD needs a loss for each sample, which task={task.name} does not give. "
            "Use dp.level=client."
        )
    if task.loss == "class-weighted":
        return (
            f"task.loss={task.loss} counts the training samples without noise: under dp, give "
            "your own function with fixed weights."
        )
    if recipe.precision != "fp32":
        return "DP-SGD needs exact norms of gradients: use precision=fp32."
    return None


def caveats(recipe: Recipe, deployed: bool) -> list[str]:
    """Return a note on what ε covers, if the run has differential privacy."""
    if recipe.dp.epsilon is None:
        return []
    if recipe.dp.level == "client":
        scope = (
            "ε covers the aggregate, in which all clients weigh the same. It does not cover what "
            "the server receives, such as scores and losses, or the clients' own models."
        )
    elif deployed:
        scope = (
            "ε covers all that the sites send: their updates, their sizes and one accuracy after "
            "the last round. The sizes and the accuracy have noise too."
        )
    else:
        scope = (
            "ε covers the updates and the models. A simulation also shows exact counts, and exact "
            "measurements on held-out samples, which sites would not send."
        )
    return [f"{scope} No seed repeats this run."]
