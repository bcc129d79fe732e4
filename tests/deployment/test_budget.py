"""A site's own account of differential privacy."""

import json
from dataclasses import replace
from pathlib import Path

import hospitals
import numpy as np
import pytest
import torch
from hospitals import NAMES
from kit import raises
from prv_accountant import PoissonSubsampledGaussianMechanism, PRVAccountant
from sites import Private

import fedpeel
from fedpeel import accounting
from fedpeel.deployment.site.budget import Account
from fedpeel.deployment.site.ledger import Ledger, Record
from fedpeel.experiment import Experiment
from fedpeel.transport import flower
from fedpeel.transport.messages import EVALUATE, TRAIN, Request

pytestmark = pytest.mark.usefixtures("app")
RUN = {"data.size": None, "data.schema": "study.toml", "rounds": 2, "dp.epsilon": 2}


@pytest.fixture(autouse=True)
def schema():
    Path("study.toml").write_text(hospitals.SCHEMA)


@pytest.fixture
def north():
    """One site that allows ε = 3 in all."""
    sites = Private(
        hospitals.files(names=["north"]), north={"dp": {"epsilon": 3, "unit": "sample"}}
    )
    sites.set_data("north", schema="../study.toml")
    return sites


def spent(site="north"):
    return accounting.epsilon_of(Ledger(Path(site, "state")).charges(), 1e-5)


@pytest.mark.parametrize("masks", [False, True])
def test_only_what_was_charged_leaves_and_the_run_states_the_sites_own_account(masks, call):
    sites = Private(hospitals.files(lambda seed: hospitals.table(2000, seed)))
    run = sites.run_on("run", **RUN | {"secure-aggregation": masks, "batch-size": 256, "lr": 0.5})
    for _, reply in sites.exchanges:
        told = reply.header.model_dump(exclude_defaults=True)
        assert not told.keys() & {"task_loss", "layers", "discordant", "paired"}
        assert not told.get("registration", {}).get("summary")
    sizes = run.partition.query("split == 'train'")
    assert (set(sizes["class"]), set(sizes.samples) != {1500}) == ({""}, True)
    assert list(sizes.samples) == pytest.approx([1500] * 3, abs=100)
    scored = [up.statistics["post"]["test"]["-1"] for _, up in sites.exchanges if up.statistics]
    assert [set(each) for each in scored] == [{"samples", "noisy right answers"}] * 3
    assert run.accuracy["post"] > 0.7
    assert run.summary["privacy"]["epsilon"] == pytest.approx(max(map(spent, NAMES)))
    history = Ledger(Path("north/state")).charges()
    kinds = [PoissonSubsampledGaussianMechanism(rate, noise) for noise, rate, _ in history]
    steps = [each.steps for each in history]
    assert len(kinds) == 3
    assert 1.6 < PRVAccountant(kinds, 0.03, 1e-7, steps).compute_epsilon(1e-5, steps)[2] <= 2
    age = fedpeel.load("run").preparation.columns[0]
    assert (age.mean, age.scale) == (60, 25)
    assert call("report", "run")[0] == 0


def test_the_noise_on_the_counts_has_the_size_that_is_charged():
    errors = []
    for seed in range(300):
        experiment = Experiment.from_flat({"dp.epsilon": 4})
        account = Account(Ledger(Path(str(seed))), None, experiment, "run")
        right = torch.tensor([True] * 500 + [False] * 900)
        groups = np.concatenate([np.arange(500), 500 + np.arange(900) // 3])
        first = account.noisy_answers(right, groups, "model")
        assert account.noisy_answers(right, groups, "model") == first
        errors += [first[0] - 500, first[1] - 300]
    (charged,) = account.ledger.charges()
    assert (abs(np.mean(errors)) < 1, charged.steps) == (True, 1)
    assert np.std(errors) == pytest.approx(charged.noise, rel=0.16)


@pytest.mark.parametrize("noise", [0.0, -1.0, 0.3, float("nan"), None])
def test_a_site_does_not_train_with_less_noise_than_the_runs_epsilon_needs(noise):
    sites = Private(hospitals.files(names=["north"]))
    handle = sites.handle

    def lowered(message):
        if message.metadata.message_type == TRAIN:
            request = flower.read(message, Request)
            mechanism = None if noise is None else request.header.mechanism._replace(noise=noise)
            request = replace(
                request, header=request.header.model_copy(update={"mechanism": mechanism})
            )
            (message,) = flower.requests(sites, TRAIN, [(message.metadata.dst_node_id, request)])
        return handle(message)

    sites.handle = lowered
    with raises("round.too-few-answers", "noise"):
        sites.run_on("run", **RUN)
    assert not any(reply.payload for _, reply in sites.exchanges)


def test_runs_add_up_at_the_site_and_neither_a_purge_nor_new_data_resets_that(north, call):
    north.run_on("first", **RUN)
    (run,) = Path("north/state/runs").iterdir()
    call("site", "purge", "north", f"run={run.name}")
    hospitals.table(seed=9).to_csv("north.csv", index=False)
    with pytest.raises(fedpeel.InputError, match=r"no room for ε = 2\.5") as refused:
        north.run_on("second", **RUN | {"dp.epsilon": 2.5})
    offered = float(str(refused.value).split("dp.epsilon=")[1].split()[0])
    assert set(north.run_on("second", **RUN | {"dp.epsilon": offered}).clients.status) == {"ok"}
    assert 2.8 < spent() <= 3
    assert f"have spent ε = {spent():.3g}" in call("site", "check", "north")[1]


def test_a_budget_that_is_lowered_during_a_run_holds_from_the_next_round(north):
    def lower(result):
        north.allow("north", dp={"epsilon": spent() * 1.01, "unit": "sample"})

    with raises("round.too-few-answers", "the site's privacy budget"):
        north.run_on("run", **RUN, callbacks=lower)


@pytest.mark.parametrize("settings", [{"dp.epsilon": None}, {"dp.level": "client"}], ids=str)
def test_a_site_with_a_budget_refuses_a_run_without_noise_on_its_samples(settings, north):
    with raises("federation.site-did-not-register", "demands differential privacy"):
        north.run_on("run", **RUN | settings)


def test_the_site_and_not_the_run_says_what_a_patient_is(north):
    hospitals.table(400).assign(visitor=np.arange(400) // 4).to_csv("north.csv", index=False)
    north.allow("north", dp={"epsilon": 9})
    with raises("federation.site-did-not-register", "its own data.group"):
        north.run_on("run", **RUN | {"data.group": "visitor"})
    north.set_data("north", group="visitor")
    run = north.run_on("run", **RUN | {"dp.epsilon": 8, "data.leaks": "allow", "data.group": "age"})
    assert run.summary["privacy"]["unit"] == "patient"
    assert run.clients.train_samples[0] == pytest.approx(75, abs=25)


def test_a_site_with_a_budget_needs_its_columns_declared(north):
    Path("study.toml").write_text(hospitals.SCHEMA.partition("[columns]")[0])
    with raises("federation.site-did-not-register", "names its classes and its columns"):
        north.run_on("run", **RUN)


MIXING = """
import torch


class Mixing(torch.nn.Linear):
    def __init__(self):
        super().__init__(7, 2)
        self.register_buffer("seen", torch.zeros(7))

    def forward(self, rows):
        self.seen += rows.detach().sum(0)
        return super().forward(rows)
"""


def test_a_site_checks_the_model_itself_for_what_would_leave_without_noise(north, app, monkeypatch):
    (app / "method.py").write_text(MIXING)
    north.allow("north", files="*")
    monkeypatch.setattr("fedpeel.client.preflight.settle_sample_gradients", lambda *_: None)
    with raises("round.too-few-answers", "privacy.unsupported-model"):
        north.run_on("run", **RUN, model="method:Mixing")
    assert not any(reply.payload for _, reply in north.exchanges)


def test_a_ledger_drops_a_line_that_a_power_cut_left_and_refuses_other_damage(north):
    file = Path("north/state/ledger.jsonl")
    Ledger(file.parent).add(Record(key="a", charge=(9.0, 1.0, 1)))
    file.write_text(file.read_text() + '{"key": "b", "cha')
    Ledger(file.parent).add(Record(key="c"))
    assert [json.loads(line)["key"] for line in file.read_text().splitlines()] == ["a", "c"]
    file.write_text(file.read_text()[1:])
    with raises("federation.site-did-not-register", "ledger cannot be read"):
        north.run_on("run", **RUN)


def test_a_finished_run_gets_neither_another_score_nor_more_steps_under_a_larger_delta(north):
    def rescaled(header):
        agreement = header.setup.agreement
        age, *others = agreement.preparation.columns
        columns = (age.model_copy(update={"mean": 40.0}), *others)
        preparation = agreement.preparation.model_copy(update={"columns": columns})
        agreement = agreement.model_copy(update={"preparation": preparation})
        return {"setup": header.setup.model_copy(update={"agreement": agreement})}

    def loosened(header):
        experiment = header.setup.experiment.replace('"delta": 1e-05', '"delta": 0.9')
        return {"setup": header.setup.model_copy(update={"experiment": experiment})}

    north.run_on("run", **RUN)
    before = spent()
    assert north.repeat(EVALUATE, lambda _: {}).statistics
    assert north.repeat(EVALUATE, rescaled).header.failure.code == "privacy.budget-spent"
    assert north.repeat(TRAIN, loosened).header.failure.code == "site.not-as-signed"
    assert spent() == before


def test_a_site_does_not_start_a_private_run_from_its_noiseless_one(monkeypatch):
    sites = Private(hospitals.files(names=["north"]))
    sites.run_on("first", strategy="fedper", **RUN | {"dp.epsilon": None})
    monkeypatch.setattr("fedpeel.server.private_runs.inherited", lambda *_: [])
    with raises("round.too-few-answers", "trained without noise"):
        sites.run_on("second", strategy="fedper", init="first", **RUN)


def test_a_runs_patients_hold_at_a_site_with_a_schema_but_not_against_its_budget(north):
    hospitals.table(400).assign(visitor=np.arange(400) // 4).to_csv("north.csv", index=False)
    grouped = RUN | {"data.group": "visitor", "dp.epsilon": 8}
    with raises("federation.site-did-not-register", "for each row"):
        north.run_on("run", **grouped)
    north.allow("north")
    assert north.run_on("run", **grouped).clients.train_samples[0] == pytest.approx(75, abs=25)


def test_a_private_regression_sends_no_score_and_its_report_says_why(call):
    Path("study.toml").write_text(
        'label = { column = "age", range = [0, 120] }\ncolumns.pulse.range = [0, 200]'
    )
    sites = Private(hospitals.files(names=["north"]))
    sites.run_on("run", task="regression", **RUN)
    assert not any(reply.statistics for _, reply in sites.exchanges)
    assert "only the accuracy of a classifier" in " ".join(call("report", "run")[1].split())
