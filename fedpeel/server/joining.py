"""Sites that join a run which has begun, between two rounds or at a resume."""

from dataclasses import replace

from flwr.serverapp import Grid

from fedpeel.randomness import seeded
from fedpeel.report.display import Display
from fedpeel.runs.folder import RunFolder
from fedpeel.runs.manifest import Manifest, Snapshot
from fedpeel.server import metrics, registration
from fedpeel.server.members import Members
from fedpeel.server.plan import Plan
from fedpeel.server.planning import registrar_for
from fedpeel.server.runtime import ServerRuntime
from fedpeel.server.start import first_states
from fedpeel.server.warm_start import WarmStart


class Newcomers:
    """The sites that connect during a run with `join=true`. Each is asked once per connection."""

    def __init__(self, plan: Plan, manifest: Manifest, grid: Grid, display: Display) -> None:
        self._registrar = registrar_for(grid, plan.experiment, display, manifest.at_sites)
        self._display = display

    def added_to(self, plan: Plan) -> Plan | None:
        """Return the plan with the sites that have just joined, or None if there are none."""
        registrar, old = self._registrar, Members.of(plan.population)
        registrar.ask(but=old.digests)
        members, on_newcomers = registration.admitted(old, registrar)
        new = {name: registrar.sites[name] for name in members.digests.keys() - old.digests.keys()}
        notes = [*on_newcomers.values(), *registration.notes_on(plan.experiment, new, registrar)]
        for note in notes:
            self._display.warn(note)
        nodes = plan.population.nodes | {name: registrar.nodes[name] for name in new}
        registrar.forget()
        if not new:
            return None
        population = plan.population.model_copy(update={"nodes": nodes, "notes": notes})
        experiment = plan.experiment.with_values(clients=len(members.clients))
        return replace(plan, experiment=experiment, population=members.applied_to(population))


def commit_members(plan: Plan, folder: RunFolder, manifest: Manifest) -> Manifest:
    """Give each of the plan's sites that the run lacks its first state, and tell the strategy."""
    population, runtime = plan.population, ServerRuntime(plan)
    new = [who for who in runtime.profiles if who.name not in manifest.problem.clients]
    warm_start = WarmStart(plan) if new and plan.experiment.init else None
    states = first_states(plan, folder, new, warm_start)

    def joined(snapshot: Snapshot) -> Snapshot:
        if not new:
            return snapshot
        server = replace(runtime.restore(snapshot, folder.server.load), round=snapshot.round)
        with seeded(plan.experiment.seed, snapshot.round, "join"):
            plan.experiment.strategy.join(server, new)
        saved = runtime.save(server, snapshot.clients | states, folder.server.save)
        return snapshot.model_copy(
            update=saved.model_dump(include={"weights", "server", "clients"})
        )

    best = manifest.best
    sizes = {who.name: who.samples for who in runtime.profiles}
    changes = {
        "settings": plan.experiment.as_table(),
        "problem": manifest.problem.model_copy(update={"clients": sizes}),
        "data": population.shares,
        "membership": Members.of(population).record(),
        "last": joined(manifest.last),
        "best": joined(best) if best and manifest.kept() is best else best,
        "notes": list(dict.fromkeys([*manifest.notes, *population.notes])),
    }
    names = {who.name for who in new}
    rows = (row for row in metrics.partition_rows(population) if row["client"] in names)
    folder.lay_out(plan.experiment.as_table())
    return folder.commit(manifest.model_copy(update=changes), {"partition": rows})
