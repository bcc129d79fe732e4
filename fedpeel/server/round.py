"""One round on the server: ask, check, aggregate, and measure what that did."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from fedpeel.errors import RunError, describe
from fedpeel.models.origins import without
from fedpeel.randomness import seeded
from fedpeel.runs.manifest import Snapshot
from fedpeel.server import metrics, sampling
from fedpeel.server.coordinator import Coordinator
from fedpeel.server.participant import Participant
from fedpeel.server.schedule import RoundSchedule
from fedpeel.strategies.rules.cosines import Baseline
from fedpeel.strategies.server import Extra, Hook, ReadOnce, Server, Update
from fedpeel.training.client import Profile
from fedpeel.transport.messages import EVALUATE, STUDY, TRAIN, Failure, Message, Reply
from fedpeel.trees import Tree, copied, first_non_finite, moved, size_in_bytes


class Round:
    """Nothing that it does counts until its snapshot is committed."""

    def __init__(self, coordinator: Coordinator, start: Snapshot, due: RoundSchedule) -> None:
        self.number = start.round + 1
        self._coordinator, self._start = coordinator, start
        self._experiment = experiment = coordinator.plan.experiment
        self._due = due
        sampled = sampling.sample(experiment, coordinator.runtime.taking_part, self.number)
        self.clients = [Participant(who, start.clients.get(who.name, "")) for who in sampled]
        for client in self.clients:
            client.absent = sampling.drops_out(experiment, client.who, self.number)
        present = [client.who.name for client in self.clients if not client.absent]
        self._studied = present[: experiment.analysis.clients] if due.study else []
        self.idle: list[Participant] = []
        """Those that are scored although no update of theirs counts in this round."""
        self.records: list[dict[str, Any]] = []
        self.warnings: list[str] = []
        self.unresumable = ""
        self._sent: dict[str, Tree] = {}
        self._pending: Iterator[Update] = iter(())
        self._trained = False
        self._stop: Exception | None = None

    def run(self) -> Snapshot:
        self._require_enough()
        unchanged = self._start.model_copy(update={"round": self.number})
        end = self._train() if self._present() else unchanged
        if self._due.evaluate:
            self._evaluate(end)
        return end

    def _train(self) -> Snapshot:
        runtime, strategy = self._coordinator.runtime, self._experiment.strategy
        present = [client.who for client in self._present()]
        server = runtime.restore(self._start, self._coordinator.load)
        server = replace(server, present=present, _exchange=self._exchange)
        server.lr = self._experiment.lr_in(self.number)
        with seeded(self._experiment.seed, self.number, "round"):
            strategy.round(server)
        self._drain()
        if not self._trained:
            raise RunError(f"`round` of {strategy.name} must end by asking `train`.")
        self.records += server.records
        self.unresumable = server.unresumable
        self.warnings += [f"round {self.number}: {text}" for text in server.warnings]
        accepted = {client.who.name: client.state for client in self._present()}
        return runtime.save(server, self._start.clients | accepted, self._coordinator.keep)

    def _evaluate(self, end: Snapshot) -> None:
        runtime, trained = self._coordinator.runtime, self._present()
        if self._due.all_clients:
            done = {each.who for each in self.clients if each.ok or self._is_unreachable(each)}
            others = sampling.largest_first([who for who in runtime.taking_part if who not in done])
            self.idle = [Participant(who, end.clients.get(who.name, "")) for who in others]
        after = runtime.restore(end, self._coordinator.load)
        if trained or self.idle:
            self._measure(after, EVALUATE, "measure", trained + self.idle)
        measured = [each for each in trained if each.pre_state and "post" in each.statistics]
        if studied := [each for each in measured if each.who.name in self._studied]:
            self._measure(after, STUDY, "study", studied)

    def _is_unreachable(self, client: Participant) -> bool:
        """A site that has timed out is still busy, and one that has refused would again."""
        deployed, failure = self._coordinator.plan.population.agreement, client.failure
        return bool(deployed and failure and failure.kind in ("offline", "timeout", "refused"))

    @cached_property
    def _weights_at_start(self) -> Baseline:
        coordinator = self._coordinator
        weights, runtime = coordinator.load(self._start.weights), coordinator.runtime
        trained = {name: weights[name] for name in weights if name not in runtime.frozen}
        return Baseline(moved(trained, runtime.device))

    def _present(self) -> list[Participant]:
        return [client for client in self.clients if client.ok]

    def _exchange(
        self, server: Server, hook: Hook, extra: Extra, of: Sequence[Profile] | None
    ) -> Iterator[Update]:
        strategy, name = self._experiment.strategy, getattr(hook, "__name__", "")
        if getattr(strategy, name, None) != hook:
            raise TypeError("server.ask takes a method of the strategy itself, such as self.train")
        self._drain()
        if self._trained:
            raise RuntimeError("`train` must be the last thing that a round asks")
        if of is not None:
            self.clients = [client for client in self.clients if client.who in of or not client.ok]
        clients, continues, self._trained = self._present(), bool(self._sent), name == "train"
        payloads = [{}] * len(clients) if continues else self._coordinator.payloads(server, clients)
        trees = [own | extra(each.who) for each, own in zip(clients, payloads, strict=True)]
        for client, tree in zip(clients, trees, strict=True):
            client.bytes_down += size_in_bytes(without(self._coordinator.runtime.frozen, tree)[0])
            self._sent[client.who.name] = self._sent.get(client.who.name, {}) | tree
        replies = self._coordinator.ask(
            TRAIN,
            f"round {self.number}: {name}",
            clients,
            trees,
            round=self.number,
            hook=name,
            continues=continues,
            evaluate=self._due.evaluate,
            analyse=self._due.analyse,
            studied=self._studied,
        )
        self._pending = self._updates(server, replies)
        return ReadOnce(self._pending)

    def _updates(
        self, server: Server, replies: Iterator[tuple[Participant, Message[Reply]]]
    ) -> Iterator[Update]:
        try:
            for client, reply in replies:
                if update := self._accept(server, client, reply):
                    yield update
                elif client.failure:
                    event = f"round {self.number}: {client.who.name} is left out"
                    self._coordinator.report(client.failure, event)
            self._require_enough()
        except Exception as error:
            self._stop = error  # a strategy that catches it cannot make the round count
            raise

    def _accept(self, server: Server, client: Participant, reply: Message[Reply]) -> Update | None:
        """Decode and check a reply. Only then does the client's new state count."""
        header = reply.header
        client.failure = header.failure
        if header.failure:
            return None
        self.warnings += [note for note in header.notes if note not in self._coordinator.said]
        self._coordinator.said.update(header.notes)
        client.bytes_up += size_in_bytes(reply.payload)
        client.flops += header.flops
        client.seconds += header.seconds
        payload, sent = moved(reply.payload, self._coordinator.runtime.device), self._sent
        try:
            if self._trained:
                payload = self._experiment.codec.decode(payload, sent[client.who.name])
            if header.left_out:
                frozen = {name: self._coordinator.runtime.frozen[name] for name in header.left_out}
                payload["weights"] |= copied(frozen, self._coordinator.runtime.device)
            update = Update(client.who, header.task_loss, payload)
            if path := first_non_finite(payload):
                client.failure = Failure(kind="non-finite", message=f"{path} holds NaN or infinity")
                return None
            if self._trained:
                self._experiment.strategy.check(server, sent[client.who.name], update)
        except Exception as error:
            reason = describe(error).removeprefix("ValueError: ")
            client.failure = Failure(kind="rejected", message=reason)
            return None
        client.state, client.pre_state = header.state, header.pre_state
        client.task_loss = client.task_loss if header.task_loss is None else header.task_loss
        client.add_measurements(reply)
        if self._trained and self._due.analyse:
            self.records += metrics.agreement_rows(self.number, update, self._weights_at_start)
        if header.unmeasured:
            self._report_unmeasured(client, header.unmeasured)
        return update

    def _drain(self) -> None:
        """Receive the answers that the strategy had no use for."""
        deque(self._pending, maxlen=0)
        if self._stop:
            raise self._stop

    def _require_enough(self) -> None:
        least, left = self._experiment.min_clients, len(self._present())
        asked = sum(not client.absent for client in self.clients)
        needed = least if isinstance(least, int) else math.ceil(round(least * asked, 9))
        if left >= needed:
            return
        failed = [client for client in self.clients if client.failure]
        first = (failed or [client for client in self.clients if client.absent])[0]
        message = (
            f"Round {self.number} has usable answers from {left} of {len(self.clients)} clients, "
            f"and min-clients={least} needs {needed}. {first.who.name}: {first.status}."
        )
        kinds = {client.failure.kind for client in failed if client.failure}
        if "non-finite" in kinds:
            lr = self._experiment.lr
            message += f" Training has diverged: start a new run with a lower lr than {lr:g}."
        if "timeout" in kinds:
            message += " If the clients are only slow, resume with a higher timeout."
        raise RunError(message)

    def _measure(
        self, server: Server, kind: str, activity: str, clients: list[Participant]
    ) -> None:
        replies = self._coordinator.ask(
            kind,
            f"round {self.number}: {activity}",
            clients,
            self._coordinator.payloads(server, clients),
            round=server.round,
            analyse=self._due.analyse,
        )
        for client, reply in replies:
            client.add_measurements(reply)
            if reply.header.failure:
                done = "studied" if kind == STUDY else "scored"
                self._report_unmeasured(client, reply.header.failure, done)

    def _report_unmeasured(
        self, client: Participant, failure: Failure, done: str = "scored"
    ) -> None:
        self._coordinator.report(failure, f"round {self.number}: {client.who.name} is not {done}")
