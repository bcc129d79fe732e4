"""Expanding settings that have several values into the list of a comparison's runs."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from fedpeel.comparison.labels import is_tunable, shown, spelled
from fedpeel.config import Catalogue, Settings, sources
from fedpeel.config.base import hyphenated
from fedpeel.config.sources import Flat, Sweep
from fedpeel.data import PARTITIONS
from fedpeel.errors import InputError, code_of
from fedpeel.experiment import Experiment
from fedpeel.models import ModelSettings
from fedpeel.strategies import STRATEGIES
from fedpeel.tasks import TASKS
from fedpeel.text import listed, suggest
from fedpeel.training.schedules import SCHEDULES

MAX_RUNS = 10_000
_CATALOGUES: dict[str, Catalogue[Any]] = {
    each.kind: each for each in (STRATEGIES, PARTITIONS, SCHEDULES, TASKS)
}
_COMPONENTS = (*_CATALOGUES, "model")


@dataclass(frozen=True)
class Trial:
    """One experiment of a comparison, with the labels of `standings.Entry`."""

    experiment: Experiment
    method: str
    settings: str
    condition: str

    def __str__(self) -> str:
        parts = [self.condition, self.method, self.settings, f"seed={self.experiment.seed}"]
        return " ".join(filter(None, parts))

    @property
    def names(self) -> tuple[str, str]:
        """The two names of its row: the method alone, and the method with its swept settings."""
        return self.method, f"{self.method} {self.settings}".strip()


def trials(flat: Flat) -> list[Trial]:
    """Return a trial for each distinct combination of the listed values.

    A component's setting, such as `strategy.mu`, applies only to the components that have it.
    """
    common = dict(flat)
    methods = common.pop("methods", [{}])
    if not (isinstance(methods, list | tuple) and methods and all(map(_is_table, methods))):
        raise InputError(
            "`methods` is a list of tables: start each with [[methods]].",
            code="comparison.bad-methods",
        )
    found: dict[tuple[str, str, str, int], Trial] = {}
    unused = set(common)
    for method in methods:
        own = sources.flatten(method)
        if "out" in own:
            raise InputError(
                "`out` is the folder of the whole comparison: move it to the top.",
                code="comparison.bad-methods",
            )
        for trial, applied in _trials_of(common, own):
            unused -= applied
            place = trial.condition, trial.method, trial.settings, trial.experiment.seed
            if found.setdefault(place, trial) != trial:
                raise InputError(
                    f"Two different runs would be called `{trial}`. "
                    "Give each method a `label`, and each file a name of its own.",
                    code="comparison.ambiguous-label",
                )
            check_count(len(found))
    if unused:
        _refuse_stray(min(unused), [trial.experiment for trial in found.values()])
    for key in ("metric", "stage"):
        if len({getattr(trial.experiment, key) for trial in found.values()}) > 1:
            raise InputError(
                f"A comparison has one `{key}`, so give it a single value. The runs record their "
                "other scores too.",
                code="comparison.not-sweepable",
            )
    return list(found.values())


def only(found: list[Trial], names: Sequence[str]) -> list[Trial]:
    """Return the trials of the named rows, or all of them if none is named."""
    known = dict.fromkeys(name for trial in found for name in trial.names)
    for name in names:
        if name not in known:
            raise InputError(
                f"only={name}: the comparison has no such method. {suggest(name, known)}",
                code="comparison.unknown-method",
            )
    if not names:
        return found
    return [trial for trial in found if set(trial.names) & set(names)]


def overruled(flat: Flat) -> list[str]:
    """Return the top-level keys that have no effect, because every method has its own value."""
    own = [sources.flatten(method) for method in flat.get("methods", [{}])]
    return [key for key in flat if all(key in method for method in own)]


def _refuse_stray(key: str, experiments: list[Experiment]) -> NoReturn:
    """Refuse a key that applies to none of the experiments."""
    owner, _, name = key.partition(".")
    if owner in _CATALOGUES and (holders := _CATALOGUES[owner].having(name)):
        raise InputError(
            f"`{key}` is not a setting of these runs, but of {owner}={listed(holders)}.",
            code="comparison.unused-key",
        )
    valid = {known: None for each in experiments for known in sources.flatten(each.as_table())}
    raise InputError(
        f"`{key}` applies to none of these runs. {suggest(key, valid)}",
        code="comparison.unused-key",
    )


def _trials_of(common: Flat, own: Flat) -> Iterator[tuple[Trial, set[str]]]:
    """Yield each trial of one entry of `methods`, with the keys that the trial uses."""
    label = own.pop("label", None)
    if label is not None and isinstance(own.get("strategy"), list | tuple):
        raise InputError(
            f"The method `{label}` has several strategies: give each its own entry.",
            code="comparison.bad-methods",
        )
    flat = common | own
    # The components are chosen first, since they decide which other keys apply.
    components = {key: _values(key, flat[key], None) for key in _COMPONENTS if key in flat}
    for chosen in _combinations(components):
        fixed = _spread_out(chosen)
        kinds = {key: _kind(key, fixed) for key in flat if key not in chosen}
        applying = [key for key in kinds if kinds[key] is not None or key in own]
        axes = {key: _values(key, flat[key], kinds[key]) for key in applying}
        swept = [key for key, values in (components | axes).items() if len(values) > 1]
        for every in _combinations(axes):
            fitting = [key for key in every if key in own or _fits_rule(key, every | fixed)]
            values = {key: every[key] for key in fitting} | chosen
            yield _labelled(values, swept, own, label), set(values)


def _labelled(values: Flat, swept: list[str], own: Flat, label: str | None) -> Trial:
    experiment = Experiment.from_flat(_spread_out(values))
    varying = [key for key in swept if key in values and key not in ("seed", "strategy")]
    tuned = {key: values[key] for key in varying if key in own or is_tunable(key)}
    return Trial(
        experiment,
        method=str(label or shown(experiment.strategy.name)),
        settings=spelled(_own_settings(values.get("strategy")) | tuned),
        condition=spelled({key: values[key] for key in varying if key not in tuned}),
    )


def _own_settings(strategy: Any) -> Flat:
    """Return the settings that were given with a strategy, if it came as an object or a table."""
    if isinstance(strategy, Settings):
        return {
            hyphenated(name): getattr(strategy, name) for name in sorted(strategy.model_fields_set)
        }
    given = strategy if isinstance(strategy, Mapping) else {}
    return {key: value for key, value in given.items() if key != "strategy"}


def _combinations(axes: Mapping[str, list[Any]]) -> Iterator[Flat]:
    check_count(math.prod(map(len, axes.values())))
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


def _spread_out(values: Flat) -> Flat:
    """Flatten each value that is a component with settings, given as an object or as flat keys."""
    flat: Flat = {}
    for key, value in values.items():
        flat |= value if isinstance(value, Mapping) else sources.flatten({key: value})
    return flat


def _kind(key: str, flat: Flat) -> str | None:
    """Return the key's type as text: "" if it is unknown, None if the chosen component lacks it."""
    owner, _, rest = key.partition(".")
    if not rest:
        return _annotation(Experiment, key)
    name, choice = rest.partition(".")[0], flat.get(owner)
    if owner == "model" and not ModelSettings.has_key(name):
        option = choice and ModelSettings.from_table({"name": choice}).options().get(name)
        return f"{option.annotation} {type(option.default)}" if option else None
    if owner not in _CATALOGUES:
        table = getattr(Experiment.model_fields.get(owner), "default", None)
        return _annotation(type(table), name) if isinstance(table, Settings) else ""
    catalogue = _CATALOGUES[owner]
    saved = owner == "partition" and sources.is_json_file(choice)
    try:
        component = catalogue.find("saved" if saved else choice or next(iter(catalogue.entries)))
    except ValueError as error:
        raise InputError(f"{owner}: {error}", code=code_of(error, "settings.invalid")) from None
    return _annotation(component, name) if component.has_key(name) else None


def _fits_rule(key: str, flat: Flat) -> bool:
    """Return False for a key of a rule or an adaptation that the chosen one does not have."""
    if not key.startswith(("strategy.rule.", "strategy.adapt.")):
        return True
    _, part, name, *_ = key.split(".")
    named: Flat = {at: flat[at] for at in ("strategy", f"strategy.{part}") if at in flat}
    return bool(getattr(Experiment.from_flat(named).strategy, part).has_key(name))


def _annotation(settings: type[Settings], key: str) -> str:
    fields = settings.model_fields.items()
    return next((str(field.annotation) for name, field in fields if hyphenated(name) == key), "")


def _values(key: str, value: Any, kind: str | None) -> list[Any]:
    """Return the values to sweep. For a key that takes a list, only a list of lists is a sweep."""
    if isinstance(value, range):
        value = list(value[: MAX_RUNS + 1])
    if not isinstance(value, list | tuple):
        return [value]
    takes_list = any(word in (kind or "").lower() for word in ("tuple", "list"))
    nested = bool(value) and all(isinstance(item, list | tuple) for item in value)
    if takes_list and not nested and not isinstance(value, Sweep):
        return [value]
    if not value:
        raise InputError(
            f"`{key}` is an empty list: give it a value.", code="comparison.empty-sweep"
        )
    return list(value)


def _is_table(value: Any) -> bool:
    return isinstance(value, Mapping)


def check_count(count: int) -> None:
    if count > MAX_RUNS:
        raise InputError(
            f"The sweep has more than the limit of {MAX_RUNS:,} runs. Sweep fewer values.",
            code="comparison.too-many-runs",
        )
