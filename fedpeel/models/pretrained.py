"""Weights that were trained elsewhere: torchvision's, the Hugging Face hub's, or a file's."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fedpeel.errors import InputError, describe
from fedpeel.models.convolutional import Shape, image_shape
from fedpeel.models.hub import opened
from fedpeel.models.parts import head_name, select
from fedpeel.text import listed, suggest
from fedpeel.trees import Tensors

HUB = "hf://"
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def is_hub_model(name: str) -> bool:
    return name.startswith(HUB) or (Path(name[:1000]) / "config.json").is_file()


def hub_classifier(name: str, trained: bool) -> Callable[..., nn.Module]:
    def build(num_classes: int, input_shape: Shape) -> nn.Module:
        """A Hugging Face image classifier, with a new head."""
        if image_shape(input_shape, smallest=1)[0] != 3:
            raise InputError("it takes colour images: set data.channels=3.")
        return opened(
            partial(_hub_classifier, num_classes, trained), name.removeprefix(HUB), "model"
        )

    return build


def _hub_classifier(classes: int, trained: bool, name: str, **where: Any) -> nn.Module:
    from transformers import AutoConfig, AutoModelForImageClassification, ImageProcessingMixin

    where["trust_remote_code"] = False
    config = AutoConfig.from_pretrained(name, **where)
    config.num_labels, config.dtype = classes, torch.float32
    network: Any = (
        AutoModelForImageClassification.from_pretrained(
            name, config=config, ignore_mismatched_sizes=True, **where
        )
        if trained
        else AutoModelForImageClassification.from_config(config)
    )
    if "interpolate_pos_encoding" in inspect.signature(network.forward).parameters:
        network.register_forward_pre_hook(_at_any_size, with_kwargs=True)
    try:
        pixels = ImageProcessingMixin.get_image_processor_dict(
            name, local_files_only=where["local_files_only"]
        )[0]
    except OSError:
        if not Path(name).is_dir() and where["local_files_only"]:
            raise  # the hub may have it
        pixels = {}
    vars(network)["fedpeel_pixels"] = pixels.get("image_mean"), pixels.get("image_std")
    return network  # type: ignore[no-any-return]


def hub_files(name: str) -> dict[str, str]:
    """The texts from which a folder can build this Hugging Face model, without its weights."""
    network: Any = opened(partial(_hub_classifier, 2, False), name.removeprefix(HUB), "model")
    pixels = dict(zip(("image_mean", "image_std"), network.fedpeel_pixels, strict=True))
    return {
        "config.json": network.config.to_json_string(),
        "preprocessor_config.json": json.dumps(pixels),
    }


def _at_any_size(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    return args, kwargs | {"interpolate_pos_encoding": True}


def expect_pixels(network: nn.Module) -> None:
    """Turn pixels from −1 to 1 into what the network was trained on: ImageNet's, unless it says."""
    own: tuple[Sequence[float] | None, ...] = vars(network).get("fedpeel_pixels", (None, None))
    mean, spread = (
        torch.tensor(a or b).view(-1, 1, 1) for a, b in zip(own, _IMAGENET, strict=True)
    )
    network.register_buffer("pixel_scale", 0.5 / spread, persistent=False)
    network.register_buffer("pixel_shift", (0.5 - mean) / spread, persistent=False)
    network.register_forward_pre_hook(_normalised)


def _normalised(network: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (inputs[0] * network.get_buffer("pixel_scale") + network.get_buffer("pixel_shift"),)


def load_weights(network: nn.Module, model: str, source: str) -> None:
    """All but the head must be there. The head is taken too if it fits."""
    given, own = _read(model, source), network.state_dict()
    fitting = {
        name: given[name] for name in own if name in given and given[name].shape == own[name].shape
    }
    optional = select(network, ("head",)) if head_name(network) else set()
    missing = [n for n in own if n not in fitting and n not in optional and "num_batches" not in n]
    if missing:
        raise InputError(
            f"model.weights: {source} has no {missing[0]} of shape {tuple(own[missing[0]].shape)} "
            f"(it has {listed(given, 3)}). Use the model that it was saved from, with its "
            "data.size and data.channels."
        )
    network.load_state_dict(fitting, strict=False)


def _read(model: str, source: str) -> Tensors:
    if source.startswith(HUB):
        from huggingface_hub import hf_hub_download

        fetch = partial(hf_hub_download, filename="model.safetensors")
        source = str(opened(fetch, source.removeprefix(HUB), "model.weights"))
    elif not Path(source).suffix and "/" not in source:
        return _from_torchvision(model, source)
    if not Path(source).is_file():
        raise InputError(
            f"model.weights: there is no file {source}. A hub's name starts with {HUB}."
        )
    try:
        if source.endswith(".safetensors"):
            return safetensors.torch.load_file(source)
        saved = torch.load(source, map_location="cpu", weights_only=True)
        state: Mapping[str, Any] = saved.get("state_dict", saved.get("model", saved))
        return {k.removeprefix("module."): v for k, v in state.items() if isinstance(v, Tensor)}
    except Exception as error:
        raise InputError(
            f"model.weights: {source} is not a file of plain tensors ({type(error).__name__}). "
            "Save the model's state_dict(), with safetensors or torch.save."
        ) from None


def _from_torchvision(model: str, version: str) -> Tensors:
    from torchvision import models

    try:
        versions = models.get_model_weights(model.replace("-", "_")).__members__
    except ValueError:
        raise InputError(f"model.weights: torchvision has none for {model}. Name a file.") from None
    if version.upper() not in versions:
        raise InputError(f"model.weights: there is no `{version}`. {suggest(version, versions)}")
    try:
        return dict(versions[version.upper()].get_state_dict(progress=False, check_hash=True))
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"Could not download {versions[version.upper()].url} ({describe(error)[:120]}). "
            "Fetch it on another machine, and set model.weights to the file."
        ) from None
