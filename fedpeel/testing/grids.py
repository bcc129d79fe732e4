"""Grids that listen in, or that deliver as badly as a real network may."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from flwr.app import Message

from fedpeel import client_app
from fedpeel.engines import InlineGrid
from fedpeel.federation import wire
from fedpeel.federation.node import opening
from fedpeel.federation.protocol import Failure, Letter, Reply, Request
from fedpeel.trees import Tree, same_values


class Tapped(InlineGrid):
    """Keeps each training exchange as (request, what went down, what came up)."""

    def __init__(self) -> None:
        super().__init__(client_app.app)
        self.exchanges: list[tuple[Request, Tree, Tree]] = []
        self.replies: list[Letter[Reply]] = []

    def handle(self, message: Message) -> Message:
        reply = super().handle(message)
        down, up = wire.read(message, Request), wire.read(reply, Reply)
        self.replies.append(up)
        if message.metadata.message_type == wire.WORK:
            self.exchanges.append((down.header, down.payload, up.payload))
        return reply


class Unruly(InlineGrid):
    """Handles each batch of messages backwards and twice: on a new worker, then on a used one."""

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = super().push_messages(messages)
        self.replies = {each: self.handle(self._waiting.pop(each)) for each in reversed(ids)}
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self.replies.pop(each) for each in message_ids]

    def handle(self, message: Message) -> Message:
        opening.forget()
        first = wire.read(super().handle(message), Reply)
        site = opening.site_for(wire.read(message, Request).header.setup, {})
        for built in site.slots[0].built.values():
            for tensor in built.modules.state_dict().values():
                tensor.fill_(torch.nan if tensor.is_floating_point() else 1)
        torch.rand(7)
        reply = super().handle(message)
        second = wire.read(reply, Reply)
        assert same_values(first.payload, second.payload)
        assert same_values(first.held, second.held)
        return reply


class Losing(InlineGrid):
    """Loses the first `train` of round 3: its request, or else the content of its reply."""

    def __init__(self, lose: str) -> None:
        super().__init__(client_app.app)
        self.lose: str | None = lose

    def handle(self, message: Message) -> Message:
        request = wire.read(message, Request).header
        lose = self.lose if (request.round, request.hook) == (3, "train") else None
        self.lose = None if lose else self.lose
        if lose == "request":
            return wire.reply(message, Letter(Reply(failure=Failure(kind="error", message="gone"))))
        reply = super().handle(message)
        if lose == "reply":
            spoiled = {"weights": {"head.bias": torch.tensor([torch.nan])}}
            return wire.reply(message, replace(wire.read(reply, Reply), payload=spoiled))
        return reply
