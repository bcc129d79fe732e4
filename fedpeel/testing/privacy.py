"""Searches what clients sent for values that should have stayed with them."""

import re
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from fedpeel.testing.grids import Tapped
from fedpeel.trees import leaves

_FEWEST_VALUES = 4
_FEWEST_TO_CORRELATE = 16


def found_in(
    tapped: Tapped, secrets: Iterable[tuple[str, Tensor]], known: list[Tensor]
) -> list[str]:
    """Return the names of the secrets that the replies on a grid hold.

    A secret is found if most of its values appear, in any order and under any names. Values in
    `known`, which the server sent itself, do not count. A scaled, shifted or rounded copy is found
    too, except in `weights`, which may legitimately be close to a private model.
    """
    sent = [(path, tensor) for path, tensor in _uploads(tapped) if tensor.numel()]
    values, public = _values(tensor for _, tensor in sent), _values(known)
    others = [tensor for path, tensor in sent if not path.startswith("payload/weights/")]
    rows: dict[int, Tensor] = {}
    found = set()
    for name, secret in secrets:
        own, size = _values([secret]) - public, secret.numel()
        if len(own) < _FEWEST_VALUES:
            continue
        if size not in rows:
            alike = [each.reshape(-1, size).float() for each in others if each.numel() % size == 0]
            rows[size] = _standard(torch.cat([torch.zeros(1, size), *alike]))
        correlation = (rows[size] @ _standard(secret.reshape(1, size).float())[0]).abs().max()
        resembled = len(own) >= _FEWEST_TO_CORRELATE and correlation > 0.9999
        if resembled or 2 * len(own & values) > len(own):
            found.add(name)
    return sorted(found)


def _uploads(tapped: Tapped) -> Iterator[tuple[str, Tensor]]:
    """Yield all that a deployed site would send. It sends no `states`, and no pictures."""
    for reply in tapped.replies:
        yield from leaves({"payload": reply.payload, "statistics": reply.statistics})
        numbers = re.findall(r"\d+\.\d+", reply.header.model_dump_json(exclude={"exhibits"}))
        yield "header", torch.tensor([float(number) for number in numbers])


def _values(tensors: Iterable[Tensor]) -> set[float]:
    """Return the magnitudes in the tensors, except round ones like counts and initial values."""
    every = torch.cat([torch.zeros(0), *(each.flatten().float().abs() for each in tensors)])
    return set(every[(every * 256).frac() > 0].tolist())


def _standard(rows: Tensor) -> Tensor:
    return functional.normalize(rows - rows.mean(1, keepdim=True))
