"""The `data` setting."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from fedpeel.settings import Named, Reference

MAX_IMAGE_SIDE = 2048


class DataSettings(Named):
    name: Reference = "demo"
    """A known name, a folder or file, or your function."""
    limit: PositiveInt | None = None
    """Use a seeded sample of this many rows."""
    size: Annotated[int, Field(ge=1, le=MAX_IMAGE_SIDE)] | None = None
    """The side that images are resized to. Default: 32, or a named data set's own."""
    channels: Literal[1, 3] | None = None
    """1 for grey or 3 for colour. Default: 3, or a named data set's own."""
    label: str | None = None
    """The column that holds the class, if it has no usual name."""
    domain: str | None = None
    """The column that holds the domain, if it has no usual name."""
    group: str | None = None
    """A column, or a regular expression on file names. A group stays in one client and split."""
    test: Annotated[float, Field(gt=0, lt=1)] = 0.25
    """The share that each client holds out, where the data has no test split of its own."""
    validation: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of each client's training samples that becomes its validation split."""
    train_samples: Annotated[int, Field(ge=2)] | None = None
    """A cap on each client's training samples."""
    test_samples: PositiveInt | None = None
    """A cap on each client's test samples."""
    holdout: str | None = None
    """A domain that no client trains on. It is scored as the split `unseen`."""
