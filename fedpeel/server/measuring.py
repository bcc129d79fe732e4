"""Asking the clients to score and to study their post models, after a round's aggregation."""

from collections.abc import Sequence

from fedpeel.runs.manifest import Snapshot
from fedpeel.server.coordinator import Coordinator
from fedpeel.server.milestones import Measurements
from fedpeel.server.participant import Participant
from fedpeel.server.scheduler import largest_first
from fedpeel.transport.messages import EVALUATE, STUDY, Failure, MeasureRequest, MeasuringReply


def measure_post_models(
    coordinator: Coordinator,
    end: Snapshot,
    sampled: Sequence[Participant],
    due: Measurements,
    studied: Sequence[str],
) -> list[Participant]:
    """Add the measurements to the clients. Return those that are scored without having trained."""
    trained = [client for client in sampled if client.ok]
    idle = _idle(coordinator, end, sampled) if due.all_clients else []
    server = coordinator.runtime.restore(end, coordinator.get)

    def request(client: Participant) -> MeasureRequest:
        return MeasureRequest(
            setup=coordinator.setup,
            client=client.who.name,
            round=server.round,
            analyse=due.analyse,
            pre_state=client.pre_state,
        )

    def ask(kind: str, activity: str, done: str, clients: list[Participant]) -> None:
        if not clients:
            return
        trees, activity = coordinator.payloads(server, clients), f"round {end.round}: {activity}"
        replies = coordinator.ask(kind, MeasuringReply, activity, request, clients, trees)
        for client, reply in replies:
            client.add_measurements(reply)
            if reply.header.failure:
                report_unmeasured(coordinator, end.round, client, reply.header.failure, done)

    ask(EVALUATE, "measure", "scored", trained + idle)
    measured = [each for each in trained if each.pre_state and "post" in each.statistics]
    ask(STUDY, "study", "studied", [each for each in measured if each.who.name in studied])
    return idle


def report_unmeasured(
    coordinator: Coordinator,
    round: int,
    client: Participant,
    failure: Failure,
    done: str = "scored",
) -> None:
    coordinator.report(failure, f"round {round}: {client.who.name} is not {done}")


def _idle(
    coordinator: Coordinator, end: Snapshot, sampled: Sequence[Participant]
) -> list[Participant]:
    """Return the clients whose update does not count in this round, but which can be asked."""
    skipped = {client.who for client in sampled if client.ok}
    if coordinator.plan.population.agreement:
        # A site that has timed out is still busy, and one that has refused would refuse again.
        unreachable = "offline", "timeout", "refused"
        skipped |= {at.who for at in sampled if at.failure and at.failure.kind in unreachable}
    others = largest_first([who for who in coordinator.runtime.taking_part if who not in skipped])
    return [Participant(who, end.clients.get(who.name, ""), end.version) for who in others]
