"""Names and keys, and sites that join and leave."""

import shutil
from pathlib import Path

import pytest
import torch
from kit import bits, manifest, personal_model, play, same_tensors
from safetensors.torch import load_file
from sites import NAMES, SMALL, Sites, hook_of, model_at
from toys import network

from fedpeel import InputError, RunError
from fedpeel.report import findings
from fedpeel.runs.folder import RunFolder
from fedpeel.transport import flower
from fedpeel.transport.messages import Request


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr("fedpeel.transport.registrar._WAITING_SECONDS", 0)


def only(images, *names):
    return Sites({name: images / name for name in names})


def trained(run):
    rows = run.clients.query("status == 'ok'")
    return [sorted(own.client) for _, own in rows.groupby("round")]


def test_a_site_cannot_take_the_name_of_another(sites, images):
    sites.run_on("run", **SMALL | {"analysis.every": 0})
    impostor = Sites({"east": images / "east", "west": images / "north"}, west={"name": "north"})
    with pytest.raises(InputError, match="west: It calls itself north, but its key is west's"):
        impostor.run_on("new", **SMALL)
    run = impostor.go_on("run", rounds=3, **{"min-clients": 1})
    assert trained(run)[2] == ["east"]


def test_a_key_without_a_name_is_refused_and_the_cure_is_named(sites):
    del sites.enrolled[10]
    with pytest.raises(InputError, match=r"west: .*without a name.*empty database.*all=true"):
        sites.run_on("run", **SMALL)
    assert trained(sites.run_on("run", sites=["east", "north"], **SMALL))[0] == ["east", "north"]


def test_without_authentication_sites_name_themselves_and_the_run_says_so(sites):
    sites.enrolled = {}
    run = sites.run_on("run", **SMALL | {"rounds": 1})
    assert trained(run) == [list(NAMES)]
    assert "No key is bound to the name of east, north, west" in " ".join(run.summary["notes"])


def test_a_key_without_a_name_cannot_replace_a_site_during_a_run(sites):
    handle = sites.handle

    def replaced(message):
        if len(sites.exchanges) == 5:
            sites.nodes[99] = sites.nodes[11]
        reply = handle(message)
        if len(sites.exchanges) == 6:
            del sites.nodes[11]
        return reply

    sites.handle = replaced
    assert trained(sites.run_on("run", **SMALL)) == [list(NAMES), ["east", "west"]]


class Growing(Sites):
    """East connects while the first round trains."""

    def __init__(self, data):
        super().__init__(data)
        self.late = self.nodes.pop(12)

    def handle(self, message):
        if hook_of(flower.read(message, Request).header):
            self.nodes[12] = self.late
        return super().handle(message)


@pytest.mark.parametrize(
    "strategy",
    ["fedbn", "fedheal", "fedfip", "peel", {"name": "fedar", "encoder": "random", "size": 32}],
    ids=str,
)
def test_a_site_joins_between_rounds_as_it_does_at_a_resume(strategy, images):
    settings = SMALL | {"strategy": strategy, "rounds": 3, "analysis.every": 0, "keep": "best"}
    settings |= {"data.validation": 0.2, "evaluate.every": 1}
    places = {name: images / name for name in NAMES}
    running = Growing(places).run_on("running", join=True, **settings)
    assert trained(running) == [["north", "west"], list(NAMES), list(NAMES)]
    assert "east joins the run." in running.summary["notes"]
    only(images, "north", "west").run_on("resumed", **settings | {"rounds": 1})
    resumed = Sites(places).go_on("resumed", rounds=3)
    assert bits(resumed) == bits(running)
    assert list(manifest(resumed)["problem"]["clients"]) == ["north", "west", "east"]
    assert resumed.partition.query("client == 'east'").samples.sum() == len(
        list((images / "east").glob("*/*"))
    )
    assert resumed.settings["clients"] == 3


def test_without_join_a_run_keeps_to_its_sites(images):
    run = Growing({name: images / name for name in NAMES}).run_on("run", **SMALL)
    assert trained(run) == [["north", "west"]] * 2


@pytest.mark.parametrize(("strategy", "key"), [("scaffold", "control"), ("feddyn", "drift")])
def test_the_servers_mean_of_the_clients_states_is_still_their_mean(strategy, key, sites, images):
    only(images, "north", "west").run_on("run", strategy=strategy, **SMALL)
    last = manifest(sites.go_on("run", rounds=3))["last"]
    states = [next(Path(f"state-{at}").rglob(f"{last['clients'][at]}.*")) for at in NAMES]
    own = torch.stack([load_file(file)[f"state/{key}/fc1.weight"] for file in states])
    server = load_file(f"run/checkpoint/server/{last['server']}.safetensors")
    torch.testing.assert_close(server[f"state/{key}/fc1.weight"], own.mean(0))


@pytest.mark.parametrize("names", [["north"], ["east", "north"]])
def test_peel_with_few_sites_claims_no_aggregation_that_there_was_not(names, images):
    run = only(images, *names).run_on("run", strategy="peel", **SMALL)
    said, alone = " ".join(findings.of(run)), len(names) == 1
    assert trained(run) == [names] * 2
    assert ("With one client there is nothing to aggregate" in said) == alone
    assert ("set strategy=local" in said, "within-class variance" in said) == (not alone,) * 2


def test_a_newcomer_that_does_not_fit_blocks_nothing(images):
    only(images, "east", "west").run_on("run", **SMALL)
    sites = Sites({name: images / name for name in NAMES} | {"south": "nowhere"})
    notes = " ".join(sites.go_on("run", rounds=3).summary["notes"])
    assert "north does not join: north has classes that the model does not know: 1." in notes
    assert "south does not join: Its data cannot be loaded." in notes
    with pytest.raises(InputError, match="north does not join"):
        sites.go_on("run", rounds=4, sites=["east", "north"])


def test_a_run_goes_on_without_a_site_that_is_away_or_has_left(sites, images):
    sites.run_on("run", strategy="fedper", **SMALL | {"analysis.every": 0, "evaluate.every": 9})
    rest = only(images, "east", "west")
    run = rest.go_on("run", rounds=3)
    assert run.clients.query("round == 3 and client == 'north'").status.item().startswith("offline")
    with pytest.raises(RunError, match="north did not connect"):
        rest.go_on("run", rounds=4, sites=NAMES)
    run = rest.go_on("run", rounds=4, sites=["east", "west"], **{"min-clients": 1.0})
    assert list(run.clients.query("round == 4").client) == ["east", "west"]
    assert "north has left the run." in run.summary["notes"]
    assert trained(sites.go_on("run", rounds=5))[4] == ["east", "west"]
    assert trained(sites.go_on("run", rounds=6, sites=[]))[5] == list(NAMES)


def test_a_run_of_the_first_release_has_no_record_of_its_sites_and_gets_one(sites, images):
    settings = SMALL | {"strategy": "fedper", "analysis.every": 0}
    only(images, "north", "west").run_on("run", **settings)
    folder = RunFolder(Path("run"))
    folder.write_manifest(folder.manifest().model_copy(update={"membership": None}))
    shutil.copytree("run", "copy")
    with pytest.raises(InputError, match="first resume needs west too"):
        only(images, "north").go_on("run", rounds=3)
    with pytest.raises(InputError, match="A site's data has changed"):
        Sites(dict.fromkeys(NAMES, images / "north")).go_on("run", rounds=3)
    assert trained(sites.go_on("run", rounds=3))[2] == list(NAMES)
    assert trained(only(images, "east", "west").go_on("run", rounds=4))[3] == ["east", "west"]


@pytest.mark.parametrize(
    ("strategy", "pretrained"),
    [
        ("fedbn", False),
        ("fedbn", True),
        ("ditto", True),
        ("local", True),
        ({"name": "fedala", "max-epochs": 2}, False),
    ],
    ids=str,
)
def test_init_gives_each_site_its_own_private_layers_as_in_simulation(
    strategy, pretrained, sites, images
):
    settings = SMALL | {"strategy": strategy, "rounds": 1, "analysis.every": 0}
    if pretrained:
        torch.save({k: t + 1 for k, t in network(4, (3, 8, 8)).state_dict().items()}, "w.pt")
        settings |= {"model.weights": "./w.pt", "freeze": ["fc1"]}
    sites.run_on("a", **settings)
    play("first", data=images, **settings)
    sites.run_on("b", init="a", **settings)
    second = play("second", data=images, init="first", **settings)
    shutil.rmtree(next(Path("state-east").glob("a-*")))
    assert same_tensors(model_at("east").network.state_dict(), personal_model(second, "east"))


def test_init_says_so_when_a_site_has_lost_its_model(images):
    sites, settings = only(images, "east"), SMALL | {"strategy": "fedbn", "rounds": 1}
    sites.run_on("a", **settings)
    shutil.rmtree("state-east")
    notes = sites.run_on("b", init="a", **settings).summary["notes"]
    assert "init: east has no final model of that run, so its own layers start anew." in notes


def test_a_new_site_takes_part_in_a_run_that_starts_from_fedbns(sites, images):
    settings = SMALL | {"strategy": "fedbn", "rounds": 1, "analysis.every": 0}
    only(images, "north", "west").run_on("a", **settings)
    run = sites.run_on("b", init="a", **settings)
    assert trained(run) == [list(NAMES)]
    assert "init: the private layers of east start anew." in run.summary["notes"]
    notes = sites.run_on("c", init="a", **settings | {"strategy": "fedavg"}).summary["notes"]
    assert any("never left the sites" in note for note in notes)
    with pytest.raises(InputError, match=r"init: the models in .* have no"):
        sites.run_on("d", init="a", **settings | {"model": "small-convnet"})
