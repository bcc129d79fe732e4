"""Round 0: the strategy's `start`, and the first commit."""

import re
import secrets
from dataclasses import replace

from fedpeel.errors import InputError, located
from fedpeel.randomness import seeded
from fedpeel.runs.folder import RunFolder
from fedpeel.runs.manifest import Manifest, Problem, Snapshot
from fedpeel.server import metrics, schedule
from fedpeel.server.plan import Plan
from fedpeel.server.runtime import ServerRuntime
from fedpeel.server.warm_start import WarmStart
from fedpeel.training.client import Profile
from fedpeel.training.hardware import pinned_threads


class Start:
    """The strategy starts before anything is written, so a refusal leaves no run behind."""

    def __init__(self, plan: Plan) -> None:
        experiment = plan.experiment
        self._warm_start = WarmStart(plan) if experiment.init else None
        self._server = replace(ServerRuntime(plan).restore(Snapshot(), lambda _: {}), round=0)
        if self._warm_start:
            self._warm_start.load(self._server)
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
        server, population = self._server, plan.population
        folder.keep_code(plan.code)
        folder.keep_texts(server.files)
        folder.clients.sweep()  # a power cut may have damaged what an earlier start left
        states = {}
        if self._warm_start:
            states = self._warm_start.first_states(server, folder)
        elif population.agreement and plan.experiment.model.is_pretrained():
            states = {who.name: _pretrained_state(plan, folder, who) for who in server.clients}
        label = re.sub(r"\W+", "-", folder.path.name).strip("-")[:80] or "run"
        first = ServerRuntime(plan).save(server, states, folder.server.save)
        manifest = Manifest(
            settings=plan.experiment.as_table(),
            problem=Problem(
                classes=population.classes,
                preparation=population.preparation.model_dump(mode="json"),
                clients={who.name: who.samples for who in server.clients},
            ),
            data=population.shares,
            code=plan.code,
            objects=plan.objects,
            last=first,
            unresumable=server.unresumable,
            history=schedule.history(plan.experiment, {}, first),
            notes=population.notes + self.warnings,
            at_sites=f"{label}-{secrets.token_hex(4)}" if population.agreement else "",
        )
        rows = {"partition": metrics.partition_rows(population), "metrics": server.records}
        return folder.commit(manifest, {"clients": (), "layers": (), "embeddings": (), **rows})


def _pretrained_state(plan: Plan, folder: RunFolder, who: Profile) -> str:
    """A site fetches no weights, so it is also sent those that will never travel again."""
    resident = plan.experiment.strategy.resident(plan.experiment.build_modules(plan.make, who))
    return folder.clients.save({"modules": resident} if resident else {})
