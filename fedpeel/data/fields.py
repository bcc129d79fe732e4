"""Inputs made of several tensors. Each is stored as one vector, and split again for the model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpeel.data.numbers import as_input
from fedpeel.data.preparation import InputField
from fedpeel.errors import InputError
from fedpeel.text import listed


def fields_of(parts: Mapping[Any, NDArray[Any]] | Sequence[NDArray[Any]]) -> tuple[InputField, ...]:
    """Return the name, shape and type of each tensor in a dict or tuple."""
    named = parts.items() if isinstance(parts, Mapping) else (("", part) for part in parts)
    return tuple(InputField(name=str(at), shape=x.shape, dtype=x.dtype.name) for at, x in named)


def joined(fields: Sequence[InputField], sample: Any, name: str) -> NDArray[np.float32]:
    """Return a sample's tensors as one float32 vector, and refuse any that do not fit `fields`."""
    names = [each.name for each in fields]
    if isinstance(sample, Mapping) and all(at in sample for at in names):
        sample = [sample[at] for at in names]
    if not isinstance(sample, tuple | list) or len(sample) != len(fields):
        wanted = f"a dict with {listed(names)}" if all(names) else f"a tuple of {len(fields)}"
        raise InputError(
            f"Each input must be {wanted}, but {name} is not.", code="data.inconsistent"
        )
    parts = []
    for at, (field, part) in enumerate(zip(fields, sample, strict=True)):
        values = as_input(part, place := f"{name}[{field.name or at}]", field.dtype)
        if values.shape != field.shape:
            raise InputError(
                f"{place} has the shape {values.shape}, and not {field.shape}. Pad or resize it.",
                code="data.inconsistent",
            )
        parts.append(values.astype(np.float32).ravel())
        if (parts[-1] != values.ravel()).any():
            raise InputError(
                f"{place} has a whole number beyond 2²⁴. Make it smaller, or a float.",
                code="data.bad-value",
            )
    return np.concatenate(parts)
