"""A deployment in this process: nodes that have their own data and folders, and forget all else."""

import uuid
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

from flwr.app import Context, RecordDict
from flwr.proto.node_pb2 import NodeInfo
from kit import tiny

from fedpeel import Run, client_app
from fedpeel.client.runtime import forget_runtime
from fedpeel.engines import InlineGrid
from fedpeel.experiment import Experiment, gather
from fedpeel.report.display import Display
from fedpeel.server.plan import prepare
from fedpeel.server.resume import experiment_to_resume
from fedpeel.server.run import run_rounds
from fedpeel.transport import flower
from fedpeel.transport.messages import Reply, Request


class Sites(InlineGrid):
    has_sites, run = True, SimpleNamespace(run_id=1)

    def __init__(self, data, **configs):
        """`data` is by site, and so is any further --node-config."""
        super().__init__(client_app.app)
        self.nodes = {
            node: {
                "name": name,
                "data": str(data[name]),
                "state": str(Path(f"state-{name}").resolve()),
            }
            | configs.get(name, {})
            for node, name in enumerate(reversed(data), start=10)
        }
        self.enrolled = dict(enumerate(reversed(data), start=10))
        """The name that each node's key is bound to."""
        self.exchanges, self._replies = [], {}

    def get_node_ids(self):
        return list(self.nodes)

    def get_nodes(self):
        return [NodeInfo(node_id=node, name=self.enrolled.get(node)) for node in self.nodes]

    def push_messages(self, messages):
        replies = {uuid.uuid4().hex: self.handle(message) for message in messages}
        self._replies |= replies
        return list(replies)

    def pull_messages(self, message_ids):
        return [self._replies.pop(each) for each in message_ids]

    def handle(self, message):
        forget_runtime()
        reply = self.answer(message, self.nodes[message.metadata.dst_node_id])
        self.exchanges.append((flower.read(message, Request), flower.read(reply, Reply)))
        return reply

    def answer(self, message, config):
        return self._app(message, Context(1, 1, config, RecordDict(), {}))

    def run_on(self, out, **settings):
        flat = tiny(out=out, **settings) | {"data": "nowhere"}
        return self._run(Experiment.from_flat(gather(None, flat)), resume=False)

    def go_on(self, folder, **settings):
        return self._run(experiment_to_resume(Path(folder).resolve(), settings), resume=True)

    def _run(self, experiment, resume):
        display = Display(quiet=True)
        plan = prepare(self, experiment, display, hosted=True)
        return Run(run_rounds(plan, lambda _: nullcontext(self), display, resume))
