"""Differential privacy: the gradients, the noise, and the budget."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from kit import Tapped, go_on, play, raises, tiny, weights
from prv_accountant import PoissonSubsampledGaussianMechanism, PRVAccountant
from scipy import optimize, stats
from torch import nn
from torch.nn import functional

import fedpeel
from fedpeel import InputError, RunError
from fedpeel.accounting import Mechanism, epsilon_of, least_noise
from fedpeel.trained import SavedRun
from fedpeel.training.noise import GaussianNoise, add_noise
from fedpeel.transport import flower
from fedpeel.transport.messages import Request, TrainRequest, failed

DP = {"dp.epsilon": 8, "partition": "iid", "clients": 3}


def flat(tensors):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def charges(folder):
    return json.loads(Path(folder, "privacy.json").read_text())["charges"]


def second_opinion(history, delta=1e-5):
    """A lower and an upper bound, by Gopi et al.'s numerical composition."""
    kinds = [PoissonSubsampledGaussianMechanism(rate, noise) for noise, rate, _ in history]
    steps = [each[2] for each in history]
    accountant = PRVAccountant(kinds, 0.03, delta / 100, steps)
    return accountant.compute_epsilon(delta, steps)[::2]


@pytest.mark.parametrize(("budget", "rate", "steps"), [(8, 0.05, 200), (1, 0.01, 1000), (3, 1, 10)])
def test_a_second_accountant_finds_the_budget_kept_and_not_much_wasted(budget, rate, steps):
    history = (Mechanism(least_noise((), rate, steps, budget, 1e-5), rate, steps),)
    assert 0.9999 * budget < epsilon_of(history, 1e-5) <= budget
    assert 0.85 * budget < second_opinion(history)[1] <= budget


def test_the_noise_is_normal_and_no_seed_repeats_it():
    draws = [torch.zeros(200_000) for _ in range(3)]
    for tensors in (draws[:2], draws[2:]):
        torch.manual_seed(0)
        add_noise(tensors, 3.0)
    assert stats.kstest(draws[0], "norm", (0, 3)).pvalue > 1e-7
    assert (torch.corrcoef(torch.stack(draws)) - torch.eye(3)).abs().max() < 0.015


@pytest.fixture
def noises(monkeypatch):
    """No noise is added, and its deviations are noted."""
    asked = []
    monkeypatch.setattr(GaussianNoise, "fill", lambda _, __, deviation: asked.append(deviation))
    return asked


class Residual(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.norm, self.head, self.unused = nn.BatchNorm2d(8), nn.Linear(8, 4), nn.Linear(2, 2)

    def forward(self, images):
        before = self.first(images).relu_()
        after = self.norm(self.second(before))
        after += before
        return self.head(after.mean((2, 3)))


@pytest.mark.parametrize(("strategy", "mu"), [("fedavg", 0), ({"name": "fedprox", "mu": 2}, 2)])
def test_a_step_is_the_equation_of_abadi_et_al(strategy, mu, noises):
    settings = DP | {"dp.clip": 4, "batch-size": 999, "epochs": 2, "momentum": 0, "lr": 0.1}
    play("run", tapped := Tapped(), strategy=strategy, model=Residual, rounds=1, **settings)
    request, down, up = tapped.exchanges[0]
    site = SavedRun("run").site
    model, (batch,) = site.make(), site.batches(request.client, "train", 999)
    model.load_state_dict(down["weights"])
    named, norms = dict(model.named_parameters()), []
    for _ in range(2):
        total = {name: mu * (each.detach() - down["weights"][name]) for name, each in named.items()}
        for x, y in zip(batch.inputs, batch.labels, strict=True):
            loss = functional.cross_entropy(model(x[None]), y[None])
            own = torch.autograd.grad(loss, [*named.values()], materialize_grads=True)
            norms.append(flat(own := dict(zip(named, own, strict=True))).norm())
            for name in total:
                total[name] += own[name] / max(1, norms[-1] / 4) / len(batch.labels)
        model.load_state_dict({name: each - 0.1 * total[name] for name, each in named.items()})
    assert min(norms) < 4 < max(norms)
    torch.testing.assert_close(up["weights"], dict(model.state_dict()))
    assert noises == [request.mechanism.noise * 4] * 6


def test_every_step_draws_its_own_samples_and_even_an_empty_one_has_noise(noises, monkeypatch):
    sizes = []

    def loss(output, labels):
        sizes[-1] += len(labels)
        return functional.cross_entropy(output, labels)

    monkeypatch.setattr(GaussianNoise, "fill", lambda *_: sizes.append(0))
    sizes.append(0)
    settings = DP | {"batch-size": 2, "local-steps": 100, "task.loss": loss, "rounds": 1}
    settings = {key: value for key, value in tiny(**settings).items() if key != "epochs"}
    fedpeel.testing.harness.play(settings | {"model": "mlp", "out": "run"})
    by_client = torch.tensor(sizes[1:]).view(3, 100)
    drawn = by_client[:, :-1].flatten().float()  # a client's last is followed by a trial step
    assert (drawn.min(), abs(drawn.mean() - 2) < 0.5, 1 < drawn.var() < 3.5) == (0, True, True)
    for ((_, rate, steps),) in charges("run").values():
        assert (rate, steps) == (2 / fedpeel.Run("run").clients.train_samples[0], 100)


def test_a_run_spends_its_budget_says_what_is_outside_it_and_has_a_report():
    run = fedpeel.run(quiet=True, **tiny(out="run", **DP | {"fraction": 0.7}))
    assert run.summary["privacy"] == {
        "epsilon": pytest.approx(8, rel=1e-4),
        "delta": 1e-5,
        "level": "sample",
    }
    assert run.summary["privacy"]["epsilon"] <= 8
    steps = run.clients.groupby("client").train_samples.apply(lambda n: sum(round(n / 16)))
    assert {name: own[0][2] for name, own in charges("run").items()} == steps.to_dict()
    assert (run.layers.empty, run.clients.loss.isna().all()) == (True, True)
    assert run.summary["flops"] > 0
    page = (run.path / "report.html").read_text("utf-8")
    for text in ("replaced by GroupNorm", "ε covers the updates", "spent ε = 8", "Scores by round"):
        assert text in page
    assert not any("running_var" in name for name in fedpeel.load("run").network.state_dict())
    assert "privacy" not in play("plain", rounds=1).summary


class Dying(Tapped):
    def __init__(self, round):
        super().__init__()
        self.round = round

    def handle(self, message):
        reply = super().handle(message)
        request = flower.read(message, Request).header
        if isinstance(request, TrainRequest) and request.round == self.round:
            assert charges("run")[request.client][0][2] == self.round * request.mechanism.steps
            return flower.reply(message, failed("fatal", "The power is cut."))
        return reply


@pytest.mark.parametrize("level", ["sample", "client"])
def test_a_round_that_is_run_again_is_charged_again_within_the_same_budget(level):
    with pytest.raises(RunError, match="power"):
        play("run", Dying(2), **DP | {"dp.level": level})
    assert 0 < fedpeel.Run("run").summary["privacy"]["epsilon"] < 7
    run = go_on("run")
    for first, second in charges("run").values():
        assert second[2] == first[2]  # rounds 1 and 2, and then 2 and 3
        assert second[0] > 1.1 * first[0]
    assert second_opinion([first, second])[1] <= 8
    assert 7.99 < run.summary["privacy"]["epsilon"] <= 8
    with raises("privacy.budget-spent"):
        go_on("run", rounds=4)
    with raises("resume.settings-changed", "`dp.epsilon` was 8"):
        go_on("run", rounds=4, **{"dp.epsilon": 9})
    assert fedpeel.Run("run").summary == run.summary


def test_a_lost_last_round_is_sat_out_and_a_lost_record_is_not_ignored():
    with pytest.raises(RunError, match="power"):
        play("run", Dying(3), **DP)
    with raises("privacy.budget-spent", "without `rounds`"):
        go_on("run", rounds=4)
    record = Path("run/privacy.json").rename("kept")
    with raises("run.damaged", "privacy.json"):
        go_on("run")
    record.rename("run/privacy.json")
    run = go_on("run")
    assert (run.summary["status"], run.summary["privacy"]["epsilon"] <= 8) == ("finished", True)
    assert set(run.clients.query("round == 3").status) == {"dropout"}
    assert run.accuracy["post"] is not None


@pytest.mark.parametrize("more", [{}, {"secure-aggregation": True}, {"compression": "int8"}])
def test_the_server_adds_the_noise_of_dp_fedavg_to_the_clipped_mean(more, monkeypatch):
    settings = DP | {"dp.level": "client", "dp.clip": 0.01, "rounds": 1, "model": "mlp"}
    settings |= {"partition": "dirichlet"}
    play("plain", tapped := Tapped(), **{at: settings[at] for at in settings if at[:3] != "dp."})
    start = flat(tapped.exchanges[0][1]["weights"])
    changes = [flat(up["weights"]) - start for _, _, up in tapped.exchanges]
    assert min(each.norm() for each in changes) > 0.01
    expected = start + sum(0.01 * each / each.norm() for each in changes) / 3

    noisy = flat(weights(play("noisy", **settings | more)))
    (((noise, _, _),), *_) = charges("noisy").values()
    assert float((noisy - expected).std()) == pytest.approx(noise * 0.01 / 3, rel=0.03)
    # Balle and Wang's exact δ of one Gaussian mechanism.
    cdf = stats.norm.cdf
    exact = optimize.brentq(
        lambda e: cdf(0.5 / noise - e * noise) - math.exp(e) * cdf(-0.5 / noise - e * noise) - 1e-5,
        *(1, 20),
    )
    assert 7 < exact <= 8
    monkeypatch.setattr("fedpeel.updates.privacy.add_noise", lambda *_: None)
    quiet = flat(weights(play("quiet", **settings | more)))
    torch.testing.assert_close(quiet, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "strategy", ["scaffold", "feddyn", "fedu", "lg-fedavg", "l-dawa", "centralized"]
)
def test_each_method_that_fits_once_trains_with_the_steps_that_were_charged(strategy, noises):
    run = play("run", strategy=strategy, rounds=2, augment="flip", **DP)
    assert set(run.clients.status) == {"ok"}
    assert len(noises) == sum(own[0][2] for own in charges("run").values())


def test_maps_of_one_pixel_have_their_gradients_as_at_the_end_of_a_resnet():
    def model():
        ending = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1, groups=4)
        return nn.Sequential(nn.Conv2d(3, 4, 8), nn.ReLU(), *ending, nn.Flatten(), nn.Linear(4, 4))

    run = play("run", model=model, rounds=1, **DP | {"channels-last": True})
    assert set(run.clients.status) == {"ok"}


def tracking():
    norm = nn.InstanceNorm2d(3, track_running_stats=True)
    return nn.Sequential(norm, nn.Flatten(), nn.Linear(192, 4))


class Twice(fedpeel.Strategy):
    fits_once = True

    def train(self, client):
        client.fit()
        return super().train(client)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"strategy": "fedproto"}, "beyond one plain `fit`.*works with: fedavg"),
        ({"strategy": "moon"}, "beyond one plain `fit`"),
        ({"strategy": "fedavg-ft"}, "changes the trained model without noise"),
        ({"strategy": "fedbabu"}, "personalises each client's model without noise"),
        ({"strategy.adapt": "prior"}, "personalises each client's model without noise"),
        ({"strategy": "loss-weighted"}, "has no noise"),
        ({"strategy": Twice}, "one `fit` a round"),
        ({"strategy": "scaffold", "dp.level": "client"}, "more than combine"),
        ({"strategy": "l-dawa", "dp.level": "client"}, "not a plain mean"),
        ({"task": "simclr"}, "a loss for each sample"),
        ({"task.loss": "class-weighted"}, "counts the training samples"),
        ({"precision": "bf16"}, "precision=fp32"),
        ({"dp.epsilon": None, "dp.clip": 2}, "does nothing without a budget"),
        ({"model": tracking}, r"running_mean.* without noise"),
    ],
)
def test_what_the_guarantee_cannot_cover_is_refused(settings, said):
    with pytest.raises(InputError, match=said):
        play("run", **DP | settings)


def test_pretrained_batch_norm_is_refused_unless_it_is_frozen():
    start = {"model.weights": shutil.copy(play("first", rounds=1).path / "model.safetensors", ".")}
    with pytest.raises(InputError, match=r"BatchNorm .* is refused.*freeze=norm"):
        play("run", **DP | start)
    before, after = weights(fedpeel.Run("first")), weights(play("run", freeze="norm", **DP | start))
    statistics = [name for name in before if name.endswith("running_var")]
    assert statistics
    assert all(before[name].equal(after[name]) for name in statistics)


def test_clients_whose_budget_a_lost_round_has_spent_sit_out_and_the_others_go_on(monkeypatch):
    aggregate = fedpeel.Strategy.aggregate

    def stopping(self, server, updates):
        aggregate(self, server, updates)
        if server.round == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fedpeel.Strategy, "aggregate", stopping)
        play("run", **DP | {"clients": 12, "fraction": 0.17, "rounds": 4})
    run = go_on("run")
    assert (run.summary["status"], run.summary["privacy"]["epsilon"] <= 8) == ("finished", True)
    assert set(run.clients.query("round > 1").status) == {"ok", "dropout"}
