"""Weights that were trained elsewhere: torchvision's, the Hugging Face hub's, or a file's."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fedpeel.errors import InputError, describe
from fedpeel.models.hub import HUB, opened
from fedpeel.models.parts import head_name, select
from fedpeel.randomness import seeded
from fedpeel.text import listed, suggest
from fedpeel.trees import Tensors

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_COMPILED = re.compile(r"(^|(?<=\.))_orig_mod\.")


def is_torchvisions(source: str | None) -> bool:
    """Return whether `source` names a version of torchvision's weights, such as `default`."""
    return source not in (None, "none") and not re.search("[./]", str(source))


def expect_pixels(network: nn.Module) -> None:
    """Make the network rescale pixels from −1 to 1 as in its training, or else as for ImageNet."""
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
    """Load the weights from `source`. Only the head may be missing or have another shape."""
    own = network.state_dict()
    given = _from_torchvision(model, source, network) if is_torchvisions(source) else _read(source)
    given = _renamed(given, own, source)
    fitting = {
        name: given[name] for name in own if name in given and given[name].shape == own[name].shape
    }
    optional = select(network, ("head",)) if head_name(network) else set()
    missing = [n for n in own if n not in fitting and n not in optional and "num_batches" not in n]
    if missing:
        raise InputError(
            f"model.weights: {source} has no {missing[0]} of shape {tuple(own[missing[0]].shape)} "
            f"(it has {listed(given, 3)}). Use the model that it was saved from, with its "
            "data.size and data.channels.",
            code="model.weights-mismatch",
        )
    network.load_state_dict(fitting, strict=False)


def _renamed(given: Tensors, own: Collection[str], source: str) -> Tensors:
    """Return the tensors without the prefixes that torch.compile, DataParallel or Lightning add."""
    given = {_COMPILED.sub("", name): tensor for name, tensor in given.items()}
    names = {_COMPILED.sub("", name).removeprefix("module."): name for name in own}
    cuts = ((name, found.end()) for name in given for found in re.finditer(r"^|\.", name))
    prefixes = Counter(name[:at] for name, at in cuts if name[at:] in names)
    best = [prefix for prefix in prefixes if prefixes[prefix] == max(prefixes.values())]
    if len(best) > 1 and not {"", "module."}.intersection(best):
        raise InputError(
            f"model.weights: {source} holds several such models, under {listed(best)}. Save the "
            "state_dict() of one.",
            code="model.ambiguous-weights",
        )
    if not best or "" in best:
        prefix = ""
    elif "module." in best:
        prefix = "module."
    else:
        prefix = best[0]
    found = {names[at]: given[prefix + at] for at in names if prefix + at in given}
    return found or given


def _read(source: str) -> Tensors:
    if source.startswith(HUB):
        from huggingface_hub import hf_hub_download

        fetch = partial(hf_hub_download, filename="model.safetensors")
        source = str(opened(fetch, source.removeprefix(HUB), "model.weights"))
    if not Path(source).is_file():
        raise InputError(
            f"model.weights: there is no file {source}. A hub's name starts with {HUB}.",
            code="model.no-such-weights",
        )
    try:
        if source.endswith(".safetensors"):
            return safetensors.torch.load_file(source)
        saved = torch.load(source, map_location="cpu", weights_only=True)
        inner = (saved[at] for at in ("state_dict", "model", "model_state_dict") if at in saved)
        state: Mapping[str, Any] = next(inner, saved)
        return {name: each for name, each in state.items() if isinstance(each, Tensor)}
    except Exception as error:
        raise InputError(
            f"model.weights: {source} is not a file of plain tensors ({type(error).__name__}). "
            "Save the model's state_dict(), with safetensors or torch.save.",
            code="model.unreadable-weights",
        ) from None


def _from_torchvision(model: str, version: str, network: nn.Module) -> Tensors:
    """Return torchvision's weights through its own builder, which renames old files' tensors."""
    from torchvision import models

    try:
        versions = models.get_model_weights(model.replace("-", "_")).__members__
    except ValueError:
        raise InputError(
            f"model.weights: torchvision has none for {model}. Name a file.",
            code="model.no-such-weights",
        ) from None
    if version.upper() not in versions:
        raise InputError(
            f"model.weights: there is no `{version}`. {suggest(version, versions)}",
            code="model.no-such-weights",
        )
    try:
        with seeded("torchvision"):
            chosen = {"weights": versions[version.upper()], "progress": False}
            state = models.get_model(model.replace("-", "_"), **chosen).state_dict()
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"Could not download {versions[version.upper()].url} ({describe(error)[:120]}). "
            "Fetch it on another machine, and set model.weights to the file.",
            code="model.load-failed",
        ) from None
    if isinstance(network, models.VisionTransformer):
        sizes = network.image_size, network.patch_size
        state = models.vision_transformer.interpolate_embeddings(*sizes, state)
    return dict(state)
