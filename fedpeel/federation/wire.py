"""Letters as Flower messages. Flower's records and private names stay in this module."""

import re
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Error, Message, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.task_identity import TaskIdentity

from fedpeel.federation.protocol import Failure, H, Letter, Reply, Request
from fedpeel.trees import Tree, pack, unpack

DESCRIBE, WORK, MEASURE = "query", "train", "evaluate"
STUDY, EXPORT = "evaluate.study", "evaluate.export"
INTRODUCE = "query.introduce"
LOCAL_NODE = 1
BUNDLE = "<bundle>"
"""Stands for the app's folder, which each machine has in another place."""
# Error codes of our own grids, clear of Flower's.
TIMED_OUT, CRASHED = 101, 102
# A message may queue for long behind others. The courier limits the wait.
_TIME_TO_LIVE = 30 * 24 * 3600


class DirectMessage(Message):
    """For our own grids, which can pass tensors as they are. Its records are empty."""

    letter: Letter[Any]

    def holding(self, letter: Letter[Any]) -> Self:
        self.letter = letter
        return self


def requests(
    grid: Grid,
    kind: str,
    addressed: Iterable[tuple[int, Letter[Request]]],
    ttl: float = _TIME_TO_LIVE,
) -> list[Message]:
    """A message for each node and letter. A payload that letters share is packed once."""
    ensure_identity()
    if getattr(grid, "passes_tensors", False) and not has_sites(grid):
        return [
            DirectMessage(RecordDict(), node, kind, ttl=ttl).holding(letter)
            for node, letter in addressed
        ]
    addressed = list(addressed)
    distinct = {id(letter.payload): letter.payload for _, letter in addressed}
    packed = {key: _packed(payload) for key, payload in distinct.items()}
    return [
        Message(_content(letter, packed[id(letter.payload)]), node, kind, ttl=ttl)
        for node, letter in addressed
    ]


def reply(to: Message, letter: Letter[Reply]) -> Message:
    ensure_identity()
    if isinstance(to, DirectMessage):
        return DirectMessage(RecordDict(), reply_to=to).holding(letter)
    return Message(_content(letter, _packed(letter.payload)), reply_to=to)


def error_reply(to: Message, code: int, reason: str) -> Message:
    return Message(Error(code, reason), reply_to=to)


def read(message: Message, header: type[H]) -> Letter[H]:
    if isinstance(message, DirectMessage):
        return message.letter
    text = str(message.content.config_records["header"]["json"])
    arrays = message.content.array_records.get("tensors", ArrayRecord())
    blobs = {key: arrays[key].data for key in arrays}
    payload, counts = (unpack(blobs.pop(at)) if at in blobs else {} for at in ("payload", "counts"))
    return Letter(header.model_validate_json(text), payload, counts, files=blobs)


def read_request(message: Message, context: Context) -> Letter[Request]:
    """Flower gives every simulated node these two keys, and they say nothing of a site."""
    config = context.node_config
    own = {key: config[key] for key in config.keys() - {"partition-id", "num-partitions"}}
    return replace(read(message, Request), premises=own)


def has_sites(grid: Grid) -> bool:
    """Whether its nodes hold data of their own."""
    return getattr(grid, "has_sites", type(grid).__name__ != "InMemoryGrid")


def read_reply(message: Message, from_site: bool = False) -> Letter[Reply]:
    if not message.has_error():
        return read(message, Reply)
    code, reason = message.error.code, str(message.error.reason)
    if code in (TIMED_OUT, CRASHED):
        failure = Failure(kind="timeout" if code == TIMED_OUT else "crashed", message=reason)
    elif from_site:
        failure = Failure(kind="crashed", message=" ".join(reason[-400:].split()))
    else:
        # Flower's simulation never replaces a worker, and goes on giving it clients.
        problem = f"Flower's runtime lost a worker or could not start one: {reason[-400:]}"
        failure = Failure(kind="fatal", message=" ".join(problem.split()), traceback=reason)
    return Letter(Reply(failure=failure))


def local_context() -> Context:
    return Context(run_id=1, node_id=LOCAL_NODE, node_config={}, state=RecordDict(), run_config={})


def bundle_folder() -> Path | None:
    """Where `flwr run` has unpacked the app, which it puts on the import path."""
    return next(filter(is_bundle, map(Path, sys.path)), None)


def portable(text: str) -> str:
    """With the folder of whichever submission of the app replaced by `BUNDLE`."""
    bundle = bundle_folder()
    return (
        re.sub(rf"{re.escape(str(bundle.resolve().parent))}/[^/]+", BUNDLE, text)
        if bundle
        else text
    )


def localised(text: str) -> str:
    return text.replace(BUNDLE, str((bundle_folder() or Path()).resolve()))


def is_bundle(folder: Path) -> bool:
    return folder.parent.name == "apps" and (folder / "pyproject.toml").is_file()


def _packed(tree: Tree) -> bytes:
    return pack(tree) if tree else b""


def _content(letter: Letter[H], payload: bytes) -> RecordDict:
    # One array for all tensors: in deployment each array costs two requests.
    blobs = {"payload": payload, "counts": _packed(letter.counts), **letter.files}
    arrays = {
        key: Array(dtype="uint8", shape=(len(data),), stype="safetensors", data=data)
        for key, data in blobs.items()
        if data
    }
    header = ConfigRecord({"json": letter.header.model_dump_json()})
    return RecordDict({"header": header, "tensors": ArrayRecord(arrays)})


def ensure_identity() -> None:
    """Outside Flower's runtime nobody sets the identity that a Message is stamped with."""
    for name in ("run_id", "task_id", "node_id"):
        try:
            getattr(TaskIdentity, name)
        except RuntimeError:
            setattr(TaskIdentity, name, 1)
