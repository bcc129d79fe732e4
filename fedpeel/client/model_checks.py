"""Refusing a model that the strategy, or DP-SGD, cannot train."""

from collections import Counter

from torch import nn

from fedpeel.client.runtime import ClientRuntime
from fedpeel.config import code
from fedpeel.errors import InputError
from fedpeel.experiment.building import build_modules
from fedpeel.models import head_name, select
from fedpeel.models.origins import Origins, frozen_tensors
from fedpeel.models.outputs import ending_of, is_squashed
from fedpeel.models.parts import ties
from fedpeel.randomness import seeded
from fedpeel.text import listed
from fedpeel.training.client import Client, in_training
from fedpeel.training.dp_sgd import NoisyGradients


def check_model(runtime: ClientRuntime, client: Client) -> None:
    experiment, strategy = runtime.experiment, runtime.experiment.strategy
    if not any(parameter.requires_grad for parameter in client.modules.parameters()):
        raise InputError(
            "Nothing is left to train: `freeze` fewer layers.", code="training.nothing-to-train"
        )
    if "classes" in strategy.needs and any(
        ending_of(m).one_logit for m in client.modules.modules()
    ):
        raise InputError(
            f"{strategy.name} needs a score for each class: give the head two outputs.",
            code="strategy.needs-class-scores",
        )
    if is_squashed(client.model) and not code.is_reference(getattr(experiment.task, "loss", "")):
        message = (
            "The model ends in a sigmoid, but the loss applies a softmax, and so could never come "
            "near 0. Leave the sigmoid out, or give your own task.loss."
        )
        runtime.doubts.append(InputError(message, code="model.wrong-output"))
    if strategy.shared:
        _check_ties(strategy.name, client.model, client.modules[strategy.shared])
    origins, plain = Origins.of(client.modules), client.model.state_dict().keys()
    if not origins.frozen and origins.kept == plain:
        return
    network = runtime.make(client.who.model)
    frozen = frozen_tensors(network)
    for part in ("head", "extractor"):
        if f"trainable-{part}" in strategy.needs:
            chosen, parameters = select(network, (part,)), network.named_parameters()
            if not any(each.requires_grad for name, each in parameters if name in chosen):
                raise InputError(
                    f"{strategy.name} trains the {part} by itself, and all of it is frozen. "
                    "`freeze` fewer layers, or choose another strategy.",
                    code="strategy.needs-trainable-layers",
                )
    replaced = [name for name in network.state_dict() if name not in origins.kept]
    tied = {name for names in ties(network) for name in names}
    untied = sorted(tied) if len(ties(client.model)) < len(ties(network)) else []
    if lost := [name for name in replaced if name in frozen or name in tied] or untied:
        raise InputError(
            f"{strategy.name} builds other layers in place of {listed(lost, 3)}, which are frozen "
            "or tied. Leave them free, or choose another strategy.",
            code="strategy.cannot-freeze",
        )
    if replaced and experiment.model.is_pretrained():
        at_server = Origins.of(build_modules(experiment, runtime.make, None)).kept
        head = select(network, ("head",)) if head_name(network) else set()
        if lost := [name for name in replaced if name not in at_server | head]:
            message = (
                f"{strategy.name} builds other layers in place of {listed(lost, 3)}, so it cannot "
                "start from their pre-trained weights. Set model.weights=none, or choose another "
                "strategy."
            )
            runtime.doubts.append(InputError(message, code="strategy.cannot-init"))


def settle_sample_gradients(runtime: ClientRuntime, name: str) -> None:
    """Find a way to clip each sample's gradient. The slower one suits nearly every model."""
    experiment, data = runtime.experiment, runtime.batches(name, "train", 3)
    batch = data.batch(0)
    with seeded("trial"):
        if batch.inputs.is_floating_point() and not runtime.dataset.fields:
            batch.inputs.normal_()  # the server of a deployed run has only blank samples
        model = runtime.restore(name, 0, {}, {}).model
        with in_training([model], ()):
            gradients = NoisyGradients(experiment, model, data)
            gradients.check_buffers(batch)
            if experiment.dp.one_by_one or gradients.clips_fast(batch):
                return
    dp = experiment.dp.model_copy(update={"one_by_one": True})
    runtime.experiment = experiment.with_values(dp=dp)
    runtime.note("DP-SGD passes one sample at a time through this model, which is slower.")


def _check_ties(strategy: str, model: nn.Module, shared: nn.Module) -> None:
    """Refuse a tied weight of which one name is in the shared module and another is not."""
    uses = Counter(map(id, shared.state_dict(keep_vars=True).values()))
    tensors = model.state_dict(keep_vars=True)
    for names in ties(model):
        if 0 < uses[id(tensors[names[0]])] < len(names):
            raise InputError(
                f"{listed(names)} are tied, but {strategy} shares one and keeps another private. "
                "Untie them, or choose another strategy.",
                code="strategy.cannot-tie",
            )
