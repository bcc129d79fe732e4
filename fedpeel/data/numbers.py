"""A sample that is an array of numbers, as a model takes it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpeel.errors import InputError


def as_input(sample: Any, name: str, dtype: str = "float32") -> NDArray[Any]:
    try:
        given = np.asarray(sample)
    except (TypeError, ValueError):
        given = np.asarray(None)
    if given.dtype.kind not in "biuf":
        raise InputError(f"{name} is not an array of numbers. Put text and categories in a table.")
    with np.errstate(all="ignore"):
        values = given.astype(dtype)
    if not (np.isfinite(given).all() and np.isfinite(values).all()):
        raise InputError(f"{name} holds NaN or infinity. Fill it, or save the data as a table.")
    if values.dtype.kind != "f" and (values != given).any():
        raise InputError(f"{name} has values that {dtype} cannot hold, which the model takes.")
    return values
