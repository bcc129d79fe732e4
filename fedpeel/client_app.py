"""The ClientApp: a message in, a client's step, a reply out."""

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedpeel.federation import wire
from fedpeel.federation.node import handlers, working
from fedpeel.federation.node.describing import describe_node
from fedpeel.federation.node.failures import Handler, answer
from fedpeel.federation.node.introducing import introduce

__all__ = ["app"]

app = ClientApp()


@app.query()
def describe(message: Message, context: Context) -> Message:
    return _answer(describe_node, message, context)


@app.query("introduce")
def introduce_site(message: Message, context: Context) -> Message:
    return _answer(introduce, message, context)


@app.train()
def work(message: Message, context: Context) -> Message:
    return _answer(working.work, message, context)


@app.evaluate()
def measure(message: Message, context: Context) -> Message:
    return _answer(handlers.measure_post, message, context)


@app.evaluate("study")
def study(message: Message, context: Context) -> Message:
    return _answer(handlers.study, message, context)


@app.evaluate("export")
def export(message: Message, context: Context) -> Message:
    return _answer(handlers.export, message, context)


def _answer(handler: Handler, message: Message, context: Context) -> Message:
    return wire.reply(message, answer(handler, wire.read_request(message, context)))
