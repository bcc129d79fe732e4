"""Reads NIfTI files, and writes masks that lie on them."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpeel.data.medical.libraries import library, orientation, reading, require_small, upright


def geometry(file: Path) -> tuple[tuple[int, ...], NDArray[Any] | None]:
    """Return a NIfTI file's three sides as stored, and its affine if it has a real one."""
    with reading(str(file)):
        image = _opened(file)
        has_none = np.allclose(image.affine, np.eye(4))
        has_none |= not (image.header["sform_code"] or image.header["qform_code"])
        return (*image.shape, 1)[:3], None if has_none else image.affine


def on_grid_of(file: Path, scan: Path) -> NDArray[np.float32]:
    """Return a NIfTI file as `read` does, but turned by the affine of another file."""
    with reading(str(file)):
        return read(file, _opened(scan).affine)


def sides(file: Path) -> tuple[int, ...]:
    """Return the sides that `read` gives for a NIfTI file, from its header alone."""
    with reading(str(file)):
        image = _opened(file)
        stored = (*image.shape, 1)[:3]
        turned = [stored[at] for at in orientation(image.affine)[:, 0].argsort()]
        return tuple(side for side in turned if side > 1)


def like(file: Path, mask: NDArray[Any]) -> bytes:
    """Return a .nii file that lays a mask of `sides` over the scan in `file`.

    Only the affine is copied, so no header field of the scan is passed on.
    """
    nibabel, image = library("nibabel"), _opened(file)
    stored, own = (*image.shape, 1)[:3], orientation(image.affine)
    whole = mask.reshape([stored[at] for at in own[:, 0].argsort()])
    back = nibabel.orientations.ornt_transform(orientation(np.eye(4)), own)
    turned = nibabel.apply_orientation(whole, back)
    return bytes(nibabel.Nifti1Image(turned, image.affine, dtype=turned.dtype).to_bytes())


def read(file: Path, affine: NDArray[Any] | None = None) -> NDArray[np.float32]:
    """Return the voxels with channels first, turned upright by the file's affine or by this one."""
    image = _opened(file)
    values = image.get_fdata(caching="unchanged", dtype=np.float32)
    return upright(
        values.reshape(*(*image.shape, 1)[:3], -1), image.affine if affine is None else affine
    )


def _opened(file: Path) -> Any:
    image = library("nibabel").load(file, mmap=False)
    if not hasattr(image, "affine"):
        raise ValueError("it holds a surface, not voxels")
    require_small(math.prod(image.shape))
    return image
