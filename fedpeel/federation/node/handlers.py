"""A client's steps after aggregation: measure the merged model, study it, and export it."""

from fedpeel.analysis.layers import layer_distances
from fedpeel.federation.node import studying
from fedpeel.federation.node.measuring import measure, threads_for
from fedpeel.federation.node.opening import own_code
from fedpeel.federation.node.site import Site
from fedpeel.federation.node.turns import Turn, on_site
from fedpeel.federation.protocol import Letter, Reply, Request
from fedpeel.runs.manifest import Manifest, Problem, Snapshot
from fedpeel.training.client import Client
from fedpeel.trees import Tensors, Tree, copied, moved, numbers


@on_site
def measure_post(letter: Letter[Request]) -> Letter[Reply]:
    """Rehearse the start of the next round, measure that model, and save nothing."""
    request, turn = letter.header, Turn(letter)
    with turn.running():
        site, client, came = turn.site, turn.client(), letter.payload.get("weights", {})
        own = client.model.state_dict()
        is_global = site.experiment.strategy.shared == "model" and (
            _as_they_came(own, came).keys() == own.keys()
        )
        post = measure(site, request.client, client.model, request.analyse)
        layers = {"post": post.layers}
        if request.set_aside:
            aside = turn.load("set_aside", site.folder.scratch)
            pre = moved({key: aside[key] for key in ("features", "parameters")}, site.device)
            with threads_for(post.parameters):
                layers["pair"] = layer_distances(
                    post.features, post.parameters, pre["features"], pre["parameters"]
                )
        shared = {"global": post.counts} if is_global else _global_counts(site, client, came)
        return Letter(Reply(layers=layers), counts=copied({"post": post.counts} | shared))


@on_site
def study(letter: Letter[Request]) -> Letter[Reply]:
    turn = Turn(letter)
    with turn.running():
        site, client = turn.site, turn.client()
        pre = turn.load("set_aside", site.folder.scratch)["model"]
        return studying.study(site, client.who.name, client.model, pre)


@on_site
def export(letter: Letter[Request]) -> Letter[Reply]:
    """Save and score the client's *post* model. What is as it came is stored once for all."""
    turn = Turn(letter)
    with turn.running():
        site, client = turn.site, turn.client()
        final = measure(site, client.who.name, client.model, analyse=False)
        own = client.model.state_dict()
        common = _as_they_came(own, letter.payload.get("weights", {}))
        personal = {name: own[name] for name in own if name not in common}
        parts = [site.folder.clients.save(part) for part in (common, personal) if part]
        if site.deployed:
            _leave_usable(site, letter.header, parts)
        asked = letter.header.illustrator == client.who.name and not site.deployed
        exhibits = site.experiment.strategy.illustrate(client) if asked else []
        reply = Reply(export=parts, exhibits=exhibits)
        return Letter(reply, counts=copied({"final": final.counts}))


def _leave_usable(site: Site, request: Request, parts: list[str]) -> None:
    """Make the site's folder one that `fedpeel predict`, `evaluate` and `export` can open."""
    sizes = {name: who.samples for name, who in site.profiles.items()}
    manifest = Manifest(
        settings=site.experiment.as_table(),
        problem=Problem(
            classes=site.dataset.classes,
            preparation=site.dataset.preparation.model_dump(mode="json"),
            clients=sizes,
        ),
        data=site.digest,
        code=own_code(request.setup),
        last=Snapshot(round=request.round - 1),
        exports={request.client: parts},
        at_sites=request.setup.folder,
        site=request.client,
    )
    site.folder.keep_code(manifest.code)
    site.folder.write_manifest(manifest)


def _global_counts(site: Site, client: Client, came: Tensors) -> Tree:
    """The global model is the shared module, if all of it travels."""
    strategy = site.experiment.strategy
    if strategy.shared is None or not strategy.has_global_model():
        return {}
    module = client.modules[strategy.shared]
    own = module.state_dict()
    if any(name not in came or came[name].shape != own[name].shape for name in own):
        return {}
    strategy.load(client.modules, copied(came, site.device))
    return {"global": measure(site, client.who.name, module, analyse=False).counts}


def _as_they_came(own: Tensors, came: Tensors) -> Tensors:
    names = [name for name in own if name in came and own[name].shape == came[name].shape]
    equal = numbers([(own[name] == came[name].to(own[name].device)).all() for name in names])
    return {name: own[name] for name, same in zip(names, equal, strict=True) if same}
