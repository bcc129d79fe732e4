"""The ClientApp: a message in, a client's step, a reply out."""

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedpeel.client import handlers
from fedpeel.transport import flower

__all__ = ["app"]

app = ClientApp()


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
