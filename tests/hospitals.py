"""Three hospitals' tables, with names and values planted in them that must never leave."""

from pathlib import Path

import numpy as np
import pandas as pd

NAMES = ("east", "north", "west")
SURNAMES = [first + last for first in ("ash", "brad", "cald") for last in ("bury", "croft", "ford")]
RARE_WARD, RARE_DOSE, PATIENT = "leprosarium", 77.28125, "zq"
SCHEMA = """
[label]
column = "ill"
classes = ["no", "yes"]
event = "yes"

[columns]
age = { range = [10, 110], unit = "years" }
pulse = { range = [20, 130] }
sex = { categories = ["f", "m"] }
"""


def table(rows=200, seed=0):
    rng = np.random.default_rng(seed)
    ill = rng.permutation(rows) % 2
    return pd.DataFrame(
        {
            "age": rng.normal(50 + 16 * ill, 8).round(3),
            "pulse": rng.normal(70, 9, rows).round(3),
            "sex": rng.choice(["f", "m"], rows),
            "ill": np.array(["no", "yes"])[ill],
        }
    )


def planted(seed=0):
    """The first patient alone has a dose and is on a rare ward, and she has eight rows."""
    rows = table(seed=seed).rename(columns={"ill": "label"})
    rows["patient"] = [f"{PATIENT}{seed}x{max(at, 7)}" for at in range(len(rows))]
    rows["surname"] = np.resize(SURNAMES, len(rows))
    rows["ward"], rows["dose"] = np.resize(["first", "second", "third"], len(rows)), np.nan
    rows["split"] = ["train"] * 147 + ["test"] * 53
    rows.loc[:7, ["ward", "dose"]] = RARE_WARD, RARE_DOSE
    return rows


def files(make=lambda seed: table(seed=seed), names=NAMES):
    for seed, name in enumerate(names):
        make(seed).to_csv(f"{name}.csv", index=False)
    return {name: Path(f"{name}.csv").resolve() for name in names}


def found_in(content):
    """Return what these bytes hold of the planted names and values, as text or as floats."""
    secrets = {name: name.encode() for name in (*SURNAMES, RARE_WARD, str(RARE_DOSE))}
    secrets |= {f"patient {seed}": f"{PATIENT}{seed}x".encode() + b"1" for seed in range(3)}
    secrets["the dose as a float"] = np.float64(RARE_DOSE).tobytes()
    return sorted(name for name, text in secrets.items() if text in content)
