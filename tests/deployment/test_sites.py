"""Sites with their own data and state, served in this process."""

import shutil
import threading
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from files import patients, saved
from flwr.proto.node_pb2 import NodeInfo
from kit import TOYS, bits, personal_model, play, raises, same_tensors, weights
from safetensors.torch import save_file
from sites import NAMES, SMALL, Sites, hook_of, model_at
from toys import network

import fedpeel
from fedpeel import InputError
from fedpeel.models import pretrained
from fedpeel.transport import flower
from fedpeel.transport.messages import Request
from fedpeel.trees import leaves


@pytest.mark.parametrize(
    "strategy",
    [
        "fedbn",
        {"name": "l-dawa", "rule.warm-up": 0},
        "fedfip",
        "fedara",
        {"name": "fedar", "encoder": "random", "size": 32},
        f"{TOYS}:Census",
    ],
    ids=str,
)
def test_sites_end_with_the_bits_and_scores_of_the_simulation(strategy, sites, images):
    deployed = sites.run_on("deployed", strategy=strategy, **SMALL)
    simulated = play("simulated", data=images, strategy=strategy, **SMALL)
    assert bits(deployed) == bits(simulated)
    for table in ("layers.csv", "metrics.csv", "partition.csv"):
        assert (deployed.path / table).read_bytes() == (simulated.path / table).read_bytes()
    assert same_tensors(model_at("west").network.state_dict(), personal_model(simulated, "west"))
    assert model_at("west").classes == ["1", "2", "3", "4"]
    assert not any(reply.files for _, reply in sites.exchanges)
    with pytest.raises(InputError, match="never left its site"):
        fedpeel.load("deployed", client="west")


def test_a_table_is_scaled_by_all_sites_together():
    rng = np.random.default_rng(0)
    Path("tables").mkdir()
    for shift, (name, wards) in enumerate(zip(NAMES, ("ab", "bc", "cd"), strict=True)):
        rows = [f"{rng.normal(shift):.3f},{wards[at % 2]},{'xy'[at % 3 > 0]}" for at in range(40)]
        Path(f"tables/{name}.csv").write_text("\n".join(["age,ward,label", *rows]))
    sites = Sites({name: f"tables/{name}.csv" for name in NAMES})
    assert bits(sites.run_on("deployed", model="mlp")) == bits(
        play("pooled", data="tables", model="mlp")
    )
    Path("tables/west.csv").write_text(Path("tables/west.csv").read_text().replace("ward", "unit"))
    with pytest.raises(
        InputError, match="east has the category `ward`, west has the category `unit`"
    ):
        sites.run_on("other", model="mlp")


def test_no_features_leave_and_a_site_can_refuse_the_analysis(images):
    sites = Sites({name: images / name for name in NAMES}, north={"analysis": False})
    run = sites.run_on(
        "run", **SMALL, **{"analysis.studies": ["attribution", "restoration", "tsne"]}
    )
    assert set(run.layers.client) == {"east", "west"} >= set(run.embeddings.client) != set()
    assert set(run.metrics.query("metric == 'restored-block'").client) == {"east", "west"}
    assert run.clients.query("round == 2").accuracy_post.notna().all()
    assert "north sends no layer analysis." in run.summary["notes"]
    sent = [
        path for _, reply in sites.exchanges if reply.payload for path, _ in leaves(reply.payload)
    ]
    assert "pre/points" in sent
    assert not any("features" in path for path in sent)


def test_pretrained_weights_come_from_the_server_private_ones_too(sites, images, monkeypatch):
    torch.manual_seed(5)
    save_file({k: t + 0.1 for k, t in network(4, (3, 8, 8)).state_dict().items()}, "w.safetensors")
    settings = SMALL | {"strategy": "fedbn", "model.weights": "./w.safetensors"}
    expected, handle = bits(play("simulated", data=images, **settings)), sites.handle

    def without_the_file(message):
        with monkeypatch.context() as patch:
            patch.delattr(pretrained, "load_weights")
            return handle(message)

    sites.handle = without_the_file
    assert bits(sites.run_on("deployed", **settings)) == expected


def test_frozen_weights_go_to_each_site_once_and_never_back(sites, images):
    torch.save(network(4, (3, 8, 8)).state_dict(), "start.pt")
    settings = SMALL | {"freeze": ["fc1"], "model.weights": "./start.pt"}
    deployed = sites.run_on("deployed", **settings)
    assert bits(deployed) == bits(play("simulated", data=images, **settings))
    frozen = torch.load("start.pt")["fc1.weight"]
    assert model_at("west").network.fc1.weight.equal(frozen)
    content = frozen.numpy().tobytes()
    carrying = [
        down.header.client
        for down, _ in sites.exchanges
        if any(content in file for file in down.files.values())
    ]
    assert sorted(carrying) == list(NAMES)
    sent = [at for pair in sites.exchanges for each in pair for at, _ in leaves(each.payload)]
    assert "weights/fc2.weight" in sent
    assert "weights/fc1.weight" not in sent


def test_a_hugging_face_model_needs_no_file_at_a_site(sites, monkeypatch):
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    ResNetForImageClassification(config).save_pretrained("hub")
    run = sites.run_on("run", model="./hub", **SMALL)
    shutil.rmtree("hub")
    assert same_tensors(model_at("east").network.state_dict(), weights(run))


class Unreliable(Sites):
    """North is lost in round 2, and comes back for round 4 at another address."""

    def __init__(self, data, hangs):
        super().__init__(data)
        self.hangs, self.lost, self.over = hangs, None, threading.Event()
        self.enrolled = {}

    def push_messages(self, messages):
        (message,) = messages
        request, ids = flower.read(message, Request).header, super().push_messages(messages)
        if hook_of(request) == "train" and (request.round, request.client) == (2, "north"):
            self.lost, self.away = ids[0], self.nodes.pop(message.metadata.dst_node_id)
        if hook_of(request) == "train" and request.round == 3:
            self.nodes[99] = self.away
        return ids

    def pull_messages(self, message_ids):
        if self.lost not in message_ids:
            return super().pull_messages(message_ids)
        if self.hangs:
            self.over.wait()
        return []


@pytest.mark.parametrize("hangs", [False, True])
def test_a_lost_site_costs_no_other_reply_and_rejoins_with_its_state(hangs, images):
    sites = Unreliable({name: images / name for name in NAMES}, hangs)
    settings = SMALL | {"strategy": "scaffold", "rounds": 4, "timeout": 3, "evaluate.every": 4}
    run = sites.run_on("run", **settings | {"analysis.every": 0})
    sites.over.set()
    failed = run.clients.query("status != 'ok'")
    assert [(row.round, row.client, row.status.split(":")[0]) for row in failed.itertuples()] == [
        (2, "north", "timeout"),
        (3, "north", "offline"),
    ]
    north = {
        q.header.round: (q.header, a.header)
        for q, a in sites.exchanges
        if hook_of(q.header) and q.header.client == "north"
    }
    assert north[4][0].state == north[1][1].state != north[2][1].state
    (stored,) = Path("state-east").glob("*/checkpoint/clients")
    assert len(list(stored.iterdir())) == 3  # the states after rounds 3 and 4, and the final model


class Restarting(Sites):
    """North dies in round 2, and is back at the same address before the next poll."""

    lost, activated = None, "first"

    def get_nodes(self):
        times = {"north": self.activated}
        return [
            NodeInfo(node_id=node, last_activated_at=times.get(config["name"], "first"))
            for node, config in self.nodes.items()
        ]

    def push_messages(self, messages):
        request, ids = flower.read(messages[0], Request).header, super().push_messages(messages)
        if hook_of(request) == "train" and (request.round, request.client) == (2, "north"):
            self.lost, self.activated = ids[0], "second"
        return ids

    def pull_messages(self, message_ids):
        return [] if self.lost in message_ids else super().pull_messages(message_ids)


def test_a_site_that_restarts_unnoticed_by_flower_is_not_awaited_until_the_timeout(images):
    sites = Restarting({name: images / name for name in NAMES})
    run = sites.run_on("run", **SMALL | {"rounds": 3, "timeout": 60, "analysis.every": 0})
    failed = run.clients.query("status != 'ok'")
    assert [(row.round, row.client, row.status) for row in failed.itertuples()] == [
        (2, "north", "crashed: its node restarted before it answered")
    ]


def test_a_stopped_server_resumes_only_on_the_same_sites(sites, images):
    settings = SMALL | {"strategy": "fedper"}
    sites.run_on("run", **settings)
    with pytest.raises(InputError, match="goes on where it began"):
        fedpeel.resume("run", rounds=4)
    with pytest.raises(InputError, match="west's data has changed since the run began"):
        Sites(dict.fromkeys(NAMES, images / "north")).go_on("run", rounds=4)
    simulated = play("simulated", data=images, **settings | {"rounds": 4})
    assert bits(sites.go_on("run", rounds=4)) == bits(simulated)


def test_what_cannot_be_deployed_is_refused(sites, images, monkeypatch, capsys):
    for key, value in (("strategy", "centralized"), ("partition", "iid")):
        with pytest.raises(InputError, match=f"{key}={value} needs the data in one place"):
            sites.run_on("run", **{key: value})
    twins = Sites({name: images / name for name in NAMES}, west={"name": "east"})
    twins.enrolled = {}
    with raises("federation.name-conflict", "east"):
        twins.run_on("run")
    with pytest.raises(InputError, match="The site's log says why") as refused:
        Sites({"east": "patient-17"}).run_on("run")
    assert "patient-17" in capsys.readouterr().err
    assert "patient-17" not in str(refused.value)
    monkeypatch.setattr("fedpeel.transport.registrar._WAITING_SECONDS", 0)
    with raises("federation.too-few-sites", "3 of 4", "east, north, west"):
        sites.run_on("run", clients=4)
    del sites.nodes[10]["state"]
    with pytest.raises(InputError, match=r"`state` has no default.*--node-config"):
        sites.run_on("run")


def test_sites_that_code_the_label_differently_are_matched_and_their_guesses_stay(capsys):
    table = patients(center=["Annex", "Main"] * 30)
    saved(table, "a.csv")
    saved(table.assign(label=table.label.map({0: "B", 1: "M"})), "b.csv")
    sites = Sites({name: Path(f"{name}.csv").resolve() for name in "ab"})
    settings = {"model": "mlp", "rounds": 1, "analysis.every": 0}
    with pytest.raises(InputError, match=r"a has \(0, 1\) and b has \(B, M\)"):
        sites.run_on("apart", **settings)
    saved(table.assign(age=12 * table.age), "b.csv")
    with pytest.raises(InputError, match="`age` in different units"):
        sites.run_on("apart", **settings)
    sites.run_on("converted", **settings, **{"data.scale": "b/age:0.08333"})
    assert fedpeel.load("converted").preparation.columns[0].mean < 60
    saved(table.assign(label=table.label.map({0: "no", 1: "yes"})), "b.csv")
    notes = " ".join(sites.run_on("matched", **settings).summary["notes"])
    assert fedpeel.load("matched").classes == ["no", "yes"]
    assert "center" not in notes
    assert "guessed: label: `label`; sites: none (or `center`)" in capsys.readouterr().err
    sites.run_on("joined", **settings, **{"data.recode": ["no:0", "yes:1"]})
    assert fedpeel.load("joined").classes == ["0", "1"]


def test_sites_train_on_scans_as_the_simulation_does_and_send_no_header_field():
    for at, values in enumerate(np.random.default_rng(0).integers(999, size=(24, 4, 4, 4))):
        image = nibabel.Nifti1Image(values.astype(np.int16), np.eye(4))
        image.header["descrip"] = "Hidden^Name"
        image.to_filename(saved("", f"set/{'ns'[at % 2]}/{'ab'[at // 12]}/{at}.nii"))
    settings = {"model": "convnet3d", "data.size": 8, "data.window": [0, 999], "rounds": 1}
    sites = Sites({name: Path("set", name).resolve() for name in "ns"})
    deployed = sites.run_on("deployed", **settings)
    assert same_tensors(weights(deployed), weights(play("simulated", data="set", **settings)))
    assert "Hidden" not in repr(sites.exchanges)
