"""The `model` setting, and making networks from it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from pydantic import ConfigDict, TypeAdapter, ValidationError, model_validator
from torch import Tensor, nn

from fedpeel.errors import InputError, describe
from fedpeel.models import convolutional, dense
from fedpeel.models.parts import Layers, select
from fedpeel.randomness import seeded
from fedpeel.settings import Named, Reference, code
from fedpeel.settings.base import UnknownKeyError, hyphenated
from fedpeel.text import suggest

MODELS: dict[str, Callable[..., nn.Module]] = {
    "small-convnet": convolutional.small_convnet,
    "convnet": convolutional.convnet,
    "cnn": convolutional.cnn,
    "resnet18": convolutional.resnet18,
    "mlp": dense.mlp,
}
_SUPPLIED = ("num_classes", "input_shape")


class ModelSettings(Named):
    """Any further key is an argument of the model's function."""

    model_config = ConfigDict(extra="allow")

    name: Reference | None = None
    """A built-in name or your function. Default: a small network that suits the data."""
    head: str | None = None
    """The module that classifies. Default: the last linear layer that runs."""

    @model_validator(mode="after")
    def _check_arguments(self) -> Self:
        if self.name is not None:
            self.arguments()
        elif self.model_extra:
            raise UnknownKeyError(next(iter(self.model_extra)), ["head"])
        return self

    def suited_to(self, input_shape: tuple[int, ...]) -> Self:
        default = "small-convnet" if len(input_shape) == 3 else "mlp"
        return self.model_copy(update={"name": self.name or default})

    def function(self) -> Callable[..., Any]:
        name = str(self.name)
        if name not in MODELS and not code.is_reference(name):
            raise InputError(f"there is no model `{name}`. {suggest(name, MODELS)}")
        function: Callable[..., Any] = MODELS.get(name) or code.load(name)
        if not callable(function) or isinstance(function, nn.Module):
            raise InputError("give a function that builds the network, not the network itself.")
        return function

    def options(self) -> dict[str, inspect.Parameter]:
        """The function's arguments that are the user's to set, by key."""
        return {
            hyphenated(name): parameter
            for name, parameter in inspect.signature(self.function()).parameters.items()
            if name not in _SUPPLIED
            and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        }

    def arguments(self) -> dict[str, Any]:
        options, arguments = self.options(), {}
        for key, value in (self.model_extra or {}).items():
            if (option := options.get(hyphenated(key))) is None:
                raise UnknownKeyError(key, ["head", *options])
            kind = option.annotation if self.name in MODELS else Any
            try:
                arguments[option.name] = TypeAdapter(kind).validate_python(value)
            except ValidationError:
                raise InputError(
                    f"`{key}={value}` is not possible: it must be like {option.default}."
                ) from None
        return arguments


@dataclass(frozen=True)
class Models:
    """Makes the experiment's network. Every call gives the same initial weights."""

    settings: ModelSettings
    num_classes: int
    input_shape: tuple[int, ...]
    seed: int = 0
    input_dtype: torch.dtype = torch.float32
    freeze: Layers = ()

    def __call__(self, model: str | None = None) -> nn.Module:
        """The network that `model` names, or else the experiment's own."""
        settings = self.settings if model is None else ModelSettings(name=model)
        function = settings.function()
        declared = inspect.signature(function).parameters
        supplied = {name: getattr(self, name) for name in _SUPPLIED if name in declared}
        with seeded(self.seed, "initial weights"):
            try:
                network = function(**supplied, **settings.arguments())
            except Exception as error:
                raise InputError(f"model={settings.name}: {describe(error)}") from None
            if not isinstance(network, nn.Module):
                raise InputError(
                    f"model={settings.name} returned a {type(network).__name__}, not an nn.Module."
                )
            self._mark_head(network, settings)
        frozen = select(network, self.freeze)
        for name, parameter in network.named_parameters():
            parameter.requires_grad_(parameter.requires_grad and name not in frozen)
        return network

    def example(self, samples: int = 2) -> Tensor:
        return torch.zeros(samples, *self.input_shape, dtype=self.input_dtype)

    def _mark_head(self, network: nn.Module, settings: ModelSettings) -> None:
        """Run the network once, to see that it fits the data and which linear layer comes last."""
        modules = dict(network.named_modules())
        if settings.head is not None and settings.head not in modules:
            advice = suggest(settings.head, filter(None, modules))
            raise InputError(f"model.head: the model has no layer `{settings.head}`. {advice}")
        called: list[str] = []
        handles = [
            module.register_forward_hook(partial(lambda name, *_: called.append(name), name))
            for name, module in modules.items()
            if isinstance(module, nn.Linear)
        ]
        try:
            with torch.no_grad():
                output = network.eval()(self.example())
        except Exception as error:
            raise InputError(
                f"model={settings.name} cannot take samples of shape {self.input_shape}: "
                f"{describe(error)}. Let its function declare `input_shape`, or set data.size."
            ) from None
        for handle in handles:
            handle.remove()
        if not isinstance(output, Tensor) or output.shape != (2, self.num_classes):
            found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise InputError(
                f"model={settings.name} must return one score for each of the {self.num_classes} "
                f"classes, but for 2 samples it returned {found}. "
                "Let its function declare `num_classes`."
            )
        vars(network)["fedpeel_head"] = settings.head or next(reversed(called), None)
        network.train()
