"""Recognises published benchmarks by the folders that their archives unpack to."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from fedpeel.config.files import TextFile
from fedpeel.data import folders, images
from fedpeel.data.preparation import Preparation
from fedpeel.data.request import SourceSettings
from fedpeel.data.settings import TABLE_KEYS, DataSettings
from fedpeel.data.source import Listing, Source, groups_from_names, stamp_of
from fedpeel.errors import InputError
from fedpeel.integrations.benchmarks import leaf
from fedpeel.integrations.benchmarks.digit_five import digit_five
from fedpeel.text import counted

_PACS = {"art_painting", "cartoon", "photo", "sketch"}
_DAMAGED_IN_PACS = "sketch/dog/n02103406_4068-1.png"
"""An image that cannot be decoded, which Dassl leaves out too."""
_OFFICE = {"amazon", "caltech", "dslr", "webcam"}
_OFFICE_TEN = (
    *("backpack", "bike", "calculator", "headphones", "keyboard", "laptop_computer"),
    *("monitor", "mouse", "mug", "projector"),
)
_DOMAINNET = {"clipart", "infograph", "painting", "quickdraw", "real", "sketch"}
_DOMAINNET_TEN = (
    *("bird", "feather", "headphones", "ice_cream", "teapot", "tiger", "whale", "windmill"),
    *("wine_glass", "zebra"),
)
_MOST_WRAPPERS = 2

Place = tuple[str, str, str]
"""An image's split, domain and class."""


def recognised(path: Path, settings: SourceSettings, like: Preparation | None) -> Source | None:
    """Return the benchmark that this file or folder holds, or None if it has no known layout."""
    if leaf.is_leaf(path):
        return leaf.leaf_files([path], settings, like)
    if not path.is_dir():
        return None
    if files := leaf.files_in(path):
        return leaf.leaf_files(files, settings, like)
    return _unpacked(path, settings)


def _unpacked(folder: Path, settings: DataSettings) -> Source | None:
    """Return the benchmark in this folder, or in the only folder that it holds, or None."""
    for _ in range(_MOST_WRAPPERS + 1):
        inside = {path.name: path for path in folders.entries(folder) if path.is_dir()}
        # Dassl unpacks Digit-Five's images beside the folder of its files.
        source = digit_five(folder)
        source = source or digit_five(folder / "Digit-Five")
        source = source or _of_images(folder, inside, settings)
        if source:
            settings.refuse(("label", "domain", *TABLE_KEYS), "a published benchmark")
        if source or len(inside) != 1:
            return source
        (folder,) = inside.values()
    return None


def _of_images(root: Path, inside: dict[str, Path], settings: DataSettings) -> Source | None:
    if (root / "wnids.txt").is_file() and "train" in inside:
        return _tiny_imagenet(root, settings)
    if inside.keys() == _PACS:
        return folders.image_folder(root, folders.files_under(root), settings)
    if inside.keys() == {"images", "splits"} and (splits := _dassl_lists(root)):
        return _dassl_pacs(root / "images", splits, settings)
    if inside.keys() == _OFFICE:
        return _ten_of(root, inside, _OFFICE_TEN, [], settings)
    domains = {name: path for name, path in inside.items() if name in _DOMAINNET}
    beside = {"splits", "txt", "splits_mini"}
    if domains and inside.keys() - domains.keys() <= beside:
        lists = [
            file
            for at in ("", "splits", "txt")
            for domain in domains
            if (file := root / at / f"{domain}_test.txt").is_file()
        ]
        return _ten_of(root, domains, _DOMAINNET_TEN, lists, settings)
    return None


def _dassl_lists(root: Path) -> dict[Path, str]:
    """Return Dassl's lists of PACS images, each with its split.

    The `test` lists are not used, because each repeats a whole domain for use as the unseen one.
    """
    return {
        file: split
        for domain in sorted(_PACS)
        for name, split in (("train", "train"), ("crossval", "validation"))
        if (file := root / "splits" / f"{domain}_{name}_kfold.txt").is_file()
    }


def _dassl_pacs(root: Path, lists: Mapping[Path, str], settings: DataSettings) -> Source:
    def places() -> dict[Path, Place]:
        found: dict[Path, Place] = {}
        for file, split in lists.items():
            for line in filter(None, _lines(file)):
                name = line.rpartition(" ")[0]
                if name.count("/") != 2 or ".." in name.split("/") or name.startswith("/"):
                    raise InputError(
                        f"{file} has `{line:.60}` where `domain/class/file number` belongs. "
                        "Unpack the archive again.",
                        code="data.damaged-file",
                    )
                if name != _DAMAGED_IN_PACS:
                    domain, label, _ = name.split("/")
                    found[root / name] = split, domain, label
        return found

    return _source(root, places, [*lists, *folders.files_under(root)], settings, [])


def _ten_of(
    root: Path,
    domains: Mapping[str, Path],
    ten: tuple[str, ...],
    test_lists: list[Path],
    settings: DataSettings,
) -> Source | None:
    """Return a benchmark of which papers use ten classes, or None if it lacks one of them.

    Office-31 has a folder `images` between domain and class, and spells `backpack` differently.
    """
    classes = {
        folder: (domain, folder.name.replace("back_pack", "backpack"))
        for domain, path in domains.items()
        for folder in folders.entries(path / "images" if (path / "images").is_dir() else path)
        if folder.is_dir()
    }
    every = {name for _, name in classes.values()}
    if not every >= set(ten):
        return None
    wanted = every if settings.classes else set(ten)
    files = {
        file: place
        for folder, place in classes.items()
        if place[1] in wanted
        for file in folders.files_under(folder)
    }

    def places() -> dict[Path, Place]:
        tested = {root / line.rpartition(" ")[0] for file in test_lists for line in _lines(file)}
        return {file: ("test" if file in tested else "train", *at) for file, at in files.items()}

    note = f"The usual ten of {len(every)} classes are used. For every one: data.classes=all."
    return _source(root, places, [*files, *test_lists], settings, [note] if wanted < every else [])


def _tiny_imagenet(root: Path, settings: DataSettings) -> Source:
    """Return Tiny ImageNet with `val` as the test split, since its test images have no labels."""
    training, held_out = (
        [file for file in folders.files_under(root / split) if file.suffix.lower() != ".txt"]
        if (root / split).is_dir()
        else []
        for split in ("train", "val")
    )
    answers = [file for file in [root / "val" / "val_annotations.txt"] if file.is_file()]

    def places() -> dict[Path, Place]:
        rows = (line.split() for file in answers for line in _lines(file))
        known = {row[0]: row[1] for row in rows if len(row) > 1}
        found = {file: ("train", "", file.relative_to(root).parts[1]) for file in training}
        for file in held_out:
            folder = file.relative_to(root).parts[1]  # a class, if the images were sorted
            if folder == "images" and file.name not in known:
                raise InputError(
                    f"val_annotations.txt lacks {file}. Unpack the archive again.",
                    code="data.damaged-file",
                )
            found[file] = ("test", "", known.get(file.name, folder))
        return found

    return replace(_source(root, places, training + held_out + answers, settings, []), size=64)


def _source(
    root: Path,
    places: Callable[[], dict[Path, Place]],
    stamped: list[Path],
    settings: DataSettings,
    notes: list[str],
) -> Source:
    def listing() -> Listing:
        found = places()
        files = [file for file in found if file.suffix.lower() in images.SUFFIXES]
        ids = [file.relative_to(root).as_posix() for file in files]
        if not files:
            raise InputError(
                f"{root} has {counted(len(found), 'file')} and no image. Unpack it again.",
                code="data.empty",
            )
        return Listing(
            ids,
            labels=[found[file][2] for file in files],
            splits=[found[file][0] for file in files],
            domains=[found[file][1] for file in files],
            groups=groups_from_names(ids, settings.group) if settings.group else None,
            read=lambda rows: (files[row] for row in rows),
            guesses=["folders: a published benchmark's"],
            notes=notes + folders.not_read(root, found.keys() - set(files)),
        )

    return Source(listing, stamp_of(stamped))


def _lines(file: Path) -> list[str]:
    return [line.strip() for line in TextFile(file).lines()]
