"""A ServerApp that alters, repeats and leaves out messages, and stores every byte that it gets.

It tries each trick on the same run, resuming after each, and then finishes the run honestly.
"""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from flwr.serverapp import ServerApp

from fedpeel import RunError, server_app
from fedpeel.transport import flower
from fedpeel.transport.deployed import DeployedTransport
from fedpeel.transport.messages import MASK, SHARE, TRAIN
from fedpeel.updates.secure import protocol

app = ServerApp()


def own_keys(kind, request):
    if kind != SHARE:
        return request
    keys = torch.stack([protocol.advertise({})[0]["keys"] for _ in request.payload["keys"]])
    return replace(request, payload=request.payload | {"keys": keys})


def no_masks(kind, request):
    setup = request.header.setup
    plain = setup.experiment.replace('"secure-aggregation": true', '"secure-aggregation": false')
    setup = setup.model_copy(update={"experiment": plain})
    return replace(request, header=request.header.model_copy(update={"setup": setup}))


def only_itself(kind, request):
    if kind != MASK:
        return request
    own = [offer.site for offer in request.header.offers].index(request.header.client)
    return replace(request, payload=request.payload | {"senders": torch.tensor([own])})


def honest(kind, request):
    return request


@app.main()
def main(grid, context):
    deliver, read, refusals = DeployedTransport.deliver, flower.read_reply, {}
    store = Path("runs").resolve()

    def stored(message, from_site=False):
        with (store / "replies.bin").open("ab") as file:
            file.write(flower.bytes_of(message))
        return read(message, from_site)

    def noted(name, replies):
        replies = list(replies)
        for reply in replies:
            if failure := reply.header.failure:
                refusals.setdefault(name, []).append(failure.message)
        return replies

    def cheating(self, kind, requests, activity):
        altered = [trick(kind, each) for each in requests]
        replies = noted(trick.__name__, deliver(self, kind, altered, activity))
        if trick is honest and kind == TRAIN:
            training[:] = requests
        if trick is honest and kind == MASK:
            noted("same step", deliver(self, MASK, requests, activity))
            noted("same round", deliver(self, TRAIN, training, activity))
        return iter(replies)

    flower.read_reply, DeployedTransport.deliver, training = stored, cheating, []
    for trick in (no_masks, own_keys, only_itself, honest):  # noqa: B007 (`cheating` reads it)
        with suppress(RunError):
            server_app.main(grid, context)
        (folder,) = store.glob("*-fedavg")
        context.run_config = {"resume": str(folder)}
    (store / "refusals.json").write_text(json.dumps(refusals))
