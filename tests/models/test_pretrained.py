import json
from pathlib import Path

import pytest
import torch
import torchvision
from kit import play, raises, weights
from safetensors.torch import save_file
from torch.testing import assert_close
from transformers import ViTConfig, ViTForImageClassification

import fedpeel
from fedpeel.models import Models, ModelSettings

PIXELS = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def make(classes=10, shape=(3, 32, 32), **table):
    settings = ModelSettings.from_table(table).suited_to(shape, pixels=True)
    return Models(settings, classes, shape)().eval()


@pytest.mark.parametrize("source", ["file.safetensors", "file.pth", "default"])
def test_a_resnet_computes_what_its_weights_did_on_imagenets_scale(source, monkeypatch):
    original = torchvision.models.resnet18().eval()
    save_file(original.state_dict(), "file.safetensors")
    torch.save(
        {"state_dict": {f"module.{k}": v for k, v in original.state_dict().items()}}, "file.pth"
    )
    monkeypatch.setattr(
        "torchvision.models._api.load_state_dict_from_url", lambda *_, **__: original.state_dict()
    )
    scaled = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))(PIXELS)
    found = make(1000, name="resnet18", weights=source)(2 * PIXELS - 1)
    assert_close(found, original(scaled), atol=1e-4, rtol=1e-4)
    assert make(7, name="resnet18", weights=source).conv1.weight.equal(original.conv1.weight)


@pytest.mark.parametrize(
    ("table", "code", "named"),
    [
        ({"name": "cnn", "weights": "other.pt"}, "model.weights-mismatch", "conv1.weight"),
        ({"name": "cnn", "weights": "pickle.pt"}, "model.unreadable-weights", "pickle.pt"),
        ({"name": "cnn", "weights": "default"}, "model.no-such-weights", "cnn"),
        ({"name": "cnn", "weights": "owner/name"}, "model.no-such-weights", "hf://"),
        ({"name": "resnet18", "weights": "imagenet"}, "model.no-such-weights", "`IMAGENET1K_V1`"),
        ({"name": "efficientnet-b"}, "settings.unknown-name", "`efficientnet-b"),
    ],
)
def test_weights_that_do_not_fit_are_refused(table, code, named):
    torch.save({"w": torch.zeros(1)}, "other.pt")
    torch.save(torch.nn.Linear(1, 1), "pickle.pt")
    with raises(code, named):
        make(**table)


def test_a_hugging_face_vit_trains_at_another_size_and_its_attention_is_one_layer():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
    config = ViTConfig(image_size=16, patch_size=4, num_hidden_layers=1, num_labels=9, **sizes)
    original = ViTForImageClassification(config)
    original.save_pretrained("vit")
    Path("vit/preprocessor_config.json").write_text(
        json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3})
    )
    found = make(9, (3, 16, 16), name=str(Path("vit").resolve()))(PIXELS[..., :16, :16])
    assert_close(found, original.eval()(PIXELS[..., :16, :16]).logits)
    run = play("run", model="./vit", rounds=1, lr=0)
    assert weights(run)["vit.embeddings.cls_token"].equal(original.vit.embeddings.cls_token)
    layers = run.layers.layer.unique()
    assert sum("attention" in name for name in layers) == 2  # its input, and its output projection
    assert fedpeel.load("run")(torch.zeros(3, 3, 8, 8)).shape == (3, 4)


def test_a_resnet_without_skips_passes_nothing_round_a_dead_block():
    for skip in (True, False):
        model = make(name="resnet18", skip=skip)
        model.layer2[1].conv1.weight.data.zero_()
        first, second = model(PIXELS)
        assert first.allclose(second) != skip


def test_the_papers_large_models_are_torchvisions():
    for name, count in (("vgg13-bn", 133_053_736), ("vit-b-16", 86_567_656)):
        with torch.device("meta"):
            model = ModelSettings(name=name).function()(1000, (3, 224, 224))
        assert sum(each.numel() for each in model.parameters()) == count
