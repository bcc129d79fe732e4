import json
import shutil
import statistics
from pathlib import Path

import pandas as pd
import pytest
from kit import NO_FIGURES, TINY, TOYS, assert_same, bits, go_on, play, raises, shell, tiny, words
from scipy import stats
from torch import nn
from toys import Faulty, pictures

import fedpeel
from fedpeel.comparison import jobs
from fedpeel.comparison.index import Index
from fedpeel.comparison.jobs import environments
from fedpeel.report import views
from fedpeel.runs import FORMAT

SWEEP = tiny(strategy=["local", "fedavg", "fedbn"], seed=[0, 1, 2])
UNANALYSED = {"analysis.every": 0}
NAMES = {"FedAvg": "fedavg", "FedPer": "fedper"}


@pytest.fixture(autouse=True)
def without_a_page_for_each_run(monkeypatch, undrawn):
    monkeypatch.setattr(jobs, "write_report", lambda run: None)


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jobs, "write_report", lambda run: None)
        return fedpeel.compare(out=tmp_path_factory.mktemp("compared"), best_round=True, **SWEEP)


def runs_of(comparison, method):
    return [run for run in comparison.runs if run.settings["strategy"]["name"] == method]


def test_a_run_in_a_comparison_is_the_run_alone(compared):
    assert_same(runs_of(compared, "fedbn")[1], play("alone", strategy="fedbn", seed=1))
    for runs in zip(*(runs_of(compared, name) for name in SWEEP["strategy"]), strict=True):
        assert runs[0].partition.equals(runs[1].partition)


def test_the_table_holds_the_last_rounds_mean_and_deviation_with_costs(compared):
    table = compared.table.set_index("method")
    assert list(table.index) == SWEEP["strategy"]
    for method, row in table.iterrows():
        runs = runs_of(compared, method)
        last = [run.accuracy["post"] for run in runs]
        assert (row.post_mean, row.post_std) == pytest.approx(
            (statistics.mean(last), statistics.stdev(last))
        )
        curves = pd.concat([views.pooled(run, "accuracy").post for run in runs], axis=1)
        assert row.best_test_round_mean == pytest.approx(curves.max().mean())
        reached = curves.index[curves.mean(axis=1) >= row.target - 1e-9][0]
        summary = runs[0].summary
        assert (row.rounds_to_target, row.flops) == (reached, summary["flops"])
        assert (row.bytes_up, row.bytes_down) == (summary["bytes_up"], summary["bytes_down"])
        assert row.bytes == row.bytes_up + row.bytes_down
        assert row.bytes_to_target == pytest.approx(row.bytes * reached / 3)
        shown = f"{100 * row.post_mean:.1f} ± {100 * row.post_std:.1f}"
        assert shown in (compared.path / "table.md").read_text()
        assert shown.replace("±", r"$\pm$") in (compared.path / "table.tex").read_text()
    assert "best round on test (optimistic)" in (compared.path / "report.html").read_text()
    figures = {file.stem for file in (compared.path / "figures").iterdir()}
    assert figures == {"curves", "pareto", "domains", "radar", "layers"}


def test_differences_within_the_seeds_noise_are_marked(compared):
    table, verdicts = compared.table.set_index("method"), set()
    for stage in ("pre", "post"):
        scores = {at: [run.accuracy[stage] for run in runs_of(compared, at)] for at in table.index}
        leader = table[f"{stage}_mean"].idxmax()
        assert table[f"{stage}_standing"][leader] == "highest"
        for method in set(table.index) - {leader}:
            paired = stats.ttest_rel(scores[method], scores[leader])
            noise, row = paired.pvalue >= 0.05, table.loc[method]
            if stage == "post":
                interval = row.difference_low, row.difference_high
                assert interval == pytest.approx(tuple(paired.confidence_interval()))
            verdicts.add(table[f"{stage}_standing"][method])
            assert table[f"{stage}_standing"][method] == ("within noise" if noise else "lower")
    assert "within noise" in verdicts
    assert "≈" in (compared.path / "table.md").read_text().split("\n\n")[0]


def test_a_clear_difference_is_marked_between_methods_but_no_setting_is_picked_on_test_scores():
    common = tiny(strategy="local", seed=[0, 1, 2], out="both", **UNANALYSED)
    swept = fedpeel.compare(**common | {"lr": [0.0001, 0.1]}).table
    assert swept.post_standing.isna().all()
    assert swept.difference_low[1] > 0
    methods = [{"label": "NA", "lr": 0.0001}, {"label": "+fast", "lr": 0.1}]
    table = fedpeel.compare(**common, methods=methods).table
    assert dict(zip(table.method, table.post_standing, strict=True)) == {
        "NA": "lower",
        "+fast": "highest",
    }


def test_stopped_halfway_it_repeats_no_round_and_gives_the_same_table(capsys):
    sweep, rounds = tiny(strategy=["local", "fedavg", "fedbn"], rounds=2, **UNANALYSED), []

    def count(result):
        rounds.append(result.round)
        if len(rounds) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fedpeel.compare(callbacks=count, **sweep)
    assert capsys.readouterr().out.startswith("3 runs")
    again = fedpeel.compare(callbacks=count, best_round=True, **sweep)
    assert rounds == [1, 2] * 3
    assert capsys.readouterr().out.count("already finished") == 1
    straight = fedpeel.compare(out="straight", best_round=True, **sweep)
    assert (again.path / "table.csv").read_text() == (straight.path / "table.csv").read_text()


def test_a_changed_setting_or_changed_data_makes_a_new_run():
    samples, rounds = pictures(), []
    settings = tiny(data=lambda: samples, rounds=1, out="here", callbacks=rounds.append)
    settings |= UNANALYSED
    for lr, shift, total in ((0.1, 0, 1), (0.1, 0, 1), (0.2, 0, 2), (0.2, 1, 3)):
        samples[0][0].add_(shift)
        fedpeel.compare(**settings | {"lr": lr})
        assert len(rounds) == total


WIDTH = {"hidden": 4}


def test_a_changed_global_that_the_model_reads_makes_a_new_run(monkeypatch):
    def model(num_classes):
        hidden = WIDTH["hidden"]
        return nn.Sequential(nn.Flatten(), nn.Linear(192, hidden), nn.Linear(hidden, num_classes))

    rounds = []
    for hidden, total in ((4, 1), (4, 1), (8, 2)):
        monkeypatch.setitem(WIDTH, "hidden", hidden)
        settings = tiny(model=model, rounds=1, out="here", callbacks=rounds.append, **UNANALYSED)
        done = fedpeel.compare(**settings)
        assert len(rounds) == total
        assert done.runs[0].clients.bytes_up[0] == 4 * (193 * hidden + 4 * (hidden + 1))


def rows_of(path, table):
    """Return the cells of the Markdown table at this position in the file, without their marks."""
    blocks = [each for each in path.read_text().split("\n\n") if each.lstrip().startswith("|")]
    lines = blocks[table].replace("*", "").replace("≈", "").strip().splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in (lines[0], *lines[2:])]


def test_any_setting_can_go_across_and_each_domain_has_a_column(undrawn):
    undrawn.undo()
    sweep = tiny(strategy=["fedavg", "fedper"], lr=[0.01, 0.05], rounds=1, **UNANALYSED)
    done = fedpeel.compare(**sweep, across="lr")
    header, *rows, baseline = rows_of(done.path / "table.md", 0)
    assert (header, baseline[0]) == (
        ["method", "lr=0.01", "lr=0.05"],
        "each client's largest class",
    )
    for method, *cells in rows:
        assert cells == [
            f"{100 * run.accuracy['post']:.1f}" for run in runs_of(done, NAMES[method])
        ]
    header, *rows = rows_of(done.path / "table.md", 2)
    assert header == ["method", "east", "north", "west", "mean"]
    for method, *cells in rows:
        own = runs_of(done, NAMES[method])[0].clients.accuracy_post  # a client is a domain
        assert cells == [f"{100 * each:.1f}" for each in (*own, own.mean())]
    with raises("comparison.not-swept", "across=epochs"):
        fedpeel.compare(**sweep, across="epochs")


def test_a_run_that_was_extended_by_hand_is_not_passed_off_as_a_shorter_one():
    sweep = tiny(strategy=["local", "fedavg"], rounds=1, **UNANALYSED)
    go_on(fedpeel.compare(**sweep).runs[0].path, rounds=2)
    again = fedpeel.compare(**sweep)
    assert list(again.table.method) == ["fedavg"]
    assert ["extended" in reason for reason in again.failures.values()] == [True]


def test_one_failing_run_does_not_stop_the_others():
    broken = Faulty(fault="raise", clients=("east", "west"))
    result = fedpeel.compare(**tiny(strategy=[broken, "fedavg"], **UNANALYSED))
    assert list(result.table.method) == ["fedavg"]
    assert ["scanner is on fire" in reason for reason in result.failures.values()] == [True]
    assert "set strategy=local" in (result.path / "report.html").read_text()
    assert "scanner is on fire" in (result.path / "report.html").read_text()


def test_changing_the_test_labels_changes_no_chosen_setting():
    def data(shift):
        test = [(x, (label + shift) % 4, domain) for x, label, domain in pictures(60, seed=1)]
        return lambda: {"train": pictures(), "test": test}

    sweep = tiny(strategy="fedper", lr=[0.0001, 0.05, 0.001], **UNANALYSED)
    sweep["data.validation"] = 0.2
    honest, relabelled = (fedpeel.compare(**sweep | {"data": data(shift)}) for shift in (0, 1))
    assert list(honest.table.settings) == list(relabelled.table.settings) == ["lr=0.05"]
    # Choosing on the relabelled test split would have preferred a model that learns less.
    best_on_test = max(relabelled.runs, key=lambda run: run.accuracy["post"])
    assert best_on_test.settings["lr"] != 0.05


def test_without_validation_nothing_is_chosen():
    result = fedpeel.compare(**tiny(lr=[0.01, 0.05], rounds=1, **UNANALYSED))
    assert list(result.table.settings) == ["lr=0.01", "lr=0.05"]


def test_report_rebuilds_a_comparison_and_compares_loose_runs(compared, call):
    folders = [run.path for run in compared.runs]
    assert call("report", *folders, "out=loose", "best-round=true")[0] == 0
    assert Path("loose/table.csv").read_text() == (compared.path / "table.csv").read_text()
    page = (compared.path / "report.html").read_bytes()
    assert shell("report", compared.path).returncode == 0
    assert (compared.path / "report.html").read_bytes() == page


def test_an_index_of_format_1_opens_and_a_newer_or_damaged_one_is_refused(compared):
    shutil.copytree(runs_of(compared, "fedavg")[0].path, "old/fedavg-seed0-0123456789")
    member = {"folder": "fedavg-seed0-0123456789", "method": "fedavg", "rounds": 3}
    member |= {"settings": "lr=0.05", "condition": ""}
    stored = {"format": 1, "target": None, "best_round": False, "runs": [member]}
    folder, file = Path("old"), Path("old/comparison.json")
    file.write_text(json.dumps(stored))
    assert Index.read(folder).report(folder).tables[0].rows[0][0] == "FedAvg (lr=0.05)"
    file.write_text(json.dumps(stored | {"format": FORMAT + 1}))
    with raises("comparison.newer-format", "old"):
        Index.read(folder)
    file.write_text("{")
    with raises("comparison.damaged", "comparison.json"):
        Index.read(folder)


def test_ray_starts_once_for_all_runs(compared):
    Path("counting.py").write_text(
        f"{NO_FIGURES}import matplotlib.figure, ray\n"
        "from fedpeel.cli import main\nreal = ray.init\n"
        "matplotlib.figure.Figure.savefig = lambda *_, **__: None\n"
        "ray.init = lambda **options: (print('STARTING RAY'), real(**options))\nmain()\n"
    )
    sweep = words(strategy="fedavg,fedbn", engine="ray", workers=1, out="out")
    result = shell("compare", *sweep, command=("counting.py",))
    assert (result.returncode, result.stdout.count("STARTING RAY")) == (0, 1), result.stderr
    assert len(list(Path("out").glob("*/report.html"))) == 2
    assert_same(fedpeel.Run(next(Path("out").glob("fedbn*"))), runs_of(compared, "fedbn")[0])


def test_an_edited_file_that_a_setting_names_makes_a_new_run_and_domains_get_a_radar(undrawn):
    undrawn.undo()
    strategy = {"name": "fedar", "encoder": "random", "phrases": {"file": "phrases.toml"}}
    folders = []
    for word in ("red", "blue"):
        Path("phrases.toml").write_text("".join(f'{at} = ["{word} {at}"]\n' for at in range(4)))
        comparison = fedpeel.compare(**tiny(strategy=strategy, rounds=1, run_reports=False))
        folders.append(comparison.runs[0].path)
    assert folders[0] != folders[1]
    assert not (folders[0] / "report.html").exists()
    mean = comparison.runs[0].score("domain-mean-accuracy", "post")
    assert f"{mean:.1%}" in (comparison.path / "figures/radar.svg").read_text("utf-8")


def test_runs_at_once_end_as_runs_in_turn_though_one_is_killed_and_share_the_gpus(monkeypatch):
    settings = TINY | {"strategy": ["fedavg", "fedper"], "rounds": 1, "run-reports": False}
    settings["strategy"] += [f"{TOYS}:Census"]
    Path("kill.py").write_text(
        "import os, multiprocessing\ndef once(result):\n"
        "    if multiprocessing.parent_process() and not os.path.exists('killed'):\n"
        "        open('killed', 'w')\n        os.kill(os.getpid(), 9)\n"
    )
    settings["callbacks"] = "kill.py:once"
    together, apart = (fedpeel.compare(**settings, parallel=n, out=f"by-{n}") for n in (2, 1))
    assert (Path("killed").exists(), together.failures) == (True, {})
    assert [bits(run) for run in together.runs] == [bits(run) for run in apart.runs] != []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert [each["CUDA_VISIBLE_DEVICES"] for each in environments(3, 2)] == ["4", "6", "4"]


@pytest.mark.usefixtures("undrawn")
def test_the_whole_comparison_reuses_a_run_that_only_chose():
    """FedARA would start from other weights if it had no rival, and the models name the folder."""
    methods = [{"strategy": "fedara", "model": "mlp"}, {"strategy": "local", "model": "convnet"}]
    sweep = tiny(methods=methods, rounds=1, **UNANALYSED)
    (chosen,) = fedpeel.compare(**sweep, only="fedara").runs
    written = (chosen.path / "model.safetensors").stat().st_mtime_ns
    first, _ = fedpeel.compare(**sweep).runs
    assert first.path == chosen.path
    assert (first.path / "model.safetensors").stat().st_mtime_ns == written


def test_a_key_that_every_method_overrules_is_pointed_out(capsys):
    methods = [{"strategy": "fedavg", "lr": 0.1}, {"strategy": "local"}]
    fedpeel.compare(**tiny(methods=methods, strategy="local", lr=0.2, rounds=1, **UNANALYSED))
    said = " ".join(capsys.readouterr().out.split())
    assert "`strategy` is not used" in said
    assert "only=" in said
    assert "`lr`" not in said
