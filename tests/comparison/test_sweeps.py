from pathlib import Path

import pytest
from kit import raises

from fedpeel.comparison.sweeps import only, trials
from fedpeel.config.sources import flatten, parse_words
from fedpeel.experiment import gather
from fedpeel.strategies import FedProx


def from_words(text, file=None):
    return trials(gather(file, parse_words(text.split())))


def test_a_methods_setting_applies_to_the_methods_that_have_it():
    found = from_words("strategy=fedavg,fedprox strategy.mu=0.01,0.1")
    assert list(map(str, found)) == [
        "fedavg seed=0",
        "fedprox mu=0.01 seed=0",
        "fedprox mu=0.1 seed=0",
    ]
    assert found[2].experiment.strategy == FedProx(mu=0.1)
    assert len(from_words("strategy=local,fedavg strategy.private=head,norm")) == 3
    assert len(from_words("model=cnn,mlp model.widths=[8],[8,8] seed=0,1")) == 6


def test_a_rules_setting_applies_to_the_rules_that_have_it():
    found = from_words("strategy=local,fairavg,l-dawa strategy.rule.renormalize=false,true")
    assert [trial.settings for trial in found] == [
        "",
        "",
        *(f"rule.renormalize={on}" for on in (False, True)),
    ]
    assert [trial.experiment.strategy.rule.weighting for trial in found[1:]] == ["uniform"] * 3


def test_a_sweep_of_the_problem_is_a_condition_and_not_a_choice():
    found = from_words("partition=iid,dirichlet partition.alpha=0.1,1 lr=0.1,0.01")
    assert len(found) == 6
    assert (found[-1].condition, found[-1].settings) == (
        "partition=dirichlet partition.alpha=1",
        "lr=0.01",
    )


def test_a_file_gives_each_method_its_own_grid_and_label():
    Path("study.toml").write_text(
        'seed = [0, 1]\nlr = 0.1\naugment = ["flip", "crop"]\n'
        '[[methods]]\nlabel = "Alone"\nstrategy = "local"\nepochs = [1, 2]\n'
        '[[methods]]\nstrategy = { name = "fedprox", mu = [0.1, 1] }\nlr = 0.5\n'
    )
    found = from_words("seed=7", Path("study.toml"))
    assert list(map(str, found)) == [
        "Alone epochs=1 seed=7",
        "Alone epochs=2 seed=7",
        "fedprox mu=0.1 seed=7",
        "fedprox mu=1 seed=7",
    ]
    assert [trial.experiment.lr for trial in found] == [0.1, 0.1, 0.5, 0.5]
    assert {trial.experiment.augment for trial in found} == {("flip", "crop")}


def test_python_lists_may_hold_names_tables_and_objects():
    strategies = ["local", {"name": "fedprox", "mu": 1}, FedProx(mu=2)]
    found = trials(gather(None, flatten({"strategy": strategies, "seed": range(2)})))
    assert [getattr(trial.experiment.strategy, "mu", None) for trial in found[::2]] == [None, 1, 2]
    assert [trial.settings for trial in found[::2]] == ["", "mu=1", "mu=2.0"]


@pytest.mark.parametrize(
    ("text", "code", "named"),
    [
        ("strategy=fedavg,fedprx", "settings.unknown-name", "`fedprox`"),
        ("strategy=fedavg,fedprox strategy.m=1", "comparison.unused-key", "`strategy.mu`"),
        ("strategy=fedavg,local strategy.mu=1", "comparison.unused-key", "fedprox"),
        ("metric=accuracy,auroc", "comparison.not-sweepable", "`metric`"),
        ("seed=[]", "comparison.empty-sweep", "`seed`"),
        ("methods=fedavg", "comparison.bad-methods", "[[methods]]"),
        (
            f"seed={','.join(map(str, range(200)))} rounds={','.join(['1'] * 60)}",
            "comparison.too-many-runs",
            "10,000",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_a_faulty_sweep_is_refused(text, code, named):
    with raises(code, named):
        from_words(text)


def test_a_setting_that_a_method_overrules_is_warned_of(capsys):
    Path("a.toml").write_text('[[methods]]\nstrategy = "local"\nlr = 0.5\n')
    assert gather(Path("a.toml"), {"lr": 0.1, "seed": 3})["methods"][0]["lr"] == 0.5
    assert "set their own lr keep it" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("names", "kept"),
    [
        (["fedprox"], ["fedprox mu=0.1 seed=0", "fedprox mu=1 seed=0"]),
        (["fedprox mu=1", "local"], ["local seed=0", "fedprox mu=1 seed=0"]),
    ],
)
def test_only_keeps_the_named_methods_or_rows(names, kept):
    found = from_words("strategy=local,fedavg,fedprox strategy.mu=0.1,1")
    assert list(map(str, only(found, names))) == kept


def test_only_refuses_a_method_that_the_comparison_lacks():
    with raises("comparison.unknown-method", "only=fedprx", "`fedprox`"):
        only(from_words("strategy=local,fedprox"), ["local", "fedprx"])
