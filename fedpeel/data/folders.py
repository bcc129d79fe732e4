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
    places = [_place(root, name) for name in ids]
    splits, domains, labels = zip(*places, strict=True)
    for column, what in ((domains, "domain"), (splits, "train, val or test")):
        if any(column) and not all(column):
            inside = next(name for name, value in zip(ids, column, strict=True) if value)
            raise InputError(
                f"In {root}, {inside} is in a {what} folder, but {ids[column.index('')]} is not. "
                f"Give every image the same depth. {_LAYOUT}"
            )
    if len(set(labels)) > 1 and all(map(split_named, set(labels))):
        raise InputError(f"{root} has split folders, but no class folders in them. {_LAYOUT}")
    return Listing(
        ids=ids,
        labels=labels,
        splits=[split or "train" for split in splits],
        domains=domains if any(domains) else None,
        groups=groups_from_names(ids, settings.group) if settings.group else None,
        read=lambda rows: (files[row] for row in rows),
        notes=[f"Not read, as no images: {counted(others.total(), 'file')} ({kinds})."]
        * bool(others),
    )


def _place(root: Path, name: str) -> tuple[str, str, str]:
    """Split, domain and class. The innermost folder is always the class, even one named `train`."""
    folders = name.split("/")[:-1]
    if not folders:
        raise InputError(f"{root / name} is in no class folder. {_LAYOUT}")
    splits = [split for folder in folders[:-1] if (split := split_named(folder))]
    domains = [folder for folder in folders[:-1] if not split_named(folder)]
    if len(splits) > 1 or len(domains) > 1:
        raise InputError(f"{root / name} lies too many folders deep. {_LAYOUT}")
    return "".join(splits), "".join(domains), folders[-1]
