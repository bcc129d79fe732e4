"""The output of `fedpeel predict`: rows of a table, and files for segmentation masks."""

import gzip
import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from fedpeel.data import images, masks, scans
from fedpeel.data.inputs import Sample
from fedpeel.data.medical import nifti
from fedpeel.data.tables import outliers
from fedpeel.runs import tables
from fedpeel.trained.classifier import Classifier


def as_csv(
    model: Classifier, batches: Iterable[tuple[list[Sample], Tensor]], notes: list[str]
) -> Iterator[bytes]:
    """Yield the table of predictions in pieces, with the rows' IDs and their unusual values."""
    own, columns, flagged = _header(model), list[str](), list[list[str]]()
    has_numbers = any(column.kind == "number" for column in model.preparation.columns)
    for samples, outputs in batches:
        is_first = not columns
        if is_first:
            columns = list(dict.fromkeys([*own, *samples[0].identifiers]))
            columns += ["unusual"] if has_numbers else []
        unusual = outliers.columns_of(model.preparation, np.stack([at.inputs for at in samples]))
        flagged += filter(None, unusual)
        cells = _rows(model, [each.name for each in samples], outputs)
        rows = (
            {**sample.identifiers, "unusual": "|".join(far), **dict(zip(own, row, strict=True))}
            for sample, far, row in zip(samples, unusual, cells, strict=True)
        )
        yield tables.encode(columns, rows, is_first)
    notes += filter(None, [outliers.note_on(flagged)])


def _header(model: Classifier) -> list[str]:
    chances = [f"p({name})" for name in model.classes]
    return {
        "class": ["input", "class", "probability", *chances],
        "labels": ["input", "labels", *chances],
        "numbers": ["input", *(f"predicted {name}" for name in model.classes)],
        "survival": ["input", *model.classes],
        "mask": ["input", *(f"share({name})" for name in model.classes)],
    }[model.preparation.target_kind]


def _rows(model: Classifier, names: Sequence[str], outputs: Tensor) -> Iterator[list[Any]]:
    """Yield a row for each input, with the columns of `_header`."""
    kind = model.preparation.target_kind
    digits = 15 if outputs.dtype == torch.float64 else 8
    for name, output in zip(names, outputs.double(), strict=True):
        if not model.target_spec.has_probabilities:
            yield [name, *(float(f"{value:.{digits}g}") for value in output.tolist())]
        elif kind == "mask":
            pixels = output.argmax(0).flatten().bincount(minlength=len(output)).double()
            yield [name, *(pixels / pixels.sum()).round(decimals=4).tolist()]
        elif kind == "labels":
            chances = output.sigmoid().round(decimals=4).tolist()
            yield [name, "|".join(model.labels_in(output)), *chances]
        else:
            chances, top = output.softmax(0).round(decimals=4).tolist(), int(output.argmax())
            yield [name, model.classes[top], chances[top], *chances]


def mask_file(model: Classifier, name: str, output: Tensor) -> tuple[str, bytes]:
    """Return the suffix and the content of a file that holds a predicted mask.

    If the input was an image file or a NIfTI file, the mask is resized to that file's size.
    """
    mask: NDArray[Any] = masks.painted(output.argmax(0).numpy(), model.classes)
    content = io.BytesIO()
    if scans.suffix_of(file := Path(name)) in scans.NIFTI and file.is_file():
        whole = masks.resized(mask, nifti.sides(file))
        return ".nii.gz", gzip.compress(nifti.like(file, whole), mtime=0)
    if model.preparation.kind != "image" or mask.dtype not in (np.uint8, np.uint16):
        np.save(content, mask)
        return ".npy", content.getvalue()
    if Path(name).suffix.lower() in images.SUFFIXES and Path(name).is_file():
        with images.opened(Path(name)) as image:
            mask = masks.resized(mask, ImageOps.exif_transpose(image).size[::-1])
    Image.fromarray(mask).save(content, "PNG")
    return ".png", content.getvalue()
