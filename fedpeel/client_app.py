"""The ClientApp: a message in, a client's step, a reply out."""

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedpeel.federation import wire
from fedpeel.federation.node import handlers
from fedpeel.federation.node.describing import describe_node
from fedpeel.federation.protocol import Request

__all__ = ["app"]

app = ClientApp()


@app.query()
def describe(message: Message, context: Context) -> Message:
    return _answer(describe_node, message)


@app.train()
def work(message: Message, context: Context) -> Message:
    return _answer(handlers.work, message)


@app.evaluate()
def measure(message: Message, context: Context) -> Message:
    return _answer(handlers.measure_post, message)


@app.evaluate("study")
def study(message: Message, context: Context) -> Message:
    return _answer(handlers.study, message)


@app.evaluate("export")
def export(message: Message, context: Context) -> Message:
    return _answer(handlers.export, message)


def _answer(handler: handlers.Handler, message: Message) -> Message:
    return wire.reply(message, handlers.answer(handler, wire.read(message, Request)))
