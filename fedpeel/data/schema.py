"""A study's schema: the label and the columns that its sites have agreed on beforehand."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, FiniteFloat, field_validator, model_validator

from fedpeel.config import Settings, sources
from fedpeel.data.preparation import Column, Scaling, Target
from fedpeel.data.tables import cells
from fedpeel.errors import InputError
from fedpeel.text import listed

_LAYOUT = 'Under `[columns]`, write `age = { range = [18, 100] }` or `sex.categories = ["f", "m"]`.'


def _as_names(value: Any) -> Any:
    return [cells.name(each) for each in (value if isinstance(value, list | tuple) else [value])]


Names = Annotated[tuple[str, ...], BeforeValidator(_as_names)]


class Variable(Settings):
    """A column of numbers, which has a `range`, or of `categories`."""

    range: tuple[FiniteFloat, FiniteFloat] | None = None
    unit: str = ""
    categories: Names = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.range) == bool(self.categories):
            raise ValueError("give it either a `range` or `categories`.")
        if self.range and self.range[0] >= self.range[1]:
            raise ValueError("give the lower end of its range first.")
        if missing := [each for each in self.categories if cells.category(each) is None]:
            raise ValueError(f"`{missing[0]}` marks a missing value, so it cannot be a category.")
        return self

    def column(self, name: str) -> Column:
        """Return the column scaled by what is declared. A range becomes −2 to 2."""
        if self.range is None:
            known = tuple(dict.fromkeys(filter(None, map(cells.category, self.categories))))
            return Column(name=name, kind="category", categories=known, flag_missing=True)
        low, high = self.range
        mean, scale = (low + high) / 2, (high - low) / 4
        return Column(name=name, kind="number", mean=mean, scale=scale, flag_missing=True)


class Label(Settings):
    """What the model predicts: one of some `classes`, or numbers in a `range`."""

    column: Names = ()
    classes: Names = ()
    event: Annotated[str, BeforeValidator(cells.name)] | None = None
    range: tuple[FiniteFloat, FiniteFloat] | None = None
    unit: str = ""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.classes and self.range:
            raise ValueError("give it either `classes` or a `range`.")
        if len(set(self.classes)) < len(self.classes):
            raise ValueError("one of its classes is given twice.")
        if self.range and self.range[0] >= self.range[1]:
            raise ValueError("give the lower end of its range first.")
        if self.event is not None and (len(self.classes) != 2 or self.event not in self.classes):
            raise ValueError("its `event` must be one of two `classes`.")
        return self


class Schema(Settings):
    """The content of a schema file. Data that is no table has only a `label`."""

    label: Label = Label()
    columns: dict[str, Variable] = Field(default_factory=dict)
    """The model's inputs, by their names in lower case."""

    @field_validator("columns")
    @classmethod
    def _by_key(cls, columns: dict[str, Variable]) -> dict[str, Variable]:
        keyed = {cells.key(name): variable for name, variable in columns.items()}
        if len(keyed) < len(columns):
            raise ValueError("two of them differ only in case or spaces.")
        return dict(sorted(keyed.items()))

    @model_validator(mode="after")
    def _check(self) -> Self:
        if both := [name for name in self.label.column if cells.key(name) in self.columns]:
            raise ValueError(f"`{both[0]}` is the label, so it cannot be among the columns too.")
        if self.columns and not self.label.column:
            raise ValueError('name the label\'s column, as in `label.column = "disease"`.')
        return self

    @classmethod
    def of(cls, setting: str) -> Self:
        """Return the schema that `data.schema` gives: a file's path, or the content as JSON."""
        if sources.is_inline(setting):
            return cls.model_validate_json(setting)
        table = sources.read_toml(Path(setting), _LAYOUT)
        try:
            return cls.from_table(table)
        except InputError as error:
            raise InputError(f"{setting}: {error}", code="data.bad-schema") from None

    def as_setting(self) -> str:
        """Return the content as one line, in which a run stores it and sends it to its sites."""
        return self.model_dump_json(exclude_defaults=True)

    def declared_columns(self) -> tuple[Column, ...]:
        return tuple(variable.column(name) for name, variable in self.columns.items())

    def names(self) -> set[str]:
        """Return the names of all classes and categories."""
        categories = (name for column in self.declared_columns() for name in column.categories)
        return {*self.label.classes, *categories}

    def scaling(self, kind: str) -> Scaling:
        """Return the scaling that follows from the schema alone, for this kind of target."""
        target = None if kind == "class" else Target(kind=kind)
        if kind == "numbers" and self.label.range:
            own, count = Variable(range=self.label.range).column(""), len(self.label.column) or 1
            target = Target(kind=kind, means=(own.mean,) * count, scales=(own.scale,) * count)
        return Scaling(columns=self.declared_columns(), target=target)

    def on_classes(self, found: list[str]) -> list[str]:
        """Return the mismatch of these classes with the schema's, if there is one."""
        known = {name.casefold() for name in self.label.classes}
        if not known or not (unknown := [at for at in found if at.casefold() not in known]):
            return []
        return [
            f"The label has {listed(unknown, 12)}, but the schema has "
            f"{listed(self.label.classes, 12)}. Map them with data.recode=[OLD:NEW]."
        ]


def refuse_mismatches(source: str, mismatches: list[str]) -> None:
    if mismatches:
        lines = "".join(f"\n- {each}" for each in dict.fromkeys(mismatches))
        raise InputError(f"{source} does not fit the schema:{lines}", code="data.schema-mismatch")
