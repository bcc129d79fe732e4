"""Letters as Flower messages. Flower's records and private names stay in this module."""

import sys
from pathlib import Path

from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Error, Message, RecordDict
from flwr.supercore.task_identity import TaskIdentity

from fedpeel.federation.protocol import Failure, H, Letter, Reply, Request

DESCRIBE, WORK, MEASURE = "query", "train", "evaluate"
STUDY, EXPORT = "evaluate.study", "evaluate.export"
LOCAL_NODE = 1
# Error codes of our own grids, clear of Flower's.
TIMED_OUT, CRASHED = 101, 102
# A message may queue for long behind others. The courier limits the wait.
_TIME_TO_LIVE = 30 * 24 * 3600


def request(kind: str, node: int, letter: Letter[Request]) -> Message:
    ensure_identity()
    return Message(_content(letter), node, kind, ttl=_TIME_TO_LIVE)


def reply(to: Message, letter: Letter[Reply]) -> Message:
    ensure_identity()
    return Message(_content(letter), reply_to=to)


def error_reply(to: Message, code: int, reason: str) -> Message:
    return Message(Error(code, reason), reply_to=to)


def read(message: Message, header: type[H]) -> Letter[H]:
    text = str(message.content.config_records["header"]["json"])
    arrays = message.content.array_records.get("tensors", ArrayRecord())
    return Letter(header.model_validate_json(text), **{key: arrays[key].data for key in arrays})


def read_reply(message: Message) -> Letter[Reply]:
    if not message.has_error():
        return read(message, Reply)
    code, reason = message.error.code, str(message.error.reason)
    if code in (TIMED_OUT, CRASHED):
        failure = Failure(kind="timeout" if code == TIMED_OUT else "crashed", message=reason)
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


def is_bundle(folder: Path) -> bool:
    return folder.parent.name == "apps" and (folder / "pyproject.toml").is_file()


def _content(letter: Letter[H]) -> RecordDict:
    # One array for all tensors: in deployment each array costs two requests.
    blobs = {"payload": letter.payload, "counts": letter.counts}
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
