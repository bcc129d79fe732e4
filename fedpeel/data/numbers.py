"""Checks and converts samples that are arrays of numbers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpeel.errors import InputError


def as_input(sample: Any, name: str, dtype: str = "float32") -> NDArray[Any]:
    """Return the sample as an array of `dtype`, and refuse values that the type cannot hold."""
    try:
        given = np.asarray(sample)
    except (TypeError, ValueError):
        given = np.asarray(None)
    if given.dtype.kind not in "biuf":
        raise InputError(
            f"{name} is not an array of numbers. Put text and categories in a table.",
            code="data.bad-value",
        )
    with np.errstate(all="ignore"):
        values = given.astype(dtype)
    if not (np.isfinite(given).all() and np.isfinite(values).all()):
        raise InputError(
            f"{name} holds NaN or infinity. Fill it, or save the data as a table.",
            code="data.bad-value",
        )
    if values.dtype.kind != "f" and (values != given).any():
        raise InputError(
            f"The model takes {dtype}, which cannot hold the values of {name}.",
            code="data.bad-value",
        )
    return values
