"""Complex, infinite, tied and adapted tensors survive every path."""

import pytest
import torch
from kit import play, raises, weights
from torch import nn

import fedpeel
from fedpeel.trained import SavedRun

BRIEF = {"rounds": 2, "data.limit": 48, "analysis.every": 0, "partition": "iid", "clients": 3}


class Spectral(nn.Module):
    def __init__(self, num_classes, as_complex=True):
        super().__init__()
        pairs = torch.randn(8, 5, 2)
        self.filters = nn.Parameter(torch.view_as_complex(pairs) if as_complex else pairs)
        self.body, self.head = nn.Linear(192, 8), nn.Linear(8, num_classes)

    def forward(self, x):
        filters = self.filters if self.filters.is_complex() else torch.view_as_complex(self.filters)
        return self.head(self.body(torch.fft.irfft(torch.fft.rfft(x) * filters).flatten(1)).tanh())


@pytest.mark.parametrize(
    "settings",
    [{}, {"strategy": "fedprox"}, {"secure-aggregation": True}, {"compression": "int8"}],
    ids=str,
)
def test_complex_weights_train_as_their_real_twin(settings):
    runs = [
        play(f"run{kind}", model={"name": Spectral, "as_complex": kind}, **BRIEF | settings)
        for kind in (True, False)
    ]
    torch.testing.assert_close(*map(weights, runs))
    assert fedpeel.load(runs[0].path).network.filters.is_complex()


class Masked(nn.Module):
    def __init__(self, num_classes, stored=True):
        super().__init__()
        self.attention, self.head = (
            nn.MultiheadAttention(64, 2, batch_first=True),
            nn.Linear(64, num_classes),
        )
        self.register_buffer("ahead", torch.full((3, 3), -torch.inf).triu(1), stored)

    def forward(self, x):
        x = x.flatten(2)
        return self.head(self.attention(x, x, x, attn_mask=self.ahead)[0].mean(1))


@pytest.mark.parametrize(
    "settings", [{}, {"strategy": "local"}, {"secure-aggregation": True}], ids=str
)
def test_an_attention_mask_with_infinity_is_no_divergence(settings):
    runs = [
        play(f"run{kind}", model={"name": Masked, "stored": kind}, **BRIEF | settings)
        for kind in (True, False)
    ]
    assert list(runs[0].clients.loss) == pytest.approx(list(runs[1].clients.loss))


class Encoder(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(64, 2, 16, dropout=0, batch_first=True)
        self.head = nn.Linear(64, num_classes)

    def forward(self, x):
        return self.head(self.layer(x.flatten(2)).mean(1))


def test_adapters_in_a_transformer_layer_act_in_predictions():
    play("run", model={"name": Encoder, "lora": 2}, lr=0.3, **BRIEF)
    model, x = fedpeel.load("run"), torch.randn(4, 3, 8, 8)
    with torch.no_grad():
        served = model(x)
    torch.testing.assert_close(served, model.train()(x), atol=1e-5, rtol=0)


class Tied(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.body, self.words = nn.Linear(192, 8), nn.Embedding(num_classes, 8)
        self.head = nn.Linear(8, num_classes, bias=False)
        self.head.weight = self.words.weight

    def forward(self, x):
        return self.head(self.body(x.flatten(1)) + self.words.weight[0])


@pytest.mark.parametrize(("keys", "more"), [({}, 0), ({"train_tied": True}, 4 * 8)])
def test_lora_leaves_an_embedding_frozen_that_is_tied_to_the_head(keys, more):
    run = play("run", model={"name": Tied, "lora": 2, **keys}, **BRIEF)
    assert set(run.clients.bytes_up) == {4 * (2 * (192 + 8) + more)}


def test_the_server_cannot_change_a_frozen_weight_unnoticed():
    class Halving(fedpeel.Strategy):
        def aggregate(self, server, updates):
            super().aggregate(server, updates)
            server.modules["model"].fc1.weight.data /= 2

    with raises("strategy.changed-frozen", "fc1.weight"):
        play("run", strategy=Halving, freeze="fc1", **BRIEF)


def test_a_method_that_would_drop_pre_trained_weights_is_refused():
    old = play("old", **BRIEF)
    keys = {"model.weights": str(old.path / "model.safetensors")}
    assert play("same", **BRIEF | keys).settings["model"]["normalize"] is False
    with raises("strategy.cannot-init", "pre-trained"):
        play("new", strategy="fdse", **BRIEF | keys)


class Deep(nn.Module):
    def __init__(self, num_classes, stacked=True):
        super().__init__()
        self.stacked, self.early, self.out = (
            stacked,
            nn.Conv2d(3, num_classes, 1),
            nn.Conv2d(3, num_classes, 1),
        )

    def forward(self, x):
        maps = [self.out(x), self.early(x)]
        return torch.stack(maps, 1) if self.training and self.stacked else maps[0]


def test_stacked_heads_of_deep_supervision_train_the_final_one():
    settings = BRIEF | {"task": "segmentation", "data": "fedpeel.testing.toys:masks"}
    runs = [
        play(f"run{at}", model={"name": Deep, "stacked": at}, **settings) for at in (True, False)
    ]
    assert weights(runs[0])["out.weight"].equal(weights(runs[1])["out.weight"])


class Recurrent(nn.Module):
    """What Opacus cannot clip in a batch: a GRU, a layer that is used twice, and a batch's mean."""

    def __init__(self, num_classes):
        super().__init__()
        self.gru, self.twice = nn.GRU(64, 4, batch_first=True), nn.Linear(4, 4)
        self.head = nn.Linear(4, num_classes)

    def forward(self, x):
        hidden = self.twice(self.twice(self.gru(x.flatten(2))[0][:, -1]))
        return self.head(hidden + hidden.mean(0))


def test_dp_sgd_clips_each_samples_own_gradient_in_any_model(monkeypatch):
    monkeypatch.setattr(
        "fedpeel.training.noise.GaussianNoise.fill", lambda _, flat, __: flat.zero_()
    )
    settings = {"rounds": 1, "clients": 1, "batch-size": 99, "dp": {"epsilon": 8, "clip": 0.7}}
    run = play("run", model=Recurrent, **BRIEF | settings)
    assert run.settings["dp"]["one-by-one"]
    runtime = SavedRun("run").site
    model, batches = runtime.make(), runtime.batches(*runtime.shares, "train", 99)
    (batch,), steps = batches, []
    for x, y in zip(batch.inputs, batch.labels, strict=True):
        loss = nn.functional.cross_entropy(model(x[None]), y[None])
        gradient = nn.utils.parameters_to_vector(torch.autograd.grad(loss, [*model.parameters()]))
        steps.append(gradient * min(1, 0.7 / gradient.norm()))
    assert max(each.norm() for each in steps) == pytest.approx(0.7)
    wanted = nn.utils.parameters_to_vector(model.parameters()) - 0.05 * torch.stack(steps).mean(0)
    found = nn.utils.parameters_to_vector(fedpeel.load("run").network.parameters())
    torch.testing.assert_close(found, wanted)
