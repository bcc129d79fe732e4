"""How a raw sample becomes a model's input. Run folders hold this, so its meaning never changes."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, model_validator

Decimal = Literal["point", "comma"]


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
    """The number of buckets that words are hashed into."""
    decimal: Decimal | None = None
    """How to read `1,234` and `1.234` where nothing else in a file tells."""

    @classmethod
    def of_table(
        cls,
        columns: tuple[Column, ...],
        text: tuple[str, ...],
        words: int | None,
        decimal: Decimal | None,
    ) -> Self:
        return cls(
            kind="table" if columns else "text",
            shape=(sum(column.width for column in columns) + (words or 0),),
            columns=columns,
            text=text,
            words=words,
            decimal=decimal,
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
    def tabular(self) -> bool:
        return self.kind in ("text", "table")

    @property
    def described(self) -> str:
        """What samples it takes, for messages."""
        arrays = f"{self.dtype} arrays of shape {self.shape}"
        nouns = {"image": "images", "text": "text", "table": "rows of a table", "array": arrays}
        return nouns[self.kind]
