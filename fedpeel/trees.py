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
    """Yield every tensor with its path. An empty branch is an empty tensor whose path ends in /."""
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
    """Return the tree as bytes. Its order, device and memory layout do not change them."""
    return safetensors.torch.save(flat_on_cpu(tree))


def flat_on_cpu(tree: Mapping[str, Any]) -> Tensors:
    """Return the tree's tensors by path, in the form that safetensors takes."""
    flat: Tensors = {}
    storages: set[int] = set()
    for path, leaf in leaves(tree):
        tensor = leaf.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        flat[path] = tensor.clone() if storage in storages else tensor  # tied weights
        storages.add(storage)
    return flat


def unpack(data: bytes) -> Tree:
    """Return the tree that `pack` gave.

    The tensors are cloned, since the last bits of a BLAS result depend on their alignment.
    """
    return nested((path, each.clone()) for path, each in safetensors.torch.load(data).items())


def nested(flat: Iterable[tuple[str, Tensor]]) -> Tree:
    """Return the tree that has these `leaves`. It is sorted, so a sum over it has one result."""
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
    """Return what packing and unpacking would give. By default a tensor keeps its device."""
    flat = dict(leaves(tree))
    copies = [
        torch.empty(leaf.shape, dtype=leaf.dtype, device=_place(leaf, device) or leaf.device)
        for leaf in flat.values()
    ]
    copy_all(copies, list(flat.values()))
    return nested(zip(flat, copies, strict=True))


def moved(tree: Mapping[str, Any], device: torch.device) -> Tree:
    return {
        key: value.to(_place(value, device)) if isinstance(value, Tensor) else moved(value, device)
        for key, value in tree.items()
    }


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target. On a GPU, tensors of one kind take one kernel together."""
    groups: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        into, taken = groups.setdefault(None if target.is_cpu else _kind(target, source), ([], []))
        into.append(target)
        taken.append(source)
    with torch.no_grad():
        for into, taken in groups.values():
            torch._foreach_copy_(into, taken)


def _kind(target: Tensor, source: Tensor) -> object:
    """Return what all pairs of a fused copy must agree in: device, dtype and layout."""
    return target.dtype, source.dtype, source.is_cpu, target.stride() == source.stride()


def _place(tensor: Tensor, device: torch.device | None) -> torch.device | None:
    lacking = device and device.type in WITHOUT_FLOAT64 and tensor.dtype == torch.float64
    return None if lacking else device


def text_as_tensor(text: str) -> Tensor:
    """Return text as bytes, so that a state can hold it."""
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


def text_of(tensor: Tensor) -> str:
    return bytes(tensor.tolist()).decode()


def cast_like(tensor: Tensor, model: Tensor) -> Tensor:
    """Return the tensor in the dtype of `model`. A float that becomes an integer is rounded."""
    if tensor.dtype == model.dtype:
        return tensor
    counter = tensor.is_floating_point() and not model.is_floating_point()
    return (tensor.round() if counter else tensor).to(model.dtype)


def numbers(scalars: Sequence[Tensor]) -> list[float]:
    """Return the scalars' values. Those of one device are read together, with one wait."""
    if len({each.device for each in scalars}) != 1:
        return [float(each) for each in scalars]
    values: list[float] = torch.stack(list(scalars)).tolist()
    return values


def unchanged(own: Mapping[str, Tensor], came: Mapping[str, Tensor]) -> Tensors:
    names = [name for name in own if name in came and own[name].shape == came[name].shape]
    pairs = {name: (own[name], came[name].to(own[name].device)) for name in names}
    equal = {at: a.is_set_to(b) or a.equal(b) for at, (a, b) in pairs.items() if a.is_cpu}
    on_device = {at: (a == b).all() for at, (a, b) in pairs.items() if not a.is_cpu}
    equal |= dict(zip(on_device, map(bool, numbers(list(on_device.values()))), strict=True))
    return {name: own[name] for name in names if equal[name]}


def same_values(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    ours, theirs = dict(leaves(first)), dict(leaves(second))
    return ours.keys() == theirs.keys() and all(ours[at].equal(theirs[at]) for at in ours)


def size_in_bytes(tree: Mapping[str, Any]) -> int:
    return sum(tensor.numel() * tensor.element_size() for _, tensor in leaves(tree))


def first_non_finite(tree: Mapping[str, Any]) -> str | None:
    """Return the path of a tensor that holds NaN or infinity, if there is one."""
    return read_back(tree, ())[0]


def read_back(tree: Mapping[str, Any], scalars: Sequence[Tensor]) -> tuple[str | None, list[float]]:
    """Return `first_non_finite(tree)` and the scalars' values, waiting for a GPU only once."""
    floating = {path: leaf.detach() for path, leaf in leaves(tree) if leaf.is_floating_point()}
    tensors = list(floating.values())
    if any(each.is_cuda for each in tensors):
        sums = list(torch._foreach_norm(tensors, 1))  # one kernel for all
    else:
        sums = [each.sum() for each in tensors]
    values = numbers([*scalars, *sums])
    for (path, tensor), total in zip(floating.items(), values[len(scalars) :], strict=True):
        # A sum is the cheaper test, but finite values can overflow it.
        if not math.isfinite(total) and not tensor.isfinite().all():
            return path, values[: len(scalars)]
    return None, values[: len(scalars)]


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
