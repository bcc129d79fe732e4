"""The steps of secure aggregation, without any training."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from fedpeel.errors import RefusedError
from fedpeel.updates.secure import fixed_point, primitives, protocol


class Session:
    """A server that follows the protocol, with clients that leave where they are told to."""

    def __init__(self, vectors, weights=None):
        self.weights = weights or [1.0] * len(vectors)
        first = [protocol.advertise({"weights": {"w": each}}) for each in vectors]
        self.keys = torch.stack([answer["keys"] for answer, _ in first])
        self.held = [held for _, held in first]

    def ask(self, step, clients, told):
        answers = {}
        for at in clients:
            answers[at], self.held[at] = step(self.held[at], told(at))
        return answers

    def share(self, clients):
        told = {
            "keys": self.keys,
            "log-weights": torch.tensor(self.weights, dtype=torch.float64).log(),
        }
        self.boxes = self.ask(protocol.share, clients, lambda _: told)
        return self

    def mask(self, clients):
        def told(at):
            shares = torch.stack([each["shares"][at] for each in self.boxes.values()])
            return {"senders": torch.tensor([*self.boxes]), "shares": shares}

        answers = self.ask(protocol.mask, clients, told)
        self.masked = {at: fixed_point.in_a_row(each) for at, each in answers.items()}
        return self

    def unmask(self, clients):
        answers = self.ask(
            protocol.unmask, clients, lambda _: {"came": torch.tensor([*self.masked])}
        )
        self.shares = {at: protocol.rows_of(each["shares"]) for at, each in answers.items()}
        total, keys = sum(self.masked.values()), protocol.rows_of(self.keys)
        protocol.remove_masks(total, keys, [*self.boxes], [*self.masked], self.shares)
        return total


@st.composite
def dwindling(draw):
    """Who is left after each step."""
    clients = draw(st.integers(3, 7))
    order, left = draw(st.permutations(range(clients))), [clients]
    for least in (*[protocol.fewest_terms(clients)] * 2, protocol.threshold(clients)):
        left.append(draw(st.integers(least, left[-1])))
    return [sorted(order[:count]) for count in left]


@settings(max_examples=30, deadline=None, derandomize=True)
@given(dwindling(), st.integers(0, 2**32), st.sampled_from([1e-4, 1.0, 1e6]))
def test_the_sum_is_exact_whoever_drops_out_at_whichever_step(left, seed, scale):
    random = np.random.default_rng(seed)
    vectors = scale * random.standard_normal((len(left[0]), 50))
    weights = random.dirichlet(np.ones(len(vectors))).tolist()
    weights = [1 + each / 2 for each in weights]  # none is half of any three
    total = Session(torch.tensor(vectors), weights).share(left[1]).mask(left[2]).unmask(left[3])
    expected = sum(vectors[at] * weights[at] / sum(weights) for at in left[2])
    np.testing.assert_allclose(total / 2**32, expected, rtol=0, atol=4 / 2**32 + 1e-14 * scale)


@given(st.lists(st.integers(1, 10**6), min_size=3, max_size=9))
def test_only_a_weight_above_all_others_together_is_changed_and_that_to_half(sizes):
    found = protocol.weights_among(np.log(sizes).tolist(), range(len(sizes)))
    capped = [min(size, sum(sizes) - size) for size in sizes]
    assert found == pytest.approx([size / sum(capped) for size in capped])


def test_a_client_does_not_unmask_a_sum_that_drop_outs_have_left_to_one_of_them():
    session = Session([torch.ones(3)] * 4, [50, 48, 1, 1]).share(range(4)).mask([0, 2, 3])
    with pytest.raises(RefusedError, match="most of the weight"):
        session.unmask([2])


def looks_uniform(words):
    """Each of the eight bytes by itself, and neighbouring entries together, at p = 1e-7."""
    columns = words.view(np.uint8).reshape(-1, 8).T
    pairs = columns[7, ::2] // 16 * 16 + columns[7, 1::2] // 16
    counts = [np.bincount(each, minlength=256) for each in (*columns, pairs)]
    return min(stats.chisquare(each).pvalue for each in counts) > 1e-7


@pytest.mark.parametrize("values", [torch.zeros(100_000), torch.linspace(-1e6, 1e6, 100_000)])
def test_what_one_client_sends_stays_uniform_with_all_that_the_server_is_given(values):
    session = Session([values] * 4).share(range(4)).mask(range(3))
    sent = session.masked[0].copy()
    assert not looks_uniform(fixed_point.encoded({"w": values}, {}, 4))
    assert looks_uniform(sent)
    assert looks_uniform(sent - session.masked[1])
    assert len(np.unique(sent)) == len(sent)  # no part of a mask repeats

    session.unmask(range(3))
    seeds = [primitives.recovered({at: session.shares[at][of] for at in range(3)}) for of in (0, 3)]
    gone = protocol._pairwise(seeds[1], 3, protocol.rows_of(session.keys)[0], 0)
    primitives.add_masks(sent, [(protocol._own(seeds[0]), -1), gone])
    assert looks_uniform(sent)


def test_an_update_that_comes_after_its_client_was_given_up_keeps_its_own_mask():
    session = Session([torch.zeros(100_000)] * 4).share(range(4)).mask(range(4))
    late = session.masked.pop(3)
    assert not session.unmask(range(3)).any()
    seed = primitives.recovered({at: session.shares[at][3] for at in range(3)})
    keys = protocol.rows_of(session.keys)
    assert primitives.public_key(seed) == keys[3][32:]
    primitives.add_masks(late, [protocol._pairwise(seed, -1, keys[at], at) for at in range(3)])
    assert looks_uniform(late)


def test_a_client_gives_one_share_of_each_other_and_cannot_be_asked_again():
    session = Session([torch.ones(3)] * 5).share(range(5)).mask(range(5))
    both = protocol.rows_of(session.held[0]["shares"])
    del session.masked[4]
    session.unmask([0, 1, 2])
    assert session.shares[0] == [*(each[:16] for each in both[:4]), both[4][16:]]
    assert session.held[0] == {}
    with pytest.raises(RefusedError, match="not at that step"):
        session.unmask([0])


def test_fewer_shares_than_the_threshold_recover_nothing():
    seed = primitives.new_seed()
    shares = dict(enumerate(primitives.shares_of(seed, protocol.threshold(6), 6)))
    assert primitives.recovered({at: shares[at] for at in (1, 2, 4, 5)}) == seed
    assert primitives.recovered({at: shares[at] for at in (1, 2, 4)}) != seed


def test_a_client_itself_refuses_too_small_a_sum():
    def session(clients):
        return Session([torch.ones(3)] * clients)

    with pytest.raises(RefusedError, match="needs 3 clients"):
        session(2).share([0])
    with pytest.raises(RefusedError, match="too few"):
        session(7).share(range(3)).mask([0])
    with pytest.raises(RefusedError, match="too few"):
        session(3).share(range(3)).mask(range(2)).unmask([0])
    masked = session(4).share(range(4)).mask(range(4))
    for came in ([0, 1, 1], [1, 2, 3], [0, 1, 9]):
        with pytest.raises(RefusedError, match="list of clients is wrong"):
            protocol.unmask(masked.held[0], {"came": torch.tensor(came)})


def test_a_mask_is_chacha20s_keystream():
    """RFC 8439, A.1, the first test vector."""
    vector = np.zeros(2, np.int64)
    primitives.add_masks(vector, [(bytes(32), 1)])
    assert vector.tobytes().hex() == "76b8e0ada0f13d90405d6ae55386bd28"


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_values_sum_exactly_and_any_larger_is_an_error(sign):
    largest = torch.tensor([sign * ((2**31 - 1) // 3)], dtype=torch.float64)
    total = sum(fixed_point.encoded({"w": largest}, {}, 3) for _ in range(3))
    assert fixed_point.decoded(total, {"w": largest})["w"] == 3 * largest
    for beyond in (largest + sign, largest * torch.nan):
        with pytest.raises(FloatingPointError, match="w holds a value beyond"):
            fixed_point.encoded({"w": beyond}, {}, 3)
