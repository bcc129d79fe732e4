"""`fedpeel status`: show a federation's sites and runs."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from flwr.proto.node_pb2 import NodeInfo
from flwr.proto.run_pb2 import Run
from pydantic import Field

from fedpeel.config import Settings, sources
from fedpeel.deployment.federation.folder import Federation
from fedpeel.deployment.federation.superlink import UNREGISTERED, failure_of
from fedpeel.errors import InputError, RunError
from fedpeel.report.table import Table
from fedpeel.runs.folder import RunFolder
from fedpeel.runs.manifest import Manifest
from fedpeel.text import listed

# Flower's names of states, where ours differ.
_NODE_STATES = {"registered": "never connected", UNREGISTERED: "revoked"}
_RUN_STATES = {"completed": "finished"}


class StatusOptions(Settings):
    stop: int | None = Field(None, examples=["SUBMISSION"])
    """The number of a submission to stop first. Its run can be resumed."""


def status(folder: Path, words: list[str]) -> None:
    options = StatusOptions.from_table(sources.parse_words(words))
    federation = Federation(folder)
    superlink = federation.superlink()
    if options.stop is not None:
        superlink.stop(options.stop)
    sites = list(_sites(federation, superlink.nodes()))
    print(Table("", ["site", "status", "since (UTC)"], sites, text_columns=3).plain())
    manifests = dict(_manifests(federation.runs))
    folders = {number: name for name in manifests for number in manifests[name].submissions}
    runs = [_run(run, folders.get(run.run_id, ""), manifests) for run in superlink.runs()]
    header = ["submission", "began (UTC)", "status", "run", "rounds", "sites or cause"]
    print(f"\n{Table('', header, runs, text_columns=6).plain()}" if runs else "\nNo runs yet.")


def _sites(federation: Federation, nodes: list[NodeInfo]) -> Iterator[list[str]]:
    """Yield a row for each site's name, about the key that was registered for it last."""
    by_key = {federation.public_key(name): name for name in federation.sites()}
    newest: dict[str, NodeInfo | None] = dict.fromkeys(by_key.values())
    for each in sorted(nodes, key=lambda node: node.registered_at):
        newest[each.name or by_key.get(each.public_key, "(no name)")] = each
    for name, node in sorted(newest.items()):
        if node is None:
            yield [name, "revoked" if federation.is_revoked(name) else "not registered", ""]
            continue
        times = (node.last_activated_at, node.last_deactivated_at, node.unregistered_at)
        state = _NODE_STATES.get(node.status, node.status)
        if not node.name:
            state += ", name not bound to its key"
        yield [name, state, _time(max(node.registered_at, *times))]


def _manifests(runs: Path) -> Iterator[tuple[str, Manifest]]:
    for path in runs.glob("*"):
        with suppress(InputError, RunError, OSError):
            if manifest := RunFolder(path).manifest():
                yield path.name, manifest


def _run(run: Run, folder: str, manifests: dict[str, Manifest]) -> list[str]:
    state = _RUN_STATES.get(run.status.sub_status, run.status.sub_status) or run.status.status
    rounds, about = "", failure_of(run).partition("\n")[0]
    if (manifest := manifests.get(folder)) and manifest.submissions[-1] == run.run_id:
        rounds = f"{manifest.last.round} of {manifest.settings['rounds']}"
        about = about or listed(manifest.settings.get("sites") or manifest.problem.clients, 12)
    shortened = about if len(about) < 100 else f"{about[:99]}…"
    return [str(run.run_id), _time(run.pending_at), state, folder, rounds, shortened]


def _time(text: str) -> str:
    return f"{datetime.fromisoformat(text):%Y-%m-%d %H:%M}"
