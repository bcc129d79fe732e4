"""Predict several labels for each sample, which one column lists as `a|b`.

If each label has its own column of 0s and 1s, name those columns instead: `"label": [a, b]`.
"""

import pandas as pd
from sklearn.datasets import load_digits

import fedpeel

digits = load_digits()
kinds = {"even": (0, 2, 4, 6, 8), "prime": (2, 3, 5, 7), "large": (7, 8, 9)}
labels = ["|".join(kind for kind in kinds if digit in kinds[kind]) for digit in digits.target]
table = pd.DataFrame(digits.data).add_prefix("pixel ").assign(labels=labels)
table.to_csv("digits.csv", index=False)

settings = {"partition": "dirichlet", "clients": 3, "lr": 0.1, "rounds": 3, "engine": "inline"}
run = fedpeel.run(data="digits.csv", task="multilabel", **settings)
print(fedpeel.load(run.path).predict(pd.read_csv("digits.csv").head(3)))
