"""Exporting a trained model as an ONNX file."""

import importlib.util
import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedpeel.data import Preparation
from fedpeel.errors import InputError, RunError, describe
from fedpeel.randomness import seeded
from fedpeel.runs.files import write_whole
from fedpeel.trained import onnx_columns
from fedpeel.trained.classifier import Classifier

_TOLERANCE = 1e-3


class _Served(nn.Module):
    """The exported graph. It takes images as uint8 pixels, and returns probabilities or numbers."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, *parts: Tensor) -> Tensor:
        inputs = parts[0]
        if self.classifier.preparation.fields:
            inputs = torch.cat([part.reshape(part.shape[0], -1).float() for part in parts], 1)
        if self.classifier.preparation.kind == "image":
            inputs = inputs.permute(0, 3, 1, 2).contiguous().float() / 127.5 - 1
        return self.classifier.as_served(self.classifier(inputs))


def export(classifier: Classifier, path: Path, prepared: bool = False) -> float:
    """Write the ONNX file, and return the largest difference between its outputs and torch's.

    The difference is measured on random inputs. If it is too large, nothing is written. A table's
    model takes its raw columns, unless `prepared` is set or it reads a text too.
    """
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise InputError(
            "Exporting needs three more packages: pip install onnx onnxruntime onnxscript",
            code="export.missing-package",
        )
    import onnxruntime

    if path.exists():
        raise InputError(
            f"{path} exists already. Remove it, or choose another `out`.", code="export.file-exists"
        )
    served = _Served(classifier).eval()
    batches = [_random(classifier.preparation, n) for n in (2, 1, 5)]
    feeds = [{name: each.numpy() for name, each in batch.items()} for batch in batches]
    preparation = classifier.preparation
    takes_columns = bool(preparation.columns) and not (prepared or preparation.text)
    for at, count in enumerate((2, 1, 5) if takes_columns else ()):
        feeds[at], inputs = onnx_columns.random_rows(preparation, count)
        batches[at] = {"input": torch.from_numpy(inputs)}
    with torch.no_grad():
        expected = [served(*batch.values()) for batch in batches]
    try:
        model = _converted(served, batches[0])
        if takes_columns:
            onnx_columns.add_columns(model, preparation)
        facts = {"classes": classifier.classes, "preparation": classifier.preparation.model_dump()}
        for key, value in facts.items():
            model.metadata_props.add(key=key, value=json.dumps(value))
        content = model.SerializeToString()
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        used = [each.name for each in session.get_inputs()]
        found = [session.run(None, {at: feed[at] for at in used})[0] for feed in feeds]
    except Exception as error:
        raise RunError(
            f"ONNX cannot express this model ({describe(error.__cause__ or error)[:300]}). "
            "Use the model from Python instead, with fedpeel.load.",
            code="export.unsupported-model",
        ) from None
    gaps = (torch.cat(expected) - torch.cat([*map(torch.from_numpy, found)])).abs()
    target = classifier.preparation.target
    gap = float((gaps / torch.tensor((target and target.scales) or 1)).max())
    if not gap <= _TOLERANCE:
        raise RunError(
            f"onnxruntime's outputs differ from torch's by {gap:.2g}, so nothing was "
            "written. Use the model from Python instead, with fedpeel.load.",
            code="export.outputs-differ",
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, content)
    return gap


def _converted(served: _Served, example: dict[str, Tensor]) -> Any:
    numbers = not served.classifier.target_spec.has_probabilities
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(
            served,
            tuple(example.values()),
            input_names=list(example),
            output_names=["predictions" if numbers else "probabilities"],
            dynamic_shapes=(({0: torch.export.Dim("samples")},) * len(example),),
            dynamo=True,
            verbose=False,
        )
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # they hold tracebacks, which reveal local paths
    return model


def _random(preparation: Preparation, count: int) -> dict[str, Tensor]:
    """Return a random batch for each input of the exported graph, by the input's name."""
    shape = preparation.shape
    kinds = {
        each.name or f"input{at}": (each.shape, each.dtype)
        for at, each in enumerate(preparation.fields)
    }
    with seeded("export", count):
        if preparation.kind == "image":
            return {"input": torch.randint(256, (count, *shape[1:], shape[0]), dtype=torch.uint8)}
        return {
            name: (2 * torch.rand(count, *own)).to(getattr(torch, dtype))
            for name, (own, dtype) in (kinds or {"input": (shape, preparation.dtype)}).items()
        }
