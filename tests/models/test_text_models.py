"""A Hugging Face text model with its own tokenizer, and LoRA."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from files import saved
from kit import Tapped, bits, play, raises, weights
from sites import Sites
from text_models import CONFIGS, WORDS, save_text_model
from torch.testing import assert_close

import fedpeel
from fedpeel import InputError
from fedpeel.analysis.layers import layer_parameters
from fedpeel.data import DataSettings, load
from fedpeel.models import ModelSettings
from fedpeel.trees import leaves

SETTINGS = {"data": "set", "data.tokens": 6, "model": "./tiny", "model.lora": 2, "rounds": 2}
SETTINGS |= {"optimizer": "adam", "lr": 0.01, "epochs": 4, "analysis.every": 2}


def write(kind):
    base, tokenizer = save_text_model(kind, "tiny")
    rng = np.random.default_rng(0)
    for site in ("east", "west"):
        labels = rng.choice(["good", "bad"], 60)
        texts = [" ".join([label, *rng.choice(WORDS[5:], rng.integers(9))]) for label in labels]
        Path("set", site).mkdir(parents=True)
        pd.DataFrame({"text": texts, "label": labels}).to_csv(f"set/{site}/rows.csv", index=False)
    return base, tokenizer


@pytest.mark.parametrize("kind", CONFIGS)
def test_only_adapters_and_the_head_train_and_travel_and_the_tokens_are_the_models_own(kind):
    (base, tokenizer), tapped = write(kind), Tapped()
    run = play("run", tapped, **SETTINGS | {"analysis.studies": ["attribution"]})
    assert run.accuracy["pre"] > 0.85
    sent = {at for _, *trees in tapped.exchanges for tree in trees for at, _ in leaves(tree)}
    heads = {at.split("/")[1].split(".")[0] for at in sent if ".lora_" not in at}
    assert heads == ({"score"} if kind == "gpt2" else {"pre_classifier", "classifier"})
    final = {at.partition(".")[2].replace(".base_layer", ""): x for at, x in weights(run).items()}
    assert all(final[name].equal(tensor) for name, tensor in base.state_dict().items())
    assert not [layer for layer in run.layers.layer if "lora_" in layer or "base_layer" in layer]

    model, texts = fedpeel.load("run"), ["bad a", "good a b c d e f g h unknown"]
    encoded = tokenizer(texts, padding=True, truncation=True, max_length=6, return_tensors="pt")
    theirs = model.network(input_ids=encoded.input_ids, attention_mask=encoded.attention_mask)
    assert_close(model.probabilities(texts), theirs.softmax(1).detach())
    assert model.predict(texts) == ["bad", "good"]


def test_a_layer_with_its_adapter_is_analysed_as_one_and_padding_changes_nothing():
    write("distilbert")
    runs = [
        play(str(at), **SETTINGS | {"data.tokens": at, "lr": 1e-9, "epochs": 1, "rounds": 1})
        for at in (10, 16)
    ]
    assert "leaves out" not in "".join(runs[0].summary["notes"])
    assert_close(
        *(run.layers.query("stage == 'post'").value.dropna().values for run in runs),
        atol=1e-4,
        rtol=1e-3,
    )
    network, name = fedpeel.load("10").network, "distilbert.transformer.layer.0.ffn.lin1"
    assert {name, "distilbert.transformer.layer.1.attention"} <= set(runs[0].layers.layer)
    layer = network.get_submodule(name)
    torch.nn.init.normal_(layer.lora_B["default"].weight)
    effective = (layer(torch.eye(16)) - layer.bias).T.detach()
    assert_close(layer_parameters(network, [name])[name][:256], effective.flatten())


def test_sites_get_the_tokenizer_from_the_server_and_end_with_the_simulations_weights():
    write("distilbert")
    settings = SETTINGS | {"epochs": 1}
    sites = Sites({at: Path("set", at).resolve() for at in ("east", "west")})
    deployed, simulated = sites.run_on("deployed", **settings), play("simulated", **settings)
    assert bits(deployed)[0]["weights"] == bits(simulated)[0]["weights"]
    # A large tokenizer would not pass the proxy, so no reply repeats it.
    assert "WordLevel" in sites.exchanges[0][0].header.model_dump_json()
    assert not any("WordLevel" in reply.header.model_dump_json() for _, reply in sites.exchanges)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.words": 9}, "data.words does not apply to a model with its own tokenizer"),
        ({"model": "mlp"}, "data.tokens does not apply"),
    ],
)
def test_settings_that_do_not_go_with_a_tokenizer_are_refused(settings, message):
    write("distilbert")
    with pytest.raises(InputError, match=message):
        play("run", **SETTINGS | settings)


def test_a_text_model_refuses_images():
    write("distilbert")
    with raises("model.wrong-input", "data.text"):
        play("run", model="./tiny")


def test_a_model_without_tokenizer_files_is_refused():
    write("distilbert")
    for file in Path("tiny").glob("*token*"):
        file.unlink()
    with raises("model.load-failed", "tiny"):
        play("run", **SETTINGS)


def test_lora_adapts_any_networks_convolutions():
    run = play("run", **{"model.lora": 2, "rounds": 1})
    assert weights(run)["conv2.lora_B.default.weight"].any()
    assert {"conv2", "fc1", "head"} <= set(run.layers.layer)


@pytest.mark.parametrize("kind", CONFIGS)
def test_adapters_learn_under_dp_sgd(kind):
    write(kind)
    run = play("run", **SETTINGS | {"dp.epsilon": 1000, "analysis.every": 0, "epochs": 8})
    assert run.accuracy["pre"] > 0.8


def test_a_text_is_read_whole_and_two_columns_are_a_pair(tmp_path):
    _, tokenizer = save_text_model("distilbert", tmp_path / "model")
    model = ModelSettings(name=str(tmp_path / "model"))
    long = " ".join(WORDS[-1:] * 150)
    saved(pd.DataFrame({"a": [long, WORDS[-2]] * 3, "b": WORDS[-3], "label": [0, 1] * 3}))

    def tokens(limit, **keys):
        settings = DataSettings(name="table.csv", text=["a", "b"], **keys)
        return load(settings, 0, tokenizer=model.tokenizer(), most_tokens=limit).take(np.arange(2))

    assert tokens(512)[0].tolist() == tokenizer.backend_tokenizer.encode(long, WORDS[-3]).ids
    assert (tokens(140).shape, tokens(512, tokens=9).shape) == ((2, 140), (2, 9))
    with raises("data.ambiguous", "data.tokens"):  # a site cannot choose for all
        tokens(None)
