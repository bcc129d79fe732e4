"""The processor time that secure aggregation adds to a round, at a client and at the server.

python benchmarks/secure_aggregation.py [CLIENTS [MODEL]]

Messages travel as bytes and clients keep their secrets in files, as at a site. One client drops out
after it has shared its keys.
"""

import sys
import tempfile
import time
from collections import Counter

from fedpeel import client_app
from fedpeel.testing.harness import TINY, play
from fedpeel.transport import flower
from fedpeel.transport.engines import InlineGrid
from fedpeel.transport.messages import MASK, Request, failed


class Timed(InlineGrid):
    in_process = passes_tensors = False

    def __init__(self):
        super().__init__(client_app.app)
        self.seconds, self.dropped = Counter(), False

    def handle(self, message):
        kind = message.metadata.message_type
        if kind == MASK and not self.dropped:
            self.dropped = True
            return flower.reply(message, failed("crashed", "on purpose"))
        client, started = flower.read(message, Request).header.client, time.process_time()
        reply = super().handle(message)
        self.seconds[client, kind] += time.process_time() - started
        return reply


def measure(clients, model, secure):
    settings = {"model": model, "partition": "iid", "clients": clients, "rounds": 1}
    settings |= {"data": "demo", "analysis.every": 0, "secure-aggregation": secure}
    with tempfile.TemporaryDirectory() as out:
        started = time.process_time()
        run = play(TINY | settings | {"out": out}, grid := Timed())
        server = time.process_time() - started - grid.seconds.total()
        training = Counter()
        for (client, kind), seconds in grid.seconds.items():
            if kind.startswith("train"):
                training[client] += seconds
        middle = sorted(training.values())[clients // 2]
        return middle, server, run.clients.bytes_up.max() / 1e6


def main(clients="10", model="resnet18"):
    measure(4, model, True)  # a warm-up, which pays for the imports
    for _ in range(3):
        plain, secure = (measure(int(clients), model, secure) for secure in (False, True))
        print(
            f"Seconds more: {secure[0] - plain[0]:.2f} a client, {secure[1] - plain[1]:.2f} at the "
            f"server. An upload: {secure[2]:.1f} MB, and plain {plain[2]:.1f}.",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
