"""Files that the first release misread, and the runs that it made of them."""

import numpy as np
import pandas as pd
import pytest
from files import loaded, pictures, places, saved
from kit import go_on, play
from scipy.io import savemat

from fedpeel import InputError
from fedpeel.data.tables import roles
from fedpeel.trained.saved import SavedRun

TABLE = pd.DataFrame({"age": np.arange(24) % 7, "label": np.arange(24) % 2})
TEXT = TABLE.assign(ward="a")[["ward", "age", "label"]].to_csv(index=False)
FOLDS = TABLE.assign(fold=["train", "train", "test"] * 8)


def folds():
    saved(FOLDS, "set/a.csv")


def batches():
    for site in ("north", "south"):
        saved(TABLE, f"set/batch1_{site}.csv")


def mean():
    saved(f"{TEXT}Mean,2.75,7\n", "set/a.csv")


def total():
    saved(f"{TEXT}Total,3,1\n", "set/a.csv")


def censored():
    saved(TABLE.assign(crp=["<5", "<5", "7"] * 8), "set/a.csv")


def bare_names():
    pictures("set/images", *(f"i{at}.png" for at in range(24)))
    return saved(TABLE.assign(file=[f"i{at}" for at in range(24)]), "set/a.csv")


def volumes():
    own = {"images": np.ones((2, 5, 5, 5), np.uint8), "labels": np.arange(2)}
    np.savez(
        "a.npz", **{f"{split}_{at}": own[at] for split in ("train", "val", "test") for at in own}
    )
    return "a.npz"


def kd3a():
    for name in ("svhn", "synth"):
        own = {"X": np.ones((32, 32, 3, 2), np.uint8), "y": [[1], [2]]}
        savemat(saved("", f"set/{name}_train_32x32.mat"), own)


def dassl():
    ten = "bird feather headphones ice_cream teapot tiger whale windmill wine_glass zebra"
    pictures("set/real", *(f"{name}/1.png" for name in ("axe", *ten.split())))
    saved("real/bird/1.png 0\n", "set/splits/real_test.txt")
    saved("", "set/splits_mini/real_train.txt")


DIGESTS = {
    folds: "907ed3221bb7",
    batches: "ded7c0dff1c8",
    mean: "1c3f38dac786",
    total: "3916db097333",
    censored: "eeadd87abeb6",
    bare_names: "b68feb92e3a6",
    volumes: "c97f0d4f3cdd",
    kd3a: "0abbd7cddd38",
    dassl: "04a8d48fe49d",
}
"""As the first release computes them."""


@pytest.mark.parametrize("write", DIGESTS)
def test_the_first_reading_is_that_releases(write):
    name = write() or "set"
    assert loaded(name, reading=1).digest[:12] == DIGESTS[write] != loaded(name).digest[:12]


def test_dassls_domainnet_has_ten_classes_and_its_test_list():
    dassl()
    data = loaded("set")
    assert (len(data.classes), places(data)["real/bird/1.png"]) == (10, ("test", "real", "bird"))


def test_a_run_on_misread_data_is_probed_and_goes_on(monkeypatch):
    settings = {"model": "mlp", "clients": 2, "rounds": 1, "analysis.every": 0}
    with monkeypatch.context() as earlier:
        earlier.setattr(roles, "_split_column", lambda *_: None)
        run = play("run", data=saved(FOLDS), **settings)
    saved(FOLDS.to_csv(index=False) + "\n")  # past the cache
    assert SavedRun(run.path).site.experiment.data.reading == 1
    with pytest.raises(InputError, match=r"add data\.reading=1"):
        go_on(run.path, rounds=2)
    go_on(run.path, rounds=2, **{"data.reading": 1})
    assert go_on(run.path, rounds=3).summary["rounds"] == 3


def test_measurements_beside_the_names_of_absent_scans_are_the_inputs():
    data = loaded(saved(TABLE.assign(study=[f"{at}.dcm" for at in range(24)])))
    assert [column.name for column in data.unfitted.columns] == ["age"]
