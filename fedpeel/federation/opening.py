"""Round 0."""

from dataclasses import replace

from fedpeel.errors import InputError, located
from fedpeel.federation import tally, timetable
from fedpeel.federation.coordinator import Workspace
from fedpeel.federation.inheriting import Inheritance
from fedpeel.federation.plan import Plan
from fedpeel.randomness import seeded
from fedpeel.runs.folder import RunFolder
from fedpeel.runs.manifest import Manifest, Problem, Snapshot


class Opening:
    """The strategy starts before anything is written, so a refusal leaves no run behind."""

    def __init__(self, plan: Plan, folder: RunFolder) -> None:
        self._plan, self._folder, experiment = plan, folder, plan.experiment
        self._inheritance = Inheritance(plan) if experiment.init else None
        self._workspace = Workspace(plan, folder)
        self._server = replace(self._workspace.lend(Snapshot()), round=0)
        if self._inheritance:
            self._inheritance.load(self._server)
        try:
            with seeded(experiment.seed, "start"):
                experiment.strategy.start(self._server)
        except InputError:
            raise
        except Exception as error:
            name = experiment.strategy.name
            raise InputError(f"strategy={name}: `start` failed: {located(error)}") from None
        self.warnings = self._server.warnings

    def commit(self) -> Manifest:
        plan, folder, server, roster = self._plan, self._folder, self._server, self._plan.roster
        folder.keep_code(plan.code)
        folder.keep_texts(server.files)
        states = self._inheritance.first_states(server, folder) if self._inheritance else {}
        first = self._workspace.save(server, states)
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
