"""Round 0."""

import re
import secrets
from dataclasses import replace

from fedpeel.errors import InputError, located
from fedpeel.federation import tally, timetable
from fedpeel.federation.inheriting import Inheritance
from fedpeel.federation.node.site import build_modules
from fedpeel.federation.plan import Plan
from fedpeel.federation.workspace import Workspace
from fedpeel.randomness import seeded
from fedpeel.runs.folder import RunFolder
from fedpeel.runs.manifest import Manifest, Problem, Snapshot
from fedpeel.training.client import Profile
from fedpeel.training.hardware import pinned_threads


class Opening:
    """The strategy starts before anything is written, so a refusal leaves no run behind."""

    def __init__(self, plan: Plan) -> None:
        experiment = plan.experiment
        self._inheritance = Inheritance(plan) if experiment.init else None
        self._server = replace(Workspace(plan).lend(Snapshot(), lambda _: {}), round=0)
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
        folder.clients.sweep()  # a power cut may have damaged what an earlier start left
        states = {}
        if self._inheritance:
            states = self._inheritance.first_states(server, folder)
        elif roster.agreement and plan.experiment.model.is_pretrained():
            states = {who.name: _pretrained_state(plan, folder, who) for who in server.clients}
        label = re.sub(r"\W+", "-", folder.path.name).strip("-")[:80] or "run"
        first = Workspace(plan).save(server, states, folder.server.save)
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
            at_sites=f"{label}-{secrets.token_hex(4)}" if roster.agreement else "",
        )
        rows = {"partition": tally.partition_rows(roster), "metrics": server.records}
        return folder.commit(manifest, {"clients": (), "layers": (), "embeddings": (), **rows})


def _pretrained_state(plan: Plan, folder: RunFolder, who: Profile) -> str:
    """A site fetches no weights, so it is also sent those that will never travel again."""
    resident = plan.experiment.strategy.resident(build_modules(plan.experiment, plan.make, who))
    return folder.clients.save({"modules": resident} if resident else {})
