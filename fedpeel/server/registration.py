"""Settling a deployed run's population: which sites begin it, or go on with it."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedpeel import data
from fedpeel.client.preflight import population_of, suited
from fedpeel.client.runtime import ClientRuntime
from fedpeel.data import codings
from fedpeel.data.partitions import Automatic, ByDomain
from fedpeel.data.targets import Targets
from fedpeel.errors import InputError, RunError
from fedpeel.experiment import Experiment
from fedpeel.runs.folder import RunFolder
from fedpeel.runs.manifest import Manifest
from fedpeel.server.members import Members
from fedpeel.text import counted, listed
from fedpeel.transport.messages import Agreement, Population, Registration
from fedpeel.transport.registrar import Registrar


def register(given: Experiment, registrar: Registrar, earlier: Manifest | None) -> Population:
    """`earlier` is the last commit of a run that is resumed."""
    _refuse_what_needs_pooled_data(given)
    members, notes = _resumed(given, registrar, earlier) if earlier else _begun(given, registrar)
    sites = {name: site for name, site in registrar.sites.items() if name in members.digests}
    tried = _trial(given, members)
    changes = {
        "notes": notes + notes_on(given, sites, registrar) + tried.notes,
        "nodes": {name: registrar.nodes[name] for name in sites},
    }
    return members.applied_to(tried).model_copy(update=changes)


def admitted(members: Members, registrar: Registrar) -> tuple[Members, list[str]]:
    """With each new site that fits, and a note on every one. None can stop the run."""
    refusals = {name: failure.message for name, failure in registrar.failures.items()}
    notes = []
    for name in sorted(registrar.sites.keys() - members.digests.keys()):
        try:
            members = members.joined_by(registrar.sites[name])
            notes.append(f"{name} joins the run.")
        except InputError as error:
            refusals[name] = str(error)
    strangers = sorted(refusals.keys() - members.digests.keys())
    return members, notes + [f"{name} does not join: {refusals[name]}" for name in strangers]


def notes_on(
    given: Experiment, sites: Mapping[str, Registration], registrar: Registrar
) -> list[str]:
    notes = []
    for name, site in sorted(sites.items()):
        own = [f"has {counted(site.warnings, 'warning')} about its data, in its own log."]
        own = own * bool(site.warnings) + ["sends no layer analysis."] * (not site.analysis)
        notes += [f"{name} {note}" for note in own + site.notes]
    if given.task.target == "class" and not given.data.classes:
        notes += codings.notes_on({name: _held_classes(sites[name]) for name in sorted(sites)})
    if unbound := sorted(sites.keys() & registrar.unbound):
        notes.append(
            f"No key is bound to the name of {listed(unbound)}, so another site could take it. "
            "`fedpeel enrol` binds them."
        )
    return notes


def _begun(given: Experiment, registrar: Registrar) -> tuple[Members, list[str]]:
    """With the named sites, or `clients` of them, or else those that are connected."""
    registrar.wait_for(given.sites, 0 if given.sites else given.clients or 1)
    sites = registrar.sites
    _require_answers(given, registrar)
    if not (given.sites or given.join) and len(sites) != (given.clients or len(sites)):
        raise InputError(
            f"clients={given.clients}, but {listed(sorted(sites))} are connected. "
            "Choose among them with sites=[A,B]."
        )
    return Members.first(given, sites), []


def _resumed(
    given: Experiment, registrar: Registrar, earlier: Manifest
) -> tuple[Members, list[str]]:
    """A site that is not there is offline, as in any round, unless `sites` leaves it out."""
    old = list(earlier.problem.clients)
    more = not given.sites and (given.clients or 0) > len(old)
    registrar.wait_for(given.sites or old, (given.clients or 0) * more)
    if given.sites:
        _require_answers(given, registrar)
    members = (
        Members.stored(given, earlier, earlier.membership)
        if earlier.membership
        else _recovered(given, registrar, earlier)
    )
    for name, site in registrar.sites.items():
        if members.digests.get(name, site.dataset) != site.dataset:
            raise InputError(
                f"{name}'s data has changed since the run began. Restore it, go on without that "
                "site by sites=[…], or start a new run from this one's models, with "
                f"init={given.out}"
            )
    members, notes = admitted(members, registrar)
    for name in given.sites:
        if name not in members.digests:
            raise InputError(next(note for note in notes if note.startswith(f"{name} ")))
    for name in (name for name in old if name not in registrar.sites):
        why = registrar.failures[name].message if name in registrar.failures else "not connected."
        notes.append(f"{name} has left the run." if given.sites else f"{name} is away: {why}")
    return members, notes


def _recovered(given: Experiment, registrar: Registrar, earlier: Manifest) -> Members:
    """Return the members of a run that has no record of them. Every site has to be there."""
    old = earlier.problem.clients
    if missing := [name for name in old if name not in registrar.sites]:
        raise InputError(
            f"This run is of an earlier release, so its first resume needs {listed(missing)} too. "
            f"Or start a new run from its models, with init={given.out}"
        )
    members = Members.first(given, {name: registrar.sites[name] for name in old})
    if members.digest != earlier.data:
        raise InputError(
            "A site's data has changed since the run began, or an earlier release misread it. "
            f"Restore it, or start a new run from this one's models, with init={given.out}"
        )
    return members


def _require_answers(given: Experiment, registrar: Registrar) -> None:
    if failures := registrar.failures:
        by_cause: dict[str, list[str]] = {}
        for name in sorted(failures):
            by_cause.setdefault(failures[name].message, []).append(name)
        lines = [f"{listed(names, 20)}: {cause}" for cause, names in by_cause.items()]
        if registrar.sites:
            lines.append(f"To run with the others: sites=[{','.join(sorted(registrar.sites))}]")
        refused = all(each.kind in ("input", "refused") for each in failures.values())
        raise (InputError if refused else RunError)("\n".join(lines))
    if missing := [name for name in given.sites if name not in registrar.sites]:
        raise RunError(f"{listed(missing)} did not connect. `fedpeel status` shows all sites.")


def _refuse_what_needs_pooled_data(experiment: Experiment) -> None:
    needing = {
        f"strategy={experiment.strategy.name}": experiment.strategy.pools_data,
        f"partition={experiment.partition.name}": not isinstance(
            experiment.partition, Automatic | ByDomain
        ),
        "data.holdout": experiment.data.holdout,
        "The study other-domains": "other-domains" in experiment.analysis.studies,
    }
    for setting in filter(needing.get, needing):
        raise InputError(f"{setting} needs the data in one place. Leave it out, or simulate.")


def _trial(given: Experiment, members: Members) -> Population:
    """The trial step runs here, on blank samples, which saves an exchange."""
    blank, rows = _blank(members.agreement), np.arange(2)
    share = {split: rows if split == "train" else rows[:0] for split in data.SPLITS}
    experiment = suited(given, blank).with_values(device="cpu")
    shares = dict.fromkeys(members.digests, share)
    tried = population_of(ClientRuntime(experiment, blank, shares, RunFolder(Path())))
    table = json.loads(tried.experiment) | {"device": given.device}  # each site chooses its own
    return tried.model_copy(update={"experiment": json.dumps(table)})


def _held_classes(site: Registration) -> set[str]:
    counts = site.info.class_counts.values()
    return {site.classes[label] for own in counts for label in own if label != data.UNLABELLED}


def _blank(agreement: Agreement) -> data.Dataset:
    preparation, zeros = agreement.preparation, np.zeros(2, np.int64)
    shape, pixels = preparation.shape, preparation.kind == "image"
    inputs = np.zeros(
        (2, *shape[1:], shape[0]) if pixels else (2, *shape),
        "uint8" if pixels else preparation.dtype,
    )
    names = ["", ""], list(agreement.classes), list(agreement.domains)
    blank = data.Dataset("", inputs, pixels, zeros, zeros, zeros, zeros, zeros, *names, notes=[])
    if target := preparation.target:
        sides = shape[1:] if target.kind == "mask" else (len(blank.classes),)
        values = np.zeros((2, *sides), np.uint8) + (target.means or 0)
        blank = replace(blank, targets=Targets(target.kind, values, blank.classes))
    return replace(blank, fitted=preparation, fields=preparation.fields, window=preparation.window)
