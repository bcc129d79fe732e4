"""Reads folders of images and segmentation masks, and pairs their files by name."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from fedpeel.data import folders, images, scans
from fedpeel.data.alignment import AlignedMasks
from fedpeel.data.masks import LAYOUT, array_in, channels_first, decode, is_array
from fedpeel.data.numbers import as_input
from fedpeel.data.settings import TABLE_KEYS, DataSettings
from fedpeel.data.source import Listing, Rows, Source, groups_from_names, split_named, stamp_of
from fedpeel.errors import InputError
from fedpeel.text import counted

Key = tuple[str, str, str]
"""A sample's split, site and name."""
_ROLES = dict.fromkeys(("images", "image", "imgs", "img", "volumes", "imagestr"), "image")
_ROLES |= dict.fromkeys(
    ("masks", "mask", "labels", "annotations", "segmentations", "labelstr"), "mask"
)
_IN_A_CASE = dict.fromkeys(("imaging", "image", "img", "volume", "ct"), "image")
_IN_A_CASE |= dict.fromkeys(("segmentation", "mask", "label", "labels", "seg"), "mask")
"""The names of the files where each case has a folder, as in KiTS."""
_MARK = re.compile(r"[-_. ](mask|seg|segmentation|gt|label|labels)$|^mask[-_]")


def are_among(root: Path, files: Sequence[Path]) -> bool:
    """Return whether the names of the files, or of their folders, tell of images and masks."""
    names = {part.lower() for file in files for part in file.relative_to(root).parent.parts}
    roles = {_ROLES.get(name) for name in names} | {_role_in_case(file) for file in files}
    return {"image", "mask"} <= roles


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
    channels = _by_case(inputs, masks)
    used = {*inputs.values(), *masks.values(), *(at for own in channels.values() for at in own)}
    notes = folders.not_read(root, set(every) - used)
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
    aligned = AlignedMasks({inputs[key]: masks[key] for key in keys}, settings.align)
    pixels = not is_array(inputs[keys[0]])

    def read(rows: Rows) -> Iterator[Path | tuple[Path, ...] | NDArray[Any]]:
        for key in map(keys.__getitem__, rows):
            if pixels:
                yield channels.get(key, inputs[key])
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
        doubts=aligned.doubts,
        pixels=pixels,
        scans=bool(scans.suffix_of(inputs[keys[0]])),
        masks=lambda rows: (aligned.of(inputs[keys[row]]) for row in rows),
    )


def _by_role(root: Path, files: list[Path]) -> dict[str, dict[Key, Path]]:
    """Return the images and the masks, each keyed by its split, its site and its name."""
    found: dict[str, dict[Key, Path]] = {"image": {}, "mask": {}}
    for file in files:
        above = [unicodedata.normalize("NFC", at) for at in file.relative_to(root).parent.parts]
        roles = [_ROLES[name.lower()] for name in above if name.lower() in _ROLES]
        name = _MARK.sub("", unicodedata.normalize("NFC", scans.stem(file)).casefold())
        if above and above[-1].lower() not in _ROLES and (role := _role_in_case(file)):
            roles, name = [role], above.pop().casefold()
        if not roles or not (
            file.suffix.lower() in (".npy", *images.SUFFIXES) or scans.suffix_of(file)
        ):
            continue
        split = next(filter(None, map(split_named, above)), "")
        sites = [name for name in above if name.lower() not in _ROLES and not split_named(name)]
        if len(sites) > 1:
            raise InputError(f"{file} is too many folders deep. {LAYOUT}", code="data.layout")
        first = found[roles[-1]].setdefault((split, "".join(sites), name), file)
        if first != file:
            raise InputError(
                f"{first} and {file} are the same {roles[-1]} by name. Keep one.",
                code="data.ambiguous",
            )
    return found


def _role_in_case(file: Path) -> str | None:
    return _IN_A_CASE.get(scans.stem(file).lower())


def _by_case(inputs: dict[Key, Path], masks: dict[Key, Path]) -> dict[Key, tuple[Path, ...]]:
    """Key the images that are named as nnU-Net's channels, such as `case_0000`, by their case.

    Return the files of the cases that have several channels.
    """
    channels = {}
    for split, site, name in list(inputs):
        case = split, site, name.removesuffix(scans.FIRST_CHANNEL)
        if case in masks and case not in inputs and (split, site, name) not in masks:
            inputs[case] = inputs.pop((split, site, name))
            if len(files := scans.channels_of(inputs[case])) > 1:
                channels[case] = files
    further = {file for files in channels.values() for file in files[1:]}
    for key in [key for key, file in inputs.items() if file in further]:
        del inputs[key]
    return channels
