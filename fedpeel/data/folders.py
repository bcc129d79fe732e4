"""Reads image folders: `class/file` or `domain/class/file`, with split folders at any level."""

import os
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from fedpeel.data import images, scans
from fedpeel.data.medical import dicom
from fedpeel.data.settings import TABLE_KEYS, DataSettings
from fedpeel.data.source import Listing, Source, groups_from_names, split_named, stamp_of
from fedpeel.errors import InputError
from fedpeel.text import counted, listed

_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "icon\r"}
_LAYOUT = "Arrange images as class/file or domain/class/file."


def _wanted(names: Iterable[str]) -> list[str]:
    """Return the sorted names, without hidden ones and the clutter that other programs leave."""
    return sorted(
        name for name in names if not name.startswith((".", "~$")) and name.lower() not in _CLUTTER
    )


def entries(folder: Path) -> list[Path]:
    """Return the files and folders directly in a folder, without hidden ones and clutter."""
    return [folder / name for name in _wanted(path.name for path in folder.iterdir())]


def files_under(root: Path) -> list[Path]:
    """Return all files below a folder in a fixed order, without hidden ones and clutter."""

    def refuse(error: OSError) -> None:
        raise error

    files: list[Path] = []
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        here = Path(folder)
        if here.is_symlink() and any(here.samefile(above) for above in here.parents):
            raise InputError(
                f"{here} is a link to a folder that holds it. Remove the link.", code="data.layout"
            )
        subfolders[:] = _wanted(subfolders)
        files += [here / name for name in _wanted(names)]
    return files


def not_read(root: Path, files: Collection[Path]) -> list[str]:
    """Return a note that counts the unread files of each kind, and names an example of each."""
    if not files:
        return []
    first = {_kind(file): file.relative_to(root) for file in sorted(files, reverse=True)}
    kinds = []
    for kind, count in sorted(Counter(map(_kind, files)).items()):
        example = first[kind].as_posix()
        kinds.append(
            f"{count:,} {kind} (such as {example})" if count > 1 else f"1 {kind} ({example})"
        )
    return [f"Not read: {counted(len(files), 'file')}: {listed(kinds, 20)}."]


def _kind(file: Path) -> str:
    return file.suffix.lower() if file.suffix[1:2].isalpha() else "without a suffix"


def image_folder(root: Path, files: list[Path], settings: DataSettings) -> Source:
    settings.refuse(("label", "domain", *TABLE_KEYS), f"{root}, a folder of images")
    return Source(lambda: _listing(root, files, settings), stamp_of(files))


def images_among(files: Collection[Path]) -> list[Path]:
    """Return the pictures among the files, or the medical scans if there is no picture."""
    pictures = [file for file in files if file.suffix.lower() in images.SUFFIXES]
    return pictures or list(filter(scans.is_scan, files))


def _listing(root: Path, every: list[Path], settings: DataSettings) -> Listing:
    files = images_among(every)
    notes = not_read(root, set(every) - set(files))
    if not files:
        raise InputError(
            " ".join([f"{root} has no images and no tables.", *notes, _LAYOUT]), code="data.empty"
        )
    # macOS and Windows spell an accented name differently.
    ids = [unicodedata.normalize("NFC", file.relative_to(root).as_posix()) for file in files]
    samples: Sequence[Path | tuple[Path, ...]] = files
    are_scans = files[0].suffix.lower() not in images.SUFFIXES
    are_dicom = are_scans and scans.suffix_of(files[0]) not in scans.NIFTI
    groups, guesses, doubts = None, [], []
    if settings.folders:
        places = [_as_given(root, name, settings.folders) for name in ids]
        if "volume" in places[0]:
            if not are_dicom:
                raise InputError(
                    f"data.folders: `volume` needs DICOM slices, and {files[0]} is not one.",
                    code="data.bad-setting",
                )
            slices: dict[str, list[Path]] = {}
            for place, file in zip(places, files, strict=True):
                slices.setdefault(place["volume"], []).append(file)
            ids, samples = list(slices), list(map(tuple, slices.values()))
            places = list({place["volume"]: place for place in places}.values())
        splits, domains = ([at.get(level, "") for at in places] for level in ("split", "site"))
        labels = [None if _no_class(at.get("class", "")) else at.get("class") for at in places]
        groups = [place["group"] for place in places] if "group" in places[0] else None
    else:
        splits, domains, labels = _places(root, ids)
        if any(labels):
            guesses = ["folders: site/class" if any(domains) else "folders: class"]
        if not settings.classes:
            doubts = _patients_doubt(domains, labels, are_scans)
    if are_dicom and settings.prevents_leaks and not (groups or settings.group):
        groups = dicom.patients([each[0] if isinstance(each, tuple) else each for each in samples])
        guesses += ["patients: DICOM's PatientID"] if groups else []
    return Listing(
        ids=ids,
        labels=labels,
        splits=[split or "train" for split in splits],
        domains=domains if any(domains) else None,
        groups=groups_from_names(ids, settings.group) if settings.group else groups,
        read=lambda rows: (samples[row] for row in rows),
        notes=notes,
        doubts=doubts,
        guesses=guesses,
        how_to_label=_LAYOUT,
        scans=are_scans,
    )


def _as_given(root: Path, name: str, given: str) -> dict[str, str]:
    """Return a file's folder at each level of `data.folders`. A volume is named by its path."""
    levels, folders = given.split("/"), name.split("/")[:-1]
    place = {}
    if len(folders) == len(levels) + 1 and (split := next(filter(split_named, folders), None)):
        place["split"] = split_named(split) or ""
        folders.remove(split)
    if len(folders) != len(levels):
        raise InputError(
            f"{root / name} is {counted(len(folders), 'folder')} deep, but data.folders={given} "
            f"has {len(levels)}. Give every image the same depth.",
            code="data.layout",
        )
    place |= dict(zip(levels, folders, strict=True))
    return place | ({"volume": name.rpartition("/")[0]} if "volume" in place else {})


def _patients_doubt(
    domains: list[str], labels: list[str | None], are_scans: bool
) -> list[InputError]:
    """Return a doubt if `site/class` folders look more like `class/patient` folders.

    Sites mostly share their classes, whereas classes seldom share their patients.
    """
    pairs = {pair for pair in zip(domains, labels, strict=True) if all(pair)}
    holders = Counter(label for _, label in pairs)
    alone = sorted(str(label) for label, count in holders.items() if count == 1)
    outer = sorted({domain for domain, _ in pairs})
    if not 1 < len(outer) < len(alone) or 4 * len(alone) < 3 * len(holders):
        return []
    volumes = ", or class/volume for DICOM series" if are_scans else ""
    message = (
        f"{listed(outer, 3)} could be classes with the patients {listed(alone, 3)}, or sites with "
        f"those classes. For classes and patients, set data.folders=class/group{volumes}. For "
        "sites and classes, set data.folders=site/class."
    )
    return [InputError(message, code="data.ambiguous")]


def _places(root: Path, ids: list[str]) -> tuple[list[str], list[str], list[str | None]]:
    """Return each file's split, domain and class, as guessed from its folders."""
    folders = [name.rpartition("/")[0] for name in ids]
    first = dict(zip(reversed(folders), reversed(ids), strict=True))
    paths = {folder: folder.split("/") if folder else [] for folder in first}
    # `train` is a class like any other beside `car` and `ship`, but not beside `test/ship`.
    has_splits = any(split_named(name) for path in paths.values() for name in path[:-1]) or all(
        split_named(path[-1]) for path in paths.values() if path and not _no_class(path[-1])
    )
    places = {folder: _place(root / first[folder], paths[folder], has_splits) for folder in first}
    for position, what in enumerate(("train, val or test", "domain")):
        inside = {bool(place[position]): first[at] for at, place in places.items() if place[2]}
        if len(inside) == 2:
            raise InputError(
                f"In {root}, {inside[True]} is in a {what} folder, but {inside[False]} is not. "
                f"Give every image the same depth. {_LAYOUT}",
                code="data.layout",
            )
    splits, domains, labels = zip(*(places[folder] for folder in folders), strict=True)
    return list(splits), list(domains), list(labels)


def _place(file: Path, folders: list[str], has_splits: bool) -> tuple[str, str, str | None]:
    """Return the split, domain and class that one file's folders stand for."""
    above, label = folders[:-1], folders[-1] if folders else None
    if label and has_splits and split_named(label) and not any(map(split_named, above)):
        above, label = folders, None
    splits = [split for folder in above if (split := split_named(folder))]
    domains = [folder for folder in above if not split_named(folder)]
    if len(splits) > 1 or len(domains) > 1:
        raise InputError(
            f"{file} is too many folders deep. {_LAYOUT} Or name each level, as in "
            "data.folders=site/class/group.",
            code="data.layout",
        )
    return "".join(splits), "".join(domains), None if not label or _no_class(label) else label


def _no_class(folder: str) -> bool:
    return folder.lower() in ("unlabelled", "unlabeled")
