"""The codecs, and the error feedback around them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import Tapped, assert_same, go_on, play, weights
from torch import nn

import fedpeel
from fedpeel.trees import pack, size_in_bytes, unpack
from fedpeel.updates.codecs import Int8, TopK
from fedpeel.updates.compression import compressed, restored


def through(codec, change):
    return codec.decode(unpack(pack(codec.encode(change))), change)


def test_int8_rounds_each_row_to_127ths_of_its_largest_entry():
    change = {"w": torch.tensor([[127.0, -0.4, 63.6], [0, 0, 0], [-1.27, 0.014, 0.5]])}
    expected = torch.tensor([[127.0, 0, 64], [0, 0, 0], [-1.27, 0.01, 0.5]])
    torch.testing.assert_close(through(Int8(), change)["w"], expected)


def test_top_k_takes_the_largest_of_the_whole_model():
    change = {"a": torch.tensor([[1.0, -127], [2, 50]]), "b": torch.tensor([[3.0, -4, 5, 6]])}
    found = through(TopK(keep=0.25), change)
    assert (found["a"].tolist(), found["b"].tolist()) == ([[0, -127], [0, 50]], [[0, 0, 0, 0]])


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.sampled_from([Int8(), TopK(keep=0.01), TopK(), TopK(keep=1)]),
    st.lists(st.lists(st.integers(1, 6), min_size=1, max_size=4), min_size=1, max_size=3),
    st.sampled_from([0.0, 1e-30, 1.0, 1e20]),
)
def test_what_has_arrived_and_what_is_owed_add_up_to_all_changes(codec, shapes, scale):
    random = torch.Generator().manual_seed(0)
    sent = {"weights": {str(at): torch.zeros(shape) for at, shape in enumerate(shapes)}}
    meant, arrived, owed = [], [], {}
    for _ in range(3):
        own = {
            at: scale * torch.randn(t.shape, generator=random) for at, t in sent["weights"].items()
        }
        travels, owed = compressed(codec, {"weights": own}, sent, owed)
        meant.append(own)
        arrived.append(restored(codec, unpack(pack(travels)), sent, [])["weights"])
    for name in sent["weights"]:
        total = sum(each[name] for each in arrived) + owed.get(name, 0)
        torch.testing.assert_close(total, sum(at[name] for at in meant), atol=1e-5 * scale, rtol=0)


def wide():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 400), nn.Linear(400, 400), nn.Linear(400, 4))


@pytest.mark.parametrize(("codec", "most"), [("int8", 0.26), ("top-k", 0.05)])
def test_bytes_up_is_what_travels_and_is_small(codec, most):
    settings = {"model": wide, "rounds": 1, "analysis.every": 0}
    run = play("run", tapped := Tapped(), compression=codec, **settings)
    assert run.summary["bytes_up"] == sum(size_in_bytes(up) for _, _, up in tapped.exchanges)
    assert run.summary["bytes_up"] <= most * run.summary["bytes_down"]


@pytest.mark.parametrize("codec", ["int8", "top-k"])
def test_what_is_owed_survives_a_resume(codec):
    settings = {"compression": codec, "strategy": "fedbn", "fraction": 0.7, "freeze": "conv1"}
    play("resumed", rounds=1, **settings | {"evaluate.all-clients": True})
    unbroken = play("unbroken", **settings | {"evaluate.all-clients": True})
    assert_same(go_on("resumed", rounds=3), unbroken)


class Halves(fedpeel.Codec):
    def encode(self, change):
        return {name: each.half() for name, each in change.items()}


class Own(fedpeel.Strategy):
    """Its hooks see the frozen weights too."""


def test_a_users_codec_is_given_only_the_change():
    settings = {"rounds": 1, "strategy": Own, "freeze": "conv1"}
    plain, halved = play("plain", **settings), play("halved", compression=Halves, **settings)
    assert halved.summary["bytes_up"] < 0.6 * plain.summary["bytes_up"]
    torch.testing.assert_close(weights(halved), weights(plain), atol=1e-4, rtol=0)
    assert not weights(halved)["head.weight"].equal(weights(plain)["head.weight"])


def test_a_codec_that_fails_stops_the_run_and_a_spoilt_reply_is_only_rejected(monkeypatch):
    class Broken(fedpeel.Codec):
        def decode(self, encoded, like):
            return {}

    with pytest.raises(fedpeel.InputError, match=r"compression=.*Broken.* failed: .* is missing"):
        play("broken", compression=Broken)

    class Cutting(Tapped):
        def handle(self, message):
            reply = super().handle(message)
            if len(self.replies) == 1:
                self.replies[0].payload["coded"]["bitmap"].resize_(9)
            return reply

    run = play("run", Cutting(), compression="top-k", rounds=1)
    assert sorted(each.partition(":")[0] for each in run.clients.status) == ["ok", "ok", "rejected"]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"compression": "int8", "strategy": "fedproto"}, "it sends no weights"),
        ({"compression": "int8", "strategy": "fedspu"}, "a way of its own"),
        ({"compression": "topk"}, "Did you mean `top-k`"),
        ({"compression.keep": 0.1}, "but of compression=top-k"),
    ],
)
def test_compression_without_effect_is_refused(settings, said):
    with pytest.raises(fedpeel.InputError, match=said):
        play("run", **settings)
