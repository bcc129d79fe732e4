"""DICOM and NIfTI files."""

import gzip
import sys
from pathlib import Path
from uuid import uuid4

import nibabel
import numpy as np
import pytest
from files import loaded, pictures, read_new, saved
from hypothesis import given
from hypothesis import strategies as st
from kit import raises
from PIL import Image
from pydicom import Dataset, dcmread
from pydicom.uid import CTImageStorage, JPEGLosslessSV1, RLELossless

import fedpeel
from fedpeel import InputError
from fedpeel.config import sources
from fedpeel.data import prepare, scans
from fedpeel.data.cache import cache_folder
from fedpeel.data.medical import nifti as nifti_files
from fedpeel.testing import harness

STORED = np.random.default_rng(0).integers(0, 4096, (4, 4, 4)).astype(np.uint16)
ONE_ROUND = {"data": {"name": "set", "size": 8}, "rounds": 1, "engine": "inline", "out": "run"}
ONE_ROUND |= {"analysis.every": 0}
SMALL_UNET = {"model": "unet", "model.widths": [4, 4]}
SECRET = "Hidden^Name"


def dicom(name, pixels=STORED[0], kind="MONOCHROME2", packed=False, **fields):
    made = Dataset()
    made.set_pixel_data(pixels, kind, 8 if kind == "RGB" else 12)
    made.update({"SOPClassUID": CTImageStorage, "PatientName": SECRET, **fields})
    if packed:
        made.compress(RLELossless)
    made.save_as(saved("", name), enforce_file_format=True)
    return name


def nifti(name, values=STORED, affine=None, scale=(1, 0)):
    image = nibabel.Nifti1Image(values, np.eye(4) if affine is None else affine)
    image.header.set_slope_inter(*scale)
    image.header["descrip"] = SECRET
    image.to_filename(saved("", name))
    return name


def read(name):
    return scans.read(Path(name), name)


@pytest.mark.parametrize("name", ["1.dcm", "1.DCM", "IM0001", "1.2.840.7"])
@pytest.mark.parametrize("packed", [False, True])
def test_a_dicom_image_is_rescaled_and_keeps_every_step_of_its_values(name, packed):
    for label in "ab":
        dicom(f"set/{label}/{name}", packed=packed, RescaleSlope=0.5, RescaleIntercept=-1024)
    data = loaded("set", size=4)
    assert data.inputs[0, 0] == pytest.approx((STORED[0] * 0.5 - 1024) / 1000, abs=1e-6)
    assert (data.classes, data.notes) == (["a", "b"], [])


def test_inverted_coloured_and_enhanced_dicom_files():
    assert (read(dicom("a.dcm", kind="MONOCHROME1")) == 4095 - STORED[0]).all()
    colours = STORED[..., :3].astype(np.uint8)
    assert (read(dicom("b.dcm", colours, "RGB")) == colours.transpose(2, 0, 1)).all()
    scale, group = Dataset(), Dataset()
    scale.RescaleSlope, scale.RescaleIntercept = 2, -7
    group.PixelValueTransformationSequence = [scale]
    frames = read(dicom("c.dcm", STORED, SharedFunctionalGroupsSequence=[group]))
    assert (frames == 2.0 * STORED - 7).all()


def test_a_palette_gives_the_colours_that_an_rgb_file_has():
    table = np.random.default_rng(0).integers(0, 256, (3, 4096))
    fields = {}
    for colour, own in zip(("Red", "Green", "Blue"), table, strict=True):
        fields[f"{colour}PaletteColorLookupTableDescriptor"] = [4096, 0, 16]
        fields[f"{colour}PaletteColorLookupTableData"] = (256 * own).astype("<u2").tobytes()
    assert (read(dicom("a.dcm", kind="PALETTE COLOR", **fields)) == table[:, STORED[0]]).all()


def test_a_compression_without_a_decoder_names_one_and_is_not_skipped():
    dicom("set/a/1.dcm")
    packed = dcmread(dicom("set/b/1.dcm", packed=True))
    packed.file_meta.TransferSyntaxUID = JPEGLosslessSV1
    packed.save_as("set/b/1.dcm")
    with raises("data.missing-extra", "b/1.dcm", "JPEG Lossless", "python-gdcm"):
        loaded("set", broken="skip")


def test_a_nifti_volume_is_rescaled_and_lies_the_same_way_however_it_is_saved():
    assert (read(nifti("a.nii", scale=(2, -7))) == 2.0 * STORED - 7).all()
    turned = np.array([[0, -2, 0, 9], [0, 0, 2, 0], [2, 0, 0, 0], [0, 0, 0, 1]])
    assert (read(nifti("b.nii.gz", STORED[::-1].transpose(2, 0, 1), turned)) == STORED).all()
    assert read(nifti("c.nii", np.stack([STORED] * 2, -1))).shape == (2, 4, 4, 4)


def series(folder, **fields):
    """Write axial slices, whose rows run to the back and whose columns run to the left."""
    for name, height in zip("dbac", range(4), strict=True):
        where = {"ImagePositionPatient": [0, 0, 3 * height], "SeriesInstanceUID": "1.2"}
        where["ImageOrientationPatient"] = [1, 0, 0, 0, 1, 0]
        pixels = np.ascontiguousarray(STORED[::-1, ::-1, height].T)
        dicom(f"{folder}/{name}.dcm", pixels, **where | fields)


def test_a_series_of_slices_is_the_volume_that_a_nifti_file_holds():
    for at in range(4):
        series(f"set/{'ab'[at % 2]}/P{at}")
        nifti(f"twin/{'ab'[at % 2]}/P{at}.nii.gz")
    with raises("data.ambiguous", "class/volume"):
        loaded("set")
    data, twin = loaded("set", folders="class/volume", size=4), loaded("twin", size=4)
    assert (data.ids[0], (data.inputs == twin.inputs).all()) == ("a/P0", True)
    names, predicted = read_new(data.preparation, "set/a")
    assert (names, (predicted == data.inputs[:2]).all()) == (["set/a/P0", "set/a/P2"], True)
    series("set/a/P0", ImagePositionPatient=[0, 0, 0])
    with raises("data.damaged-file", "a/P0", "one position"):
        loaded("set", folders="class/volume")
    series("set/a/P0")
    tilted = dcmread("set/a/P0/a.dcm")
    tilted.ImageOrientationPatient = [1, 0, 0, 0, 0.8, 0.6]
    tilted.save_as("set/a/P0/a.dcm")
    with raises("data.damaged-file", "a/P0", "not parallel"):
        loaded("set", folders="class/volume")


def test_windows_channels_and_the_filter_that_pictures_get():
    values = np.random.default_rng(0).integers(0, 4096, (30, 20)).astype(np.uint16)
    for label in "ab":
        dicom(f"set/{label}/1.dcm", values, RescaleSlope=10, RescaleIntercept=0)
    assert loaded("set").window == "standardise"
    assert loaded("set", window="thousandths").inputs.mean() > 10

    def resized(own):
        return np.asarray(Image.fromarray(np.float32(own)).resize((8, 8), Image.BILINEAR))

    windowed = loaded("set", size=8, window=[0, 20_000], channels=3)
    expected = resized(values.clip(0, 2000) / 1000 - 1)
    assert windowed.inputs[0] == pytest.approx(np.stack([expected] * 3), abs=1e-5)
    assert (prepare(windowed.preparation, 10.0 * values) == windowed.inputs[:1]).all()
    own = loaded("set", size=8, window="standardise")
    expected = resized((values - values.mean()) / values.std())
    assert (own.inputs[0, 0], own.notes) == (pytest.approx(expected, abs=1e-5), [])


def test_a_table_lists_scans_and_pictures_beside_scans_are_read_as_ever():
    for name in "12":
        dicom(f"set/images/{name}.dcm")
    saved("image,label\n1,a\n2.dcm,b\n", "set/labels.csv")
    saved("site,scanner\nn,x\n", "set/scanners.csv")
    assert loaded("set").input_shape == (1, 32, 32)
    pictures("mixed", "a/1.png", "b/1.png")
    dicom("mixed/a/1.dcm")
    assert loaded("mixed").ids == ["a/1.png", "b/1.png"]
    with raises("data.unused-setting", "data.window"):
        loaded("mixed", window="standardise")


def test_volumes_are_classified_by_default_and_no_header_field_is_kept(undrawn):
    for at in range(12):
        nifti(f"set/{'ns'[at % 2]}/{'ab'[at // 6]}/{at}.nii", STORED + 9 * at)
    run = harness.play(sources.flatten(ONE_ROUND))
    assert run.settings["model"]["name"] == "convnet3d"
    assert fedpeel.load("run").predict("set/n/a/0.nii")[0] in "ab"
    kept = [
        *Path("run").rglob("*"),
        *(cache_folder() / "data" / loaded("set", size=8).digest).iterdir(),
    ]
    assert not any(SECRET.encode() in file.read_bytes() for file in kept if file.is_file())


def test_a_predicted_mask_lies_over_its_nifti_file(call):
    affine = np.array([[0, -2, 0, 9], [0, 0, 2, 0], [2, 0, 0, 0], [0, 0, 0, 1]])
    values = np.random.default_rng(0).integers(0, 2000, (8, 16, 24)).astype(np.int16)
    mask = (values > 1000).astype(np.uint8)
    for at in range(6):
        nifti(f"set/imagesTr/p{at}.nii.gz", values + at, affine)
        nifti(f"set/labelsTr/p{at}.nii.gz", mask, affine)
    again = nifti_files.like(Path("set/imagesTr/p0.nii.gz"), read("set/labelsTr/p0.nii.gz")[0])
    assert (nibabel.Nifti1Image.from_bytes(again).get_fdata() == mask).all()
    harness.play(sources.flatten(ONE_ROUND | {"task": "segmentation", "clients": 1, **SMALL_UNET}))
    assert call("predict", "run", "set/imagesTr/p0.nii.gz", "out=masks")[0] == 0
    found = nibabel.load("masks/p0.nii.gz")
    assert (found.shape, (found.affine == affine).all()) == (values.shape, True)
    assert SECRET.encode() not in gzip.decompress(Path("masks/p0.nii.gz").read_bytes())
    nifti("set/labelsTr/p0.nii.gz", mask[1:], affine)
    with raises("data.bad-targets", "(16, 24, 7)", "(16, 24, 8)"):
        loaded("set", "mask")


@given(
    st.sampled_from(["dcm", "nii", "nii.gz"]),
    st.integers(0, 999),
    st.binary(max_size=3),
    st.booleans(),
)
def test_a_damaged_scan_gives_finite_values_or_a_message(kind, place, junk, cut):
    name = (dicom if kind == "dcm" else nifti)(f"{uuid4()}.{kind}")
    content = Path(name).read_bytes()
    at = place % len(content)
    saved(content[:at] + junk + (b"" if cut else content[at + len(junk) :]), name)
    try:
        assert np.isfinite(scans.Format(4, None, "standardise").decode(Path(name), name)).all()
    except InputError as error:
        assert name in str(error)


def test_a_header_that_claims_too_much_is_refused_or_skipped_and_a_missing_extra_is_named(
    monkeypatch,
):
    header = nibabel.Nifti1Header()
    header.set_data_shape((30_000,) * 3)
    with raises("data.too-large", "huge.nii", "300,000,000"):
        read(saved(header.binaryblock + bytes(9), "huge.nii"))
    for name in ("a/1", "b/1"):
        dicom(f"set/{name}.dcm")
    dicom("set/a/2.dcm", Rows=60_000, Columns=60_000)
    with raises("data.too-large", "2.dcm"):
        loaded("set")
    assert len(loaded("set", broken="skip").ids) == 2
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with raises("data.missing-extra", "`medical`"):
        loaded("set", broken="skip", size=5)
