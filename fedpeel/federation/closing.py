"""After the last round, every client merges the aggregate and keeps that model."""

from fedpeel.federation import sampling, tally, wire
from fedpeel.federation.attendance import Attendance
from fedpeel.federation.coordinator import Coordinator
from fedpeel.runs.manifest import Manifest


def close(coordinator: Coordinator, manifest: Manifest) -> Manifest:
    """Export the clients' models, and add their scores and the confusion matrices to metrics.csv.

    Those rows lie beyond the committed length of the table, so extending the run removes them.
    """
    folder, roster, kept = coordinator.folder, coordinator.plan.roster, manifest.kept()
    server = coordinator.workspace.lend(kept, coordinator.load)
    clients = [
        Attendance(who, kept.clients.get(who.name, ""))
        for who in sampling.largest_first(server.clients)
    ]
    offers, exports = coordinator.offers(server, clients), {}
    exhibits = list(coordinator.plan.experiment.strategy.exhibits(server))
    for client, reply in coordinator.ask(
        wire.EXPORT, "export", clients, offers, round=server.round, illustrator=clients[0].who.name
    ):
        client.add_measurements(reply)
        exhibits += reply.header.exhibits
        if reply.header.failure:
            coordinator.report(reply.header.failure, f"{client.who.name} has no final model")
        else:
            exports[client.who.name] = reply.header.export
    final = tally.Tally(kept.round, roster, clients)
    manifest = folder.commit(manifest.model_copy(update={"exports": exports}), {})
    folder.sweep(manifest)
    confusion = folder.server.load(manifest.confusion)
    matrices = tally.confusion_rows(manifest.last.round, confusion, roster.classes)
    folder.append(manifest, "metrics", [*matrices, *final.rows])
    if exhibits:
        folder.attach("exhibits", exhibits)
    return manifest
