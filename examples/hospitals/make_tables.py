"""Write four invented hospitals' tables of patients, as hospitals/NAME.csv."""

from pathlib import Path

import numpy as np
import pandas as pd

rng = np.random.default_rng(0)
Path("hospitals").mkdir(exist_ok=True)
for name, patients, mean_age in (
    ("city", 600, 54),
    ("coast", 400, 60),
    ("hill", 250, 57),
    ("isle", 80, 64),
):
    age, pressure = rng.normal(mean_age, 9, patients), rng.normal(132, 18, patients)
    cholesterol, sex = rng.normal(5.6, 1.1, patients), rng.choice(["f", "m"], patients)
    pain = rng.choice(["absent", "at rest", "on effort"], patients, p=[0.5, 0.2, 0.3])
    log_odds = 0.06 * (age - 58) + 0.02 * (pressure - 132) + 0.4 * (cholesterol - 5.6) - 2
    log_odds += 0.9 * (sex == "m") + 0.8 * (pain == "at rest") + 2 * (pain == "on effort")
    table = {
        "age": age.round(),
        "sex": sex,
        "pressure": pressure.round(),
        "cholesterol": np.where(rng.random(patients) < 0.05, np.nan, cholesterol.round(2)),
        "pain": pain,
        "disease": np.where(log_odds + rng.logistic(size=patients) > 0, "yes", "no"),
    }
    pd.DataFrame(table).to_csv(f"hospitals/{name}.csv", index=False)
