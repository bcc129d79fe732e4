"""The ClientApp: a message in, a client's step, a reply out."""

from flwr.app import Context, Message

from fedpeel.client import handlers, runtime
from fedpeel.transport import flower
from fedpeel.transport.engines.interface import EngineApp

__all__ = ["app"]

app = EngineApp(handlers.train_ahead, runtime.preload)


@app.query()
@app.query("register")
@app.train()
@app.train("share")
@app.train("mask")
@app.train("unmask")
@app.evaluate()
@app.evaluate("study")
@app.evaluate("export")
def handle(message: Message, context: Context) -> Message:
    request = flower.read_request(message, context)
    return flower.reply(message, handlers.handle(message.metadata.message_type, request))
