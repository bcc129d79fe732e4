"""Letters as Flower messages. Flower's records and private names stay in this module."""

import re
import sys
from dataclasses import replace
from pathlib import Path

from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Error, Message, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.task_identity import TaskIdentity

from fedpeel.federation.protocol import Failure, H, Letter, Reply, Request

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


def request(kind: str, node: int, letter: Letter[Request], ttl: float = _TIME_TO_LIVE) -> Message:
    ensure_identity()
    return Message(_content(letter), node, kind, ttl=ttl)


def reply(to: Message, letter: Letter[Reply]) -> Message:
    ensure_identity()
    return Message(_content(letter), reply_to=to)


def error_reply(to: Message, code: int, reason: str) -> Message:
    return Message(Error(code, reason), reply_to=to)


def read(message: Message, header: type[H]) -> Letter[H]:
    text = str(message.content.config_records["header"]["json"])
    arrays = message.content.array_records.get("tensors", ArrayRecord())
    blobs = {key: arrays[key].data for key in arrays}
    payload, counts = blobs.pop("payload", b""), blobs.pop("counts", b"")
    return Letter(header.model_validate_json(text), payload, counts, blobs)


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


def _content(letter: Letter[H]) -> RecordDict:
    # One array for all tensors: in deployment each array costs two requests.
    blobs = {"payload": letter.payload, "counts": letter.counts, **letter.files}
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
