"""Predict a number from a table: how far diabetes progresses in a year (Efron et al., 2004)."""

from sklearn.datasets import load_diabetes

import fedpeel

patients = load_diabetes(as_frame=True, scaled=False).frame  # its last column is `target`
sites = {"younger": patients[patients.age < 50], "older": patients[patients.age >= 50]}

run = fedpeel.run(data=sites, task="regression", metric="mae", rounds=5, engine="inline")
print(fedpeel.load(run.path).predict(patients.head(3)))  # in the target's own units
