"""Messages in Flower's envelope, as bytes where they must be. No other module uses its records."""

import re
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar

from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Error, RecordDict
from flwr.app import Message as FlowerMessage
from flwr.serverapp import Grid
from flwr.supercore.task_identity import TaskIdentity

from fedpeel.transport.header import Header
from fedpeel.transport.messages import KINDS, Message, Reply, Request, failed
from fedpeel.trees import Tree, pack, unpack

H = TypeVar("H", bound=Header)
LOCAL_NODE = 1
BUNDLE = "<bundle>"
"""Stands for the app's folder, which each machine has in another place."""
# Error codes of our own grids, clear of Flower's.
TIMED_OUT, CRASHED = 101, 102
# A message may queue for long behind others. The transport limits the wait.
_TIME_TO_LIVE = 30 * 24 * 3600


class DirectMessage(FlowerMessage):
    """A message for our own grids, which pass tensors as they are. Its records are empty."""

    ours: Message[Any]

    def holding(self, content: Message[Any]) -> Self:
        self.ours = content
        return self


def requests(
    grid: Grid,
    kind: str,
    addressed: Iterable[tuple[int, Message[Request]]],
    ttl: float = _TIME_TO_LIVE,
) -> list[FlowerMessage]:
    """Return a message for each node. A payload that several share is packed once."""
    ensure_identity()
    if getattr(grid, "passes_tensors", False) and not has_sites(grid):
        return [
            DirectMessage(RecordDict(), node, kind, ttl=ttl).holding(content)
            for node, content in addressed
        ]
    addressed = list(addressed)
    distinct = {id(content.payload): content.payload for _, content in addressed}
    packed = {key: _packed(payload) for key, payload in distinct.items()}
    return [
        FlowerMessage(_content(content, packed[id(content.payload)]), node, kind, ttl=ttl)
        for node, content in addressed
    ]


def reply(to: FlowerMessage, content: Message[Reply]) -> FlowerMessage:
    ensure_identity()
    if isinstance(to, DirectMessage):
        return DirectMessage(RecordDict(), reply_to=to).holding(content)
    return FlowerMessage(_content(content, _packed(content.payload)), reply_to=to)


def error_reply(to: FlowerMessage, code: int, reason: str) -> FlowerMessage:
    return FlowerMessage(Error(code, reason), reply_to=to)


def read(message: FlowerMessage, header: type[H]) -> Message[H]:
    """Return our message, with the header of its kind. Fields of other kinds are dropped."""
    if isinstance(message, DirectMessage):
        return message.ours
    kind = KINDS.get(message.metadata.message_type, (header,))
    header = next((each for each in kind if issubclass(each, header)), header)
    text = str(message.content.config_records["header"]["json"])
    arrays = message.content.array_records.get("tensors", ArrayRecord())
    blobs = {key: arrays[key].data for key in arrays}
    payload, statistics = (
        unpack(blobs.pop(at)) if at in blobs else {} for at in ("payload", "statistics")
    )
    return Message(header.model_validate_json(text), payload, statistics, files=blobs)


def bytes_of(message: FlowerMessage) -> bytes:
    """Return every byte that fedpeel has put into the message."""
    header = str(message.content.config_records["header"]["json"]).encode()
    arrays = message.content.array_records["tensors"]
    return b"".join([header, *(array.data for array in arrays.values())])


def read_request(message: FlowerMessage, context: Context) -> Message[Request]:
    """Return the request, with the node's configuration if that is a site's."""
    config = context.node_config  # Flower gives the two keys below to every simulated node
    own = {key: config[key] for key in config.keys() - {"partition-id", "num-partitions"}}
    return replace(read(message, Request), node_config=own)


def has_sites(grid: Grid) -> bool:
    """Return whether the grid's nodes hold data of their own."""
    return getattr(grid, "has_sites", type(grid).__name__ != "InMemoryGrid")


def read_reply(message: FlowerMessage, from_site: bool = False) -> Message[Reply]:
    if not message.has_error():
        return read(message, Reply)
    code, reason = message.error.code, str(message.error.reason)
    if code in (TIMED_OUT, CRASHED):
        return failed("timeout" if code == TIMED_OUT else "crashed", reason)
    brief = " ".join(reason[-400:].split())
    if from_site:
        return failed("crashed", brief)
    # Flower's simulation never replaces a worker, and goes on giving it clients.
    return failed(
        "fatal", f"Flower's runtime lost a worker or could not start one: {brief}", reason
    )


def local_context() -> Context:
    return Context(run_id=1, node_id=LOCAL_NODE, node_config={}, state=RecordDict(), run_config={})


def bundle_folder() -> Path | None:
    """Return the folder in which `flwr run` has unpacked the app, if there is one."""
    return next(filter(is_bundle, map(Path, sys.path)), None)


def portable(text: str) -> str:
    """Return the text with `BUNDLE` in place of the folder of any submission of the app."""
    bundle = bundle_folder()
    apps = bundle and re.escape(str(bundle.resolve().parent))
    return re.sub(rf"{apps}/[^/]+", BUNDLE, text) if apps else text


def localised(text: str) -> str:
    return text.replace(BUNDLE, str((bundle_folder() or Path()).resolve()))


def is_bundle(folder: Path) -> bool:
    return folder.parent.name == "apps" and (folder / "pyproject.toml").is_file()


def _packed(tree: Tree) -> bytes:
    return pack(tree) if tree else b""


def _content(content: Message[Header], payload: bytes) -> RecordDict:
    # One array for all tensors: in deployment each array costs two requests.
    blobs = {"payload": payload, "statistics": _packed(content.statistics), **content.files}
    arrays = {
        key: Array(dtype="uint8", shape=(len(data),), stype="safetensors", data=data)
        for key, data in blobs.items()
        if data
    }
    header = ConfigRecord({"json": content.header.model_dump_json()})
    return RecordDict({"header": header, "tensors": ArrayRecord(arrays)})


def ensure_identity() -> None:
    """Set the identity that Flower stamps on a Message, unless its runtime has set one."""
    for name in ("run_id", "task_id", "node_id"):
        try:
            getattr(TaskIdentity, name)
        except RuntimeError:
            setattr(TaskIdentity, name, 1)
