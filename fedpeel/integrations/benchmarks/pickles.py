"""Reads a pickled dict of arrays without calling anything that the pickle names, even NumPy."""

import pickle
import re
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

_NUMPYS = re.compile(r"numpy\.(ndarray|dtype|_?core\.multiarray\._reconstruct)")
_PLAIN_TYPE = re.compile(r"[<>|=][biufSU][0-9]{1,4}")


class ForeignError(Exception):
    """The pickle holds something other than plain arrays. The message says what."""


class _Recorded:
    """Stands in for an array or a dtype, and records what it would have been built from."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Reader(pickle._Unpickler):  # the C version allocates any memo size that a file asks for
    def find_class(self, module: str, name: str) -> Any:
        if not _NUMPYS.fullmatch(f"{module}.{name}"):
            raise ForeignError(f"the Python object `{module:.40}.{name:.40}`")
        return _Recorded


def arrays_in(file: IO[bytes]) -> dict[str, NDArray[Any]]:
    """Return the dict of arrays that `np.save` pickled. A damaged pickle raises ValueError."""
    try:
        (content,) = _Reader(file).load().state[-1]
        if not isinstance(content, dict):
            raise ForeignError("something other than a dict")
        return {key: _array(key, content[key]) for key in map(str.__str__, content)}
    except ForeignError:
        raise
    except Exception as error:
        raise ValueError from error


def _array(key: str, recorded: Any) -> NDArray[Any]:
    if isinstance(recorded, _Recorded):
        _, shape, kind, by_column, content = recorded.state
        if _PLAIN_TYPE.fullmatch(spelled := kind.state[1] + kind.arguments[0]):
            return np.frombuffer(content, spelled).reshape(shape, order="F" if by_column else "C")
    raise ForeignError(f"Python objects in `{key:.40}`")
