"""`model=pretrained`, with tiny stand-ins for the hub's models."""

from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers
from kit import play, raises
from PIL import Image
from sites import NAMES, Sites
from text_models import save_text_model

import fedpeel
from fedpeel.experiment import encoders
from fedpeel.trained import SavedRun

TEXTS = [
    f"{word} {a} {b}" for word in ("good", "bad") for a in "abcdefgh" for b in ("a", "b c", "d")
]


@pytest.fixture
def text_encoder(monkeypatch):
    pd.DataFrame({"text": TEXTS, "label": [at.split()[0] for at in TEXTS]}).to_csv(
        "texts.csv", index=False
    )
    model = encoders._CHOICES["pretrained-text"][0]
    monkeypatch.setitem(model, "name", str(Path("encoder").resolve()))
    return save_text_model("distilbert", "encoder")


@pytest.mark.parametrize("keys", [{}, {"data.tokens": 8}], ids=str)
def test_text_gets_a_head_on_the_mean_of_its_tokens(text_encoder, keys):
    run = play("run", data="texts.csv", model="pretrained", strategy="ridge", clients=2, **keys)
    assert run.settings["data"]["tokens"] == keys.get("data.tokens", 256)
    base, tokenizer = text_encoder
    model, text = fedpeel.load("run"), "good a b c"
    features = base.eval()(tokenizer(text, return_tensors="pt").input_ids)[0].mean(1)
    network = SavedRun("run").network()
    torch.testing.assert_close(
        model(model.prepare([text])), network.head(features), atol=1e-4, rtol=1e-4
    )
    assert run.accuracy["post"] > 0.9


def test_images_get_the_image_encoder_at_its_size(monkeypatch):
    config = transformers.Dinov2Config(
        hidden_size=64, num_hidden_layers=1, num_attention_heads=1, mlp_ratio=1
    )
    transformers.Dinov2Model(config).save_pretrained("encoder")
    monkeypatch.setitem(
        encoders._CHOICES["pretrained-images"][0], "name", str(Path("encoder").resolve())
    )
    for at in range(80):
        (folder := Path("images", str(at % 2))).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (9, 9), (200 * (at % 2), at, 90)).save(folder / f"{at}.png")
    run = play(
        "run",
        data="images",
        model="pretrained",
        strategy="auto",
        clients=2,
        partition="iid",
        rounds=3,
    )
    assert (run.settings["data"]["size"], run.accuracy["post"]) == (112, 1)
    assert run.attachment("exhibits")[0].rows[1][2] == "1", run.attachment("exhibits")[0].rows


def test_a_table_has_no_encoder():
    pd.DataFrame({"age": [at % 7 for at in range(40)], "label": [0, 1] * 20}).to_csv(
        "rows.csv", index=False
    )
    with raises("model.no-encoder"):
        play("run", data="rows.csv", model="pretrained")


def test_a_deployed_run_names_the_kind_and_its_sites_fetch_nothing(text_encoder):
    sites = Sites(dict.fromkeys(NAMES, Path("texts.csv").resolve()))
    with raises("model.no-encoder", "pretrained-text"):
        sites.run_on("run", model="pretrained", strategy="ridge")
    keys = {"strategy": "ridge", "data.tokens": 8}
    assert sites.run_on("run", model="pretrained-text", **keys).accuracy["post"] > 0.9
