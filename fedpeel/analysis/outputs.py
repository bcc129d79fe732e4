"""Finding the class scores in whatever a model returns."""

from collections.abc import Mapping
from typing import Any


def logits_of(output: Any) -> Any:
    """Return the output itself, its `logits`, or the first of several outputs."""
    if isinstance(output, Mapping) and output:
        return logits_of(output.get("logits", next(iter(output.values()))))
    if isinstance(output, tuple | list) and output:
        return logits_of(output[0])
    return getattr(output, "logits", output)
