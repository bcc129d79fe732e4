import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kit import Tapped, bits, go_on, play, raises, same_tensors, weights
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from toys import network, pictures

from fedpeel import InputError, Strategy
from fedpeel.training import augmentation, hardware, products
from fedpeel.training.batches import Batches
from fedpeel.training.client import in_training
from fedpeel.training.flops import FlopMeter
from fedpeel.training.hardware import Machine

X = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))
Y = torch.tensor([0] * 9 + [1] * 3)


def twelve():
    return {split: list(zip(X, Y, strict=True)) for split in ("train", "test")}


def linear():
    model = nn.Linear(3, 2)
    model.load_state_dict({"weight": torch.arange(6.0).view(2, 3), "bias": torch.zeros(2)})
    return model


def hinge(output, labels):
    return functional.multi_margin_loss(output, labels)


def sgd(parameters, factor=1):
    return torch.optim.SGD(parameters, 0.05 * factor, momentum=0.5)


@pytest.mark.parametrize(
    ("settings", "optimiser", "criterion"),
    [
        ({}, lambda p, _: sgd(p), functional.cross_entropy),
        ({"clip": 0.01}, lambda p, _: sgd(p), functional.cross_entropy),
        ({"task.loss": hinge}, lambda p, _: sgd(p), hinge),
        (
            {"task.loss": "class-weighted"},
            lambda p, _: sgd(p),
            nn.CrossEntropyLoss(torch.tensor([1 / 9, 1 / 3])),
        ),
        (
            {"optimizer": "adamw", "weight-decay": 0.1},
            lambda p, _: torch.optim.AdamW(p, 0.05, weight_decay=0.1),
            functional.cross_entropy,
        ),
        (
            {"schedule": "decay", "schedule.gamma": 0.5, "schedule.every": 2},
            lambda p, round: sgd(p, [1, 1, 0.5][round]),
            functional.cross_entropy,
        ),
        (
            {"schedule": "cosine", "schedule.floor": 0.2},
            lambda p, round: sgd(p, [1, 0.6, 0.2][round]),
            functional.cross_entropy,
        ),
    ],
)
def test_training_equals_a_plain_loop_with_a_fresh_optimiser_each_round(
    settings, optimiser, criterion
):
    model = linear()
    for round in range(3):
        fresh = optimiser(model.parameters(), round)
        for _ in range(2):
            fresh.zero_grad()
            criterion(model(X), Y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), settings.get("clip", math.inf))
            fresh.step()
    run = play("run", data=twelve, model=linear, clients=1, epochs=2, **settings)
    assert_close(weights(run), dict(model.state_dict()))


def test_extending_a_run_does_not_reshape_its_schedule(capsys):
    play("run", schedule={"name": "cosine", "floor": 0.1})
    rates = go_on("run", rounds=5).metrics.query("metric == 'lr'").value
    assert list(rates) == pytest.approx([0.05, 0.0275, 0.005, 0.005, 0.005])
    assert "cosine schedule ends in round 3" in capsys.readouterr().out


def test_frozen_layers_keep_their_weights_and_statistics():
    grid = Tapped()
    play("free", grid, rounds=1)
    start, end = grid.exchanges[0][1]["weights"], weights(play("run", freeze=["conv1", "bn1"]))
    unchanged = {name.split(".")[0] for name in end if end[name].equal(start[name])}
    changed = {name.split(".")[0] for name in end if not end[name].equal(start[name])}
    assert {"conv1", "bn1"} <= unchanged - changed
    assert {"conv2", "bn2", "head"} <= changed


def test_a_model_that_is_frozen_whole_is_refused():
    with pytest.raises(InputError, match="Nothing is left to train"):
        play("all", freeze=["extractor", "head"])


def test_fitting_only_a_frozen_part_is_refused():
    model = network(4, (3, 8, 8))
    model.head.requires_grad_(False)
    with raises("training.nothing-to-train", "`freeze`"), in_training([model], ("head",)):
        pass
    assert model.conv1.weight.requires_grad


class HeadOnly(Strategy):
    def train(self, client):
        client.fit(only=("head",))
        return {"weights": self.weights(client.modules)}


def test_fitting_only_a_part_equals_freezing_the_rest():
    only, frozen = play("only", strategy=HeadOnly), play("frozen", freeze="extractor")
    assert same_tensors(weights(only), weights(frozen))


@pytest.mark.parametrize("size", [2, 15, 17])
def test_clients_around_the_batch_size_train_through_batchnorm(size):
    grid = Tapped()
    run = play("run", grid, rounds=1, **{"data.train-samples": size})
    assert set(run.clients.status) == {"ok"}
    assert set(run.clients.train_samples) == {size}
    for _, down, up in grid.exchanges:
        assert not up["weights"]["head.weight"].equal(down["weights"]["head.weight"])


@given(st.integers(1, 50), st.integers(2, 20))
def test_batches_hold_every_sample_once_and_none_is_a_scrap(samples, size):
    rows = torch.arange(samples)
    batches = list(Batches(rows[:, None].float(), rows, rows, samples, size).shuffled())
    assert sorted(torch.cat([batch.labels for batch in batches]).tolist()) == rows.tolist()
    assert all(batch.inputs[:, 0].equal(batch.labels.float()) for batch in batches)
    assert all(min(size // 2 + 1, samples) <= len(batch.labels) <= 1.5 * size for batch in batches)


@pytest.mark.parametrize(("strategy", "fits"), [("fedavg", 1), ("ditto", 2)])
def test_flops_are_what_torchs_counter_finds(strategy, fits):
    model, x = network(4, (3, 8, 8)), torch.stack([sample[0] for sample in pictures(60)])
    with FlopCounterMode(display=False) as counter:
        for batch in x.split(16):
            model(batch).sum().backward()
    run = play("run", strategy=strategy, epochs=2, rounds=1)
    assert set(run.clients.flops) == {2 * fits * counter.get_total_flops()}


def test_flops_include_a_strategys_own_passes():
    with FlopCounterMode(display=False) as forward:
        network(4, (3, 8, 8))(torch.zeros(60, 3, 8, 8))
    flops = [play(name, strategy=name, rounds=1).clients.flops[0] for name in ("fedproto", "local")]
    assert flops[0] - flops[1] == pytest.approx(forward.get_total_flops(), rel=0.02)


def test_each_image_of_a_batch_is_augmented_in_its_own_way():
    torch.manual_seed(0)
    image = torch.rand(3, 16, 16) + 1
    batch = image.expand(200, 3, 16, 16)
    flipped = augmentation.flip(batch)
    mirrored = sum(each.equal(image.flip(2)) for each in flipped)
    assert 70 < mirrored < 130
    assert mirrored + sum(each.equal(image) for each in flipped) == 200
    padded = functional.pad(image, [2] * 4)
    windows = {
        padded[:, y : y + 16, x : x + 16].numpy().tobytes() for y in range(5) for x in range(5)
    }
    assert {each.numpy().tobytes() for each in augmentation.crop(batch)} == windows


def test_rotation_turns_about_the_centre_by_up_to_15_degrees():
    torch.manual_seed(0)
    spot = torch.zeros(200, 1, 41, 61)
    spot[:, :, 19:22, 44:47] = 1  # 15 to the right of the centre
    turned = augmentation.rotate(spot)[:, 0]
    y = (turned.sum(2) @ torch.arange(-20.0, 21)) / turned.sum((1, 2))
    x = (turned.sum(1) @ torch.arange(-30.0, 31)) / turned.sum((1, 2))
    assert_close(x.hypot(y), torch.full((200,), 15.0), atol=0.1, rtol=0)
    degrees = y.atan2(x).rad2deg()
    assert -15.3 < degrees.min() < -13
    assert 13 < degrees.max() < 15.3


@pytest.mark.parametrize(
    "settings", [{"augment": ["flip", "crop", "rotate"]}, {"precision": "bf16"}]
)
def test_augmentation_and_bf16_act_and_repeat(settings):
    brief = {"rounds": 1, "data.limit": 48, "analysis.every": 0}
    runs = [play(out, **brief | settings) for out in ("first", "second")]
    assert bits(runs[0]) == bits(runs[1]) != bits(play("plain", **brief))
    assert weights(runs[0])["head.weight"].dtype == torch.float32


@pytest.mark.parametrize(
    ("machine", "clients", "threads", "expected"),
    [
        (Machine(cores=2, memory=24e9), 20, None, (2, 1)),
        (Machine(cores=128, memory=16e9), 100, None, (7, 8)),  # memory decides
        (Machine(cores=16, memory=1e12), 4, None, (4, 4)),  # the round's clients do
        (Machine(cores=16, memory=1e12), 100, 8, (2, 8)),
        (Machine(cores=64, memory=1e12, gpus=2), 100, None, (2, 8)),  # one a GPU
        (Machine(cores=1, memory=1e8), 5, None, (1, 1)),
    ],
)
def test_workers_follow_cores_memory_gpus_and_clients(machine, clients, threads, expected):
    workers = hardware.choose_workers(machine, clients, 1e9, threads, on_gpu=machine.gpus > 0)
    assert (workers, hardware.choose_threads(machine, workers)) == expected


def test_a_grouped_convolutions_gradients_each_cost_a_forward_pass():
    meter, layer = FlopMeter(), torch.nn.Conv2d(8, 16, 3, groups=4)
    with meter.apart():
        layer(torch.zeros(5, 8, 6, 6, requires_grad=True)).sum().backward()
    assert meter.total == 3 * 2 * (5 * 16 * 4 * 4) * (2 * 3 * 3)


def test_products_through_onednn_are_the_usual_ones_whatever_the_layout(monkeypatch):
    def results():
        generator = torch.Generator().manual_seed(0)
        x, w, b = (
            torch.randn(*size, generator=generator).requires_grad_()
            for size in ((40, 300), (200, 300), (400,))
        )
        y = functional.linear(x, w, b[::2])
        slopes = torch.autograd.grad(y.sum() + y.tanh().sum(), [x, w], create_graph=True)
        odd = x[:, ::2] @ w[:, ::2].T, x[:1].expand(40, -1) @ w.T, x.double() @ w.double().T
        scaled = torch.addmm(b[:200], x, w.T, alpha=2), torch.addmm(y, x, w.T), x[:2] @ x[:2].T
        return y, slopes, torch.autograd.grad(slopes[0].mean(), w), odd, scaled

    calls, linear = [], products._linear
    monkeypatch.setattr(products, "_linear", lambda *given: calls.append(1) or linear(*given))
    with products.through_onednn():
        found = results()
    detours = len(calls)
    assert_close(found, results(), atol=1e-3, rtol=1e-3)
    assert len(calls) == detours >= 5
