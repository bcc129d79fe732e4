"""One round on the server: ask, check, aggregate, and measure what that did."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from fedpeel.errors import RunError, describe
from fedpeel.models.origins import without
from fedpeel.randomness import seeded
from fedpeel.runs.manifest import Snapshot
from fedpeel.server import metrics, sampling
from fedpeel.server.coordinator import Coordinator
from fedpeel.server.noisy_mean import noisy_mean
from fedpeel.server.participant import Participant
from fedpeel.server.schedule import RoundSchedule
from fedpeel.server.secure import SecureSum, check_keys
from fedpeel.strategies import sums
from fedpeel.strategies.rules.cosines import Baseline
from fedpeel.strategies.server import Extra, Hook, ReadOnce, Server, Update
from fedpeel.training.client import Profile
from fedpeel.transport.messages import EVALUATE, STUDY, TRAIN, Failure, Message, Reply
from fedpeel.trees import Tree, copied, first_non_finite, moved, size_in_bytes
from fedpeel.updates.compression import restored
from fedpeel.updates.secure.protocol import FEWEST_CLIENTS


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
        self._left_out: list[str] = []
        self._stop: Exception | None = None

    def run(self) -> Snapshot:
        self._require_enough()
        if self._experiment.masks_updates and 0 < len(self._present()) < FEWEST_CLIENTS:
            self.warnings.append(f"round {self.number}: too few are present for a secure sum.")
            for client in self.clients:
                client.absent = True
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
        if self._trained and (accountant := self._coordinator.accountant):
            charged = accountant.charge(client.who.name for client in clients)
            for client in clients:
                client.mechanism = charged[client.who.name]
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
        """Under secure aggregation or the server's noise there is one, which stands for all."""
        experiment = self._experiment
        try:
            updates: Iterable[Update] = self._accepted(server, replies)
            if experiment.masks_updates:
                updates = [self._secure_sum(server, list(updates))]
            if experiment.dp.protects("client"):
                mechanism = next(each.mechanism for each in self.clients if each.mechanism)
                expected = experiment.clients_a_round(len(self._coordinator.runtime.taking_part))
                current, clip = experiment.strategy.weights(server.modules), experiment.dp.clip
                updates = [noisy_mean(updates, current, clip, mechanism.noise, expected)]
            yield from updates
        except Exception as error:
            self._stop = error  # a strategy that catches it cannot make the round count
            raise

    def _accepted(
        self, server: Server, replies: Iterator[tuple[Participant, Message[Reply]]]
    ) -> Iterator[Update]:
        for client, reply in replies:
            if update := self._accept(server, client, reply):
                yield update
            elif client.failure:
                event = f"round {self.number}: {client.who.name} is left out"
                self._coordinator.report(client.failure, event)
        self._require_enough()

    def _secure_sum(self, server: Server, announced: list[Update]) -> Update:
        """The answers to `train` have only had the clients' public keys."""
        strategy, clients = self._experiment.strategy, self._present()
        equal = [1 / len(clients)] * len(clients) * self._experiment.dp.protects("client")
        total = SecureSum(self._coordinator, self.number, clients, self._require_enough).run(
            [update.payload["keys"].cpu() for update in announced],
            equal or sums.weights_of(strategy, self.number, announced),
        )
        summed = [client.who for client in self._present()]
        update = sums.as_update(total, summed, strategy.weights(server.modules))
        return replace(update, payload=self._completed(update.payload, self._left_out))

    def _completed(self, payload: Tree, left_out: list[str]) -> Tree:
        """On the server's device, and with the frozen weights that did not travel."""
        runtime = self._coordinator.runtime
        payload = moved(payload, runtime.device)
        if left_out:
            payload["weights"] |= copied(
                {at: runtime.frozen[at] for at in left_out}, runtime.device
            )
        return payload

    def _accept(self, server: Server, client: Participant, reply: Message[Reply]) -> Update | None:
        """Decode and check a reply. Only then does the client's new state count."""
        header = reply.header
        client.failure = header.failure
        if header.failure:
            return None
        self._pass_on(header.notes)
        client.bytes_up += size_in_bytes(reply.payload)
        client.flops += header.flops
        client.seconds += header.seconds
        experiment, sent, payload = self._experiment, self._sent[client.who.name], reply.payload
        in_clear = self._trained and not experiment.masks_updates
        try:
            if experiment.masks_updates:
                check_keys(payload)
                self._left_out = header.left_out
            elif self._trained and experiment.compresses:
                payload = restored(experiment.compression, payload, sent, header.left_out)
            payload = self._completed(payload, [] if experiment.masks_updates else header.left_out)
            update = Update(client.who, header.task_loss, payload)
            if path := first_non_finite(payload):
                client.failure = Failure(kind="non-finite", message=f"{path} holds NaN or infinity")
                return None
            if in_clear:
                experiment.strategy.check(server, sent, update)
        except Exception as error:
            reason = describe(error).removeprefix("ValueError: ")
            client.failure = Failure(kind="rejected", message=reason)
            return None
        client.state, client.pre_state = header.state, header.pre_state
        client.secrets = header.secrets
        client.task_loss = client.task_loss if header.task_loss is None else header.task_loss
        client.add_measurements(reply)
        if in_clear and self._due.analyse:
            self.records += metrics.agreement_rows(self.number, update, self._weights_at_start)
        if header.unmeasured:
            self._report_unmeasured(client, header.unmeasured)
        return update

    def _pass_on(self, notes: list[str]) -> None:
        """Tell the user those of a client's notes that are new to the run."""
        self.warnings += [note for note in notes if note not in self._coordinator.said]
        self._coordinator.said.update(notes)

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
            self._pass_on(reply.header.notes)
            if reply.header.failure:
                done = "studied" if kind == STUDY else "scored"
                self._report_unmeasured(client, reply.header.failure, done)

    def _report_unmeasured(
        self, client: Participant, failure: Failure, done: str = "scored"
    ) -> None:
        self._coordinator.report(failure, f"round {self.number}: {client.who.name} is not {done}")
