"""Round 0."""

from dataclasses import replace
from pathlib import Path

from fedpeel.errors import InputError, located
from fedpeel.federation import tally, timetable
from fedpeel.federation.coordinator import Workspace
from fedpeel.federation.inheriting import Inheritance
from fedpeel.federation.plan import Plan
from fedpeel.randomness import seeded
from fedpeel.runs.folder import RunFolder
from fedpeel.runs.manifest import Manifest, Problem, Snapshot
from fedpeel.training.hardware import pinned_threads


class Opening:
    """The strategy starts before anything is written, so a refusal leaves no run behind."""

    def __init__(self, plan: Plan) -> None:
        experiment = plan.experiment
        self._inheritance = Inheritance(plan) if experiment.init else None
        nowhere = Workspace(plan, RunFolder(Path()))  # the empty snapshot names no file
        self._server = replace(nowhere.lend(Snapshot()), round=0)
        if self._inheritance:
            self._inheritance.load(self._server)
        try:
            with pinned_threads(experiment.threads or 1), seeded(experiment.seed, "start"):
                experiment.strategy.start(self._server)
        except InputError:
            raise
        except Exception as error:
            name = experiment.strategy.name
            raise InputError(f"strategy={name}: `start` failed: {located(error)}") from None
        self.warnings = self._server.warnings

    def commit(self, plan: Plan, folder: RunFolder) -> Manifest:
        server, roster = self._server, plan.roster
        folder.keep_code(plan.code)
        folder.keep_texts(server.files)
        states = self._inheritance.first_states(server, folder) if self._inheritance else {}
        first = Workspace(plan, folder).save(server, states)
        manifest = Manifest(
            settings=plan.experiment.as_table(),
            problem=Problem(
                classes=roster.classes,
                preparation=roster.preparation.model_dump(mode="json"),
                clients={who.name: who.samples for who in server.clients},
            ),
            data=roster.shares,
            code=plan.code,
            objects=plan.objects,
            last=first,
            unresumable=server.unresumable,
            history=timetable.history(plan.experiment, {}, first),
            notes=roster.notes + self.warnings,
        )
        rows = {"partition": tally.partition_rows(roster), "metrics": server.records}
        return folder.commit(manifest, {"clients": (), "layers": (), "embeddings": (), **rows})
