import shlex

import pytest
from kit import Tapped, bits, play

from fedpeel import InputError, Strategy
from fedpeel.report import findings
from fedpeel.training import batches

ALL = ["attribution", "probes", "tsne", "training", "other-domains"]


def test_studies_change_no_bit_and_cover_the_rounds_and_clients_asked_for():
    studied = play(
        "studied", analysis={"studies": ALL, "study_every": 2, "clients": 2, "layer": "fc1"}
    )
    plain = play("plain")
    assert bits(studied) == bits(plain)
    assert studied.accuracy == plain.accuracy
    probes = studied.layers[studied.layers.metric.str.startswith("probe")]
    assert (set(probes["round"]), set(probes.client)) == ({2, 3}, {"east", "north"})
    assert probes.groupby(["metric", "stage"]).size().tolist() == [2 * 2 * 5] * 4
    points = studied.embeddings.groupby(["round", "client", "picture", "stage"]).size()
    assert (points.tolist(), set(studied.embeddings.layer)) == ([20] * 16, {"fc1"})
    assert studied.score("accuracy", "pre", "train") > 0.8
    # The ends of an attribution are the two models that were scored.
    parts = studied.metrics.query("metric == 'restored-part'").set_index(
        ["round", "client", "item"]
    )
    for row in studied.clients.query("round > 1 and client != 'west'").itertuples():
        assert parts.value[row.round, row.client, "nothing"] == row.accuracy_post
        assert parts.value[row.round, row.client, "everything"] == row.accuracy_pre


def test_the_papers_tap_and_probe_add_a_layer_and_change_no_other_measure():
    settings = {"model": {"name": "resnet4", "small-stem": True}, "rounds": 1}
    analysis = {"studies": ["probes"], "clients": 1}
    usual = play("usual", analysis=analysis, **settings).layers
    run = play("run", analysis=analysis | {"before-pooling": True, "probe": "sgd"}, **settings)
    rows = run.layers
    assert rows.groupby("depth").layer.first().tolist()[-2:] == ["avgpool", "fc"]
    pooling = rows[rows.layer == "avgpool"].dropna(subset="value")
    assert {"within_variance", "feature_l1", "probe"} <= set(pooling.metric)
    assert not pooling.metric.str.match("parameter_|alignment").any()
    ours, theirs = (each[each.layer != "avgpool"].reset_index() for each in (rows, usual))
    same = (ours.value == theirs.value) | ours.value.isna()
    assert set(ours.metric[~same]) == {"probe"}


def test_without_tsne_no_feature_leaves_a_client():
    grid = Tapped()
    play("run", grid, rounds=1, analysis={"studies": ["attribution", "probes", "training"]})
    studies = [reply for reply in grid.replies if reply.header.restorations]
    assert len(studies) == 3
    assert not any(reply.payload for reply in studies)


class Vandal(Strategy):
    def aggregate(self, server, updates):
        super().aggregate(server, updates)
        if "fc1.weight" in self.weights(server.modules):
            server.modules["model"].fc1.weight.data.normal_()


@pytest.mark.usefixtures("undrawn")
def test_the_findings_name_a_planted_fault_and_their_command_cures_it(call):
    run = play("run", strategy=Vandal, epochs=3, rounds=2, analysis={"studies": ["attribution"]})
    sentences = findings.of(run)
    assert any("cause is the block fc1" in sentence for sentence in sentences)
    (command,) = (each.partition(": fedpeel ")[2] for each in sentences if "To try next" in each)
    status, out, _ = call(*shlex.split(command))
    assert status == 0
    assert "To try next" not in out
    assert type(run)("run-next").accuracy["post"] > run.accuracy["post"] + 0.3


def test_an_unknown_layer_is_refused_before_any_work():
    with pytest.raises(InputError, match=r"no layer `fc_1` is analysed\. Did you mean `fc1`"):
        play("run", analysis={"layer": "fc_1"})


def test_a_share_that_is_read_from_the_disk_gives_the_same_bits(monkeypatch):
    resident = play("resident", strategy="fedavg-ft")
    sizes, take = [], batches.Dataset.take
    monkeypatch.setattr(batches, "MOST_RESIDENT_BYTES", 0)
    monkeypatch.setattr(batches, "_VALUES_A_BATCH", 0)
    monkeypatch.setattr(
        batches.Dataset, "take", lambda own, rows: sizes.append(len(rows)) or take(own, rows)
    )
    assert bits(play("streamed", strategy="fedavg-ft")) == bits(resident)
    assert max(sizes) <= 24  # a batch and its remainder, of a client's 60
