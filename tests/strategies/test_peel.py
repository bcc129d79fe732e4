import pytest
import torch
from kit import personal_model, same_tensors, weights
from literal import SIZES, START, X, alone, brief, descend, mean, run, scores
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

import fedpeel
from fedpeel.strategies.personalization.gated import Gate


def test_a_prediction_mixes_the_pre_and_the_global_model_by_the_odds_of_home():
    own = {name: descend(START, alone(name)) for name in SIZES}
    result = run({"name": "peel", "prior": 0.5}, rounds=1)
    variance = (X["a"].var(0, correction=0) + X["b"].var(0, correction=0)) / 2
    spread = (variance + variance.mean()).diag()
    for name, other in ("ab", "ba"):
        model = fedpeel.load(result.path, client=name)
        for at in SIZES:
            home, away = (
                MultivariateNormal(X[n].mean(0), spread).log_prob(X[at]) for n in (name, other)
            )
            p = (home - away + 0.5).sigmoid()[:, None]
            mixed = p * scores(own[name], at).softmax(1) + (1 - p) * scores(mean(own), at).softmax(
                1
            )
            assert_close(model(X[at]).exp(), mixed)


def test_the_gate_for_images_is_the_ratio_of_two_gaussians_and_tells_styles_apart():
    torch.manual_seed(0)
    gate = Gate((3, 8, 8))
    home, away = torch.randn(2, 400, 3, 8, 8) * torch.tensor([1, 0.6]).view(2, 1, 1, 1, 1)
    gate.fit(*({at: s / 300 for at, s in gate.sums(x[:300]).items()} for x in (home, away)), 1.0)
    described = [gate._describe(x[:300]).double() for x in (home, away)]
    spreads = [each.T.cov(correction=0) for each in described]
    ridge = (0.005 * sum(each.diag().mean() for each in spreads) + 1e-6) * torch.eye(32)
    near, far = (
        MultivariateNormal(d.mean(0), spread + ridge).log_prob(gate._describe(home[300:]).double())
        for d, spread in zip(described, spreads, strict=True)
    )
    assert_close(gate(home[300:]).double(), near - far + 1, atol=0.05, rtol=0)
    assert gate(away[300:]).max() < 0 < gate(home[300:]).min()


def test_its_global_model_is_fedavgs_and_so_is_its_pre_model():
    peel, fedavg = (brief(name, strategy=name, rounds=2) for name in ("peel", "fedavg"))
    assert same_tensors(weights(peel), weights(fedavg))
    for stage in ("pre", "global"):
        assert peel.accuracy[stage] == pytest.approx(fedavg.accuracy[stage])
    model = personal_model(peel, "east")
    assert not model["own.head.weight"].equal(model["common.head.weight"])
