"""The `model` setting."""

import copy
import inspect
from collections.abc import Callable
from typing import Any, Self, get_origin

from pydantic import ConfigDict, PositiveInt, TypeAdapter, ValidationError, model_validator
from torch import nn

from fedpeel.config import Named, Reference, code
from fedpeel.config.base import UnknownKeyError, hyphenated
from fedpeel.errors import InputError
from fedpeel.models import convolutional, deep, dense, hugging_face, pretrained, spatial
from fedpeel.models.families import FAMILIES, Ratio
from fedpeel.models.parts import Layers
from fedpeel.text import suggest

MODELS: dict[str, Callable[..., Any]] = {
    "small-convnet": convolutional.small_convnet,
    "convnet": convolutional.convnet,
    "cnn": convolutional.cnn,
    **convolutional.GRADED,
    **deep.RESNETS,
    "googlenet": deep.googlenet,
    "mobilenet-v2": deep.mobilenet_v2,
    "vgg13-bn": deep.classifier("vgg13-bn"),
    "vit-b-16": deep.classifier("vit-b-16"),
    "mlp": dense.mlp,
    "convnet1d": spatial.convnet1d,
    "convnet3d": spatial.convnet3d,
    "unet": spatial.unet,
    **FAMILIES,
}
SUPPLIED = ("num_classes", "input_shape")
_OWN_KEYS = ["head", "features", "rank", "initial_rank", "initial_whole", "weights", "normalize"]
_OWN_KEYS += ["lora", "group_norm"]


class ModelSettings(Named):
    """Any further key is an argument of the model's function."""

    model_config = ConfigDict(extra="allow")

    name: Reference | None = None
    """Ours, torchvision's, hf://NAME, your function or a module. Default: a small one."""
    head: str | None = None
    """The module that classifies. Default: the last linear layer that runs."""
    features: PositiveInt | None = None
    """Bring the head's input to this size, by adaptive average pooling."""
    rank: Ratio | None = None
    """Factorise the layers, at this share of their full rank."""
    initial_rank: Ratio | None = None
    """Start each layer that `rank` would factorise as a product of two random factors this thin."""
    initial_whole: Layers = ()
    """The parts that `initial-rank` leaves as they are."""
    weights: str | None = None
    """To start from: torchvision's `default`, a file, or hf://NAME. `none` is random."""
    normalize: bool | None = None
    """Scale pixels as for ImageNet. Default: true for images and pre-trained weights."""
    lora: PositiveInt | None = None
    """Train only the head, and adapters of this rank beside the other layers. It needs peft."""
    group_norm: bool = False
    """Put GroupNorm in place of every BatchNorm that is not frozen. `dp` does that too."""

    @model_validator(mode="after")
    def _check_arguments(self) -> Self:
        if self.initial_whole and not self.initial_rank:
            raise ValueError("`initial-whole` makes an exception to `initial-rank`: give that too.")
        if self.initial_rank and self.is_pretrained():
            raise ValueError("`initial-rank` would replace the pre-trained weights: choose one.")
        if self.lora and self.rank:
            raise ValueError("`lora` adapts whole layers, which `rank` would replace: choose one.")
        if self.name is not None:
            self.arguments()
            self.members()
        elif self.model_extra:
            raise UnknownKeyError(next(iter(self.model_extra)), [*map(hyphenated, _OWN_KEYS)])
        return self

    def members(self) -> dict[str, "ModelSettings"]:
        """The different models, by label. There is one, unless this names a family."""
        if self.name not in FAMILIES:
            return {str(self.name): self}
        tables = self.function()(**self.arguments())
        if not tables or any(table["name"] in FAMILIES for table in tables):
            raise InputError("a family needs members, and none of them can be a family.")
        given = self.model_dump(include=set(_OWN_KEYS), exclude_defaults=True)
        members = [ModelSettings.from_table(table | given) for table in tables]
        return {
            f"{each.name}{f' at rank {each.rank:g}' if each.rank else ''}": each for each in members
        }

    def suited_to(
        self,
        input_shape: tuple[int, ...],
        pixels: bool = False,
        masks: bool = False,
        volumes: bool = False,
    ) -> Self:
        name = self.name or (
            "unet" if masks else "convnet3d" if volumes else _default_for(input_shape)
        )
        named = self.model_copy(update={"name": name})
        normalize = self.normalize
        normalize = (pixels and named.is_pretrained()) or None if normalize is None else normalize
        changes: dict[str, Any] = {"normalize": normalize}
        if named.leaves_transform_open():
            changes["transform-input"] = True
        return named.model_copy(update=changes)

    def leaves_transform_open(self) -> bool:
        """torchvision's GoogLeNet and Inception expect their own scaling of the input."""
        given = map(hyphenated, self.model_extra or {})
        needs = self.name in ("googlenet", "inception-v3", "inception_v3")
        return needs and pretrained.is_torchvisions(self.weights) and "transform-input" not in given

    def is_pretrained(self) -> bool:
        from_hub = hugging_face.is_hub_model(str(self.name))
        return self.weights != "none" and bool(self.weights or from_hub)

    def tokenizer(self) -> str | None:
        name = str(self.name)
        return hugging_face.tokenizer_of(name) if hugging_face.is_hub_model(name) else None

    def function(self) -> Callable[..., Any]:
        name = str(self.name)
        if name not in MODELS and not code.is_reference(name):
            if hugging_face.is_hub_model(name):
                return hugging_face.hub_classifier(name, trained=self.weights is None)
            known, spelled = [*MODELS, *deep.classifier_names()], name.replace("_", "-")
            if spelled not in known:
                raise InputError(f"there is no model `{name}`. {suggest(name, known)}")
            return MODELS.get(spelled) or deep.classifier(spelled)
        function: Callable[..., Any] = MODELS.get(name) or code.load(name)
        if not callable(function):
            raise InputError("give a network, or a function that builds one.")
        return _copier(function) if isinstance(function, nn.Module) else function

    def options(self) -> dict[str, inspect.Parameter]:
        """The function's arguments that are the user's to set, by key."""
        return {
            hyphenated(name): parameter
            for name, parameter in inspect.signature(self.function()).parameters.items()
            if name not in SUPPLIED
            and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        }

    def arguments(self) -> dict[str, Any]:
        options, arguments = self.options(), {}
        for key, value in (self.model_extra or {}).items():
            if (option := options.get(hyphenated(key))) is None:
                raise UnknownKeyError(key, [*map(hyphenated, _OWN_KEYS), *options])
            kind = option.annotation if self.name in MODELS else Any
            single = get_origin(kind) is tuple and not isinstance(value, list | tuple)
            try:
                arguments[option.name] = TypeAdapter(kind).validate_python(
                    [value] if single else value
                )
            except ValidationError:
                raise InputError(
                    f"`{key}={value}` is not possible: it must be like {option.default}."
                ) from None
        return arguments


def _default_for(shape: tuple[int, ...]) -> str:
    if len(shape) != 3:
        return "mlp"
    return "convnet1d" if min(shape[1:]) == 1 < max(shape[1:]) else "small-convnet"


def _copier(network: nn.Module) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        return copy.deepcopy(network).cpu()

    vars(build)["copies"] = True
    return build
