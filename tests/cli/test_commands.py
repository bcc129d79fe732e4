"""The commands that simulate, list and report."""

import json
import re
import tomllib
from pathlib import Path

import pytest
from kit import TOYS, assert_same, shell, words

import fedpeel
from fedpeel import Run
from fedpeel.strategies import STRATEGIES


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run ronuds=3", "Unknown key `ronuds`. Did you mean `rounds`?"),
        ("run analysis.evry=3", "Did you mean `analysis.every`?"),
        ("run strategy=fedprx", "Did you mean `fedprox`?"),
        ("run strategy=fedprox strategy.m=1", "Did you mean `strategy.mu`?"),
        ("run strategy.mu=1", "not a setting of fedavg, but of strategy=fedfip, fedprox"),
        ("run strategy=l-dawa strategy.renormalize=true", "mean `strategy.rule.renormalize`?"),
        ("run partition.alpha=1", "but of partition=dirichlet"),
        ("run strategy=local strategy.private=head", "not a setting of local"),
        ("run strategy=fedprox strategy.mu=-1", "`strategy.mu=-1` is not possible"),
        ("run rounds=0", "`rounds=0` is not possible"),
        ("run rounds=true", "`rounds` cannot be true"),
        ("run lr=nan", "finite number"),
        ("run fraction=1.5", "less than or equal to 1"),
        ("run metric=f1", "macro-f1"),
        ("run min-clients=5", "more than the 4 clients of a round"),
        ("run clients=100001", "100000"),
        ("run data.size=100000", "2048"),
        ("run seed=0,1", "use `fedpeel compare`"),
        ("run --rounds 3", "write key=value"),
        ("run data=nowhere", "there is no file or folder"),
        ("run nowhere.toml", "There is no file nowhere.toml"),
        ("run strategy=nowhere.py:Mine", "There is no file"),
        (f"run strategy={TOYS}:Censsu", "Did you mean `Census`?"),
        (f"run strategy={TOYS}:network", "not a subclass of Strategy"),
        ("run model=resnet-18", "Did you mean `resnet18`?"),
        ("run model=convnet model.width=3", "Did you mean `model.widths`?"),
        ("run model=cnn strategy=fedbn", "no normalisation layers"),
        ("run strategy.private=conv9", "has no layer `conv9`"),
        ("run batch-size=1", "BatchNorm needs a batch-size of 2"),
        ("run device=cuda:99", "Use device=cpu"),
        ("run patience=2", "needs a validation split"),
        ("run init=nowhere", "not a run folder"),
        ("run data.holdout=chlak", "Did you mean `chalk`?"),
        ("compare strategy=fedavg,fedbn strategy.mu=1,2", "but of strategy=fedfip, fedprox"),
        ("compare strategy=fedavg,fedbn model=cnn", "fedbn seed=0: The model has no normalis"),
        ("resume nowhere", "not a run folder"),
        ("report nowhere", "not a run folder"),
        ("list strategy", "Did you mean `strategies`?"),
    ],
)
def test_bad_input_exits_2_with_one_message_before_any_work(call, arguments, message):
    status, _, err = call(*arguments.split())
    assert (status, err.count("\n")) == (2, 1)
    assert message in err
    assert list(Path().iterdir()) == []


@pytest.mark.usefixtures("undrawn")
def test_a_run_leaves_the_promised_folder_and_can_be_repeated_from_it(call):
    status, out, _ = call("run", *words(strategy="fedprox"), "strategy.mu=0.5")
    (folder,) = Path("runs").resolve().iterdir()
    assert status == 0
    assert "1 worker, 1 thread a client, cpu, fp32" in out
    assert re.search(r"round 3/3 +loss .* pre .*% +post .*% +global", out)
    assert out.endswith(f"Report: {folder}/report.html\n")
    summary = json.loads((folder / "summary.json").read_text())
    assert (summary["format"], summary["status"], summary["rounds"]) == (2, "finished", 3)
    assert (folder / "clients.csv").read_text().splitlines()[0] == (
        "round,client,domain,status,train_samples,test_samples,loss,accuracy_pre,accuracy_post,"
        "accuracy_global,bytes_up,bytes_down,flops,seconds"
    )
    assert (folder / "layers.csv").read_text().startswith("round,client,depth,layer,metric,stage,v")
    settings = tomllib.loads((folder / "experiment.toml").read_text())
    assert (settings["clients"], settings["partition"]) == (3, {"name": "domain", "seed": 0})

    status, _, err = call("run", folder / "experiment.toml")
    assert (status, "never overwritten" in err) == (2, True)
    assert call("run", folder / "experiment.toml", "out=again")[0] == 0
    assert_same(Run("again"), Run(folder))

    page = (folder / "report.html").read_bytes()
    (folder / "report.html").unlink()
    assert call("report", folder)[0] == 0
    assert (folder / "report.html").read_bytes() == page


@pytest.mark.usefixtures("undrawn")
def test_a_failed_run_exits_1_with_the_clients_own_error(call):
    fault = {"name": f"{TOYS}:Faulty", "fault": "raise", "clients": "[east,north]"}
    status, _, err = call("run", *words(strategy=fault, out="run"))
    assert status == 1
    assert "ValueError: the scanner is on fire (toys.py, line" in err
    assert "fedpeel resume" in err
    assert "Traceback (" not in err
    assert call("resume", "run", "min-clients=1")[0] == 0


def test_lists_have_one_entry_a_line_with_the_name_first(call):
    def names(*arguments):
        return [line.split()[0] for line in call("list", *arguments)[1].splitlines() if line]

    assert names("strategies") == list(STRATEGIES.entries)
    assert {"small-convnet", "resnet18", "htfe2", "efficientnet-b0"} < set(names("models"))
    assert names("datasets")[:5] == ["demo", "mnist", "fashion-mnist", "cifar10", "cifar100"]
    assert {"batch-size", "data.limit", "analysis.every"} < set(names("settings"))
    assert re.search(r"strategy.mu +0.01 +μ: the weight", call("list", "strategies", "fedprox")[1])
    assert "model.widths" in names("models", "convnet")


@pytest.mark.usefixtures("undrawn")
def test_data_shows_the_split_and_saves_it_for_a_run(call):
    settings = words(partition="dirichlet", clients=4)
    status, out, _ = call("data", *settings, "out=split.json")
    assert (status, [path.name for path in Path().iterdir()]) == (0, ["split.json"])
    assert call("run", *settings, "out=drawn")[0] == 0
    assert call("run", *words(partition="split.json", out="loaded"))[0] == 0
    assert_same(Run("drawn"), Run("loaded"))
    for row in Run("loaded").clients.itertuples():
        assert re.search(rf"{row.client} +{row.train_samples} +{row.test_samples} ", out)


def test_help_does_not_import_torch_and_inline_does_not_import_ray():
    for arguments, heavy in ((["--help"], "torch"), (["run", *words(rounds=1)], "ray")):
        result = shell(*arguments, command=("-X", "importtime", "-m", "fedpeel"))
        imported = re.findall(r"\| +(\S+)$", result.stderr, re.M)
        assert (result.returncode, "typer" in imported, heavy in imported) == (0, True, False)


def test_every_public_name_exists():
    assert [getattr(fedpeel, name) is not None for name in fedpeel.__all__].count(False) == 0
