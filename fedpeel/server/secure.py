"""The server's part in a secure aggregation: three exchanges after the clients have trained."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from fedpeel.errors import RunError
from fedpeel.server.coordinator import Coordinator
from fedpeel.server.participant import Participant
from fedpeel.strategies import sums
from fedpeel.transport.messages import MASK, SHARE, UNMASK, Failure, SecureReply, SecureRequest
from fedpeel.trees import Tensors, Tree, leaves, same_shapes, size_in_bytes
from fedpeel.updates.secure import fixed_point, protocol
from fedpeel.updates.secure.primitives import SEALED_BYTES, SEED_BYTES
from fedpeel.updates.secure.stage import require_bytes
from fedpeel.updates.update import Update

_GREATEST_ERROR = 1e-5


def secure_update(
    coordinator: Coordinator,
    round: int,
    clients: list[Participant],
    announced: list[Update],
    current: Tensors,
    require_enough: Callable[[], None],
) -> Update:
    """Return the clients' sum as one update. `announced` has their answers with public keys."""
    experiment, offers = coordinator.plan.experiment, [at.last_reply.offer for at in clients]
    if all(offers):
        log_weights = [offer.log_weight for offer in offers if offer]
    elif experiment.dp.protects("client"):
        log_weights = [0.0] * len(clients)
    else:
        log_weights = [sums.log_weight(experiment.strategy, round, each) for each in announced]
    keys = [update.payload["keys"].cpu() for update in announced]
    total = SecureSum(coordinator, round, clients, require_enough).run(keys, log_weights)
    summed = [client for client in clients if client.ok]
    told, profiles = summed[0].last_reply, [client.who for client in summed]
    update = Update.of_all(profiles, sums.with_class_means(total), current, told.dtypes)
    return replace(update, payload=coordinator.runtime.completed(update.payload, told.left_out))


@dataclass
class SecureSum:
    coordinator: Coordinator
    round: int
    clients: list[Participant]
    """The clients that have trained. One that drops out before it sends its terms has failed."""
    require_enough: Callable[[], None]
    _signatures: dict[str, str] = field(default_factory=dict)

    def run(self, keys: list[torch.Tensor], log_weights: list[float]) -> Tree:
        """Return the sum of the terms that arrive, with the weighted parts as means."""
        try:
            everybody = list(range(len(self.clients)))
            self._require(everybody, protocol.FEWEST_CLIENTS, "have trained")
            boxes = self._share(everybody, torch.stack(keys), log_weights)
            weights = protocol.weights_among(log_weights, list(boxes))
            self._note_cap(log_weights, list(boxes))
            total, layout, came = self._mask(boxes)
            self.require_enough()  # or the server would learn a sum that it has no use for
            weight = sum(weights[at] for at in came)
            is_exact = len(came) * fixed_point.STEP <= _GREATEST_ERROR * weight
            if not (is_exact and protocol.hides_all([weights[at] for at in came])):
                raise RunError(
                    f"Round {self.round}: the weights of the clients that are left are too uneven "
                    "for a secure sum. The server has learnt no sum. Resume to go on.",
                    code="round.too-few-answers",
                )
            answers = self._unmask(list(boxes), came)
        finally:
            for client in self.clients:
                self.coordinator.forget_secrets(client)
        listed = protocol.rows_of(torch.stack(keys))
        protocol.remove_masks(total, listed, list(boxes), came, answers)
        found = fixed_point.decoded(total, layout)
        for _, tensor in leaves({key: found[key] for key in protocol.MEANS if key in found}):
            tensor /= weight
        return found

    def _note_cap(self, log_weights: list[float], senders: list[int]) -> None:
        shares = torch.tensor([log_weights[at] for at in senders], dtype=torch.float64).softmax(0)
        if shares.max() > 0.5 + _GREATEST_ERROR:
            name = self.clients[senders[int(shares.argmax())]].who.name
            self.coordinator.note(
                f"{name} would outweigh all others together. Its weight is capped at half, so that "
                "the secure sum hides its update."
            )

    def _share(
        self, everybody: list[int], keys: torch.Tensor, log_weights: list[float]
    ) -> dict[int, torch.Tensor]:
        def check(answer: Tree) -> None:
            require_bytes(answer, "shares", len(keys), SEALED_BYTES)

        told = {"keys": keys, "log-weights": torch.tensor(log_weights, dtype=torch.float64)}
        answers = self._ask(SHARE, everybody, [told] * len(keys), check)
        boxes = {position: answer["shares"] for position, answer in answers}
        self._require(list(boxes), protocol.fewest_terms(len(keys)), "have shared their keys")
        return boxes

    def _mask(self, boxes: dict[int, torch.Tensor]) -> tuple[fixed_point.Vector, Tree, list[int]]:
        total, layout, came = np.zeros(0, np.int64), Tree(), list[int]()

        def check(answer: Tree) -> None:
            if {each.dtype for _, each in leaves(answer) if each.numel()} != {torch.int64}:
                raise ValueError("its terms are not masked")
            same_shapes(layout or answer, answer)

        told = [
            {
                "senders": torch.tensor(list(boxes)),
                "shares": torch.stack([rows[position] for rows in boxes.values()]),
            }
            for position in boxes
        ]
        for position, answer in self._ask(MASK, list(boxes), told, check):
            terms = fixed_point.in_a_row(answer)
            total, layout = np.add(total, terms, out=total) if came else terms, answer
            came.append(position)
        self._require(came, protocol.fewest_terms(len(self.clients)), "have sent their updates")
        return total, layout, came

    def _unmask(self, senders: list[int], came: list[int]) -> dict[int, list[bytes]]:
        def check(answer: Tree) -> None:
            require_bytes(answer, "shares", len(senders), SEED_BYTES)

        answers = self._ask(UNMASK, came, [{"came": torch.tensor(came)}] * len(came), check)
        shares = {position: protocol.rows_of(answer["shares"]) for position, answer in answers}
        self._require(list(shares), protocol.threshold(len(self.clients)), "have helped to unmask")
        return shares

    def _ask(
        self, kind: str, positions: list[int], told: Sequence[Tree], check: Callable[[Tree], None]
    ) -> Iterator[tuple[int, Tree]]:
        clients, step = [self.clients[at] for at in positions], kind.rpartition(".")[2]
        activity = f"round {self.round}: {step}"
        replies = self.coordinator.ask(kind, SecureReply, activity, self._request, clients, told)
        for position, tree, (client, reply) in zip(positions, told, replies, strict=True):
            self.coordinator.forget_secrets(client)
            client.secrets, failure = reply.header.secrets, reply.header.failure
            client.bytes_down += size_in_bytes(tree)
            client.bytes_up += size_in_bytes(reply.payload)
            client.seconds += reply.header.seconds
            try:
                if not failure:
                    check(reply.payload)
            except ValueError as error:
                failure = Failure(kind="rejected", message=str(error))
            if not failure:
                if reply.header.signature:
                    self._signatures[client.who.name] = reply.header.signature
                yield position, reply.payload
            elif kind == UNMASK:
                event = f"{activity}: {client.who.name} has not answered, but its update counts"
                self.coordinator.report(failure, event)
            else:
                client.drop(failure)
                self.coordinator.report(failure, f"{activity}: {client.who.name} is left out")

    def _request(self, client: Participant) -> SecureRequest:
        return SecureRequest(
            setup=self.coordinator.setup,
            client=client.who.name,
            round=self.round,
            secrets=client.secrets,
            offers=[at.last_reply.offer for at in self.clients if at.last_reply.offer],
            signatures=self._signatures,
        )

    def _require(self, left: list[int], needed: int, done: str) -> None:
        if len(left) < needed:
            too_large = [
                at.failure for at in self.clients if at.failure and at.failure.kind == "non-finite"
            ]
            cure = "Resume when more can take part."
            if too_large:
                cure = f"{too_large[0].message}. Scale the inputs down, or lower lr, in a new run."
            raise RunError(
                f"Round {self.round}: only {len(left)} clients {done}, and secure aggregation "
                f"needs {needed}. The server has learnt no sum. {cure}",
                code="round.too-few-answers",
            )
