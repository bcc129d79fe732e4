"""Traces a network to find the groups of channels that must be pruned together."""

import math
import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.passes.shape_prop import ShapeProp

from fedpeel.errors import InputError, describe
from fedpeel.models.parts import head_name

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_JOINS = {operator.add, operator.iadd, operator.sub, operator.mul, torch.add, "add", "add_"}
# Operations that treat each channel separately and keep a zero channel at zero, by name prefix.
_HARMLESS = (
    "relu", "leakyrelu", "gelu", "silu", "elu", "selu", "mish", "hardswish", "tanh", "hardtanh",
    "maxpool", "avgpool", "adaptivemaxpool", "adaptiveavgpool", "mean", "upsample", "interpolate",
    "dropout", "identity", "contiguous", "clone", "flatten", "view", "reshape", "squeeze",
)  # fmt: skip


@dataclass(eq=False)
class Group:
    """Channels that are kept or pruned together, such as all that a skip connection adds up."""

    size: int
    filters: list[str] = field(default_factory=list)
    """The layers that produce the channels. The group is named after the first."""
    norms: list[str] = field(default_factory=list)
    """The BatchNorm layers that normalise the channels."""
    readers: list[str] = field(default_factory=list)
    """The layers that take the channels as input."""
    outlets: list[str] = field(default_factory=list)
    """The modules whose output must be zeroed in order to switch a channel off."""
    fixed: bool = False
    """Whether the channels must all stay, as those of the network's input and output must."""
    obstacle: str = ""
    """The first operation on these channels that pruning does not support, if there is one."""


def channel_groups(model: nn.Module, example: Tensor) -> list[Group]:
    """Return the groups that can be pruned, in execution order.

    A model is refused if it cannot be traced, or if its channels pass through an operation that
    pruning does not support.
    """
    try:
        traced = fx.symbolic_trace(model.eval())
        with torch.no_grad():
            ShapeProp(traced).propagate(example)
    except Exception as error:
        raise InputError(
            f"The model cannot be pruned: torch.fx cannot trace it ({describe(error)[:200]}). "
            "Its forward must not branch on the data.",
            code="strategy.cannot-prune",
        ) from None
    finally:
        model.train()
    walk = _Walk(model)
    for node in traced.graph.nodes:
        walk.visit(node)
    groups = [
        each for each in dict.fromkeys(walk.groups.values()) if each.filters and not each.fixed
    ]
    for group in groups:
        if group.obstacle:
            raise InputError(
                f"The model cannot be pruned: the channels of `{group.filters[0]}` pass through "
                f"{group.obstacle}. Pruning supports convolutions, linear layers, BatchNorm, "
                "pooling, activations such as ReLU, and skip connections. Try model=resnet18.",
                code="strategy.cannot-prune",
            )
    if not groups:
        raise InputError(
            "The model cannot be pruned: its only layer is its head. Add a hidden layer.",
            code="strategy.cannot-prune",
        )
    return groups


class _Walk:
    """Assigns each node of a traced graph to the group of channels that it outputs."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._head = model, head_name(model)
        self._called: set[str] = set()
        self.groups: dict[fx.Node, Group] = {}

    def visit(self, node: fx.Node) -> None:
        inputs = [each for each in node.all_input_nodes if each in self.groups]
        if node.op == "output" or not (shape := _shape(node)):
            return
        module = self._module(node)
        kind = type(module).__name__ if module else getattr(node.target, "__name__", node.target)
        before = _shape(inputs[0]) if inputs else ()
        stateful = isinstance(module, _LAYERS + _NORMS)
        again = stateful and node.target in self._called
        if stateful:
            self._called.add(str(node.target))
        if inputs and not again:
            followed = self._follow(node, module, str(kind), before, inputs)
            if followed:
                self.groups[node] = followed
                return
        what = f"{kind}, used twice" if again else kind
        place = f"`{node.target if module else node.name}` ({what})"
        for each in inputs:
            self.groups[each].obstacle = self.groups[each].obstacle or place
        self.groups[node] = Group(shape[1] if len(shape) > 1 else 0, fixed=True)
        if again:  # a layer that is used twice cannot be pruned at its first use either
            for earlier, group in self.groups.items():
                if earlier.target == node.target:
                    group.obstacle = place

    def _follow(
        self, node: fx.Node, module: Any, kind: str, before: tuple[int, ...], inputs: list[fx.Node]
    ) -> Group | None:
        """Return the group of a node's output, or None if pruning does not support the node."""
        name, shape, group = str(node.target), _shape(node), self.groups[inputs[0]]
        if isinstance(module, _LAYERS):
            parts = getattr(module, "groups", 1)
            if (
                len(shape) != module.weight.ndim
                or parts not in (1, shape[1])
                or parts not in (1, before[1])
            ):
                return None
            if parts == 1:
                group.readers.append(name)
                group = Group(shape[1], fixed=name == self._head)
            group.filters.append(name)
            if not all(isinstance(self._module(user), _NORMS) for user in node.users):
                group.outlets.append(name)
            return group
        if isinstance(module, _NORMS):
            group.norms.append(name)
            group.outlets.append(name)
            return group if shape[1] == group.size or group.fixed else None
        if node.target in _JOINS and len(inputs) == 2:
            return self._joined(group, self.groups[inputs[1]])
        flattened = shape[1:] == (math.prod(before[1:]),)
        harmless = (
            kind.lower().replace("_", "").startswith(_HARMLESS) or node.target is operator.mul
        )
        if harmless and len(inputs) == 1 and (flattened or shape[:2] == before[:2]):
            return group
        return None

    def _joined(self, first: Group, second: Group) -> Group | None:
        """Merge two groups into the earlier one, and return it. Return None if the sizes differ."""
        if first.size != second.size:
            return None
        first, second = sorted((first, second), key=list(self.groups.values()).index)
        if first is not second:
            for members in ("filters", "norms", "readers", "outlets"):
                getattr(first, members).extend(getattr(second, members))
            first.fixed = first.fixed or second.fixed
            first.obstacle = first.obstacle or second.obstacle
            self.groups = {node: first if at is second else at for node, at in self.groups.items()}
        return first

    def _module(self, node: fx.Node) -> nn.Module | None:
        return self._model.get_submodule(str(node.target)) if node.op == "call_module" else None


def _shape(node: fx.Node) -> tuple[int, ...]:
    return tuple(getattr(node.meta.get("tensor_meta"), "shape", ()))
