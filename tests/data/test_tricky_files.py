"""Files that are easily misread. Their digests are pinned, because stored runs resume by them."""

import numpy as np
import pandas as pd
from files import kinds, loaded, pictures, places, saved
from scipy.io import savemat

TABLE = pd.DataFrame({"age": np.arange(24) % 7, "label": np.arange(24) % 2})
TEXT = TABLE.assign(ward="a")[["ward", "age", "label"]].to_csv(index=False)


def test_a_column_of_train_and_test_is_the_split_under_any_name():
    data = loaded(saved(TABLE.assign(fold=["train", "train", "test"] * 8)))
    assert (data.splits.tolist(), kinds(data)) == ([0, 0, 2] * 8, {"age": "number"})
    assert data.digest[:12] == "7eed37f2dfe4"


def test_a_batch_number_does_not_hide_the_site_in_a_files_name():
    for site in ("north", "south"):
        saved(TABLE, f"set/batch1_{site}.csv")
    data = loaded("set")
    assert data.domain_names == ["north", "south"]
    assert data.digest[:12] == "aee2d4f6d997"


def test_a_last_row_of_means_is_not_a_sample():
    data = loaded(saved(f"{TEXT}Mean,2.75,7\n"))
    assert (len(data.ids), data.classes) == (24, ["0", "1"])
    assert data.digest[:12] == "3916db097333"


def test_a_sample_whose_category_is_total_is_kept():
    data = loaded(saved(f"{TEXT}Total,3,1\n"))
    assert (len(data.ids), data.categories["ward"]) == (25, ["a", "total"])
    assert data.digest[:12] == "26c6fcd29c3f"


def test_a_mostly_censored_column_holds_numbers():
    data = loaded(saved(TABLE.assign(crp=["<5", "<5", "7"] * 8)))
    assert kinds(data)["crp"] == "number"
    assert data.inputs["values"][:3, 1].tolist() == [5, 5, 7]
    assert data.digest[:12] == "37c5fd6ffcf5"


def test_names_without_an_extension_are_images_beside_a_measurement():
    pictures("set/images", *(f"i{at}.png" for at in range(24)))
    data = loaded(saved(TABLE.assign(file=[f"i{at}" for at in range(24)]), "set/a.csv"))
    assert data.input_shape == (3, 32, 32)
    assert data.digest[:12] == "19e982b08176"


def test_measurements_beside_the_names_of_absent_scans_are_the_inputs():
    data = loaded(saved(TABLE.assign(study=[f"{at}.dcm" for at in range(24)])))
    assert kinds(data) == {"age": "number"}


def test_medmnists_cubes_are_volumes_with_one_channel():
    own = {"images": np.ones((2, 5, 5, 5), np.uint8), "labels": np.arange(2)}
    splits = ("train", "val", "test")
    np.savez("a.npz", **{f"{split}_{at}": own[at] for split in splits for at in own})
    data = loaded("a.npz")
    assert (data.input_shape, data.window) == ((1, 5, 5, 5), (0, 255))
    assert data.digest[:12] == "45be1d5f1959"


def test_kd3as_synthetic_digits_are_a_domain_beside_svhn():
    for name in ("svhn", "synth"):
        own = {"X": np.ones((32, 32, 3, 2), np.uint8), "y": [[1], [2]]}
        savemat(saved("", f"set/{name}_train_32x32.mat"), own)
    data = loaded("set")
    assert data.domain_names == ["svhn", "syn"]
    assert data.digest[:12] == "881e345210a2"


def test_dassls_domainnet_has_ten_classes_and_its_test_list():
    ten = "bird feather headphones ice_cream teapot tiger whale windmill wine_glass zebra"
    pictures("set/real", *(f"{name}/1.png" for name in ("axe", *ten.split())))
    saved("real/bird/1.png 0\n", "set/splits/real_test.txt")
    saved("", "set/splits_mini/real_train.txt")
    data = loaded("set")
    assert (len(data.classes), places(data)["real/bird/1.png"]) == (10, ("test", "real", "bird"))
    assert data.digest[:12] == "32480d8da562"
