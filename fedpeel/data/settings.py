"""The `data` setting."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, FiniteFloat, PositiveInt, field_validator

from fedpeel.config import Named, Reference
from fedpeel.data.preparation import Decimal, Percent
from fedpeel.errors import InputError

HUB_PREFIX = "hf://"
MAX_IMAGE_SIDE = 2048
MAX_WORDS = 2**17

TABLE_KEYS = (
    *("text", "image", "features", "drop", "categorical"),
    *("words", "tokens", "decimal", "percent", "encoding", "split"),
)
LEVELS = ("site", "class", "group", "volume")
INPUT_KEYS = ("size", "channels", "text", "features", "categorical", "words", "tokens", "window")
"""The keys that a run's preparation settles."""
DEALING_KEYS = ("test", "validation", "train_samples", "test_samples", "holdout")
"""The keys that do not change what is decoded."""


def _as_list(value: Any) -> Any:
    items = value if isinstance(value, list | tuple) else [value]
    return [str(item).lower() if isinstance(item, bool) else item for item in items]


def _one_or_several(value: Any) -> Any:
    names = _as_list(value)
    return names[0] if len(names) == 1 else tuple(dict.fromkeys(names)) or None


Names = Annotated[tuple[str, ...], BeforeValidator(_as_list)]


class DataSettings(Named):
    name: Reference = "demo"
    """A known name, a folder or file, hf://name, or your function, Dataset or DataFrame."""
    limit: PositiveInt | None = None
    """Use a seeded sample of this many rows."""
    size: Annotated[int, Field(ge=1, le=MAX_IMAGE_SIDE)] | None = None
    """The side that images are resized to. Default: 32, or a named data set's own."""
    channels: Literal[1, 3] | None = None
    """1 for grey or 3 for colour. Default: 3, or a named data set's own."""
    window: tuple[FiniteFloat, FiniteFloat] | Literal["standardise"] | None = None
    """The values of a medical scan that become −1 and 1, or `standardise`. Default: / 1,000."""
    folders: str | None = None
    """What each level of an image folder is, such as `site/class/group` or `class/volume`."""
    broken: Literal["stop", "skip"] | None = None
    """What to do about an image that cannot be read. Default: stop."""
    classes: Names | None = None
    """Use only these classes. `all` lifts a benchmark's usual choice."""
    recode: Names | None = None
    """Labels to rename, as in [no:0,yes:1], or [south/2:1] for one site's."""
    subset: str | None = None
    """The configuration of an hf:// data set, or the one sheet of a workbook to read."""
    label: Annotated[str | tuple[str, ...] | None, BeforeValidator(_one_or_several)] = None
    """The column that is to be predicted, if it has no usual name. A task may take several."""
    domain: str | None = None
    """The column that holds the domain, if it has no usual name."""
    split: str | None = None
    """The column that holds train, val and test, if it is not found."""
    image: str | None = None
    """The column that holds images or their paths, if it is not found."""
    text: Names | None = None
    """The columns that hold text, if they have no usual name."""
    words: Annotated[int, Field(ge=2, le=MAX_WORDS)] | None = None
    """The number of inputs that the words of a text are hashed into. Default: 5,000."""
    tokens: Annotated[int, Field(ge=2, le=MAX_WORDS)] | None = None
    """How much of a text a Hugging Face model reads. Default: 128."""
    features: Names | None = None
    """The columns of numbers and categories to learn from. Default: all that suit."""
    drop: Names | None = None
    """Columns to leave out."""
    categorical: Names | None = None
    """Columns whose numbers are codes for categories."""
    decimal: Decimal | None = None
    """The mark before decimals, `point` or `comma`, where a table leaves it open."""
    percent: Percent | None = None
    """Whether `45%` is the `number` 45 or the `fraction` 0.45. Default: number."""
    encoding: str | None = None
    """Of a table that is not UTF-8, UTF-16 or Windows-1252."""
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

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except (LookupError, ValueError):
            raise ValueError(f"there is no encoding `{name}`. Write it like cp1251.") from None
        return name

    @field_validator("window")
    @classmethod
    def _check_window(cls, window: Any) -> Any:
        if isinstance(window, tuple) and window[0] >= window[1]:
            raise ValueError("give the lower value first, as in [-160,240]")
        return window

    @field_validator("recode")
    @classmethod
    def _check_recode(cls, pairs: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if not all(all(pair.rpartition(":")) for pair in pairs or ()):
            raise ValueError("write each as OLD:NEW, as in [no:0,yes:1]")
        return pairs

    @field_validator("folders")
    @classmethod
    def _check_folders(cls, given: str | None) -> str | None:
        levels = [level for level in given.split("/") if level != "any"] if given else []
        if not set(levels) <= set(LEVELS) or len(set(levels)) < len(levels):
            raise ValueError(f"join some of {', '.join(LEVELS)} and any with /, as in class/group")
        return given

    @property
    def labels(self) -> tuple[str, ...]:
        return (self.label,) if isinstance(self.label, str) else self.label or ()

    def refuse(self, keys: Iterable[str], source: str) -> None:
        """A setting without effect is a mistake."""
        for key in keys:
            if getattr(self, key):
                raise InputError(f"data.{key} does not apply to {source}. Leave it out.")
