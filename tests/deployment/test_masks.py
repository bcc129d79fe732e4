"""Secure aggregation at sites with the default policy, under honest and dishonest servers."""

from dataclasses import replace
from pathlib import Path

import hospitals
import pandas as pd
import pytest
import torch
from kit import manifest, raises, weights
from safetensors.torch import load_file
from sites import OPERATOR, Guarded, Private, Sites

from fedpeel import RunError
from fedpeel.deployment.identity import Identity
from fedpeel.deployment.roster import Roster
from fedpeel.transport import flower
from fedpeel.transport.messages import EVALUATE, MASK, SHARE, TRAIN, UNMASK, Reply, Request
from fedpeel.trees import leaves
from fedpeel.updates.secure import protocol

pytestmark = pytest.mark.usefixtures("app")
PLAIN = {"data.size": None, "data.label": "ill", "rounds": 1}
MASKED = PLAIN | {"secure-aggregation": True}
FIVE = ("a", "b", "c", "d", "north")


def altering(sites, kind, change):
    """Pass north's requests of one kind through `change`. Return its replies, as they come."""
    handle, replies = sites.handle, []

    def altered(message):
        request = flower.read(message, Request)
        if (message.metadata.message_type, request.header.client) != (kind, "north"):
            return handle(message)
        (message,) = flower.requests(sites, kind, [(message.metadata.dst_node_id, change(request))])
        replies.append(flower.read(sent := handle(message), Reply))
        return sent

    sites.handle = altered
    return replies


def with_header(request, **changes):
    return replace(request, header=request.header.model_copy(update=changes))


def with_payload(request, **changes):
    return replace(request, payload=request.payload | changes)


def again(sites, kind, **changes):
    return sites.repeat(kind, lambda _: changes)


@pytest.mark.parametrize("task", [{}, {"task": "regression", "data.label": "age"}], ids=str)
def test_the_pooled_measurements_are_those_of_the_sites_together(task):
    sites = Guarded(hospitals.files())
    settings = task | {"analysis.studies": ["attribution", "restoration", "probes", "training"]}
    bare, masked = (
        sites.run_on("bare", **PLAIN | settings),
        sites.run_on("masked", **MASKED | settings),
    )
    keys = ["round", "split", "stage", "metric", "class", "item"]
    ours, theirs = (
        run.metrics.query("client == '' and domain == '' and metric != 'clients'")
        .set_index(keys)
        .value
        for run in (masked, bare)
    )
    assert {"loss", "change", "lost-part", "gain-block"} <= set(
        ours.index.get_level_values("metric")
    )
    for stage in ("post", "global"):  # without masks, only the stage final has intervals
        theirs = theirs.combine_first(
            theirs.xs("final", level="stage", drop_level=False).rename({"final": stage})
        )
    pd.testing.assert_series_equal(ours, theirs[ours.index], atol=1e-3)
    ours, theirs = (
        run.layers.groupby(["stage", "depth", "layer", "metric"]) for run in (masked, bare)
    )
    pd.testing.assert_series_equal(ours.value.mean(), theirs.value.mean(), atol=1e-3, rtol=0.03)
    assert set(masked.layers.client) == {"all sites"}


def test_no_measurement_of_one_site_leaves_and_the_report_has_the_pooled_analysis(call):
    sites = Private(hospitals.files())
    run = sites.run_on("run", **MASKED, **{"analysis.studies": ["attribution", "tsne"]})
    for _, reply in sites.exchanges:
        told = reply.header.model_dump(exclude_defaults=True)
        assert not told.keys() & {"task_loss", "layers", "discordant", "decomposition"}
        assert not reply.statistics
    terms = torch.cat(
        [
            at.flatten()
            for _, up in sites.exchanges
            for _, at in leaves(up.payload.get("pooled", {}))
        ]
    )
    assert len(terms) > 10_000
    assert terms.abs().min() > 2**30
    assert (run.accuracy["post"] > 0.5, run.summary["scored_clients"]["post"]) == (True, 3)
    assert call("report", "run")[0] == 0
    page = Path("run/report.html").read_text()
    assert ("causes" in page, "within-class" in page.lower()) == (True, True)


def test_a_site_that_sends_no_measurements_leaves_the_others_masked():
    sites = Private(hospitals.files(names=FIVE[1:]))
    altering(sites, EVALUATE, lambda request: with_header(request, pool=None))
    run = sites.run_on("run", **MASKED)
    assert (run.accuracy["post"], run.layers.empty) == (None, True)
    assert "north has sent no measurements" in " ".join(run.summary["notes"])


def test_a_site_that_withholds_its_scores_is_not_awaited_for_them():
    sites = Private(hospitals.files(names=FIVE[1:]), north={"outputs": ["weights"]})
    assert sites.run_on("run", **MASKED).summary["scored_clients"]["post"] == 3


def test_masks_for_measurements_are_used_once_and_only_among_three():
    sites = Private(hospitals.files())
    sites.run_on("run", **MASKED)
    assert "has used these masks" in again(sites, EVALUATE).header.failure.message
    pool = next(
        down.header.pool for down, _ in sites.exchanges if getattr(down.header, "pool", None)
    )
    other = pool.model_copy(update={"nonce": "a", "sites": {"loss": pool.sites["loss"]}})
    assert "are in another sum" in again(sites, EVALUATE, pool=other).header.failure.message
    for nonce, peers in enumerate((["north"], ["north", "east"], ["north", "east", "east"])):
        few = pool.model_copy(update={"nonce": str(nonce), "sites": {"post/test": peers}})
        assert again(sites, EVALUATE, pool=few, round=5 + nonce).payload == {}
    strangers = pool.model_copy(update={"nonce": "3", "sites": {"post/test": ["north", "x", "y"]}})
    assert (
        "not in its roster"
        in again(sites, EVALUATE, pool=strangers, round=9).header.failure.message
    )


def other_keys(request):
    keys = request.payload["keys"].clone()
    keys[0] = protocol.advertise({})[0]["keys"]
    return with_payload(request, keys=keys)


def forged_offer(**changes):
    def change(request):
        first, *others = request.header.offers
        return with_header(request, offers=[first.model_copy(update=changes), *others])

    return change


@pytest.mark.parametrize(
    ("kind", "change", "said"),
    [
        (SHARE, other_keys, "not those that the sites have signed"),
        (SHARE, forged_offer(keys="00" * 64), "lack its signature"),
        (SHARE, forged_offer(log_weight=-99.0), "lack its signature"),
        (SHARE, forged_offer(site="stranger"), "not in its roster"),
        (SHARE, lambda request: with_header(request, round=2), "signature for this round"),
        (SHARE, lambda request: with_header(request, offers=[]), "own signed keys"),
        (MASK, lambda request: with_payload(request, senders=torch.tensor([3, 4])), "too few"),
        (UNMASK, lambda request: with_header(request, signatures={}), "same list of sites"),
    ],
)
def test_a_site_stops_at_an_altered_step(kind, change, said):
    sites = Private(hospitals.files(names=FIVE))
    replies = altering(sites, kind, change)
    sites.run_on("run", **MASKED)
    assert (said in replies[0].header.failure.message, replies[0].payload) == (True, {})


def test_no_site_shares_its_secrets_if_one_was_sent_another_model():
    def zeroed(request):
        return with_payload(
            request, weights={at: 0 * own for at, own in request.payload["weights"].items()}
        )

    altering(sites := Private(hospitals.files()), TRAIN, zeroed)
    with raises("round.too-few-answers", "only 0 clients have shared"):
        sites.run_on("run", **MASKED)
    assert all("sent another model" in entry.failure for entry in sites.entries[-3:])


def test_the_servers_weights_are_ignored():
    sites = Guarded(hospitals.files())
    honest = sites.run_on("honest", **MASKED)
    lie = {"log-weights": torch.tensor([-99.0, 0, -99.0]), "weight": torch.tensor(1.0)}
    for kind in (SHARE, MASK):
        altering(sites, kind, lambda request: with_payload(request, **lie))
    torch.testing.assert_close(weights(sites.run_on("lying", **MASKED)), weights(honest))


def test_a_site_with_nearly_all_samples_weighs_half():
    sites = Guarded(hospitals.files(lambda seed: hospitals.table((1000, 24, 48)[seed], seed)))
    sites.run_on("bare", **PLAIN)
    own = {
        down.header.client: up.payload["weights"]
        for down, up in sites.exchanges
        if "weights" in up.payload
    }
    run = sites.run_on("masked", **MASKED)
    expected = {
        at: own["east"][at] / 2 + own["north"][at] / 6 + own["west"][at] / 3 for at in own["east"]
    }
    torch.testing.assert_close(weights(run), expected, atol=1e-5, rtol=0)
    assert "east would outweigh all others" in " ".join(run.summary["notes"])


def test_a_site_is_in_a_rounds_sum_once_and_a_resumed_run_passes_over_a_lost_one():
    def power_cut(request):
        raise RunError("The power is cut.")

    sites = Private(hospitals.files())
    handle, _ = sites.handle, altering(sites, UNMASK, power_cut)
    with pytest.raises(RunError, match="power"):
        sites.run_on("run", **MASKED | {"rounds": 2})
    sites.handle = handle
    assert again(sites, TRAIN).header.failure.code == protocol.ROUND_REPEATED
    run = sites.go_on("run")
    assert run.clients.groupby("round").status.agg(set).tolist() == [{"dropout"}, {"ok"}]
    assert "round 1: its secure sum was lost" in " ".join(run.summary["notes"])


def test_two_runs_of_one_seed_do_not_repeat_an_update():
    sites = Private(hospitals.files())
    first, second = (weights(sites.run_on(out, **MASKED)) for out in ("first", "second"))
    assert not any(first[name].equal(second[name]) for name in first)


def test_a_rare_class_has_no_mean_under_masks_either():
    def with_a_rare_class(seed):
        rows = hospitals.table(seed=seed).assign(split=["train"] * 150 + ["test"] * 50)
        rows.loc[:1, "ill"] = "unsure"
        return rows

    policies = {name: {"names": ["unsure"]} for name in hospitals.NAMES}
    sites = Private(hospitals.files(with_a_rare_class), **policies)
    run = sites.run_on("run", strategy="fedproto", **MASKED)
    (stored,) = (run.path / "checkpoint/server").glob(f"{manifest(run)['last']['server']}.*")
    (means,) = (each for name, each in load_file(stored).items() if name == "state/prototypes")
    assert means.any(1).tolist() == [True, False, True]


@pytest.mark.parametrize(
    "strategy", ["scaffold", "feddyn", "fedara", "fedkd", "l-dawa", "auto", "fedgen"]
)
def test_methods_that_send_more_than_weights_work_under_signed_masks(strategy):
    run = Private(hospitals.files()).run_on("run", strategy=strategy, **MASKED | {"rounds": 2})
    assert set(run.clients.status) == {"ok"}


def test_what_a_site_cannot_mask_is_refused_with_the_step():
    sites = Private(places := hospitals.files())
    with raises("federation.site-did-not-register", "weighting=samples"):
        sites.run_on("run", strategy="loss-weighted", **MASKED)
    Path("north/identity.key").unlink()
    with raises("federation.site-did-not-register", "north: ", "fedpeel keys"):
        sites.run_on("run", **MASKED)
    with raises("federation.site-did-not-register", "has not pinned a roster"):
        Sites(places).run_on("run", model="mlp", **MASKED)
    Identity.make(Path("north"))
    Roster(operators={"alice": OPERATOR.public}).write(Path("north"))
    assert sites.run_on("run", **PLAIN).summary["status"] == "finished"


def test_sites_that_are_sampled_or_join_later_are_pooled_without_pre_scores(call):
    places = hospitals.files(names=FIVE)
    Private({name: places[name] for name in FIVE[:4]}).run_on("run", fraction=0.75, **MASKED)
    run = Private(places).go_on("run", rounds=2)
    assert (run.accuracy["pre"], run.summary["scored_clients"]["post"]) == (None, 5)
    assert call("report", "run")[0] == 0
    assert "Only 0" not in Path("run/report.html").read_text()
