"""Frozen first layers run once for each sample, and the run ends as if they ran every time."""

from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import pandas as pd
import pytest
import torch
import transformers
from graphs import counting_graphs
from kit import assert_same, bits, go_on, play
from sites import NAMES, Sites
from torch import nn
from torch.nn import functional

from fedpeel import Strategy, client_app
from fedpeel.client import frozen_outputs
from fedpeel.models import ModelSettings
from fedpeel.models.factory import Models
from fedpeel.models.origins import frozen_tensors
from fedpeel.runs import migrate
from fedpeel.runs.folder import RunFolder
from fedpeel.testing.grids import Reordering
from fedpeel.training.frozen.search import find_prefix

FROZEN = {"model": "small-convnet", "freeze": ["conv*", "bn1", "bn2", "bn3"], "epochs": 2}
FROZEN |= {"rounds": 2, "data.limit": 96}
ALL_SAMPLES = FROZEN | {"data.limit": None}
SAMPLES = 240


@pytest.fixture
def seen(monkeypatch):
    """Counts the images that reach a first convolution."""
    counts, real = Counter(), nn.Conv2d._conv_forward

    def counted(layer, inputs, *rest):
        if layer.in_channels == 3:
            counts["images"] += len(inputs)
        return real(layer, inputs, *rest)

    monkeypatch.setattr(nn.Conv2d, "_conv_forward", counted)
    return counts


def both_ways(**settings):
    """Return the run that reuses, which must agree with one that does not."""
    run, whole = (
        play(f"run-{reuse}", **FROZEN | settings | {"reuse-frozen": reuse})
        for reuse in (True, False)
    )
    assert set(run.clients.status) == {"ok"}
    close = {"check_exact": False, "rtol": 1e-2, "atol": 1e-3}
    pd.testing.assert_frame_equal(run.layers, whole.layers, **close)
    columns = ["loss", "flops", "accuracy_pre", "accuracy_post"]
    pd.testing.assert_frame_equal(run.clients[columns], whole.clients[columns], **close)
    return run


@pytest.mark.parametrize("strategy", ["fedavg", "fedprox", "fedproto", "fedavg-ft", "fedper"])
def test_further_rounds_pass_no_sample_through_the_frozen_layers(strategy, seen):
    play("short", **FROZEN | {"rounds": 1}, strategy=strategy)
    first = seen.pop("images")
    run = play("long", **FROZEN | {"rounds": 3}, strategy=strategy)
    assert seen["images"] == first
    assert run.summary["training"]["reuses_frozen"] is run.settings["reuse-frozen"] is True


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"strategy": "moon"},  # it copies the model, and gives the copy other weights
        {"strategy": "fedala"},
        {"augment": ["flip"]},
        {"analysis.layers": ["conv2"]},
        {"analysis.studies": ["attribution", "probes"], "rounds": 1},
        {"model": "resnet6", "freeze": ["conv1", "bn1", "layer1"], "rounds": 1},
    ],
    ids=str,
)
def test_losses_scores_flops_and_layers_are_those_of_whole_passes(settings):
    assert both_ways(**settings).summary["training"]["reuses_frozen"]


def test_memory_disk_and_a_new_worker_give_the_same_bits_and_no_file_is_left(monkeypatch):
    run = play("memory", **FROZEN)
    assert_same(run, play("new", Reordering(client_app.app), **FROZEN))
    monkeypatch.setattr(frozen_outputs, "MOST_HELD_BYTES", 0)
    files = []

    def watch(_):
        files.extend(Path("disk/checkpoint/frozen-outputs").glob("*.npy"))

    on_disk = play("disk", **FROZEN, callbacks=[watch])
    assert (bits(on_disk), len(set(files))) == (bits(run), 6)
    assert not RunFolder(on_disk.path).frozen_outputs.exists()


def test_a_full_disk_costs_only_time(monkeypatch):
    monkeypatch.setattr(frozen_outputs, "MOST_HELD_BYTES", 0)
    monkeypatch.setattr(frozen_outputs, "shutil", Mock(disk_usage=lambda _: Mock(free=0)))
    (note,) = both_ways().summary["notes"]
    assert "too little room" in note


def test_a_site_computes_them_once_although_it_forgets_each_message(seen):
    data = dict.fromkeys(NAMES, "fedpeel.testing.toys:pictures")
    Sites(data).run_on("short", **ALL_SAMPLES | {"rounds": 1})
    first = seen.pop("images")
    Sites(data).run_on("long", **ALL_SAMPLES | {"rounds": 2})
    # Each message tries the model on a few samples. Whole passes would take three times as many.
    assert seen["images"] - first < len(NAMES) * SAMPLES
    assert not list(Path().glob("state-*/*/checkpoint/frozen-outputs"))


def test_they_are_replayed_on_a_gpu(gpu):
    with counting_graphs(gpu) as counts:
        run = play("run", **ALL_SAMPLES, device=gpu)
    found = run.summary["training"]
    assert (found["check"], found["reuses_frozen"]) == ("same bits", True)
    assert counts["replays"] > 30
    assert_same(run, play("eager", **ALL_SAMPLES, device=gpu, graphs=False, streams=1))


def test_a_run_that_began_without_them_goes_on_without():
    without = FROZEN | {"reuse-frozen": False}
    play("run", **without | {"rounds": 1})
    resumed = go_on("run", rounds=2)
    assert not resumed.summary["training"]["reuses_frozen"]
    assert bits(resumed) == bits(play("whole", **without))


def test_a_run_from_before_the_setting_began_without_them():
    assert migrate.run_settings({})["reuse-frozen"] is False


class Meddling(Strategy):
    how: str

    def train(self, client):
        model, found = client.model, []
        match self.how:
            case "hook":
                with model.conv2.register_forward_hook(lambda *given: found.append(given[2])):
                    client.fit(loss=lambda step: step.task_loss * found[-1].std())
            case "samples":
                client.data.inputs.neg_()
                client.fit()
            case "batch":
                client.fit(loss=lambda step: model(step.batch.inputs.neg_()).square().mean())
            case "attribute":
                model.bn2.eps, usual = 0.5, model.bn2.eps
                client.fit()
                model.bn2.eps = usual
            case "weight":
                model.conv2.weight.detach().neg_()
                client.fit()
                model.conv2.weight.detach().neg_()
        return {"weights": self.weights(client.modules)}


@pytest.mark.parametrize("how", ["hook", "samples", "batch", "attribute", "weight"])
def test_a_method_that_meddles_with_the_frozen_layers_gets_whole_passes(how):
    both_ways(strategy=Meddling(how=how))


class Written(nn.Module):
    """Two frozen convolutions and a head, joined in several ways."""

    def __init__(self, how):
        super().__init__()
        self.how, self.second = how, nn.Conv2d(64, 64, 5, padding=2)
        self.first = nn.Conv2d(3, 64, 5, padding=2)
        self.requires_grad_(False)
        self.between = {
            "dropout": nn.Dropout(0.001),
            "batch": nn.BatchNorm2d(64, affine=False, track_running_stats=False),
        }.get(how, nn.Identity())
        self.head, self.late = nn.Linear(64, 4), nn.Linear(64, 4)
        if how == "hook":
            self.first.register_forward_hook(lambda *_: None)

    def forward(self, images):
        early = functional.relu(self.first(images), inplace=self.how == "in place")
        if self.how == "training" and self.training:
            early = 2 * early
        features = self.second(self.between(early)).mean((2, 3))
        if self.how == "attribute":
            self.features = features
        scores = self.head(features)
        return scores + self.late(early.mean((2, 3))) if self.how == "skip" else scores


def prefix_of(model, inputs):
    prefix = find_prefix(model, frozen_tensors(model), inputs)
    return prefix and [(cut.module, cut.shape) for cut in prefix.kept]


@pytest.mark.parametrize(
    ("how", "kept"),
    [
        ("plain", [("head", (64,))]),
        ("in place", [("head", (64,))]),
        ("skip", [("first", (64, 8, 8)), ("head", (64,))]),
        *((how, None) for how in ("dropout", "batch", "training", "attribute", "hook")),
    ],
)
def test_only_what_is_fixed_for_each_sample_is_skipped_and_only_what_is_needed_is_kept(how, kept):
    assert prefix_of(Written(how), torch.randn(5, 3, 8, 8)) == kept


def test_of_a_transformers_tokens_only_the_one_that_the_head_reads_is_kept():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.ViTConfig(num_hidden_layers=2, image_size=8, patch_size=2, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained("vit")
    model = Models(ModelSettings(name="./vit"), 4, (3, 8, 8), freeze=("extractor",))()
    assert prefix_of(model, torch.randn(5, 3, 8, 8)) == [("classifier", (32,))]
