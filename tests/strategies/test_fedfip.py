import pytest
import torch
from kit import Tapped, personal_model, play, raises, same_tensors, weights
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from toys import network

from fedpeel.models import Models, ModelSettings
from fedpeel.report.run_page import write_report
from fedpeel.strategies.submodels import fisher
from fedpeel.strategies.submodels.pruning import MASK, Pruner
from fedpeel.trained import SavedRun

MIXED = {"partition": "mixed", "clients": 3, "rounds": 2, "evaluate.every": 9, "analysis.every": 0}
FILTERS = ("conv1", "conv2", "conv3", "fc1", "fc2")


def fip(out, grid=None, settings=MIXED, **own):
    return play(out, grid, strategy={"name": "fedfip", "keep": 0.5, **own}, **settings)


def exchanges(grid, hook, round):
    return {
        r.client: (down, up) for r, down, up in grid.exchanges if (r.hook, r.round) == (hook, round)
    }


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    grid = Tapped()
    return fip(tmp_path_factory.mktemp("usual"), grid), grid


def test_importance_is_each_samples_own_squared_gradient_with_the_mask_lifted(usual):
    run, grid = usual
    down, up = exchanges(grid, "importance", 1)["client-1"]
    model = network(4, (3, 8, 8)).eval()
    model.load_state_dict(down["weights"], strict=False)
    totals = dict.fromkeys(FILTERS, 0)
    for x, y, _ in SavedRun(run.path).site.batches("client-1", "train", 1):
        model.zero_grad()
        cross_entropy(model(x), y).backward()
        for name in FILTERS:
            totals[name] += model.get_submodule(name).weight.grad.flatten(1).square().sum(1)
    assert_close(
        up["importance"],
        torch.cat([each / each.mean() for each in totals.values()]),
        atol=1e-4,
        rtol=1e-3,
    )
    assert len(up["domains"]) == 2
    down, up = exchanges(grid, "importance", 2)["client-1"]
    assert (up["importance"][~down["weights"][MASK]] > 0).float().mean() > 0.8


@pytest.mark.parametrize("side", [5, 12], ids=["small map", "large map"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv1d(6, 8, 3, stride=2, padding=1),
        lambda: nn.Conv2d(6, 16, (3, 2), stride=(1, 2), dilation=(2, 1)),
        lambda: nn.Conv2d(8, 48, 3, padding="same", padding_mode="reflect", dilation=2),
        lambda: nn.Conv2d(6, 6, 5, groups=6),
        lambda: nn.Conv3d(4, 16, 3, stride=2),
    ],
    ids=["1d", "uneven", "reflected", "depthwise", "3d"],
)
def test_a_convolutions_importance_is_autograds_for_one_sample_at_a_time(make, side):
    torch.manual_seed(0)
    layer = make().double()
    inputs = torch.randn(3, layer.in_channels, *[side] * len(layer.kernel_size)).double()
    slopes = torch.randn_like(layer(inputs))
    each = [
        torch.autograd.grad(layer(x[None]), layer.weight, slope[None])[0]
        for x, slope in zip(inputs, slopes, strict=True)
    ]
    expected = torch.stack(each).flatten(2).square().sum((0, 2))
    assert_close(fisher._squared_norms(layer, inputs, slopes), expected)


def test_the_mask_keeps_each_layers_top_share_and_prototypes_move_by_mu(usual):
    run, grid = usual
    sizes = run.clients.groupby("client").train_samples.first()
    prototypes = torch.zeros(3, 48)
    for round in (1, 2):
        told = {name: up for name, (_, up) in exchanges(grid, "importance", round).items()}
        sent = exchanges(grid, "train", round)["client-0"][0]
        mean = sum(int(sizes[name]) * told[name]["importance"] for name in told)
        widths = [6, 6, 8, 16, 12]
        for own, kept in zip(mean.split(widths), sent["mask"].split(widths), strict=True):
            assert kept.sum() == len(kept) / 2
            assert own[kept].min() >= own[~kept].max()
        for domain in range(3):
            reports = [
                each["domains"][str(domain)]
                for each in told.values()
                if str(domain) in each["domains"]
            ]
            masked = [(each["signature"] * sent["mask"], each["samples"]) for each in reports]
            new = sum(n * own / own.sum() for own, n in masked) / sum(n for _, n in masked)
            prototypes[domain] = 0.5 * prototypes[domain] + 0.5 * new
        assert_close(sent["prototypes"], prototypes)


def test_one_ranking_over_the_network_keeps_its_top_share_and_empties_no_layer(usual):
    grid, widths = Tapped(), [6, 6, 8, 16, 12]
    run = fip("run", grid, MIXED | {"rounds": 1}, ranking="network")
    sizes = run.clients.groupby("client").train_samples.first()
    told = {name: up["importance"] for name, (_, up) in exchanges(grid, "importance", 1).items()}
    by_layer = exchanges(usual[1], "importance", 1)["client-1"][1]["importance"]
    parts = told["client-1"].split(widths)
    assert_close(torch.cat([part / part.mean() for part in parts]), by_layer)
    assert told["client-1"].mean() == pytest.approx(1)
    mean, mask = sum(int(sizes[name]) * told[name] for name in told), weights(run)[MASK]
    firsts = torch.cat([part == part.max() for part in mean.split(widths)])
    assert (mask.sum(), mask[firsts].all()) == (24, True)
    assert mean[mask & ~firsts].min() >= mean[~mask].max()
    assert [int(part.sum()) for part in mask.split(widths)] != [3, 3, 4, 8, 6]


def test_the_contrast_of_filters_and_its_gradient_are_their_literal_transcription():
    grid = Tapped()
    saved = SavedRun(fip("run", grid, signature="filters", lambda_=2).path)
    told = exchanges(grid, "importance", 1)["client-1"][1]
    assert len(told["domains"]) == 2
    sent = exchanges(grid, "train", 2)["client-1"][0]
    client = saved.site.restore("client-1", 2, {}, sent)
    model, batch = client.model.eval(), next(iter(client.data))
    filters = [model.get_submodule(name).weight for name in FILTERS]
    expected = cross_entropy(model(batch.inputs), batch.labels)
    for domain in batch.domains.unique():
        own = batch.domains == domain
        loss = cross_entropy(model(batch.inputs[own]), batch.labels[own])
        slopes = torch.autograd.grad(loss, filters, create_graph=True)
        squares = [each.flatten(1).square().sum(1) for each in slopes]
        signature = torch.cat([each / each.mean() for each in squares]) * sent["mask"]
        cosines = torch.cosine_similarity(signature[None], sent["prototypes"])
        expected = expected - 2 * own.float().mean() * cosines.log_softmax(0)[domain]
    found = saved.experiment.strategy._contrasted(client.step(batch))
    assert_close(found, expected)
    ours, theirs = (torch.autograd.grad(each, filters) for each in (found, expected))
    assert_close(ours, theirs, atol=1e-4, rtol=1e-3)


def test_keeping_all_without_the_contrast_is_fedavg():
    whole = weights(fip("whole", keep=1, lambda_=0))
    assert whole.pop(MASK).all()
    assert same_tensors(whole, weights(play("fedavg", **MIXED)))


@pytest.mark.parametrize("change", [{"lambda_": 0}, {"phi": 0.3}])
def test_lambda_and_phi_each_change_the_weights(usual, change):
    assert not weights(fip("run", **change))["conv2.weight"].equal(
        weights(usual[0])["conv2.weight"]
    )


def test_reactivated_channels_train_stay_at_home_and_are_in_no_message():
    grid = Tapped()
    run = fip("run", grid, MIXED | {"rounds": 1}, phi=0)
    own, shared = personal_model(run, "client-0"), weights(run)
    private = (own[MASK] & ~shared[MASK])[:6]
    assert private.sum() == 3
    start = exchanges(grid, "importance", 1)["client-0"][0]["weights"]["conv1.weight"]
    assert shared["conv1.weight"][private].equal(start[private])
    assert (own["conv1.weight"][private] != start[private]).all()
    assert own["conv1.weight"][~private].equal(shared["conv1.weight"][~private])
    uploaded = exchanges(grid, "train", 1)["client-0"][1]["weights"]
    every = torch.cat([tensor.flatten().float() for tensor in uploaded.values()])
    assert not torch.isin(own["conv1.weight"][private], every).any()
    shapes = {
        name: uploaded[name].numel()
        for name in ("conv1.weight", "bn1.bias", "conv2.weight", "fc1.weight")
    }
    assert list(shapes.values()) == [3 * 3 * 25, 3, 3 * 3 * 25, 8 * 4 * 4]


def test_uploads_fall_with_the_square_of_rho_and_no_layer_is_emptied():
    settings = MIXED | {"model": "small-convnet", "rounds": 1, "data.limit": 48}
    runs = [fip(f"run{keep}", None, settings, keep=keep, lambda_=0) for keep in (1, 0.5, 0.001)]
    whole, half, least = (run.summary["bytes_up"] for run in runs)
    assert (half / whole, least / whole) == (
        pytest.approx(0.27, abs=0.03),
        pytest.approx(0.02, abs=0.02),
    )
    assert weights(runs[2])[MASK].sum() == 5


@pytest.mark.parametrize("name", ["resnet10", "resnet50", "mobilenet-v2", "cnn"])
def test_what_is_not_shared_has_no_effect_on_the_masked_model(name):
    model = Models(ModelSettings(name=name), 4, (3, 32, 32))()
    inputs = torch.randn(8, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    pruner = Pruner(model, inputs)
    pruner.mask.copy_(pruner.strongest(torch.arange(len(pruner.mask)).sin(), 0.5))
    tensors = {key: value for key, value in model.state_dict().items() if key != MASK}

    def output():
        torch.manual_seed(0)
        return model(inputs)

    before = output()
    for key, shared in pruner.entries(tensors, pruner.mask).items():
        tensors[key][~shared] = 7
    assert before.std(0).min() > 0
    assert_close(output(), before)
    if name == "resnet10":
        assert {"conv1", "layer1.0.conv2"} == set(pruner.groups[0].filters)


def test_a_model_that_cannot_be_pruned_is_refused_by_its_layer():
    def model():
        return nn.Sequential(
            nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.Flatten(), nn.Linear(144, 4)
        )

    with raises("strategy.cannot-prune", "`0`", "`1` (GroupNorm)"):
        play("run", strategy="fedfip", model=model)


@pytest.mark.usefixtures("undrawn")
def test_the_report_shows_each_channels_role_by_layer_and_round(usual):
    (exhibit,) = usual[0].attachment("exhibits")
    assert [panel.title for panel in exhibit.panels] == list(FILTERS)
    last = torch.tensor([value for panel in exhibit.panels for value in panel.values[-1]])
    assert (last == 2).equal(weights(usual[0])[MASK])
    assert exhibit.title in write_report(usual[0]).read_text("utf-8")
