"""Making networks from the `model` setting."""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fedpeel.analysis.kinds import CONVOLUTIONS
from fedpeel.analysis.outputs import logits_of
from fedpeel.config import code
from fedpeel.errors import InputError, describe
from fedpeel.models import inputs, lora, lowrank, pretrained
from fedpeel.models.choice import SUPPLIED, ModelSettings
from fedpeel.models.group_norm import replace_batch_norm
from fedpeel.models.outputs import expect_scores
from fedpeel.models.parts import Layers, linear_head, mark_head, select
from fedpeel.randomness import Key, seeded
from fedpeel.text import suggest

_WANTED = {
    "class": "one score for each of the {} classes",
    "numbers": "one number for each of the {} targets",
    "labels": "one score for each of the {} labels",
    "mask": "a map for each of the {} classes, as large as the input",
}
_REUSING: dict[tuple[int, str], tuple[bool, object]] = {}
"""The answers of `_reuses_tensors`, by function and arguments. Each keeps its function alive."""


@dataclass(frozen=True)
class Models:
    """Makes the experiment's network. Calls with one `seed` give the same initial weights."""

    settings: ModelSettings
    num_classes: int
    input_shape: tuple[int, ...]
    seed: int = 0
    input_dtype: torch.dtype = torch.float32
    freeze: Layers = ()
    equip: Callable[[nn.Module], None] | None = None
    """Adds what the task needs."""
    member: str | None = None
    """Of a family, the one that the client in question has. Default: the first."""
    pretrained: bool = True
    """False where the weights are about to be replaced, so that none are fetched."""
    needs_scores: bool = False
    """Whether the output goes to a built-in task's loss."""
    made: tuple[Callable[[nn.Module], object], ...] = ()
    """These are shown each network before a strategy gets it."""
    target: str = "class"
    parts: tuple[inputs.Part, ...] = ()
    """The tensors that an input holds, if it has several."""

    def __call__(self, model: str | None = None, *, seed: int | None = None) -> nn.Module:
        """The network that `model` names, or else the client's own.

        A `seed` gives other initial weights, which still follow from the experiment's.
        """
        members = self.settings.members()
        model = model or self.member or next(iter(members))
        settings = members.get(model) or ModelSettings(
            name=model, group_norm=self.settings.group_norm
        )
        if not self.pretrained:
            settings = settings.model_copy(update={"weights": "none"})
        function = settings.function()
        declared = inspect.signature(function).parameters
        supplied = {name: getattr(self, name) for name in SUPPLIED if name in declared}
        name, arguments = str(settings.name), supplied | settings.arguments()
        key: Key = self.seed, "initial weights", *([] if seed is None else [seed])
        with seeded(*key):
            shared = _reuses_tensors(name, function, arguments)
        with seeded(*key):
            network = _built(name, function, arguments, copied=shared)
            for layer in (
                network.modules() if seed is not None and "copies" in vars(function) else ()
            ):
                getattr(layer, "reset_parameters", lambda: None)()
            network.register_forward_hook(_logits_only)
            if self.parts:
                inputs.expect_parts(network, self.parts)
            if settings.normalize:
                pretrained.expect_pixels(network)
            self._mark_head(network, settings)
            if settings.weights not in (None, "none"):
                pretrained.load_weights(network, str(settings.name), str(settings.weights))
            if settings.initial_rank:
                thin = lowrank.ranks(network, settings.initial_rank, settings.initial_whole)
                lowrank.draw_as_products(network, thin)
            if settings.features:
                _resize_features(network, settings.features)
            if settings.rank:
                lowrank.factorise(network, lowrank.ranks(network, settings.rank))
            if settings.lora:
                lora.add_adapters(network, settings.lora)
            if self.equip:
                self.equip(network)
        frozen = select(network, self.freeze)
        for name, parameter in network.named_parameters():
            parameter.requires_grad_(parameter.requires_grad and name not in frozen)
        if settings.group_norm:
            replace_batch_norm(network, settings.is_pretrained())
        for look in self.made:
            look(network)
        return network

    def smallest(self) -> nn.Module:
        """Of a family, the member with the fewest parameters. Otherwise the one model."""
        members = list(self.settings.members())
        if len(members) == 1:
            return self()
        plain = replace(self, pretrained=False)
        sizes = {name: sum(each.numel() for each in plain(name).parameters()) for name in members}
        return self(min(members, key=sizes.__getitem__))

    def example(self, samples: int = 2) -> Tensor:
        return torch.zeros(samples, *self.input_shape, dtype=self.input_dtype)

    def _mark_head(self, network: nn.Module, settings: ModelSettings) -> None:
        """Run the network once, to see that it fits the data and which linear layer comes last."""
        modules = dict(network.named_modules())
        if settings.head is not None and settings.head not in modules:
            advice = suggest(settings.head, filter(None, modules))
            raise InputError(f"model.head: the model has no layer `{settings.head}`. {advice}")
        called: list[str] = []
        kinds = (nn.Linear, *CONVOLUTIONS * (self.target == "mask"))
        handles = [
            module.register_forward_hook(partial(lambda name, *_: called.append(name), name))
            for name, module in modules.items()
            if isinstance(module, kinds)
        ]
        output = self._tried(network.eval(), settings)
        for handle in handles:
            handle.remove()
        shape = (2, self.num_classes, *self.input_shape[1:] * (self.target == "mask"))
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        if self.needs_scores and isinstance(output, Tensor):
            output = expect_scores(network, output, self.target, shape)
        if not isinstance(output, Tensor) or output.shape != shape:
            raise InputError(
                f"model={settings.name} must return {_WANTED[self.target].format(shape[1])}, but "
                f"for 2 samples it returned {found}, and not {shape}. "
                "Let its function declare `num_classes`."
            )
        mark_head(network, settings.head or next(reversed(called), None))
        network.train()

    def _tried(self, network: nn.Module, settings: ModelSettings, again: bool = True) -> object:
        """With a graph, which shows how the output came about."""
        try:
            with torch.enable_grad():
                return network(self.example())
        except Exception as error:
            if not (again and inputs.suit_precision(network)):
                raise InputError(
                    f"model={settings.name} cannot take samples of shape {self.input_shape}: "
                    f"{describe(error)}. Let its function declare `input_shape`, or set data.size."
                ) from None
        return self._tried(network, settings, again=False)


def _built(
    name: str, function: Callable[..., Any], arguments: dict[str, Any], copied: bool = False
) -> nn.Module:
    try:
        network = function(**arguments)
        if copied:
            network = copy.deepcopy(network)
    except Exception as error:
        raise InputError(f"model={name}: {describe(error)}") from None
    if not isinstance(network, nn.Module):
        raise InputError(f"model={name} returned a {type(network).__name__}, not an nn.Module.")
    if isinstance(network, torch.jit.ScriptModule):
        raise InputError(
            f"model={name} is TorchScript, whose layers cannot be watched. Give the module "
            "without torch.jit, and its weights with model.weights."
        )
    return network


def _reuses_tensors(name: str, function: Callable[..., Any], arguments: dict[str, Any]) -> bool:
    """Return whether two calls of a user's function give networks that share memory.

    That happens with a backbone that is loaded once, at the top of a file. Such a network has to
    be copied, or the server and the clients would train the same tensors.
    """
    if not code.is_reference(name) or "copies" in vars(function):
        return False
    key = id(function), repr(arguments)
    if key not in _REUSING:
        first, second = (_built(name, function, arguments) for _ in range(2))
        _REUSING[key] = not _storages(first).isdisjoint(_storages(second)), function
    return _REUSING[key][0]


def _storages(network: nn.Module) -> set[int]:
    tensors = (*network.parameters(), *network.buffers())
    return {id(t) if is_lazy(t) or t.is_sparse else t.untyped_storage()._cdata for t in tensors}


def _logits_only(network: nn.Module, inputs: object, output: object) -> object:
    return logits_of(output)


def _resize_features(network: nn.Module, size: int) -> None:
    name, head = linear_head(network, "model.features")
    if head.in_features != size:
        parts = OrderedDict(
            pool=_Resize(head.in_features, size), linear=nn.Linear(size, head.out_features)
        )
        network.set_submodule(name, nn.Sequential(parts))
        mark_head(network, f"{name}.linear")


class _Resize(nn.Module):
    """`AdaptiveAvgPool1d` as a fixed matrix, which ONNX can express at any two sizes."""

    averages: Tensor

    def __init__(self, given: int, wanted: int) -> None:
        super().__init__()
        averages = nn.functional.adaptive_avg_pool1d(torch.eye(given), wanted)
        self.register_buffer("averages", averages, persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        return features @ self.averages
