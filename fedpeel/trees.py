"""Nested dictionaries of tensors: all that is sent or saved. They flatten to safetensors."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fedpeel.precision import WITHOUT_FLOAT64

Tensors = dict[str, Tensor]
Tree = dict[str, Any]
"""Each value is a tensor or another Tree."""


def leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Every tensor with its path. An empty branch is an empty tensor whose path ends in "/"."""
    for key, value in tree.items():
        if not isinstance(key, str) or not key or "/" in key:
            raise TypeError(f"{key!r} cannot be a key of a tree: use a string without '/'")
        if isinstance(value, Tensor):
            yield prefix + key, value
        elif not isinstance(value, Mapping):
            raise TypeError(
                f"`{prefix}{key}` is a {type(value).__name__}, but only tensors and dicts of them "
                "can be sent or saved: wrap it in torch.tensor()"
            )
        elif value:
            yield from leaves(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}/", torch.empty(0)


def pack(tree: Mapping[str, Any]) -> bytes:
    """Equal trees give equal bytes, whatever their order, device or memory layout."""
    return safetensors.torch.save(flat_on_cpu(tree))


def flat_on_cpu(tree: Mapping[str, Any]) -> Tensors:
    """As safetensors takes it."""
    flat: Tensors = {}
    storages: set[int] = set()
    for path, leaf in leaves(tree):
        tensor = leaf.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        flat[path] = tensor.clone() if storage in storages else tensor  # tied weights
        storages.add(storage)
    return flat


def unpack(data: bytes) -> Tree:
    """The clones are aligned as torch's tensors are, on which a BLAS result's last bits depend."""
    return nested((path, each.clone()) for path, each in safetensors.torch.load(data).items())


def nested(flat: Iterable[tuple[str, Tensor]]) -> Tree:
    """The tree that has these `leaves`, in sorted order so that a sum over it has one result."""
    tree: Tree = {}
    for path, tensor in sorted(flat):
        *branches, key = path.split("/")
        node = tree
        for branch in branches:
            node = node.setdefault(branch, {})
        if key:
            node[key] = tensor
    return tree


def copied(tree: Mapping[str, Any], device: torch.device | None = None) -> Tree:
    """What packing and unpacking would give, in one copy. By default a tensor keeps its device."""
    return nested(
        (
            path,
            leaf.detach().to(
                _place(leaf, device), copy=True, memory_format=torch.contiguous_format
            ),
        )
        for path, leaf in leaves(tree)
    )


def moved(tree: Mapping[str, Any], device: torch.device) -> Tree:
    return {
        key: value.to(_place(value, device)) if isinstance(value, Tensor) else moved(value, device)
        for key, value in tree.items()
    }


@torch.no_grad()
def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target. On a GPU, tensors of one kind take one kernel together."""
    groups: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        # torch fuses a list only if all its pairs agree in device, dtype and layout.
        kind = target.dtype, source.dtype, source.is_cpu, target.stride() == source.stride()
        into, taken = groups.setdefault(kind, ([], []))
        into.append(target)
        taken.append(source)
    for into, taken in groups.values():
        torch._foreach_copy_(into, taken)


def _place(tensor: Tensor, device: torch.device | None) -> torch.device | None:
    lacking = device and device.type in WITHOUT_FLOAT64 and tensor.dtype == torch.float64
    return None if lacking else device


def text_as_tensor(text: str) -> Tensor:
    """For a state that holds words."""
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


def text_of(tensor: Tensor) -> str:
    return bytes(tensor.tolist()).decode()


def cast_like(tensor: Tensor, model: Tensor) -> Tensor:
    """A mean of counters is rounded, not cut off."""
    counter = tensor.is_floating_point() and not model.is_floating_point()
    return (tensor.round() if counter else tensor).to(model.dtype)


def numbers(scalars: Sequence[Tensor]) -> list[float]:
    """Their values. Each read waits for a GPU, so those of one device are read together."""
    if len({each.device for each in scalars}) != 1:
        return [float(each) for each in scalars]
    values: list[float] = torch.stack(list(scalars)).tolist()
    return values


def unchanged(own: Mapping[str, Tensor], came: Mapping[str, Tensor]) -> Tensors:
    names = [name for name in own if name in came and own[name].shape == came[name].shape]
    equal = numbers([(own[name] == came[name].to(own[name].device)).all() for name in names])
    return {name: own[name] for name, same in zip(names, equal, strict=True) if same}


def same_values(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    ours, theirs = dict(leaves(first)), dict(leaves(second))
    return ours.keys() == theirs.keys() and all(ours[at].equal(theirs[at]) for at in ours)


def size_in_bytes(tree: Mapping[str, Any]) -> int:
    return sum(tensor.numel() * tensor.element_size() for _, tensor in leaves(tree))


def first_non_finite(tree: Mapping[str, Any]) -> str | None:
    """The path of a tensor that holds NaN or infinity, if there is one."""
    floating = {path: leaf.detach() for path, leaf in leaves(tree) if leaf.is_floating_point()}
    sums = numbers([tensor.sum() for tensor in floating.values()])
    for (path, tensor), total in zip(floating.items(), sums, strict=True):
        # A sum is the cheaper test, but finite values can overflow it.
        if not math.isfinite(total) and not tensor.isfinite().all():
            return path
    return None


def same_shapes(expected: Mapping[str, Any], found: Mapping[str, Any]) -> None:
    """Raise ValueError unless both trees have the same names and shapes."""
    wanted, given = (
        {path: tuple(tensor.shape) for path, tensor in leaves(tree)} for tree in (expected, found)
    )
    for path in sorted(wanted | given):
        if path not in wanted or path not in given:
            raise ValueError(f"{path} is {'missing' if path in wanted else 'unexpected'}")
        if wanted[path] != given[path]:
            raise ValueError(f"{path} has shape {given[path]}, not {wanted[path]}")
