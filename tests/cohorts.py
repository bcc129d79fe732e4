"""Tables of patients at three unlike sites, with an outcome for every task."""

import numpy as np
import pandas as pd

NUMBERS = ["age", "dose", "pulse"]
OUTCOMES = {
    "supervised": ["ill"],
    "regression": ["stay", "cost"],
    "multilabel": ["ill", "frail"],
    "survival": ["time", "event"],
}


def cohort(rows=360, seed=0):
    """Every fifth row is a test row. The times have many ties."""
    rng = np.random.default_rng(seed)
    site = rng.choice(3, rows, p=[0.55, 0.33, 0.12])
    age, dose, pulse = rng.normal(size=(3, rows)) + 0.4 * site
    ward = rng.choice(["heart", "lung", "skin"], rows)
    risk = age - 0.6 * dose + 0.8 * (ward == "lung")
    return pd.DataFrame(
        {
            "site": np.array(["east", "north", "west"])[site],
            "split": np.where(np.arange(rows) % 5, "train", "test"),
            "age": (60 + 10 * age).round(2),
            "dose": (5 + dose).round(3),
            "pulse": (70 + 8 * pulse).round(2),
            "ward": ward,
            "ill": (risk + rng.logistic(size=rows) > 0.5).astype(int),
            "frail": (pulse + rng.logistic(size=rows) > 1).astype(int),
            "grade": np.digitize(risk + rng.logistic(size=rows), [-0.5, 1.5]),
            "stay": (9 + 2 * risk + rng.normal(size=rows)).round(3),
            "cost": (900 + 50 * pulse + 80 * rng.normal(size=rows)).round(1),
            "time": np.ceil(8 * rng.exponential(np.exp(-risk)) * (1 + site)),
            "event": (rng.random(rows) < 0.7).astype(int),
        }
    )


def settings(frame, task="supervised", label=None, inputs=(*NUMBERS, "ward"), **more):
    """Write the table with only this task's outcome, and return the keys of a run on it."""
    label = label or OUTCOMES[task]
    frame[["site", "split", *inputs, *label]].to_csv("cohort.csv", index=False)
    usual = {"engine": "inline", "threads": 1, "device": "cpu", "evaluate.every": 500}
    return usual | {"data": "cohort.csv", "task": task, "data.label": label} | more


def inputs_of(frame):
    """Return the inputs: standardised by the training rows, or one-hot."""
    train = frame[frame.split == "train"][NUMBERS]
    numbers = (frame[NUMBERS] - train.mean()) / train.std(ddof=0)
    return numbers.join(pd.get_dummies(frame.ward, dtype=float))
