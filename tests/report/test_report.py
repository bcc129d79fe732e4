import base64
import csv
import json
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import TOYS, play, tiny
from toys import Faulty, pictures

import fedpeel
from fedpeel import InputError, Run, RunError
from fedpeel.report import findings
from fedpeel.report.plots import abbreviated
from fedpeel.report.run_page import write_report
from fedpeel.report.table import Table
from fedpeel.runs import tables

SITES = {"east": "../../<script>alert(1)</script>", "north": "=1+1 \x1b[2J[red]", "west": "NA"}
CLASSES = ["$\\frac{$", "@SUM(A1)", "_007", '猫,"x"\n']


class Elements(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_each_figure_is_also_a_file():
    run = play("run")
    page = Elements(write_report(run))
    assert all(link.startswith("data:") for link in page.links)
    embedded = {base64.b64decode(link.partition(",")[2]) for link in page.links} - {b""}
    files = {file.stem: file.read_bytes() for file in (run.path / "figures").iterdir()}
    assert set(files) == {
        "scores",
        "layers",
        "change",
        "heat-map",
        "divergence",
        "confusion",
        "partition",
        "correlation",
        "cost",
    }
    assert embedded == set(files.values())
    pre, post = (f"{100 * run.accuracy[stage]:.1f}%" for stage in ("pre", "post"))
    assert f"accuracy from {pre} to {post}" in page.text


def test_findings_say_so_when_nothing_is_aggregated():
    run = play("run", strategy="local", analysis={"studies": ["attribution", "probes", "tsne"]})
    assert "aggregates nothing" in Elements(write_report(run)).text
    drawn = {file.stem for file in (run.path / "figures").iterdir()}
    assert {"layers", "probes", "tsne"} <= drawn
    assert not drawn & {"change", "heat-map", "attribution", "correlation"}
    assert "every distance is exactly 0" in " ".join(findings.of(play("ditto", strategy="ditto")))


@pytest.mark.parametrize(
    "settings",
    [
        {"analysis.every": 0, "rounds": 1},
        {"client_dropout": 0.999},
        {"partition": "pathological", "partition.classes": 1, "clients": 4, "metric": "auroc"},
        {"data.validation": 0.2, "data.holdout": "west", "strategy": "fedproto"},
    ],
)
def test_a_page_is_written_whatever_is_undefined(settings):
    studies = {"analysis.studies": ["attribution", "probes", "tsne", "training", "other-domains"]}
    text = Elements(write_report(play("run", **studies | settings))).text
    assert "Who holds what" in text
    assert not re.search(r"\bnan\b", text)


@pytest.mark.parametrize("in_round", [1, 3])
def test_a_failed_run_has_a_page_that_says_so(in_round):
    with pytest.raises(RunError):
        play("run", strategy=Faulty(fault="raise", in_round=in_round), min_clients=3)
    assert f"has failed: Round {in_round}" in Elements(write_report(Run("run"))).text


def test_names_stay_text_everywhere(capsys, tmp_path):
    def data():
        return [(x, CLASSES[label], SITES[domain]) for x, label, domain in pictures()]

    comparison = fedpeel.compare(**tiny(data=data, strategy="fedper", rounds=2, out="a/b/all"))
    run = fedpeel.run(**tiny(data=data, strategy="fedper", rounds=2, out="a/b/run"))
    assert "\x1b" not in capsys.readouterr().out
    assert set(run.clients.client) == {SITES["east"], r"=1+1 \x1b[2J[red]", "NA"}
    assert set(run.partition["class"]) == {*CLASSES[:3], r'猫,"x"\n'}
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        assert file.is_relative_to(run.path) or file.is_relative_to(comparison.path)
        if file.suffix == ".csv":
            cells = {
                cell for row in csv.reader(file.read_text("utf-8").splitlines()) for cell in row
            }
            assert not [cell for cell in cells if cell.startswith(("=", "@", "+"))]
        if file.suffix == ".svg":
            assert "script" not in {
                node.tag.split("}")[1] for node in ElementTree.parse(file).iter()
            }
        if file.suffix == ".html":
            assert "<script>alert" not in file.read_text("utf-8")
    assert SITES["east"] in Elements(run.path / "report.html").text
    assert CLASSES[0] in (run.path / "figures/partition.svg").read_text("utf-8")


@given(st.text(st.characters(categories=["L", "N", "P", "S"]) | st.just(" "), min_size=1))
def test_a_cell_is_never_a_formula_and_reads_back_as_it_was(name):
    ((cell,),) = csv.reader([tables.encode(["client"], [{"client": name}]).decode()])
    assert not cell.lstrip().startswith(("=", "+", "-", "@"))
    assert tables.unescape(cell) == name


def test_markdown_and_latex_are_escaped():
    table = Table("", ["method"], [[r"a_b|c & \input{x} 5%"]])
    assert r"| a\_b\|c \& \\input{x} 5% |" in table.markdown()
    assert r"a\_b\textbar{}c \& \textbackslash{}input\{x\} 5\% \\" in table.latex()


def test_a_report_executes_nothing_that_the_folder_names(tmp_path):
    run = play("run", strategy=f"{TOYS}:Faulty", rounds=1)
    Path("trap.py").write_text("open('sprung', 'w')")
    file = run.path / "experiment.toml"
    file.write_text(file.read_text().replace(str(TOYS), str(tmp_path / "trap.py")))
    for copy in (run.path / "code").rglob("*.py"):
        copy.write_text(Path("trap.py").read_text())
    assert "trap.py:Faulty on trap.py:pictures" in Elements(write_report(Run("run"))).text
    assert not Path("sprung").exists()


@pytest.mark.parametrize("name", ["summary.json", "experiment.toml", "clients.csv", "metrics.csv"])
def test_a_spoiled_file_is_named(name):
    (play("run", rounds=1).path / name).write_text("[round;client\n")
    with pytest.raises(InputError, match=f"{name} is not as fedpeel wrote it"):
        write_report(Run("run"))


def test_a_newer_format_is_refused():
    file = play("run", rounds=1).path / "summary.json"
    file.write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match="newer fedpeel"):
        Run("run")


def test_long_layer_names_keep_what_tells_them_apart():
    names = [
        f"vit.encoder.layer_{at}.{part}" for at in (0, 11) for part in ("attention", "mlp.fc1")
    ]
    expected = ["0.attention", "0.mlp.fc1", "11.attention", "11.mlp.fc1", "head"]
    assert abbreviated([*names, "head"]) == expected
    assert abbreviated(["layer1.0.conv1", "layer1.0.conv2"]) == ["layer1.0.conv1", "layer1.0.conv2"]
