"""The analysis of models that it has never seen, through `compare`."""

import copy
from pathlib import Path

import pytest
import torch
from measures import alignment
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torchvision.models import VisionTransformer

from fedpeel import analysis
from fedpeel.analysis.blocks import blocks
from fedpeel.analysis.features import FeatureTap
from fedpeel.analysis.layers import layer_statistics
from fedpeel.analysis.probes import fit_probe, probe_accuracy
from fedpeel.models import Models, ModelSettings
from fedpeel.randomness import seeded
from fedpeel.testing.toys import network, pictures

X, Y = (torch.stack([torch.as_tensor(row[at]) for row in pictures(400)]) for at in (0, 1))
LOADER = list(zip(X[200:].split(64), Y[200:].split(64), strict=True))


@pytest.fixture(autouse=True)
def same_draws():
    with seeded("analysis"):
        yield


def tapped(model, inputs, samples=None):
    with torch.no_grad(), FeatureTap(model.eval(), samples) as tap:
        for batch in inputs.split(7):
            model(batch)
    return tap.features()


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.never = nn.Linear(6, 4), nn.Linear(6, 6)
        self.twice, self.first = nn.Linear(6, 6), nn.Linear(192, 6).requires_grad_(False)
        self.constant = nn.Linear(6, 6)

    def forward(self, x):
        hidden = self.first(x.flatten(1))
        once = self.twice(hidden)
        hidden.relu_()
        features = self.twice(once) + self.constant(torch.ones(3, 6)).sum(0)
        return self.head(input=features), features


def test_layers_that_are_reused_unused_frozen_or_overwritten_and_a_tuple_output():
    model = Awkward()
    features = tapped(model, X, samples=20)
    assert list(features) == ["twice", "head"]
    assert_close(features["twice"], model.first(X[:20].flatten(1)))  # negative values and all
    with pytest.warns(UserWarning, match="not analysed: never, constant"):
        table = analysis.compare(model.train(), Awkward(), LOADER, attribution=True)
    assert list(table.frame.index) == ["twice", "head"]
    assert table.attribution["part"]["everything"] == table.accuracy["pre"]
    assert all(module.training for module in model.modules())


def test_a_vit_has_attention_mlp_and_norm_inputs_pooled_without_the_class_token():
    model = VisionTransformer(8, 4, 1, 2, hidden_dim=16, mlp_dim=12, num_classes=4)
    block, features = model.encoder.layers[0], tapped(model, X[:40])
    names = [name.removeprefix("encoder.layers.encoder_layer_0.") for name in features]
    assert names == ["ln_1", "self_attention", "ln_2", "mlp.0", "mlp.3", "encoder.ln", "heads.head"]
    patches = (
        model.conv_proj(X[:40]).flatten(2).transpose(1, 2) + model.encoder.pos_embedding[:, 1:]
    )
    name = "encoder.layers.encoder_layer_0.self_attention"
    assert_close(features[name], block.ln_1(patches).mean(1))
    each = [
        alignment(features[name], Y[:40], w) for w in block.self_attention.in_proj_weight.chunk(3)
    ]
    found = layer_statistics(model, features, Y[:40])
    assert found[name]["alignment"] == pytest.approx(sum(each) / 3)


def test_a_transformer_that_takes_time_first_is_pooled_over_time():
    class Sequence(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.block = nn.Linear(8, 8), nn.TransformerEncoderLayer(8, 2, 12)

        def forward(self, x):
            return self.block(self.embed(x).transpose(0, 1))

    model, inputs = Sequence(), torch.randn(7, 7, 8)  # as many tokens as samples
    assert_close(tapped(model, inputs)["block.self_attn"], model.embed(inputs).mean(1))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("form", ["batch first", "time first", "packed"])
def test_a_recurrent_layers_input_is_pooled_over_time(kind, form):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.memory = nn.Linear(8, 8), kind(8, 5, batch_first=form == "batch first")

        def forward(self, x):
            x = self.embed(x) if form == "batch first" else self.embed(x).transpose(0, 1)
            return self.memory(pack_padded_sequence(x, [steps] * 7) if form == "packed" else x)

    model, inputs, steps = Recurrent(), torch.randn(7, 7, 8), 4 if form == "packed" else 7
    assert_close(tapped(model, inputs)["memory"], model.embed(inputs)[:, :steps].mean(1))


@pytest.fixture
def trained():
    model = network(4, (3, 8, 8))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(40):
        optimizer.zero_grad()
        functional.cross_entropy(model(X[:200]), Y[:200]).backward()
        optimizer.step()
    return model


@pytest.mark.parametrize(
    ("tensor", "block"),
    [
        ("conv2.weight", "conv2"),
        ("fc1.weight", "fc1"),
        ("bn3.running_mean", "conv3"),
        ("head.weight", "head"),
    ],
)
def test_attribution_points_at_a_planted_fault(trained, tensor, block):
    damaged = copy.deepcopy(trained)
    damaged.state_dict()[tensor].normal_(0, 3)
    for parameter in damaged.parameters():  # so that no layer is spared by being unchanged
        parameter.data += 0.002 * torch.randn_like(parameter)
    before = copy.deepcopy(damaged.state_dict())
    table = analysis.compare(trained, damaged, LOADER, attribution=True)
    assert table.accuracy["pre"] > 0.95 > 0.7 > table.accuracy["post"]
    healed = {kind: [at for at in own if own[at] > 0.9] for kind, own in table.attribution.items()}
    assert healed["block"] == [block] == healed["prefix"][:1]
    assert ("norm statistics" in healed["part"]) == tensor.startswith("bn")
    assert ("head" in healed["part"]) == (block == "head")
    assert table.causes == ["norm statistics" if tensor.startswith("bn") else block]
    assert_close(damaged.state_dict(), before, rtol=0, atol=0)


def test_a_table_plots_itself_and_equal_models_differ_nowhere(trained):
    table = analysis.compare(trained, copy.deepcopy(trained), LOADER, samples=100)
    assert (table.frame.filter(like="_l1") == 0).all(axis=None)
    assert table.frame.within_variance_pre.equals(table.frame.within_variance_post)
    table.plot("layers.pdf")
    assert Path("layers.pdf").read_bytes().startswith(b"%PDF")
    with pytest.raises(ValueError, match="same object"):
        analysis.compare(trained, trained, LOADER)


@pytest.mark.parametrize(("name", "count"), [("resnet18", 10), ("resnet152", 18), ("cnn", 4)])
def test_blocks_hold_every_tensor_once(name, count):
    model = Models(ModelSettings(name=name), 10, (3, 32, 32))()
    found = blocks(model, fewest=8, most=20)
    assert len(found) == count
    assert [key for keys in found.values() for key in keys] == list(model.state_dict())


def test_the_probe_is_scikit_learns_logistic_regression_and_is_near_the_papers_sgd():
    from sklearn.linear_model import LogisticRegression

    features = X.flatten(1)[:, :12] * torch.linspace(0.5, 2, 12)
    train, test = (features[:200], Y[:200]), (features[200:], Y[200:])
    standard = (train[0] - train[0].mean(0)) / train[0].std(0, correction=0)
    expected = LogisticRegression(tol=1e-8).fit(standard, train[1]).predict_proba(standard)
    found = functional.linear(train[0], *fit_probe(*train, classes=4)).softmax(1)
    assert_close(found, torch.tensor(expected).float(), atol=5e-3, rtol=0)

    linear = nn.Linear(12, 4)
    optimizer = torch.optim.SGD(linear.parameters(), 0.01)
    for rows in (rows for _ in range(100) for rows in torch.randperm(200).split(64)):
        optimizer.zero_grad()
        functional.cross_entropy(linear(train[0][rows]), train[1][rows]).backward()
        optimizer.step()
    by_sgd = float((linear(test[0]).argmax(1) == test[1]).float().mean())
    assert 0.5 < by_sgd < 0.97
    assert by_sgd <= probe_accuracy(train, test) < by_sgd + 0.05  # SGD stops short of the optimum
