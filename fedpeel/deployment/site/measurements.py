"""The forms in which a site's measurements leave, where they may not leave as they are."""

from dataclasses import replace

import torch

from fedpeel.client.call import ClientCall
from fedpeel.client.evaluation import measure
from fedpeel.data.subgroups import Subgroup
from fedpeel.deployment.site.budget import Account
from fedpeel.deployment.site.peers import digest_of
from fedpeel.runs.files import write_whole
from fedpeel.runs.folder import RunFolder
from fedpeel.tasks.scores import packed, summed
from fedpeel.tasks.scoring import NOISY_RIGHT
from fedpeel.transport.messages import EvaluateReply, MeasureRequest, Message, Reply
from fedpeel.transport.pooling import ALL_DOMAINS
from fedpeel.trees import Tensors, pack, unpack


def over_all_domains(reply: Message[Reply]) -> Message[Reply]:
    """Return the reply with each split's statistics summed over its domains."""
    statistics = {
        stage: {
            split: {ALL_DOMAINS: summed(domains)} for split, domains in splits.items() if domains
        }
        for stage, splits in reply.statistics.items()
    }
    return replace(reply, statistics=statistics)


def as_external(reply: Message[Reply]) -> Message[Reply]:
    """Return an external test's scores: those of the global model, as the split `unseen`."""
    tested = {}
    for key, sums in reply.statistics.get("global", {}).items():
        split, subgroup = Subgroup.of(key)
        if split == "test":
            tested[subgroup.key("unseen") if subgroup else "unseen"] = sums
    stages = dict.fromkeys(("post", "global"), tested) if tested else {}
    return replace(reply, statistics=stages)


def set_aside(folder: RunFolder, round: int, terms: Tensors) -> None:
    """Keep the terms of the pre model, which are pooled together with those of the post model."""
    write_whole(folder.checkpoint / "unpooled", pack({str(round): terms}), False)


def taken_back(folder: RunFolder, round: int) -> Tensors:
    if not (path := folder.checkpoint / "unpooled").exists():
        return {}
    return dict(unpack(path.read_bytes()).get(str(round), {}))


def noisy_score(message: Message[MeasureRequest], account: Account) -> Message[Reply]:
    """Return the one score of a private run: the last post model's accuracy, with noise."""
    call, experiment = ClientCall(message), account.experiment
    rows = call.runtime.shares[call.request.client]["test"]
    is_due = call.request.round > experiment.rounds and len(rows) > 0
    if not (is_due and experiment.task.target_spec.is_class):
        return Message(EvaluateReply())
    with call.running(trains=True):
        client = call.client()
    model = client.model if client.who.samples else client.modules[str(experiment.strategy.shared)]
    with call.running():
        found = measure(call, model, analyse=False).right
    assert found is not None
    question = digest_of(message.payload) + call.request.model_dump_json(exclude={"path"})
    right, wrong = account.noisy_answers(found.cpu(), call.runtime.dataset.groups[rows], question)
    counts = {NOISY_RIGHT: right, "samples": right + wrong}
    scores = {ALL_DOMAINS: {name: packed(torch.tensor(count)) for name, count in counts.items()}}
    stage = "post" if client.who.samples else "global"
    return Message(EvaluateReply(), statistics={stage: {"test": scores}} if right + wrong else {})
