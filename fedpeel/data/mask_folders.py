"""Reads folders of images and segmentation masks, and pairs their files by name."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from fedpeel.data import folders, images, scans
from fedpeel.data.masks import LAYOUT, array_in, channels_first, decode, is_array
from fedpeel.data.numbers import as_input
from fedpeel.data.settings import TABLE_KEYS, DataSettings
from fedpeel.data.source import Listing, Rows, Source, groups_from_names, split_named, stamp_of
from fedpeel.errors import InputError
from fedpeel.text import counted

_ROLES = dict.fromkeys(("images", "image", "imgs", "img", "volumes", "imagestr"), "image")
_ROLES |= dict.fromkeys(
    ("masks", "mask", "labels", "annotations", "segmentations", "labelstr"), "mask"
)
_MARK = re.compile(r"[-_. ](mask|seg|segmentation|gt|label|labels)$|^mask[-_]")


def are_among(root: Path, files: Sequence[Path]) -> bool:
    """Return whether the files lie in both a folder of images and a folder of masks."""
    names = {part.lower() for file in files for part in file.relative_to(root).parent.parts}
    return {"image", "mask"} <= {_ROLES.get(name) for name in names}


def mask_folder(root: Path, files: list[Path], settings: DataSettings) -> Source:
    settings.refuse(
        ("label", "domain", "folders", *TABLE_KEYS), f"{root}, a folder of images and masks"
    )
    return Source(lambda: _listing(root, files, settings), stamp_of(files), size=64)


def _listing(root: Path, every: list[Path], settings: DataSettings) -> Listing:
    found = _by_role(root, [file for file in every if not scans.suffix_of(file)])
    if not found["image"].keys() & found["mask"].keys():
        found = _by_role(root, every)
    inputs, masks = found["image"], found["mask"]
    notes = folders.not_read(root, set(every) - {*inputs.values(), *masks.values()})
    keys = [key for key in inputs if key in masks]
    if not keys:
        raise InputError(
            " ".join([f"{root} has no image with a mask.", *notes, LAYOUT]), code="data.no-targets"
        )
    for own, other, what in ((inputs, masks, "a mask"), (masks, inputs, "an image")):
        if alone := [own[key].relative_to(root).as_posix() for key in own if key not in other]:
            count = counted(len(alone), "file")
            notes.append(f"Left out for lack of {what}: {count} (such as {alone[0]}).")
    ids = [unicodedata.normalize("NFC", inputs[key].relative_to(root).as_posix()) for key in keys]
    if len({(is_array(inputs[key]), bool(scans.suffix_of(inputs[key]))) for key in keys}) > 1:
        raise InputError(
            f"{root} mixes pictures, scans or .npy files as images. Keep one kind.",
            code="data.layout",
        )
    for key in keys:
        _check_sides(inputs[key], masks[key])
    pixels = not is_array(inputs[keys[0]])

    def read(rows: Rows) -> Iterator[Path | NDArray[Any]]:
        for key in map(keys.__getitem__, rows):
            if pixels:
                yield inputs[key]
                continue
            sample = as_input(array_in(inputs[key]), str(inputs[key]))
            yield channels_first(sample, decode(masks[key], str(masks[key])).shape)

    splits, domains, _ = zip(*keys, strict=True)
    return Listing(
        ids,
        [None] * len(ids),
        [split or "train" for split in splits],
        read,
        domains=domains if any(domains) else None,
        groups=groups_from_names(ids, settings.group) if settings.group else None,
        notes=notes,
        pixels=pixels,
        scans=bool(scans.suffix_of(inputs[keys[0]])),
        masks=lambda rows: (masks[keys[row]] for row in rows),
    )


def _by_role(root: Path, files: list[Path]) -> dict[str, dict[tuple[str, str, str], Path]]:
    """Return the images and the masks, each keyed by its split, its site and its name."""
    found: dict[str, dict[tuple[str, str, str], Path]] = {"image": {}, "mask": {}}
    for file in files:
        above = [unicodedata.normalize("NFC", at) for at in file.relative_to(root).parent.parts]
        roles = [_ROLES[name.lower()] for name in above if name.lower() in _ROLES]
        if not roles or not (
            file.suffix.lower() in (".npy", *images.SUFFIXES) or scans.suffix_of(file)
        ):
            continue
        split = next(filter(None, map(split_named, above)), "")
        sites = [name for name in above if name.lower() not in _ROLES and not split_named(name)]
        if len(sites) > 1:
            raise InputError(f"{file} is too many folders deep. {LAYOUT}", code="data.layout")
        name = _MARK.sub("", unicodedata.normalize("NFC", scans.stem(file)).casefold())
        first = found[roles[-1]].setdefault((split, "".join(sites), name), file)
        if first != file:
            raise InputError(
                f"{first} and {file} are the same {roles[-1]} by name. Keep one.",
                code="data.ambiguous",
            )
    return found


def _check_sides(image: Path, mask: Path) -> None:
    """Refuse a NIfTI mask whose sides differ from its image's."""
    if {scans.suffix_of(image), scans.suffix_of(mask)} <= set(scans.NIFTI):
        own, other = scans.nifti_sides(image), scans.nifti_sides(mask)
        if own != other:
            raise InputError(
                f"{mask} is {other}, but its image is {own}. Resample it to that.",
                code="data.bad-targets",
            )
