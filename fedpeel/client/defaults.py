"""The defaults that follow from a run's data."""

from pathlib import Path

from fedpeel import data
from fedpeel.experiment import Experiment
from fedpeel.models import ModelSettings
from fedpeel.runs.folder import RunFolder
from fedpeel.runs.store import as_bad_input


def suited(experiment: Experiment, dataset: data.Dataset) -> Experiment:
    """Return the experiment with the defaults that follow from the data."""
    shape = dataset.input_shape
    image = {"channels": shape[0], "size": shape[1]} if dataset.pixels else {}
    volumes = bool(dataset.window) and len(shape) > 3
    per_pixel = experiment.task.target_spec.per_pixel
    model = _as_its_weights_were_trained(experiment.model)
    if not model.name:
        model = model.model_copy(update={"name": experiment.strategy.default_model(shape)})
    model = model.suited_to(shape, dataset.pixels, per_pixel, volumes)
    return experiment.with_values(
        data=experiment.data.model_copy(update=image),
        partition=experiment.partition.suited_to(dataset.has_domains, experiment.seed),
        model=experiment.strategy.suited_model(model),
        schedule=experiment.schedule.fitted_to(experiment.rounds),
    )


def _as_its_weights_were_trained(model: ModelSettings) -> ModelSettings:
    """Return the settings with the scaling of pixels of the run that its weights come from."""
    folder = RunFolder(Path(model.weights or "").parent)
    if model.normalize is not None or not model.weights or not folder.has_begun():
        return model
    with as_bad_input("model.weights: "):
        manifest = folder.manifest()
    assert manifest is not None
    return model.model_copy(update={"normalize": bool(manifest.settings["model"].get("normalize"))})
