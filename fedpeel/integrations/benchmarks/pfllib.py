"""PFLlib's .npz files, each of which holds one pickled dict of arrays."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from fedpeel.data import npz
from fedpeel.data.source import stamp_of
from fedpeel.errors import InputError
from fedpeel.integrations.benchmarks import pickles
from fedpeel.text import quantity

_MOST_BYTES = 4_000_000_000


def pickled_arrays(path: Path, name: str) -> list[npz.Array]:
    """Return the arrays of the dict that is pickled under `name` in an .npz file."""
    stamp = str(stamp_of([path]))

    def loader(key: str, array: NDArray[Any]) -> Callable[[], NDArray[Any]]:
        if array.ndim < 2:  # labels are small, so they are kept and the file is not read again
            return array.copy().view
        return lambda: _unpickled(path, name, stamp)[key]

    return [
        npz.Array(path, key, array.shape, array.dtype, loader(key, array))
        for key, array in _unpickled(path, name, stamp).items()
    ]


@lru_cache(maxsize=1)
def _unpickled(path: Path, name: str, stamp: str) -> dict[str, NDArray[Any]]:
    """Return the dict. Only the last file is kept in memory, and only until its `stamp` changes."""
    with npz.opened(path) as file, file.zip.open(f"{name}.npy") as member:
        if file.zip.getinfo(f"{name}.npy").file_size > _MOST_BYTES:
            limit = quantity(_MOST_BYTES, "B")
            raise InputError(
                f"{path} holds a pickle of more than the limit of {limit}. {npz.LAYOUT}",
                code="data.too-large",
            )
        npz.read_header(member)
        try:
            return pickles.arrays_in(member)
        except pickles.ForeignError as error:
            raise InputError(
                f"{path} holds a pickle with {error}. No code in a file is run, so only a dict of "
                "plain arrays is read. If you trust the file, convert it: "
                f"np.savez(NEW, **np.load(FILE, allow_pickle=True)[{name!r}].item()).",
                code="data.unknown-format",
            ) from None
