import copy

import pytest
import torch
from kit import play, raises, same_tensors
from torch import nn

from fedpeel.models import MODELS, Models, ModelSettings, select
from fedpeel.models.choice import ENCODERS


def make(name, shape=(3, 32, 32), seed=0, **settings):
    return Models(ModelSettings.from_table({"name": name, **settings}), 10, shape, seed)()


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("cnn", 878_538),
        ("resnet18", 11_689_512 - 513 * 990),  # torchvision's count, less 990 classes
        # Table 1 of the layer-peeled paper: convolutions, linear layers, BatchNorm.
        (
            "convnet",
            (76 * 64 + 1601 * 64 + 1601 * 128)
            + (8193 * 2048 + 2049 * 512 + 513 * 10)
            + 2 * (64 + 64 + 128 + 2048 + 512),
        ),
    ],
)
def test_published_parameter_counts(name, parameters):
    assert sum(each.numel() for each in make(name).parameters()) == parameters


LARGE = ("vgg13-bn", "vit-b-16", "resnet101", "resnet152")
OTHERS = (*LARGE, *ENCODERS, "convnet1d", "unet")


@pytest.mark.parametrize(
    "name", [*(name for name in MODELS if name not in OTHERS), "squeezenet1_1"]
)
def test_every_model_takes_grey_images_of_another_size(name):
    assert make(name, (1, 28, 28))(torch.zeros(2, 1, 28, 28)).shape == (2, 10)


def test_initial_weights_follow_the_seed_alone():
    first = make("cnn").state_dict()
    torch.rand(3)
    assert same_tensors(first, make("cnn").state_dict())
    assert not same_tensors(first, make("cnn", seed=1).state_dict())


class HeadFirst(nn.Module):
    def __init__(self, num_classes, input_shape, width=5):
        super().__init__()
        self.out, self.hidden = nn.Linear(width, num_classes), nn.Linear(4 * 8 * 8, width)
        self.conv, self.scale = nn.Conv2d(input_shape[0], 4, 1), nn.LayerNorm(width)

    def forward(self, x):
        return self.out(self.scale(self.hidden(self.conv(x).view(len(x), -1))))


def test_parts_are_found_by_role_and_by_name():
    model = make(HeadFirst, (3, 8, 8), width=7)
    assert model.out.in_features == 7
    assert select(model, ("head",)) == {"out.weight", "out.bias"}
    assert select(model, ("extractor",)) == set(model.state_dict()) - {"out.weight", "out.bias"}
    assert select(model, ("norm", "c*.bias")) == {"scale.weight", "scale.bias", "conv.bias"}
    with raises("model.no-such-layer", "`hidden`"):
        select(model, ("hiden",))


def test_a_model_that_cannot_run_channels_last_trains_without_it():
    assert play("view", model=HeadFirst, rounds=1).settings["channels-last"] is False
    assert play("usual", rounds=1).settings["channels-last"] is True


@pytest.mark.parametrize(
    ("function", "code", "named"),
    [
        (lambda: nn.Linear(3, 10), "model.wrong-input", "(3, 32, 32)"),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(3072, 7)), "model.wrong-output", "(2, 7)"),
        (lambda: "resnet", "model.not-a-network", "str"),
        (lambda: 1 / 0, "model.build-failed", "ZeroDivisionError"),
        ("convnet1d", "model.wrong-input", "(3, 32, 32)"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(function, code, named):
    with raises(code, named):
        make(function)


@pytest.mark.parametrize(
    "table",
    [
        {"initial-whole": ["fc1"]},
        {"initial-rank": 0.5, "weights": "a.pt"},
        {"lora": 2, "rank": 0.5},
    ],
)
def test_settings_that_exclude_each_other_are_refused(table):
    with raises("model.conflicting-settings", f"`{next(iter(table))}`"):
        make("cnn", **table)


def test_mnasnet_and_its_copy_load_plain_tensors():
    source, first = (Models(ModelSettings(name="mnasnet0-5"), 4, (3, 32, 32))() for _ in range(2))
    nn.init.ones_(source.classifier[1].weight)
    for network in (copy.deepcopy(first), first):
        network.load_state_dict(dict(source.state_dict()))
        assert network.classifier[1].weight.equal(source.classifier[1].weight)
