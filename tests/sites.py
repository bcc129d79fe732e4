"""A deployment in this process. Its nodes keep nothing between messages but their folders."""

import io
import os
import sys
import tomllib
import uuid
import zipfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType, SimpleNamespace
from unittest.mock import patch

import tomli_w
from flwr.app import Context, RecordDict
from flwr.proto.node_pb2 import NodeInfo
from kit import tiny

import fedpeel
from fedpeel import Run, client_app
from fedpeel.client.runtime import forget_runtime
from fedpeel.config import code, sources
from fedpeel.deployment import signing
from fedpeel.deployment.identity import Identity
from fedpeel.deployment.roster import Roster
from fedpeel.deployment.site import audit, guard
from fedpeel.deployment.site.policy import OUTPUTS
from fedpeel.deployment.site.settings import Site
from fedpeel.experiment import Experiment, gather
from fedpeel.report.display import Display
from fedpeel.server.planning import prepare
from fedpeel.server.resume import experiment_to_resume
from fedpeel.server.run import run_rounds
from fedpeel.transport import flower
from fedpeel.transport.engines import InlineGrid
from fedpeel.transport.messages import Reply, Request, TrainRequest

NAMES = ("east", "north", "west")
APP = Path("apps/app")
SMALL = {"data.size": 8, "rounds": 2, "evaluate.every": 2, "analysis.every": 2}
PUBLIC = {"public-data": True, "min-count": 1, "outputs": list(OUTPUTS[:-1])}
"""The policy under which sites end as a simulation does. It keeps only the errors at the site."""
OPERATOR = Identity(bytes(32))


def add_to_roster(names):
    """Give each of these sites' folders an identity, and every site the whole roster."""
    for name in names:
        Identity.make(Path(name))
    folders = [file.parent for file in Path().glob("*/identity.pub")]
    sites = {folder.name: Identity.read(folder).public for folder in folders}
    for folder in folders:
        Roster(operators={"alice": OPERATOR.public}, sites=sites).write(folder)


class Sites(InlineGrid):
    has_sites, run = True, SimpleNamespace(run_id=1)

    def __init__(self, data, **configs):
        """`data` maps each site to its data, and `configs` to any further --node-config."""
        super().__init__(client_app.app)
        Path("public").mkdir(exist_ok=True)
        Path("public/policy.toml").write_text(tomli_w.dumps(PUBLIC | {"outputs": OUTPUTS}))
        self.nodes = {
            node: {
                "name": name,
                "data": str(data[name]),
                "state": str(Path(f"state-{name}").resolve()),
                "folder": str(Path("public").resolve()),
            }
            | configs.get(name, {})
            for node, name in enumerate(reversed(data), start=10)
        }
        self.enrolled = dict(enumerate(reversed(data), start=10))
        """The name that each node's key is bound to."""
        self.exchanges, self._replies, self._checked = [], {}, 0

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

    def failure_codes(self):
        """Return the codes of the failures that the sites have sent since the last call."""
        new, self._checked = self.exchanges[self._checked :], len(self.exchanges)
        return {reply.header.failure.code for _, reply in new if reply.header.failure}

    def run_on(self, out, **settings):
        flat = tiny(out=out, **settings) | {"data": "nowhere"}
        return self._run(Experiment.from_flat(gather(None, flat)), resume=False)

    def go_on(self, folder, **settings):
        return self._run(experiment_to_resume(Path(folder).resolve(), settings), resume=True)

    def _run(self, experiment, resume):
        display = Display(quiet=True)
        plan = prepare(self, experiment, display, hosted=True)
        return Run(run_rounds(plan, lambda _: nullcontext(self), display, resume))


class Guarded(Sites):
    """Sites that each have a folder with a policy, and answer as the executor's fork would.

    The app is in `APP`, which the `app` fixture has put where the server finds it.
    """

    base = PUBLIC
    """What each site's policy has, unless a test says otherwise."""

    def __init__(self, data, **policies):
        super().__init__(data)
        self.entries, self.bundle = [], b""
        for name in data:
            Path(name).mkdir(exist_ok=True)
            Path(name, "ca.crt").touch()
            settings = {"name": name, "data": str(data[name])}
            Path(name, "site.toml").write_text(tomli_w.dumps(settings))
            self.allow(name, **policies.get(name, {}))
        add_to_roster(data)

    def allow(self, name, **policy):
        given = {key.replace("_", "-"): value for key, value in policy.items()}
        Path(name, "policy.toml").write_text(tomli_w.dumps({"roster": "*", **self.base, **given}))

    def repeat(self, kind, change, site="north"):
        """Send a site its latest request of this kind again, as `change` alters its header."""
        pairs = zip(reversed(self.exchanges), reversed(self.entries), strict=True)
        request = next(
            down for (down, _), at in pairs if (at.kind, down.header.client) == (kind, site)
        )
        node = next(at for at, name in self.enrolled.items() if name == site)
        header = request.header.model_copy(update=change(request.header))
        (message,) = flower.requests(self, kind, [(node, replace(request, header=header))])
        return flower.read(self.handle(message), Reply)

    def set_data(self, name, **keys):
        """Give a site `data` keys of its own."""
        settings = tomllib.loads(Path(name, "site.toml").read_text())
        own = settings["data"] if isinstance(settings["data"], dict) else {"name": settings["data"]}
        Path(name, "site.toml").write_text(tomli_w.dumps(settings | {"data": own | keys}))

    def submit(self, flat, operator=OPERATOR):
        """Bundle the app and sign it with these settings, as `fedpeel submit` does."""
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as bundle:
            for file in filter(Path.is_file, APP.rglob("*")):
                bundle.write(file, file.relative_to(APP))
        self.bundle = signing.signed(content.getvalue(), flat, operator)

    def _run(self, experiment, resume):
        self.submit(sources.flatten(experiment.as_table()))
        return super()._run(experiment, resume)

    def answer(self, message, config):
        site = Site.read(Path(config["name"]), {})
        # The server's modules are in this process too, and a site has to import its own.
        servers = {at: sys.modules.pop(at) for at in _of_apps()}
        own_cache = patch.dict(os.environ, FEDPEEL_CACHE=str(site.cache))
        with own_cache, patch.dict(code.live_objects, clear=True):
            reply, entry = guard.answer(site, message, self.bundle)
        for name in _of_apps():
            del sys.modules[name]
        sys.modules |= servers
        entry.message = uuid.uuid4().hex
        audit.append(site.log, entry)
        self.entries.append(entry)
        return reply

    def run_on(self, out, **settings):
        return super().run_on(out, **{"model": "mlp"} | SMALL | settings)


class Private(Guarded):
    """Sites with the default policy."""

    base = MappingProxyType({})


def _of_apps():
    return [name for name in ("method", "helper") if name in sys.modules]


def hook_of(request):
    """Return the hook that a request's header names, or None if it is not one to train."""
    return request.hook if isinstance(request, TrainRequest) else None


def model_at(site):
    (folder,) = Path(f"state-{site}").glob("[!.]*")
    return fedpeel.load(folder)
