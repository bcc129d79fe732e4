"""From a request's `Setup` to the `Site` that serves it."""

import json
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from fedpeel import data
from fedpeel.data.shares import whole_share
from fedpeel.errors import RunError
from fedpeel.experiment import Experiment
from fedpeel.federation import wire
from fedpeel.federation.node.premises import Premises
from fedpeel.federation.node.site import Site
from fedpeel.federation.protocol import Setup
from fedpeel.runs.folder import RunFolder
from fedpeel.settings import code, fingerprints

_current: dict[tuple[Setup, str], Site] = {}
_temporary = ExitStack()


def site_for(setup: Setup, config: Mapping[str, object]) -> Site:
    """`config` is a deployed node's. The last site is kept for the next request."""
    key = setup, repr(config)
    if key not in _current:
        forget()
        for file in fingerprints.changed(own_code(setup)):
            raise RunError(
                f"{file} has changed during the run. The run folder has a copy in code/."
            )
        code.forget_edited_files()
        _current[key] = (
            _deployed(setup, Premises.of(config)) if setup.agreement else _simulated(setup)
        )
    return _current[key]


def forget() -> None:
    _current.clear()
    _temporary.close()


def own_code(setup: Setup) -> dict[str, str]:
    return {wire.localised(file): digest for file, digest in setup.code}


def _simulated(setup: Setup) -> Site:
    experiment = Experiment.from_table(json.loads(setup.experiment))
    dataset = data.open_cached(setup.dataset) or experiment.load_data()
    _require_unchanged(dataset, setup.dataset, experiment)
    path = setup.folder or _temporary.enter_context(tempfile.TemporaryDirectory(prefix="fedpeel-"))
    folder = RunFolder(Path(path))
    if not setup.folder:
        folder.make_stores()
    return Site.simulated(experiment, dataset, folder)


def _deployed(setup: Setup, premises: Premises) -> Site:
    assert setup.agreement is not None
    experiment, name, digests = (
        premises.experiment(setup),
        premises.name,
        dict(setup.agreement.sites),
    )
    if name not in digests:
        raise RunError(f"The run began without a site named {name}.")
    dataset = data.open_cached(digests[name]) or premises.load_data(experiment)
    _require_unchanged(dataset, digests[name], experiment)
    dataset = premises.as_agreed(dataset, setup.agreement)
    share = whole_share(dataset, experiment.data, experiment.partition_seed, name)
    site = Site(experiment, dataset, {name: share}, premises.folder(setup), list(digests))
    site.make = replace(site.make, pretrained=False)  # the server sends such weights
    site.may_analyse = premises.analysis
    return site


def _require_unchanged(dataset: data.Dataset, digest: str, experiment: Experiment) -> None:
    if dataset.digest != digest:
        raise RunError(f"The data in {experiment.data.name} has changed during the run.")
