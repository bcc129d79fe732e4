"""Train on a table of numbers and categories. Each hospital becomes a client.

The file is saved as a German spreadsheet would save it, with semicolons and decimal commas.
"""

import numpy as np
import pandas as pd

import fedpeel

rng = np.random.default_rng(0)
temperature = rng.normal(37.5, 1, 200).round(1)
patients = pd.DataFrame(
    {
        "Patient ID": range(200),  # an identifier, which is left out with a warning
        "Hospital": rng.choice(["Köln", "Zürich"], 200),
        "Temperature": temperature,
        "Weight": np.where(rng.random(200) < 0.1, np.nan, rng.normal(75, 12, 200).round(1)),
        "Ward": rng.choice(["surgery", "cardiology", "maternity"], 200),
        "Fever": np.where(temperature > 37.5, "yes", "no"),
    }
)
patients.to_csv("patients.csv", sep=";", decimal=",", encoding="cp1252", index=False)

fedpeel.run(data={"name": "patients.csv", "label": "fever"}, lr=0.1, rounds=2, engine="inline")
