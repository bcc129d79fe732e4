"""A paper's figures beside a comparison's own."""

import re
from pathlib import Path
from statistics import fmean

import pytest
from kit import tiny

import fedpeel
from fedpeel import InputError
from fedpeel.comparison.runner import CompareOptions
from fedpeel.comparison.sweeps import trials
from fedpeel.experiment import gather

pytestmark = pytest.mark.usefixtures("undrawn")
BRIEF = {"rounds": 2, "analysis.every": 0, "run_reports": False, "out": "compared"}
PAPERS = Path(__file__).parents[2] / "examples/papers"


def column(**own):
    usual = {"source": "table 1", "baseline": "fedavg", "accuracy": {"fedavg": 50, "fairavg": 57.5}}
    return usual | own


def compare(*published, **settings):
    given = {"strategy": ["fedavg", "fairavg"]} | BRIEF | settings
    return fedpeel.compare(**tiny() | given, published=list(published), quiet=True)


def shown():
    """Return the rows of the tables beside the paper, and all the text after their first header."""
    text = Path("compared/table.md").read_text("utf-8").partition("| our gain |")[2]
    lines = [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("|")]
    return [cells for cells in lines if len(cells) == 5 and "---" not in cells], text


def test_the_table_has_both_figures_and_both_gains_and_is_written_again_from_the_folder(call):
    found = compare(column(), strategy=["fedavg", "fairavg", "local"], seed=[0, 1])
    means = {
        name: 100 * fmean(run.accuracy["post"] for run in found.runs if name in run.path.name)
        for name in ("fedavg", "local")
    }
    fedavg, fairavg, local = shown()[0][:3]
    assert (fedavg[:2], fedavg[3:]) == (["FedAvg", "50.00"], ["–", "–"])
    assert fedavg[2].startswith(f"{means['fedavg']:.1f} ± ")
    assert (fairavg[1], fairavg[3], local[1], local[3]) == ("57.50", "+7.50", "–", "–")
    assert local[4].startswith(f"{means['local'] - means['fedavg']:+.1f} (")
    assert "not the paper's experiment" not in shown()[1]
    status, out, _ = call("report", "compared")
    assert status == 0
    assert re.search(r"FairAvg +57\.50", out)
    unfolded = Path("compared/report.html").read_text("utf-8").partition("The findings in full")[0]
    assert "57.50" in unfolded


def test_each_condition_gets_the_closest_column_and_its_departures_are_named():
    compare(
        column(setting={"epochs": 1, "rounds": 200}),
        column(setting={"epochs": 2, "rounds": 2}, source="table 2", accuracy={"fedavg": 60}),
        epochs=[1, 2],
        strategy="fedavg",
    )
    rows, text = shown()
    assert [row[1] for row in rows if row[0] == "FedAvg"][:2] == ["50.00", "60.00"]
    assert re.findall(r"experiment: (.*)\.", text) == ["rounds=2 (the paper: 200)"]


def test_a_paper_that_reports_its_best_round_is_met_with_ours():
    (run,) = compare(column(score="best-round"), strategy="fedavg", lr=0.5, rounds=3).runs
    curve = run.metrics.query("split == 'test' and stage == 'post' and metric == 'accuracy'")
    pooled = curve[curve[["client", "domain", "class"]].fillna("").eq("").all(axis=1)]
    assert shown()[0][0][2] == f"{100 * pooled.value.max():.1f}"


def test_a_paper_that_reports_a_probe_has_it_fitted_once(call):
    for _ in range(2):
        (run,) = compare(column(score="l-dawa-probe"), strategy="fedavg", rounds=1).runs
    (probe,) = run.attachment("probes")
    assert shown()[0][0][2] == f"{100 * probe.accuracy:.1f}"
    call("probe", str(run.path), "protocol=l-dawa", "labels=1")
    assert run.attachment("probes") == [probe]


def test_a_run_that_cannot_be_probed_keeps_its_row():
    compare(column(score="l-dawa-probe"), strategy="fedavg", rounds=1, model="mlp")
    assert shown()[0][0][:3] == ["FedAvg", "50.00", "–"]


@pytest.mark.parametrize("wrong", [{"baseline": "local"}, {"accuracy": {"fedavg": 101}}, {"x": 1}])
def test_a_bad_column_is_refused_before_any_run(wrong):
    with pytest.raises(InputError, match="published"):
        compare(column(**wrong))
    assert not Path("compared").exists()


@pytest.mark.parametrize(
    "name", ["l-dawa", "l-dawa-supervised", "fedfip", "fedara", "fedara-cifar100", "fedar"]
)
def test_each_figure_in_a_papers_file_belongs_to_one_of_its_rows(name):
    flat = gather(PAPERS / f"{name}.toml", {})
    published = CompareOptions.from_table({"published": flat["published"]}).published
    found = trials({key: flat[key] for key in flat if not CompareOptions.has_key(key)})
    rows = {f"{trial.method} {trial.settings}".strip() for trial in found}
    assert {method for each in published for method in each.accuracy} <= rows
