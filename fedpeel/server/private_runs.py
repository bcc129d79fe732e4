"""What a new run under differential privacy has to settle, so that its ε covers its models."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedpeel.accounting import Curve, composed
from fedpeel.data.preparation import Preparation, Scaling
from fedpeel.errors import InputError
from fedpeel.experiment import Experiment
from fedpeel.runs.folder import RunFolder
from fedpeel.runs.manifest import Manifest
from fedpeel.runs.store import as_bad_input
from fedpeel.text import listed
from fedpeel.training.noise import PrivacySettings
from fedpeel.transport.population import Population, spec_of

_LONGEST_STEP, _STEP_FACTOR = 0.1, 9  # chosen on validation data: benchmarks/protection-lr.toml


def declared_scaling(experiment: Experiment) -> Scaling | None:
    """Return the scaling that a private run takes from its schema, in place of a fitted one."""
    schema, task = experiment.data.study, experiment.task
    if not (experiment.dp.epsilon and schema):
        return None
    if task.target_spec.continuous and not schema.label.range:
        return None
    return schema.scaling(task.target)


def require_declared(layout: Preparation, scaling: Scaling | None) -> None:
    """Refuse data whose model would hold means or categories that are fitted without noise."""
    continuous = spec_of(layout).continuous
    if not (layout.columns or continuous) or (scaling and layout.fits(scaling)):
        return
    wanted = [column.name for column in layout.columns]
    if continuous:
        wanted.insert(0, "the label")
    raise InputError(
        "Under dp, the scaling and the categories cannot be taken from the data. Declare the range "
        f"or the categories of {listed(wanted, 20)} in a file, and name it in data.schema. "
        "docs/schema.md shows one.",
        code="privacy.needs-schema",
    )


def settled(experiment: Experiment, population: Population, has_rate: bool) -> Experiment:
    """Return a new private run's settings: without studies, and with a suitable δ and rate."""
    _refuse_what_has_no_noise(experiment, population)
    if experiment.dp.level == "sample" and experiment.optimizer == "sgd" and not has_rate:
        experiment = experiment.with_values(lr=_rate(experiment.dp, max(population.parameters)))
    dp, analysis, units = experiment.dp, experiment.analysis, len(population.clients)
    if dp.level == "sample":
        units = sum(client.groups or client.samples("train") for client in population.clients)
    delta = min(dp.delta, float(f"1e-{math.ceil(math.log10(10 * units))}"))
    if dp.level == "sample" and population.agreement:
        evaluate = experiment.evaluate.model_copy(update={"every": experiment.rounds})
        experiment = experiment.with_values(evaluate=evaluate)
        analysis = analysis.model_copy(update={"every": 0})
    elif analysis.every:  # they fit probes and remedies to the training samples
        analysis = analysis.model_copy(update={"studies": ()})
    return experiment.with_values(dp=dp.model_copy(update={"delta": delta}), analysis=analysis)


def _rate(dp: PrivacySettings, parameters: int) -> float:
    """Return DP-SGD's default rate. The noise's norm grows with √parameters, and falls with ε."""
    assert dp.epsilon is not None
    step = min(_LONGEST_STEP, _STEP_FACTOR * dp.epsilon / math.sqrt(parameters))
    return float(f"{step / dp.clip:.2g}")


def protected(experiment: Experiment, population: Population) -> str:
    """Return what a new run's ε hides: a `sample`, a `patient` or a `client`."""
    has_patients = any(client.groups for client in population.clients)
    return "patient" if has_patients and experiment.dp.level == "sample" else experiment.dp.level


def inherited(experiment: Experiment, population: Population) -> Curve:
    """Return what was spent on the models that a run starts from.

    A run that has trained on the same data without noise is refused, since no ε would hold.
    """
    return composed(_curves(experiment.as_table(), experiment, population, set()))


def _curves(
    settings: dict[str, Any], experiment: Experiment, population: Population, seen: set[Path]
) -> Iterator[Curve]:
    """Yield the curve of each private run behind these settings, however many lie between."""
    weights = Path(settings["model"].get("weights", ""))
    sources = [weights.parent] if weights.is_file() else []
    sources += [Path(settings["init"])] if settings.get("init") else []
    for path in sources:
        if path in seen or not (folder := RunFolder(path)).has_begun():
            continue
        seen.add(path)
        with as_bad_input():
            manifest, spending = folder.manifest(), folder.spending()
        assert manifest is not None
        if spending and spending.protected == protected(experiment, population):
            yield spending.curve()
        elif _has_same_data(folder, manifest, experiment, population):
            raise InputError(
                f"This run starts from {path}, which has trained on the same data without this "
                "guarantee, so no ε would hold. Leave out `init` and `model.weights`, or `dp`.",
                code="privacy.start-not-private",
            )
        else:
            yield from _curves(manifest.settings, experiment, population, seen)


def _has_same_data(
    folder: RunFolder, manifest: Manifest, experiment: Experiment, population: Population
) -> bool:
    if manifest.at_sites and population.agreement:
        return any(client.name in manifest.problem.clients for client in population.clients)
    split = folder.split()
    is_equal = split is not None and split.dataset == population.dataset
    return is_equal or manifest.settings["data"]["name"] == experiment.data.name


def _refuse_what_has_no_noise(experiment: Experiment, population: Population) -> None:
    if experiment.dp.level != "sample":
        return
    if experiment.capabilities.personalises:
        raise InputError(
            f"strategy={experiment.strategy.name} personalises each client's model without noise, "
            "which ε would not cover. Choose another, and leave out strategy.adapt.",
            code="strategy.cannot-be-protected",
        )
    if population.agreement and (experiment.patience or experiment.keep == "best"):
        raise InputError(
            "Under dp a site sends one noisy score, after the last round. Leave out `patience` and "
            "keep=best.",
            code="privacy.unsupported",
        )
