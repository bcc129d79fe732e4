"""Stores a Flower strategy's attributes as a tree of tensors, so that its run can be resumed."""

import inspect
import json
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp.strategy import Strategy

from fedpeel.trees import Tensors, Tree, text_as_tensor, text_of

_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set)}
_MAPPINGS: dict[str, Any] = {
    kind.__name__: kind for kind in (dict, ArrayRecord, ConfigRecord, MetricRecord)
}


class UnstorableError(Exception):
    """An attribute cannot be stored as tensors and JSON. The message names the attribute."""


def stored(strategy: Strategy, config: ConfigRecord, fresh: Strategy) -> Tree:
    """Return the strategy's attributes and the config as a tree of tensors.

    `fresh` is a newly built instance of the strategy. Functions and classes that it has too are not
    stored.
    """
    tensors: Tensors = {}
    layout = [_encoded(strategy, "", tensors, fresh), _encoded(config, "config", tensors, None)]
    return {"layout": text_as_tensor(json.dumps(layout)), "tensors": tensors}


def restore(strategy: Strategy, tree: Tree) -> ConfigRecord:
    """Set the attributes of a newly built strategy, and return the config."""
    own, config = json.loads(text_of(tree["layout"]))
    _decoded(own, tree["tensors"], strategy)
    restored: ConfigRecord = _decoded(config, tree["tensors"], None)
    return restored


def _encoded(value: Any, path: str, tensors: Tensors, built: Any) -> Any:
    """Return a JSON layout of `value`, and add the arrays in it to `tensors`."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, Strategy) and kind is type(built):
        own = {
            name: _encoded(each, f"{path}.{name}".lstrip("."), tensors, vars(built).get(name))
            for name, each in vars(value).items()
            if not _is_same_code(each, vars(built).get(name))
        }
        return ["strategy", own]
    if kind in _SEQUENCES.values():
        return [kind.__name__, [_encoded(each, path, tensors, None) for each in value]]
    if kind is ArrayRecord:
        value = {name: array.numpy() for name, array in value.items()}
    if kind in _MAPPINGS.values():
        return [kind.__name__, [_encoded(pair, path, tensors, None) for pair in value.items()]]
    numeric = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    if numeric or kind is torch.Tensor:
        name = str(len(tensors))
        tensors[name] = torch.from_numpy(np.array(value)) if numeric else value
        return ["scalar" if isinstance(value, np.generic) else kind.__name__, name]
    raise UnstorableError(f"`{path}` is or holds a {kind.__name__}")


def _is_same_code(value: Any, built: Any) -> bool:
    if inspect.isfunction(value) and inspect.isfunction(built):
        return value.__code__ is built.__code__ and not value.__closure__
    return inspect.isclass(value) and value is built


def _decoded(layout: Any, tensors: Tensors, built: Any) -> Any:
    """Return the value that `_encoded` gave this layout for."""
    if not isinstance(layout, list):
        return layout
    kind, content = layout
    if kind == "strategy":
        for name, each in content.items():
            setattr(built, name, _decoded(each, tensors, vars(built).get(name)))
        return built
    if kind in ("Tensor", "ndarray", "scalar"):
        array = tensors[content] if kind == "Tensor" else tensors[content].numpy()
        return array[()] if kind == "scalar" else array
    items = [_decoded(each, tensors, None) for each in content]
    if kind == "ArrayRecord":
        return ArrayRecord({name: Array(array) for name, array in items})
    return _SEQUENCES[kind](items) if kind in _SEQUENCES else _MAPPINGS[kind](dict(items))
