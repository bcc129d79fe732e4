"""Masks lie on their images, and values are read as their makers mean them."""

from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import torch
from files import loaded, saved
from kit import raises
from PIL import Image
from torchvision.transforms import v2

from fedpeel.data import prepare, scans
from fedpeel.tasks import TASKS
from fedpeel.tasks.batch import Batch
from fedpeel.training.augmentation import augmented

MASK = np.zeros((8, 12), np.uint8)
MASK[1:3, 2:7] = 1
VOLUME = np.zeros((4, 4, 4), np.uint8)
VOLUME[0, 1:3, 2] = 1
LEFTWARDS = np.diag([-2.0, 2, 2, 1])


def picture(name, content, **options):
    image = content if isinstance(content, Image.Image) else Image.fromarray(content)
    image.save(saved("", name), **options)


def nifti(name, values, affine=LEFTWARDS):
    nibabel.Nifti1Image(values, affine).to_filename(saved("", name))


def masks_of(name="set", **keys):
    data = loaded(name, "mask", **keys)
    return data, data.targets.take(np.arange(len(data.ids)), data.classes)


def lies_on_its_image(name="set", **keys):
    data, masks = masks_of(name, **keys)
    values = data.inputs[..., 0] if data.pixels else data.inputs[:, 0]
    return bool(((values > values.max() / 2) == (masks > 0)).mean() > 0.97)


def turned(mask, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    picture("set/images/a.png", mask * 200, exif=exif)
    picture("set/masks/a.png", mask)


def test_a_mask_is_turned_with_its_photo():
    turned(MASK, 6)
    assert lies_on_its_image(size=24)
    assert not lies_on_its_image(size=24, align="header")


def test_a_turn_that_keeps_the_sides_needs_a_key():
    turned(MASK, 3)
    with raises("data.ambiguous", "data.align=stored"):
        masks_of()
    assert lies_on_its_image(size=24, align="stored")


def test_a_mask_without_an_affine_takes_its_scans_and_one_that_lies_elsewhere_is_refused():
    nifti("set/images/a.nii", VOLUME * np.int16(900))
    nifti("set/masks/a.nii", VOLUME, np.eye(4))
    assert lies_on_its_image(size=4)
    nifti("set/masks/a.nii", VOLUME, np.diag([2.0, 2, 2, 1]))
    with raises("data.ambiguous", "affines"):
        masks_of(size=4)
    assert lies_on_its_image(size=4, align="stored")


@pytest.mark.parametrize(
    ("images", "mask"),
    [
        (["imagesTr/a_0000"], "labelsTr/a"),
        (["imagesTr/a_0000", "imagesTr/a_0001"], "labelsTr/a"),
        (["case_1/imaging"], "case_1/segmentation"),
    ],
)
def test_the_layouts_of_nnunet_and_kits_are_read(images, mask):
    for name in images:
        nifti(f"set/{name}.nii.gz", VOLUME * np.int16(900))
    nifti(f"set/{mask}.nii.gz", VOLUME)
    data = loaded("set", "mask", size=4)
    assert (data.input_shape, data.notes) == ((len(images), 4, 4, 4), [])
    assert lies_on_its_image(size=4)
    assert prepare(data.unfitted, f"set/{images[0]}.nii.gz") == pytest.approx(data.inputs)


@pytest.mark.parametrize(
    "values",
    [np.eye(2, dtype=np.uint8)[VOLUME], VOLUME * np.float32(0.996)],
    ids=["one-hot", "slope"],
)
def test_other_ways_to_store_a_volumes_classes_are_read(values):
    nifti("set/images/a.nii", VOLUME * np.int16(900))
    nifti("set/masks/a.nii", values)
    assert lies_on_its_image(size=4)


def two_masks(first, second):
    for site, mask in (("north", first), ("south", second)):
        picture(f"set/{site}/images/a.png", MASK * 200)
        picture(f"set/{site}/masks/a.png", mask)


def test_1_and_255_are_one_structure_unless_a_mask_has_both():
    two_masks(MASK, MASK * 255)
    data, masks = masks_of()
    assert (data.classes, (masks[0] == masks[1]).all()) == (["0", "1"], True)
    assert masks_of(classes="all")[0].classes == ["0", "1", "255"]
    two_masks(MASK, np.where(np.roll(MASK, 2, 0), 255, MASK).astype(np.uint8))
    data, masks = masks_of()
    assert (data.classes, set(masks[1].flat)) == (["0", "1"], {0, 1, 255})


def test_palettes_that_differ_are_read_by_colour():
    def painted(colour):
        image = Image.fromarray(MASK)
        image.putpalette([0, 0, 0, *colour])
        return image

    two_masks(painted([255, 0, 0]), painted([0, 0, 255]))
    assert set(masks_of()[0].classes) == {"0", "#0000ff", "#ff0000"}


def test_ignored_pixels_change_neither_the_loss_nor_the_score():
    task, labels = TASKS.build("segmentation"), torch.randint(3, (2, 4, 6), dtype=torch.uint8)
    output = torch.randn(2, 3, 4, 6)
    void = torch.cat([labels[..., :4], torch.full_like(labels[..., 4:], 255)], 2)
    pairs = (output, void), (output[..., :4], labels[..., :4])
    torch.testing.assert_close(*(task._criterion(None)(*pair) for pair in pairs))
    torch.testing.assert_close(*(task.statistics(out, Batch(out, at, at)) for out, at in pairs))


def flipped_by_torchvision(images, masks):
    return v2.RandomHorizontalFlip(1)(images, masks)


@pytest.mark.parametrize("kind", ["flip", f"{__file__}:flipped_by_torchvision"])
def test_a_mask_and_its_ignored_pixels_move_with_their_image(kind):
    masks = torch.tensor([[[0, 1, 255]]], dtype=torch.uint8).repeat(16, 1, 1)
    changed = augmented(Batch(masks[:, None].float(), masks, masks[:, 0, 0]), (kind,), 2)
    assert changed.labels.float().equal(changed.inputs[:, 0])
    assert not changed.labels.equal(masks)


@pytest.mark.parametrize("bits", [8, 12, 16])
def test_a_16_bit_image_is_scaled_by_the_bits_in_use(bits):
    ramp = np.linspace(0, 2**bits - 1, 16).reshape(4, 4).astype(np.uint16)
    picture("set/a/1.png", ramp)
    picture("set/b/1.png", ramp // 2)
    data = loaded("set", size=4, channels=1)
    assert data.inputs.max((1, 2, 3)).tolist() == [255, 127]
    assert prepare(data.preparation, "set/a/1.png").max() == 1


def test_sites_with_other_depths_are_refused():
    for site, top in (("north", 4095), ("south", 65535)):
        for label in "ab":
            picture(f"set/{site}/{label}/1.png", np.full((4, 4), top, np.uint16))
    with raises("data.sites-disagree", "12 bits", "data.bits=16"):
        loaded("set")


def item(**fields):
    made = pydicom.Dataset()
    made.update(fields)
    return made


def test_the_frames_of_an_enhanced_file_are_put_in_the_order_of_their_positions():
    order, made = [2, 0, 3, 1], item(SOPClassUID=pydicom.uid.EnhancedCTImageStorage)
    made.set_pixel_data(
        np.uint16(order)[:, None, None].repeat(2, 1).repeat(2, 2), "MONOCHROME2", 16
    )
    plane = item(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])
    made.SharedFunctionalGroupsSequence = [item(PlaneOrientationSequence=[plane])]
    places = (item(ImagePositionPatient=[0, 0, at]) for at in order)
    made.PerFrameFunctionalGroupsSequence = [item(PlanePositionSequence=[at]) for at in places]
    made.save_as("a.dcm", enforce_file_format=True)
    assert scans.read(Path("a.dcm"), "")[0, :, 0, 0].tolist() == [0, 1, 2, 3]


def test_the_slices_of_one_dicom_patient_are_one_group():
    for at in range(24):
        made = item(SOPClassUID=pydicom.uid.CTImageStorage, PatientID=f"p{at // 2}")
        made.set_pixel_data(np.full((2, 2), 100 * at, np.uint16), "MONOCHROME2", 16)
        made.save_as(saved("", f"set/{'ab'[at % 2]}/{at}.dcm"), enforce_file_format=True)
    assert len(set(loaded("set", size=2).groups)) == 12
