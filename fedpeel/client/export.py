"""A client's final model, after the last round."""

from fedpeel.client.call import ClientCall
from fedpeel.client.evaluation import global_statistics, has_the_global_model, measure
from fedpeel.client.runtime import ClientRuntime, own_code
from fedpeel.runs.manifest import Manifest, Problem, Snapshot
from fedpeel.runs.results import FINAL, FINAL_GLOBAL
from fedpeel.training.client import Client
from fedpeel.transport.messages import ExportReply, ExportRequest, Message
from fedpeel.trees import copied, unchanged


def export(call: ClientCall[ExportRequest], client: Client) -> Message[ExportReply]:
    """Save and score the client's *post* model. What is as it came is stored once for all."""
    runtime, own = call.runtime, client.model.state_dict()
    final = measure(call, client.model, analyse=False, in_detail=True)
    common = unchanged(own, call.shared_as_sent(client))
    personal = {name: own[name] for name in own if name not in common}
    parts = [runtime.folder.clients.save(part) for part in (common, personal) if part]
    if runtime.deployed:
        _leave_usable(runtime, call.request, parts)
    asked = call.request.illustrator == client.who.name and not runtime.deployed
    reply = ExportReply(
        export=parts, exhibits=runtime.experiment.strategy.illustrate(client) if asked else []
    )
    statistics = {FINAL: final.statistics}
    if not has_the_global_model(call, client):  # this comes last, since it changes the model
        statistics[FINAL_GLOBAL] = global_statistics(call, client, in_detail=True)
    return Message(reply, statistics=copied(statistics))


def _leave_usable(runtime: ClientRuntime, request: ExportRequest, parts: list[str]) -> None:
    """Make the site's folder one that `fedpeel predict`, `evaluate` and `export` can open."""
    sizes = {name: who.samples for name, who in runtime.profiles.items()}
    manifest = Manifest(
        settings=runtime.experiment.as_table(),
        problem=Problem(
            classes=runtime.dataset.classes,
            preparation=runtime.dataset.preparation.model_dump(mode="json"),
            clients=sizes,
        ),
        data=runtime.digest,
        code=own_code(request.setup),
        last=Snapshot(round=request.round - 1),
        exports={request.client: parts},
        at_sites=request.setup.folder,
        site=request.client,
    )
    runtime.folder.keep_code(manifest.code)
    runtime.folder.write_manifest(manifest)
    runtime.folder.remove_frozen_outputs()
