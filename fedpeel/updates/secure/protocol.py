"""The four steps at a client, and the server's removal of the masks.

A client hides its terms under a mask of its own, and under one for each other client, which cancel
in the sum. Both seeds are shared among all. The server is given the shares of the own mask of a
client whose terms came, or of the pairwise masks of one whose terms did not, and never both.

Each step takes what the one before has left, and returns its answer and what it leaves. Clients are
known by their positions in the list of public keys.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fedpeel.cipher import KEY_BYTES, derived
from fedpeel.errors import RefusedError
from fedpeel.trees import Tree
from fedpeel.updates.secure import fixed_point, primitives
from fedpeel.updates.secure.primitives import SEED_BYTES

FEWEST_CLIENTS = 3
"""The fewest clients in a sum. Of two, each could subtract its own update from it."""
ROUND_REPEATED = "privacy.round-repeated"
"""The code with which a site refuses a round whose sum it has already been in."""
MEANS = ("weights", "rule")
"""The branches of the terms that a client's weight applies to."""
_MOST_WEIGHT = 0.7  # of the sum, after drop-outs. Before them, a weight is capped at half.


def threshold(clients: int) -> int:
    """Return how many shares recover a seed: a majority, which two groups cannot both have."""
    return clients // 2 + 1


def fewest_terms(clients: int) -> int:
    return max(FEWEST_CLIENTS, threshold(clients))


def weights_among(log_weights: Sequence[float], senders: Sequence[int]) -> list[float]:
    """Return every client's weight in the sum. No sender weighs more than the others together."""
    largest = max(log_weights)
    weights = [math.exp(each - largest) for each in log_weights]
    heaviest = max(senders, key=weights.__getitem__)
    others = math.fsum(weights[at] for at in senders if at != heaviest)
    weights[heaviest] = min(weights[heaviest], others)
    total = math.fsum(weights)
    return [each / total if total else 0.0 for each in weights]


def hides_all(weights: Sequence[float]) -> bool:
    """Return whether a sum with these weights is far enough from any one of its terms."""
    return max(weights) < _MOST_WEIGHT * math.fsum(weights)


def advertise(terms: Tree) -> tuple[Tree, Tree]:
    """Make new keys: one for messages between clients, and one for their pairwise masks."""
    seeds = [primitives.new_seed() for _ in range(2)]
    keys = as_rows([b"".join(map(primitives.public_key, seeds))])[0]
    return {"keys": keys}, {"terms": terms, "seeds": as_rows(seeds), "keys": keys}


def share(held: Tree, told: Tree) -> tuple[Tree, Tree]:
    """Answer everybody's `keys` and `log-weights` with two sealed shares for each client."""
    require("keys" in held, "it is not at that step")
    keys, own = rows_of(told["keys"]), rows_of(held["keys"][None])[0]
    require(len(keys) >= FEWEST_CLIENTS, f"a round needs {FEWEST_CLIENTS} clients")
    require(own in keys and len(set(keys)) == len(keys), "its keys are not listed once")
    (messages, pairs), me, own_mask = rows_of(held["seeds"]), keys.index(own), primitives.new_seed()
    shares = [primitives.shares_of(at, threshold(len(keys)), len(keys)) for at in (own_mask, pairs)]
    boxes = [
        primitives.sealed(_message_key(messages, key, me, other), first + second)
        for other, (key, first, second) in enumerate(zip(keys, *shares, strict=True))
    ]
    return {"shares": as_rows(boxes)}, {
        "terms": held["terms"],
        "seeds": as_rows([messages, pairs, own_mask]),
        "everybody": told["keys"],
        "log-weights": told["log-weights"],
        "position": torch.tensor(me),
    }


def mask(held: Tree, told: Tree) -> tuple[Tree, Tree]:
    """Answer the `senders` and their `shares` with the client's weighted and masked terms."""
    require("log-weights" in held, "it is not at that step")
    keys, me, senders = rows_of(held["everybody"]), int(held["position"]), told["senders"].tolist()
    _require_enough(senders, range(len(keys)), me, len(keys))
    messages, pairs, own_mask = rows_of(held["seeds"])
    shares = [
        primitives.opened(_message_key(messages, keys[sender], sender, me), box)
        for sender, box in zip(senders, rows_of(told["shares"]), strict=True)
    ]
    weights = weights_among(held["log-weights"].tolist(), senders)
    vector = fixed_point.encoded(held["terms"], dict.fromkeys(MEANS, weights[me]), len(senders))
    masks = [_pairwise(pairs, me, keys[other], other) for other in senders if other != me]
    primitives.add_masks(vector, [(_own(own_mask), 1), *masks])
    return fixed_point.shaped(vector, held["terms"]), {
        "senders": told["senders"],
        "shares": as_rows(shares),
        "position": held["position"],
        "everybody": held["everybody"],
        "weights": torch.tensor(weights, dtype=torch.float64),
    }


def unmask(held: Tree, told: Tree) -> tuple[Tree, Tree]:
    """Answer the list of those whose terms `came` with one share of each sender's seeds."""
    require("senders" in held, "it is not at that step")
    senders, came = held["senders"].tolist(), told["came"].tolist()
    _require_enough(came, senders, int(held["position"]), len(held["everybody"]))
    require(hides_all(held["weights"][came].tolist()), "one client has most of the weight")
    shares = [
        both[:SEED_BYTES] if sender in came else both[SEED_BYTES:]
        for sender, both in zip(senders, rows_of(held["shares"]), strict=True)
    ]
    return {"shares": as_rows(shares)}, {}


def remove_masks(
    total: fixed_point.Vector,
    keys: list[bytes],
    senders: list[int],
    came: list[int],
    answers: Mapping[int, list[bytes]],
) -> None:
    """At the server, from the sum of the terms that `came`, with the answers to `unmask`."""
    enough, masks = dict(list(answers.items())[: threshold(len(keys))]), []
    for row, sender in enumerate(senders):
        seed = primitives.recovered({holder: shares[row] for holder, shares in enough.items()})
        if sender in came:
            masks.append((_own(seed), -1))
        else:  # what it would have added cancels the others' masks with it
            masks += [_pairwise(seed, sender, keys[other], other) for other in came]
    primitives.add_masks(total, masks)


def as_rows(texts: list[bytes]) -> Tensor:
    return torch.from_numpy(np.stack([np.frombuffer(text, np.uint8) for text in texts]))


def rows_of(rows: Tensor) -> list[bytes]:
    return [row.tobytes() for row in rows.numpy()]


def _message_key(seed: bytes, others: bytes, sender: int, recipient: int) -> bytes:
    return primitives.agreed(seed, others[:KEY_BYTES], f"shares from {sender} to {recipient}")


def _pairwise(seed: bytes, own: int, others: bytes, other: int) -> tuple[bytes, int]:
    return primitives.agreed(seed, others[KEY_BYTES:], "pairwise mask"), 1 if own < other else -1


def _own(seed: bytes) -> bytes:
    return derived(seed, "own mask")


def _require_enough(named: list[int], known: Iterable[int], me: int, clients: int) -> None:
    distinct = len(set(named)) == len(named)
    require(distinct and me in named and set(named) <= set(known), "the list of clients is wrong")
    require(len(named) >= fewest_terms(clients), "too few clients are left")


def require(holds: bool, otherwise: str) -> None:
    """Refuse to go on with the protocol, for the reason `otherwise`."""
    if not holds:
        raise RefusedError(
            f"It has stopped the secure aggregation, since {otherwise}.",
            code="privacy.protocol-broken",
        )
