"""Image folders: `class/file` or `domain/class/file`, with train, val and test at any level."""

import os
import unicodedata
from collections import Counter
from pathlib import Path

from fedpeel.data import images
from fedpeel.data.settings import DataSettings
from fedpeel.data.source import Listing, Source, groups_from_names, split_named, stamp_of
from fedpeel.errors import InputError
from fedpeel.text import counted, listed

_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}
_LAYOUT = "Arrange images as class/file or domain/class/file."


def files_under(root: Path) -> list[Path]:
    """Every file but hidden ones and those that operating systems leave behind."""

    def wanted(names: list[str]) -> list[str]:
        return sorted(name for name in names if name[0] != "." and name.lower() not in _CLUTTER)

    def refuse(error: OSError) -> None:
        raise error

    files: list[Path] = []
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        here = Path(folder)
        if here.is_symlink() and any(here.samefile(above) for above in here.parents):
            raise InputError(f"{here} is a link to a folder that holds it. Remove the link.")
        subfolders[:] = wanted(subfolders)
        files += [here / name for name in wanted(names)]
    return files


def image_folder(root: Path, files: list[Path], settings: DataSettings) -> Source:
    for key in ("label", "domain"):
        if getattr(settings, key):
            raise InputError(f"data.{key} names a column, but {root} is a folder of images.")
    return Source(lambda: _listing(root, files, settings), stamp_of(files))


def _listing(root: Path, every: list[Path], settings: DataSettings) -> Listing:
    files = [file for file in every if file.suffix.lower() in images.SUFFIXES]
    others = Counter(file.suffix.lower() or "no suffix" for file in set(every) - set(files))
    kinds = listed(f"{count} {suffix}" for suffix, count in sorted(others.items()))
    if not files:
        holds = f" It holds: {kinds}." if others else ""
        raise InputError(f"{root} has no images and no Parquet files.{holds} {_LAYOUT}")
    # macOS and Windows spell an accented name differently.
    ids = [unicodedata.normalize("NFC", file.relative_to(root).as_posix()) for file in files]
    splits, domains, labels = _places(root, ids)
    return Listing(
        ids=ids,
        labels=labels,
        splits=[split or "train" for split in splits],
        domains=domains if any(domains) else None,
        groups=groups_from_names(ids, settings.group) if settings.group else None,
        read=lambda rows: (files[row] for row in rows),
        notes=[f"Not read, as no images: {counted(others.total(), 'file')} ({kinds})."]
        * bool(others),
        how_to_label=_LAYOUT,
    )


def _places(root: Path, ids: list[str]) -> tuple[list[str], list[str], list[str | None]]:
    """Each file's split, domain and class."""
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
                f"Give every image the same depth. {_LAYOUT}"
            )
    splits, domains, labels = zip(*(places[folder] for folder in folders), strict=True)
    return list(splits), list(domains), list(labels)


def _place(file: Path, folders: list[str], has_splits: bool) -> tuple[str, str, str | None]:
    above, label = folders[:-1], folders[-1] if folders else None
    if label and has_splits and split_named(label) and not any(map(split_named, above)):
        above, label = folders, None
    splits = [split for folder in above if (split := split_named(folder))]
    domains = [folder for folder in above if not split_named(folder)]
    if len(splits) > 1 or len(domains) > 1:
        raise InputError(f"{file} lies too many folders deep. {_LAYOUT}")
    return "".join(splits), "".join(domains), None if not label or _no_class(label) else label


def _no_class(folder: str) -> bool:
    return folder.lower() in ("unlabelled", "unlabeled")
