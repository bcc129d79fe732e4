"""Networks as people have them: their inputs, outputs, precision and checkpoints."""

from collections.abc import Mapping
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
import torchvision
from kit import play, raises, weights
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import fedpeel
from fedpeel import InputError
from fedpeel.models import Models, ModelSettings
from fedpeel.runs import migrate

X = torch.randn(240, 8, generator=torch.Generator().manual_seed(0))
Y = 2 * (X[:, 0] > 0) + (X[:, 7] > 0)
FAST = {"partition": "iid", "clients": 2, "lr": 0.3, "epochs": 2, "analysis.every": 9}


def network(outputs=4):
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, outputs))


def rows(classes=4):
    return list(zip(X, Y % classes, strict=True))


class Joined(nn.Module):
    def __init__(self):
        super().__init__()
        self.network, self.signs = network(), nn.Embedding(2, 1)

    def both(self, numbers, sign):
        return SimpleNamespace(logits=self.network(torch.cat([numbers, self.signs(sign)], 1)))


class ByName(Joined):
    def forward(self, numbers, sign):
        return self.both(numbers, sign)


class AsOne(Joined):
    def forward(self, inputs):
        return self.both(**inputs) if isinstance(inputs, Mapping) else self.both(*inputs)


def parts(form, at):
    named = {"numbers": X[at, :7], "sign": (X[at, 7] > 0).long()}
    return tuple(named.values()) if form == "tuple" else named


@pytest.mark.parametrize("model", [ByName, AsOne])
@pytest.mark.parametrize("form", ["dict", "tuple", "record"])
def test_several_inputs_reach_the_model_as_it_takes_them(model, form):
    def samples():
        if form == "record":
            return [parts(form, at) | {"labels": Y[at]} for at in range(len(X))]
        return [(parts(form, at), Y[at]) for at in range(len(X))]

    run = play("run", data=samples, model=model, **FAST)
    assert "network.2" in set(run.layers.layer)
    loaded, every = fedpeel.load("run"), parts(form, slice(None))
    logits = loaded.network.both(X[:, :7], Y % 2).logits
    assert (logits.argmax(1) == Y).double().mean() > 0.85
    assert_close(loaded.probabilities([parts(form, at) for at in range(len(X))]), logits.softmax(1))
    assert loaded.predict(parts(form, 0)) == [str(int(logits[0].argmax()))]
    if model is AsOne:
        assert_close(loaded.network(every), logits)


def test_several_inputs_are_several_in_onnx(call):
    play("run", data=lambda: [(parts("dict", at), Y[at]) for at in range(20)], model=ByName, **FAST)
    assert call("export", "run", "out=m.onnx")[0] == 0
    inputs = parts("dict", slice(3))
    found = onnxruntime.InferenceSession("m.onnx").run(
        None, {k: v.numpy() for k, v in inputs.items()}
    )
    assert_close(torch.tensor(found[0]), fedpeel.load("run").network(**inputs).softmax(1).detach())


@pytest.mark.parametrize(
    ("second", "message"),
    [({"a": torch.zeros(3)}, r"\[a\] has the shape \(3,\)"), ({"b": X[0]}, "a dict with a")],
)
def test_inputs_that_differ_between_samples_are_refused(second, message):
    with pytest.raises(InputError, match=message):
        play("run", data=lambda: [({"a": X[0]}, 0), (second, 1)])


@pytest.mark.parametrize("strategy", ["fedavg", "flwr.serverapp.strategy:FedAvg"])
@pytest.mark.parametrize(
    ("dtype", "trained"),
    [(torch.bfloat16, torch.float32), (torch.float16, torch.float32), (torch.float64,) * 2],
)
def test_weights_of_any_precision_train_and_are_studied(strategy, dtype, trained):
    settings = FAST | {"analysis.studies": ["attribution", "probes"], "strategy": strategy}
    run = play("run", data=rows, model=lambda: network().to(dtype), **settings)
    assert (run.accuracy["post"] > 0.8, weights(run)["0.weight"].dtype) == (True, trained)
    assert len(run.summary["notes"]) == (dtype != trained)


def test_a_model_that_casts_its_input_keeps_its_16_bits_under_a_flower_strategy():
    def casting():
        model = network().bfloat16()
        model.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
        return model

    run = play("run", data=rows, model=casting, strategy="flwr.serverapp.strategy:FedAvg", **FAST)
    assert (run.accuracy["post"] > 0.8, weights(run)["0.weight"].dtype) == (True, torch.bfloat16)


@pytest.mark.parametrize(
    ("ending", "loss"),
    [
        ([], "cross-entropy"),
        ([nn.Flatten(0)], functional.binary_cross_entropy_with_logits),
        ([nn.Sigmoid()], functional.binary_cross_entropy),
        ([nn.Sigmoid(), nn.Flatten(0)], "cross-entropy"),
    ],
)
def test_one_logit_trains_as_under_binary_cross_entropy(ending, loss):
    def binary(logits, labels):
        return functional.binary_cross_entropy_with_logits(logits, labels)

    settings = FAST | {"data": partial(rows, 2), "rounds": 1}
    wanted = play("plain", model=partial(network, 1), task={"loss": binary}, **settings)
    run = play(
        "run", model=lambda: nn.Sequential(*network(1), *ending), task={"loss": loss}, **settings
    )
    assert_close(weights(run), weights(wanted), atol=1e-4, rtol=1e-3)
    assert run.score("auroc", "post") > 0.9


def test_one_logit_takes_the_remedies_and_is_refused_where_each_class_needs_a_row():
    settings = FAST | {"data": partial(rows, 2), "model": partial(network, 1)}
    run = play("run", **settings | {"analysis.studies": ["attribution"]})
    assert {"prior", "fine-tune"} <= set(run.metrics.query("metric == 'gain-remedy'")["item"])
    with pytest.raises(InputError, match="give the head two outputs"):
        play("other", strategy="fedproto", **settings)


@pytest.mark.parametrize(
    "settings", [{"optimizer": "adamw", "lr": 0.05}, {"strategy": "scaffold", "clip": 5}]
)
def test_a_sparse_embedding_trains_as_a_dense_one(settings):
    def bag(sparse):
        return nn.Sequential(nn.Embedding(2, 3, sparse=sparse), nn.Flatten(), nn.Linear(24, 4))

    settings = FAST | settings | {"data": lambda: list(zip((X > 0).long(), Y, strict=True))}
    runs = [play(str(at), model=partial(bag, at), **settings) for at in (True, False)]
    assert_close(*map(weights, runs), atol=1e-4, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # newer versions deprecate it
def test_torchscript_is_refused_by_name():
    with raises("model.torchscript"):
        started_from(None, lambda: torch.jit.script(network()))


@pytest.mark.parametrize(
    ("shape", "model", "kernel", "note"),
    [
        ((9, 1, 32), {}, 3, ""),
        ((3, 32), {"model": "convnet1d"}, 3, ""),
        ((8, 8, 8), {"model": "convnet3d"}, 5, ""),
        ((8, 8, 8), {}, 4, "If they are volumes, set model=convnet3d"),
    ],
)
def test_signals_and_volumes_have_their_own_convolutions(shape, model, kernel, note, undrawn):
    rng, labels = np.random.default_rng(0), np.arange(80) % 2
    np.savez(
        "a.npz", x=rng.normal(size=(2, *shape))[labels] + rng.normal(size=(80, *shape)), y=labels
    )
    settings = {"clients": 2, "rounds": 2, "batch-size": 8, "engine": "inline", "threads": 1}
    run = fedpeel.run(data="a.npz", analysis={"every": 0}, quiet=True, **settings | model)
    assert (weights(run)["conv1.weight"].ndim, run.accuracy["pre"] > 0.9) == (kernel, True)
    if note:
        assert note in "".join(run.summary["notes"])
    else:
        assert run.summary["notes"] == []


def started_from(source, model=network):
    return Models(ModelSettings(name=model, weights=source), 4, (8,))()


@pytest.mark.parametrize("file", ["a.safetensors", "a.ckpt"])
@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "model.", "net._orig_mod.module."])
def test_a_checkpoint_loads_whatever_wrapped_its_model(prefix, file):
    state = network().state_dict()
    saved = {prefix + name: tensor for name, tensor in state.items()} | {
        "loss.weight": X[0].clone()
    }
    save_file(saved, "a.safetensors")
    torch.save({"epoch": 3, "state_dict": saved}, "a.ckpt")
    assert_close(started_from(file).state_dict(), state)


def test_a_checkpoint_of_two_models_is_refused():
    torch.save(nn.ModuleDict({"student": network(), "teacher": network()}).state_dict(), "a.pt")
    with raises("model.ambiguous-weights", "student., teacher."):
        started_from("a.pt")


def as_published(name, state):
    """Return the state as torchvision's file has it, where DenseNet's `norm1` is `norm.1`."""
    if not name.startswith("densenet"):
        return state
    pairs = [(f".{kind}{at}.", f".{kind}.{at}.") for kind in ("norm", "conv") for at in (1, 2)]
    for old, new in pairs:
        state = {
            key.replace(old, new): tensor for key, tensor in state.items() if "num_" not in key
        }
    return state


@pytest.mark.parametrize(
    ("name", "options", "side"),
    [("densenet121", {}, 32), ("googlenet", {"init_weights": False}, 32), ("vit_b_32", {}, 64)],
)
def test_torchvisions_weights_compute_what_they_do_in_torchvision(name, options, side, monkeypatch):
    vit = torchvision.models.vision_transformer
    build = vit._vision_transformer  # one of its twelve blocks is enough
    monkeypatch.setattr(vit, "_vision_transformer", lambda **own: build(**own | {"num_layers": 1}))
    state = as_published(name, torchvision.models.get_model(name, **options).state_dict())
    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", lambda *_, **__: state)
    theirs = torchvision.models.get_model(name, weights="DEFAULT").eval()
    shape = 3, side, side
    settings = ModelSettings(name=name.replace("_", "-"), weights="default").suited_to(shape)
    ours, inputs = Models(settings, 1000, shape)().eval(), torch.randn(1, *shape)
    if name.startswith("vit"):  # its positions are interpolated
        assert_close(ours.encoder.pos_embedding[0, 0], theirs.encoder.pos_embedding[0, 0])
        assert_close(ours.conv_proj.weight, theirs.conv_proj.weight)
    else:
        assert_close(ours(inputs), theirs(inputs))
    assert getattr(ours, "transform_input", False) == (name == "googlenet")


def test_a_run_from_before_transform_input_goes_on_without_it():
    stored = {"model": {"name": "googlenet", "weights": "default"}}
    settings = ModelSettings.from_table(migrate.run_settings(stored)["model"])
    assert settings.suited_to((3, 32, 32)).arguments() == {"transform_input": False}
