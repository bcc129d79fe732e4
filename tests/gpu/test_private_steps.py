"""DP-SGD on a GPU: its noise is made there, and its steps are replayed."""

import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from graphs import counting_graphs
from kit import play, weights
from scipy import stats

from fedpeel import RunError
from fedpeel.client import call
from fedpeel.training import chacha, dp_sgd, noise

DP = {"dp.epsilon": 8, "model": "small-convnet", "rounds": 3, "evaluate.every": 3, "batch-size": 8}
KEY = bytes(range(200, 232))


@pytest.mark.parametrize("first", [0, 5, 2**32 - 2])
def test_the_keystream_is_that_of_cryptography(first, gpu):
    cipher = Cipher(algorithms.ChaCha20(KEY, first.to_bytes(16, "little")), None)
    words = chacha.keystream_on(torch.device(gpu), KEY, first, 2)
    assert words.cpu().numpy().tobytes() == cipher.encryptor().update(bytes(128))


def test_a_device_that_computes_another_keystream_is_refused(monkeypatch):
    monkeypatch.setattr(chacha, "_rotate_left", lambda *_: None)
    with pytest.raises(RunError, match="wrong noise"):
        chacha.keystream_on(torch.device("cpu"), KEY, 0, 3)


def test_a_devices_noise_is_the_hosts_however_it_is_cut_up(apart, monkeypatch):
    monkeypatch.setattr(noise, "_DEVICE_WORDS", 4096)
    draws = []
    for device, sizes in ((apart, [3001, 5, 6994]), ("cpu", [10_000])):
        source = noise.GaussianNoise(KEY, torch.device(device), 10_000)
        parts = [torch.zeros(size, dtype=torch.float64, device=device) for size in sizes]
        for part in parts:
            source.fill(part, 3.0)
        draws.append(torch.cat(parts).cpu())
    torch.testing.assert_close(*draws)
    assert stats.kstest(draws[0], "norm", (0, 3)).pvalue > 1e-3


@pytest.mark.parametrize(("strategy", "model"), [("fedavg", "small-convnet"), ("scaffold", "mlp")])
def test_replayed_and_padded_steps_are_the_plain_ones(strategy, model, gpu, monkeypatch):
    monkeypatch.setattr(call, "os", type("Fixed", (), {"urandom": lambda _: KEY}))
    settings = DP | {"strategy": strategy, "model": model, "device": gpu, "streams": 1}
    with counting_graphs(gpu) as counts:
        run = play("run", **settings)
    found = run.summary["training"]
    assert (found["check"], found["path"]) == ("same bits", "graphs")
    assert counts["captures"] <= 6
    assert counts["replays"] >= 60
    monkeypatch.setattr(dp_sgd, "_padded", lambda rows, _: rows)
    plain = play("plain", graphs=False, **settings)
    torch.testing.assert_close(weights(run), weights(plain), atol=1e-3, rtol=1e-3)
    assert run.summary["flops"] == plain.summary["flops"]


def test_no_two_updates_share_their_noise(gpu, monkeypatch):
    keys, real = [], noise.GaussianNoise
    monkeypatch.setattr(
        dp_sgd, "GaussianNoise", lambda *given: keys.append(given[0]) or real(*given)
    )
    play("run", device=gpu, **DP | {"model": "mlp"})
    assert len(set(keys)) == 9 < len(keys)  # only a check repeats a key
