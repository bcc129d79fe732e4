"""`fedpeel list`: show the available choices, from their docstrings and typed fields."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fedpeel.comparison.labels import shown
from fedpeel.config import Catalogue, Component, Settings, sources
from fedpeel.config.base import hyphenated
from fedpeel.data import DATASETS, PARTITIONS, DataSettings
from fedpeel.errors import InputError, code_of
from fedpeel.experiment import Experiment
from fedpeel.models import MODELS, ModelSettings
from fedpeel.models.deep import classifier_names
from fedpeel.strategies import STRATEGIES
from fedpeel.strategies.adaptations import ADAPTATIONS
from fedpeel.strategies.rules import RULES
from fedpeel.tasks import TASKS
from fedpeel.text import suggest
from fedpeel.training.schedules import SCHEDULES
from fedpeel.updates.codecs import CODECS

CATALOGUES: dict[str, Catalogue[Any]] = {
    "strategies": STRATEGIES,
    "rules": RULES,
    "adaptations": ADAPTATIONS,
    "partitions": PARTITIONS,
    "schedules": SCHEDULES,
    "tasks": TASKS,
    "codecs": CODECS,
}


def lines(kind: str, name: str | None) -> list[str]:
    """Return the lines that list one kind of thing, or that describe the one called `name`."""
    if name is not None:
        name = sources.with_absolute_paths({"": name}, sources.beside(Path()), ())[""]
    if kind == "settings":
        return _columns(row for row in keys(Experiment, "") if row[0].startswith(name or ""))
    if kind == "datasets":
        return _datasets(name)
    if kind == "models":
        if name:
            return _model(name)
        return _columns((_docstrings(MODELS) | _torchvision_models()).items())
    if kind not in CATALOGUES:
        kinds = [*CATALOGUES, "models", "datasets", "settings"]
        raise InputError(
            f"There is no list of `{kind}`. {suggest(kind, kinds)}", code="command.unknown-name"
        )
    catalogue = CATALOGUES[kind]
    if name is None:
        others = {name: f"Installed: {at}" for name, at in catalogue.installed().items()}
        return _columns((_docstrings(catalogue.entries) | others).items())
    try:
        component = catalogue.find(name)
    except ValueError as error:
        raise InputError(str(error), code=code_of(error, "command.unknown-name")) from None
    return [inspect.getdoc(component) or "", "", *_columns(keys(component, f"{catalogue.kind}."))]


def _datasets(name: str | None) -> list[str]:
    about = {each: known.about for each, known in DATASETS.items()}
    if not name:
        return _columns(about.items())
    if name not in about:
        raise InputError(
            f"There is no data set `{name}`. {suggest(name, about)}", code="command.unknown-name"
        )
    return [about[name], "", *_columns(keys(DataSettings, "data."))]


def _torchvision_models() -> dict[str, str]:
    return {name: "From torchvision." for name in classifier_names() if name not in MODELS}


def _model(name: str) -> list[str]:
    settings = ModelSettings.from_table({"name": name})
    options = [
        (f"model.{key}", "" if option.default is option.empty else _written(option.default), "")
        for key, option in settings.options().items()
    ]
    return [inspect.getdoc(settings.function()) or "", "", *_columns(options)]


def keys(
    settings: type[Settings], prefix: str, defaults: Settings | None = None
) -> Iterator[tuple[str, str, str]]:
    """Yield the key, default and description of each setting, nested ones included."""
    for name, field in settings.model_fields.items():
        if not settings.has_key(name):
            continue
        key, default = (prefix + hyphenated(name)).removesuffix(".name"), field.default
        default = getattr(defaults, name, default)
        if isinstance(default, Component) or not isinstance(default, Settings):
            about = " ".join(settings.description_of(name).split())
            yield key, "(needed)" if field.is_required() else _written(default), about
        if isinstance(default, Settings):
            yield from keys(type(default), f"{key}.", default)


def _written(value: Any) -> str:
    """Return a value as it is written on the command line."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    return shown(value)


def _docstrings(things: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: (inspect.getdoc(thing) or "").partition("\n")[0] for name, thing in things.items()
    }


def _columns(rows: Iterable[tuple[str, ...]]) -> list[str]:
    table = list(rows)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
