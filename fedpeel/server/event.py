"""Which of two classes is the event, whose average precision AUPRC is."""

from collections import Counter

from fedpeel.data.spellings import is_yes_or_no
from fedpeel.errors import InputError
from fedpeel.experiment import Experiment
from fedpeel.text import suggest
from fedpeel.transport.population import Population


def with_event(experiment: Experiment, population: Population) -> tuple[Experiment, Population]:
    """Return the experiment with its `event`, and the population with a word on a guess.

    Of 0 and 1, or no and yes, it is the second. Of two other names it is the rarer.
    """
    classes, event, schema = population.classes, experiment.event, experiment.data.study
    if event is None and schema and schema.label.event in classes:
        experiment = experiment.with_values(event=(event := schema.label.event))
    has_event = len(classes) == 2 and experiment.task.target_spec.is_class
    if event is not None and not (has_event and event in classes):
        problem = suggest(event, classes) if has_event else "It needs data with two classes."
        raise InputError(
            f"`event={event}` is not possible. {problem} Or leave the key out.",
            code="data.no-such-class",
        )
    if event or not has_event or all(at.isdecimal() or is_yes_or_no(at) for at in classes):
        return experiment, population
    counts: Counter[int] = Counter()
    for client in population.clients:
        for split in client.class_counts.values():
            counts.update(split)
    event = classes[0] if counts[0] < counts[1] else classes[1]
    guesses = [*population.guesses, f"event: `{event}`"]
    return experiment.with_values(event=event), population.model_copy(update={"guesses": guesses})
