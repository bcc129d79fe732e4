"""A deployed node: the name, the data and the folder that its --node-config gives it."""

import json
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np

from fedpeel.data import DATASETS, Dataset
from fedpeel.errors import InputError, RunError
from fedpeel.experiment import Experiment
from fedpeel.runs.files import write_whole
from fedpeel.runs.folder import RunFolder
from fedpeel.settings import Settings, sources
from fedpeel.training import hardware
from fedpeel.transport import flower
from fedpeel.transport.messages import Agreement, Request, Setup

_EXAMPLE = """--node-config "name='north' data='/data' state='/state'\""""


class ClientContext(Settings):
    name: str
    """The client's."""
    data: str
    """Anything that `data=` takes. The experiment's own is ignored."""
    state: str
    """A folder that outlasts the node, for its private state and its final models."""
    analysis: bool = True
    """Whether the layer analysis and the studies may leave the site."""

    @classmethod
    def of(cls, config: Mapping[str, object]) -> Self:
        flat = sources.with_absolute_paths(dict(config), sources.beside(Path()), DATASETS)
        try:
            return cls.from_table(flat)
        except InputError as error:
            raise InputError(f"{error} Start the SuperNode with {_EXAMPLE}.") from None

    def experiment(self, setup: Setup) -> Experiment:
        """The server's, on this site's data, with this machine's defaults."""
        table = json.loads(flower.localised(setup.experiment))
        table["data"]["name"] = self.data
        if setup.agreement and setup.agreement.model_files:
            described = self.folder(setup).path / "model"
            described.mkdir(exist_ok=True)
            for name, text in setup.agreement.model_files:
                write_whole(described / Path(name).name, text.encode())
            table["model"]["name"] = str(described)
        experiment = Experiment.from_table(table)
        return experiment.with_values(
            device=hardware.choose_device(experiment.device),
            threads=experiment.threads or hardware.choose_threads(hardware.this_machine(), 1),
        )

    def load_data(self, experiment: Experiment, setup: Setup) -> Dataset:
        """Warnings and errors can name files and quote cells, so they go to the site's own log."""
        tokenizer = setup.agreement.preparation.tokenizer if setup.agreement else setup.tokenizer
        try:
            return experiment.load_data(part=True, tokenizer=tokenizer)
        except InputError as error:
            print(f"error: {error}", file=sys.stderr)
            raise InputError(
                "Its data cannot be loaded. The site's log says why, as does `fedpeel data` there."
            ) from None

    def domains(self, dataset: Dataset) -> list[str]:
        return dataset.domain_names if dataset.has_domains else [self.name]

    def as_agreed(self, dataset: Dataset, agreement: Agreement) -> Dataset:
        """With the federation's indices for classes and domains, and its preparation."""
        domains = np.array([agreement.domains.index(name) for name in self.domains(dataset)])
        return replace(
            dataset.numbered_like(agreement.classes, self.name),
            domains=domains[dataset.domains],
            domain_names=list(agreement.domains),
            fitted=agreement.preparation,
        )

    def folder(self, setup: Setup) -> RunFolder:
        if not re.fullmatch(r"\w[\w-]*", setup.folder):
            raise RunError(f"The server names no folder for the run, but {setup.folder!r}.")
        folder = RunFolder(Path(self.state).expanduser().resolve() / setup.folder, durable=True)
        folder.make_stores()
        return folder


def tidy(folder: RunFolder, request: Request) -> None:
    """Delete what no commit names, unless a later round has overtaken the request."""
    mark, latest = folder.checkpoint / "round", 0
    with suppress(OSError, ValueError):
        latest = int(mark.read_text())
    if request.round > latest:
        write_whole(mark, str(request.round).encode())
        manifest = folder.manifest()
        exported = manifest.client_names() if manifest else ()
        folder.clients.sweep([request.state, *request.committed, *exported])
        folder.scratch.sweep()
