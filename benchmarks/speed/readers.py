"""Each reader's time and memory at one size and at ten times that, as a Markdown table.

python benchmarks/speed/readers.py

Each load has a process of its own and an empty cache. The last column is the time to refuse the
larger input once its last file is cut in half.
"""

import json
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pydicom
from PIL import Image

from fedpeel import InputError
from fedpeel.data import DataSettings, load

RNG = np.random.default_rng(0)
SITES = range(10)


def frame(rows):
    columns = {f"x{at}": RNG.normal(50, 20, rows).round(at % 4 + 1) for at in range(8)}
    columns |= {name: RNG.choice(list("abcdef"), rows) for name in ("ward", "unit", "label")}
    return pd.DataFrame(columns)


def arrays(rows, *shape):
    return RNG.integers(0, 256, (rows, *shape), np.uint8), RNG.integers(0, 10, rows)


def each_file(root, rows, suffix):
    for at in range(rows):
        (folder := root / f"class{at % 2}").mkdir(exist_ok=True)
        yield folder / f"{at}{suffix}"


def csv(root, rows):
    frame(rows).to_csv(root / "a.csv", index=False)


def headerless(root, rows):
    frame(rows).to_csv(root / "a.data", index=False, header=False)


def workbook(root, rows):
    frame(rows).to_excel(root / "a.xlsx", index=False)


def listed_images(root, rows):
    (root / "images").mkdir()
    for at, pixels in enumerate(arrays(rows, 32, 32, 3)[0]):
        Image.fromarray(pixels).save(root / "images" / f"i{at}.png")
    table = {"image": [f"i{at}" for at in range(rows)], "label": np.arange(rows) % 2}
    pd.DataFrame(table).to_csv(root / "a.csv", index=False)


def npz(root, rows):
    for site in SITES:
        np.savez(root / f"site-{site}.npz", *arrays(rows // len(SITES), 28, 28))


def pfllib(root, rows):
    for site in SITES:
        x, y = arrays(rows // len(SITES), 1, 28, 28)
        np.savez_compressed(root / f"{site}.npz", data={"x": x / np.float32(255), "y": y})


def leaf(root, rows):
    x, y = (own.reshape(-1, 50, *own.shape[1:]) for own in arrays(rows, 784))
    users = {f"u{at}": {"x": (x[at] / 255).tolist(), "y": y[at].tolist()} for at in range(len(y))}
    (root / "a.json").write_text(json.dumps({"users": list(users), "user_data": users}))


def medmnist(root, rows):
    x, y = arrays(rows // 3, 28, 28, 28)
    own = {"images": x, "labels": y[:, None]}
    splits = {f"{split}_{at}": own[at] for split in ("train", "val", "test") for at in own}
    np.savez_compressed(root / "a.npz", **splits)


def dicom(root, rows):
    for file in each_file(root, rows, ".dcm"):
        made = pydicom.Dataset()
        made.set_pixel_data(RNG.integers(0, 4096, (256, 256), np.uint16), "MONOCHROME2", 12)
        made.SOPClassUID = pydicom.uid.CTImageStorage
        made.save_as(file, enforce_file_format=True)


def nifti(root, rows):
    for file in each_file(root, rows, ".nii.gz"):
        volume = RNG.integers(0, 4096, (64, 64, 64), np.int16)
        nibabel.Nifti1Image(volume, np.eye(4)).to_filename(file)


READERS = {
    "CSV, 8 numbers and 2 categories": (csv, 20_000),
    "the same as `.data`": (headerless, 20_000),
    "the same as a workbook": (workbook, 5_000),
    "a table of 32 px images without their extension": (listed_images, 1_000),
    "one `.npz` a site, 28 px": (npz, 5_000),
    "PFLlib's, 28 px": (pfllib, 5_000),
    "LEAF's, 28 px, in one file": (leaf, 1_000),
    "MedMNIST's, 28³": (medmnist, 300),
    "DICOM, 256 px": (dicom, 200),
    "NIfTI, 64³": (nifti, 30),
}


def apart(function, *arguments):
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def cost(small, root):
    """Return a load's seconds, MB and rows (None if refused). `small` pays for the imports."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["FEDPEEL_CACHE"] = cache
        load(DataSettings(name=str(small)), 0)
        before, started = resource.getrusage(resource.RUSAGE_SELF), time.process_time()
        try:
            rows = len(load(DataSettings(name=str(root)), 0).ids)
        except InputError:
            rows = None
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before.ru_maxrss
        return time.process_time() - started, peak * 1024 / 1e6, rows


def main():
    print("| input | samples | seconds | more memory at the peak (MB) | refusal (s) |")
    print("|---|---:|---:|---:|---:|")
    for title, (write, rows) in READERS.items():
        with tempfile.TemporaryDirectory() as scratch:
            sizes = (min(100, rows // 5), rows, 10 * rows)
            small, *roots = (Path(scratch, str(size)) for size in sizes)
            for root, size in zip((small, *roots), sizes, strict=True):
                root.mkdir()
                apart(write, root, size)
            seconds, memory, counts = zip(*(apart(cost, small, at) for at in roots), strict=True)
            last = max(filter(Path.is_file, roots[-1].rglob("*")))
            os.truncate(last, last.stat().st_size // 2)
            refusal, _, read = apart(cost, small, roots[-1])
        assert (counts, read) == (sizes[1:], None)
        cells = "{:,} / {:,} | {:.2f} / {:.1f} | {:.0f} / {:.0f}".format(*counts, *seconds, *memory)
        print(f"| {title} | {cells} | {refusal:.2f} |", flush=True)


if __name__ == "__main__":
    main()
