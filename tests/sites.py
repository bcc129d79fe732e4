"""A deployment in this process: nodes that have their own data and folders, and forget all else."""

import uuid
from contextlib import nullcontext
from pathlib import Path

from flwr.app import Context, RecordDict
from kit import tiny

from fedpeel import Run, client_app
from fedpeel.engines import InlineGrid
from fedpeel.experiment import Experiment, gather
from fedpeel.federation import wire
from fedpeel.federation.conducting import conduct
from fedpeel.federation.node import opening
from fedpeel.federation.plan import prepare
from fedpeel.federation.protocol import Reply, Request
from fedpeel.federation.resuming import experiment_to_resume
from fedpeel.report.display import Display


class Sites(InlineGrid):
    has_sites = True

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
        self.heard, self._replies = [], {}

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        replies = {uuid.uuid4().hex: self.handle(message) for message in messages}
        self._replies |= replies
        return list(replies)

    def pull_messages(self, message_ids):
        return [self._replies.pop(each) for each in message_ids]

    def handle(self, message):
        opening.forget()
        node = message.metadata.dst_node_id
        reply = self._app(message, Context(1, node, self.nodes[node], RecordDict(), {}))
        self.heard.append((wire.read(message, Request), wire.read(reply, Reply)))
        return reply

    def run_on(self, out, **settings):
        flat = tiny(out=out, **settings) | {"data": "nowhere"}
        return self._conduct(Experiment.from_flat(gather(None, flat)), resume=False)

    def go_on(self, folder, **settings):
        return self._conduct(experiment_to_resume(Path(folder).resolve(), settings), resume=True)

    def _conduct(self, experiment, resume):
        display = Display(quiet=True)
        plan = prepare(self, experiment, display, hosted=True)
        return Run(conduct(plan, lambda _: nullcontext(self), display, resume))
