"""Survival runs, from their files to their report, their commands and their sites."""

import io
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from kit import assert_same, bits, go_on, play, raises, weights
from sites import APP, Private, Sites
from torch import nn

import fedpeel
from fedpeel.report import findings
from fedpeel.tasks.survival import partial_likelihood
from fedpeel.testing.device import stand_in_device

SITES = ("east", "north", "west")
SETTINGS = {"task": "survival", "data": "set", "model": "mlp", "lr": 0.1, "epochs": 2}


@pytest.fixture(autouse=True)
def tables():
    """Write three sites' files. Each site's times are ten times as long as the last one's."""
    rng, found = np.random.default_rng(0), {}
    for at, site in enumerate(SITES):
        x = rng.normal(size=(120, 3))
        times = np.ceil(20 * rng.exponential(np.exp(-2 * x[:, 0]))) * 10**at
        events = np.where(rng.random(120) < 0.7, "dead", "alive")
        found[site] = pd.DataFrame(x, columns=[*"uvw"]).assign(time=times, status=events)
        Path("set", site).mkdir(parents=True)
        found[site].to_csv(f"set/{site}/rows.csv", index=False)
    return found


def folders():
    return {site: Path("set", site).resolve() for site in SITES}


def pair_scores(table, risks):
    times, dead = table.time.to_numpy(), (table.status == "dead").to_numpy()
    later = (times > times[:, None]) | ((times == times[:, None]) & ~dead)
    return (np.sign(np.subtract.outer(risks, risks))[later & dead[:, None]] + 1) / 2


def test_a_run_is_reported_evaluated_exported_and_predicts(tables, call, undrawn):
    studies = ["attribution", "restoration", "probes", "tsne", "training"]
    run = play("run", **SETTINGS, analysis={"studies": studies, "every": 3})
    assert run.summary["notes"] == []
    assert "c-index from" in findings.of(run)[0]
    assert "95% interval" in findings.of(run)[0]
    parts = run.metrics.query("metric == 'lost-part'").set_index("item").value
    assert parts.pop("everything") == pytest.approx(parts.sum())
    assert call("report", "run")[0] == call("data", "data=set", "task=survival")[0] == 0

    model, east = fedpeel.load("run"), tables["east"]
    wanted = np.concatenate([pair_scores(at, model.predict(at)) for at in tables.values()]).mean()
    said = call("evaluate", "run", "data=set", "split=all")[1]
    row = next(line for line in said.splitlines() if line.startswith("all")).split()
    assert float(row[2].strip("%")) == pytest.approx(100 * wanted, abs=0.06)
    assert wanted > 0.8

    risks = model.predict(east)
    east[[*"uvw"]].to_csv("new.csv", index=False)
    written = pd.read_csv(io.StringIO(call("predict", "run", "new.csv")[1]))
    assert written["log relative risk"].tolist() == pytest.approx(risks, abs=1e-6)
    with raises("predict.no-probabilities"):
        model.probabilities(east)

    assert call("export", "run", "prepared=true", "out=m.onnx")[0] == 0
    (theirs,) = onnxruntime.InferenceSession("m.onnx").run(
        None, {"input": model.prepare(east).numpy()}
    )
    np.testing.assert_allclose(theirs[:, 0], risks, atol=1e-5)


def test_sites_end_with_the_simulations_weights_and_a_resumed_run_with_its_own():
    settings = SETTINGS | {"rounds": 2}
    simulated, deployed = (
        play("simulated", **settings),
        Sites(folders()).run_on("sites", **settings),
    )
    assert bits(deployed)[0]["weights"] == bits(simulated)[0]["weights"]
    assert deployed.summary["scores"] == simulated.summary["scores"]
    assert_same(go_on(play("half", **settings | {"rounds": 1}).path, rounds=2), simulated)


def test_sites_with_a_schema_round_their_pairs_and_pool_them_under_masks(call, undrawn):
    columns = "".join(f"columns.{name}.range = [-5, 5]\n" for name in "uvw")
    Path("study.toml").write_text(f"{columns}label.column = ['time', 'status']")
    APP.mkdir(parents=True)
    (APP / "pyproject.toml").write_text(
        '[tool.flwr.app.components]\nclientapp = "fedpeel.client_app:app"'
    )
    settings, sites = SETTINGS | {"rounds": 1, "data.schema": "study.toml"}, Private(folders())
    settings["data.size"] = None
    exact = play("exact", **settings).score("c-index", "post")
    for name, secure in (("bare", False), ("masked", True)):
        run = sites.run_on(name, **settings | {"secure-aggregation": secure})
        assert run.score("c-index", "post") == pytest.approx(exact, abs=0.02)
        assert call("report", name)[0] == 0


def test_one_site_may_have_no_events_but_not_all(tables):
    tables["east"].assign(status="alive").to_csv("set/east/rows.csv", index=False)
    run = Sites(folders()).run_on("one", **SETTINGS)
    assert (set(run.clients.status), run.score("c-index", "post") > 0.7) == ({"ok"}, True)
    for site, table in tables.items():
        table.assign(status="alive").to_csv(f"set/{site}/rows.csv", index=False)
    with raises("data.no-events"):
        Sites(folders()).run_on("all", **SETTINGS)


def test_a_test_split_without_pairs_has_no_score_and_the_report_says_why(tables, call, undrawn):
    for site, table in tables.items():
        split = np.where((table.status == "alive") & (table.index < 40), "test", "train")
        table.assign(split=split).to_csv(f"set/{site}/rows.csv", index=False)
    run = play("run", **SETTINGS)
    assert run.score("c-index", "post") is None
    assert "an event" in findings.of(run)[0]
    assert call("report", "run")[0] == 0


def test_strategies_are_compared_by_their_c_index(undrawn):
    settings = SETTINGS | {"engine": "inline", "threads": 1, "rounds": 2, "run-reports": False}
    fedpeel.compare(**settings, strategy=["fedavg", "local"], out="all", quiet=True)
    assert pd.read_csv("all/table.csv").post_mean.min() > 0.7
    assert "c-index" in Path("all/table.md").read_text()


def test_a_head_is_fine_tuned_with_coxs_loss():
    run = play("run", **SETTINGS | {"strategy": "fedavg-ft", "rounds": 2})
    assert (set(run.clients.status), run.score("c-index", "post") > 0.7) == ({"ok"}, True)


def test_the_task_keeps_its_tensors_on_one_device():
    with stand_in_device() as device:
        run = play("run", device=device, **SETTINGS | {"rounds": 1, "epochs": 1})
    assert (set(run.clients.status), run.summary["notes"]) == ({"ok"}, [])


def flat_network():
    return nn.Sequential(nn.Linear(3, 1), nn.Flatten(0))


def own_cox(output, labels):
    assert (output.ndim, labels.shape) == (1, (len(output), 2))
    times, events = labels.T
    return partial_likelihood(output, times, events, torch.zeros_like(times)) / events.sum()


def test_a_network_with_a_flat_output_learns_alike_with_the_users_loss():
    settings = SETTINGS | {"model": flat_network, "rounds": 1}
    own = play("own", **settings | {"task.loss": own_cox})
    torch.testing.assert_close(weights(own), weights(play("built-in", **settings)))


@pytest.mark.parametrize(
    ("settings", "code", "named"),
    [
        ({"dp.epsilon": 8}, "privacy.unsupported", "task=survival"),
        ({"strategy": "fedproto"}, "strategy.needs-classes", "task=survival"),
        ({"model": lambda: nn.Linear(3, 2)}, "model.wrong-output", "log relative risk"),
    ],
)
def test_what_does_not_suit_the_task_is_refused_before_any_work(settings, code, named):
    with raises(code, named):
        play("run", **SETTINGS | settings)
    assert not Path("run").exists()
