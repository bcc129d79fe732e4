"""Train LoRA adapters on a language model. This needs the `lora` extra.

It downloads DistilBERT (270 MB), unless the environment variable MODEL names another model.
"""

import os
from itertools import product

import pandas as pd

import fedpeel

verdicts = {
    "good": ("lovely", "superb", "a joy", "good"),
    "bad": ("dull", "awful", "a chore", "bad"),
}
rows = [
    {"text": f"{verdict}, {remark} this {thing}", "label": label, "site": f"{thing}s"}
    for label in verdicts
    for verdict, remark, thing in product(
        verdicts[label], ("I found", "all of", "so is"), ("book", "film")
    )
]
run = fedpeel.run(
    data={"name": pd.DataFrame(rows), "tokens": 12},
    model={"name": os.environ.get("MODEL", "hf://distilbert/distilbert-base-uncased"), "lora": 8},
    optimizer="adamw",
    lr=0.001,
    batch_size=6,
    rounds=2,
    analysis={"studies": ["attribution"]},
    engine="inline",
)
print(fedpeel.load(run.path).predict(["a wonderful play", "a tedious play"]))
