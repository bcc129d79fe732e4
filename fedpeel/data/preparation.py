"""How a raw sample becomes a model's input. Run folders hold this, so its meaning never changes."""

import math
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)
from torch import Tensor

Decimal = Literal["point", "comma"]
Percent = Literal["number", "fraction"]
Window = tuple[float, float] | Literal["standardise", "thousandths"]


class Column(BaseModel):
    """A number gives (value − mean) / scale, and a category a 1 among 0s."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    name: str
    """In lower case."""
    kind: Literal["number", "category"]
    mean: float = 0.0
    scale: PositiveFloat = 1.0
    categories: tuple[str, ...] = ()
    """In lower case, but for those of one or two letters. Any other gives only 0s."""
    flag_missing: bool = False
    """A missing value gives 0s. With this, one more input follows, which is then 1."""

    @property
    def width(self) -> int:
        return (1 if self.kind == "number" else len(self.categories)) + self.flag_missing


class InputField(BaseModel):
    """One of the tensors of a dict or, without a name, of a tuple."""

    model_config = ConfigDict(frozen=True)

    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def width(self) -> int:
        return math.prod(self.shape)


class Target(BaseModel):
    """What the model predicts, where that is not one class."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    kind: str
    means: tuple[float, ...] = ()
    scales: tuple[PositiveFloat, ...] = ()
    """Of numbers, over all training rows. A prediction is mean + scale · the network's output."""

    def restored(self, standardised: Tensor) -> Tensor:
        means, scales = map(standardised.new_tensor, (self.means, self.scales))
        return means + scales * standardised


class Preparation(BaseModel):
    """A table's input is its columns in order, then log(1 + count) for each bucket of words."""

    model_config = ConfigDict(frozen=True)

    format: Literal[1] = 1
    kind: Literal["image", "text", "table", "array"]
    shape: tuple[int, ...]
    """Of one input. An image's is channels × side × side, with values from −1 to 1."""
    dtype: str = "float32"
    columns: tuple[Column, ...] = ()
    text: tuple[str, ...] = ()
    """The columns whose words are counted."""
    words: PositiveInt | None = None
    """The number of buckets that words are hashed into, or of tokens."""
    decimal: Decimal | None = None
    """How to read `1,234` and `1.234` where nothing else in a file tells."""
    tokenizer: str | None = None
    """As Hugging Face's tokenizer.json. A text's input is then its tokens, padded with −1."""
    fields: tuple[InputField, ...] = ()
    """The tensors that an array holds one after another."""
    target: Target | None = None
    percent: Percent | None = None
    """Whether `45%` is 45, as it is by default, or 0.45."""
    window: Window | None = None
    """Of scans: the values that become −1 and 1, each scan's own mean and deviation, or / 1,000."""

    @model_serializer(mode="wrap")
    def _without_unused(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A data set's digest covers this, and format 1 began without them."""
        later = ("tokenizer", "fields", "target", "percent", "window")
        return {key: value for key, value in dump(self).items() if value or key not in later}

    @classmethod
    def of_table(
        cls,
        columns: tuple[Column, ...],
        text: tuple[str, ...],
        words: int | None,
        decimal: Decimal | None,
        tokenizer: str | None = None,
    ) -> Self:
        return cls(
            kind="table" if columns else "text",
            shape=(sum(column.width for column in columns) + (words or 0),),
            columns=columns,
            text=text,
            words=words,
            decimal=decimal,
            tokenizer=tokenizer,
            dtype="int64" if tokenizer else "float32",
        )

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        width = sum(column.width for column in self.columns) + (self.words or 0)
        if self.kind == "image" and len(self.shape) != 3:
            raise ValueError("an image's shape is channels, side and side")
        if self.tabular and (self.shape != (width,) or bool(self.text) != bool(self.words)):
            raise ValueError("the shape does not fit the columns and words")
        return self

    @property
    def target_kind(self) -> str:
        return self.target.kind if self.target else "class"

    def with_target(self, target: Target | None) -> Self:
        return self.model_copy(update={"target": target})

    def read_as(self, decimal: Decimal | None, percent: Percent | None) -> Self:
        """With what a user says of a file's numbers."""
        said = {"decimal": decimal or self.decimal, "percent": percent or self.percent}
        return self.model_copy(update=said)

    @property
    def pictorial(self) -> bool:
        """Whether a sample is a picture or a scan."""
        return self.kind == "image" or bool(self.window)

    @property
    def tabular(self) -> bool:
        return self.kind in ("text", "table")

    @property
    def described(self) -> str:
        """What samples it takes, for messages."""
        arrays = f"{self.dtype} arrays of shape {self.shape}"
        nouns = {"image": "images", "text": "text", "table": "rows of a table", "array": arrays}
        return f"scans, as {arrays}" if self.window else nouns[self.kind]
