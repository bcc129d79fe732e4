"""A classifier as ONNX."""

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
from fedpeel.trained.classifier import Classifier

_TOLERANCE = 1e-3


class _Served(nn.Module):
    """Takes images as they are decoded, and gives probabilities."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, inputs: Tensor) -> Tensor:
        if self.classifier.preparation.kind == "image":
            inputs = inputs.permute(0, 3, 1, 2).contiguous().float() / 127.5 - 1
        return torch.softmax(self.classifier(inputs), 1)


def export(classifier: Classifier, path: Path) -> float:
    """Write the file if onnxruntime agrees with torch, and return their largest difference."""
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise InputError(
            "Exporting takes three more packages: pip install onnx onnxruntime onnxscript"
        )
    import onnxruntime

    if path.exists():
        raise InputError(f"{path} exists already. Remove it, or choose another `out`.")
    served = _Served(classifier).eval()
    batches = [_random(classifier.preparation, n) for n in (2, 1, 5)]
    with torch.no_grad():
        expected = [served(batch) for batch in batches]
    try:
        model = _converted(served, batches[0])
        facts = {"classes": classifier.classes, "preparation": classifier.preparation.model_dump()}
        for key, value in facts.items():
            model.metadata_props.add(key=key, value=json.dumps(value))
        content = model.SerializeToString()
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        found = [session.run(None, {"input": batch.numpy()})[0] for batch in batches]
    except Exception as error:
        raise RunError(
            f"ONNX cannot express this model ({describe(error.__cause__ or error)[:300]}). "
            "Use it from Python: fedpeel.load."
        ) from None
    gap = float((torch.cat(expected) - torch.cat([*map(torch.from_numpy, found)])).abs().max())
    if not gap <= _TOLERANCE:
        raise RunError(
            f"onnxruntime's probabilities differ from torch's by {gap:.2g}, so nothing was "
            "written. Use the model from Python: fedpeel.load."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, content)
    return gap


def _converted(served: _Served, example: Tensor) -> Any:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(
            served,
            (example,),
            input_names=["input"],
            output_names=["probabilities"],
            dynamic_shapes=({0: torch.export.Dim("samples")},),
            dynamo=True,
            verbose=False,
        )
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # tracebacks, with this machine's paths
    return model


def _random(preparation: Preparation, count: int) -> Tensor:
    shape, dtype = preparation.shape, getattr(torch, preparation.dtype)
    with seeded("export", count):
        if preparation.kind == "image":
            return torch.randint(256, (count, *shape[1:], shape[0]), dtype=torch.uint8)
        return (2 * torch.rand(count, *shape)).to(dtype)
