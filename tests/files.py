"""Writing small files, and loading them."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from fedpeel.data import SPLITS, DataSettings, load, read_inputs


def saved(content, name="table.csv"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    content = content.to_csv(index=False) if isinstance(content, pd.DataFrame) else content
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def pictures(root, *names):
    for name in names:
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), 9).save(path, "PNG")


def loaded(name, target="class", **settings):
    name = str(Path(name).absolute()) if Path(name).exists() else name
    return load(DataSettings(name=name, **settings), 0, target=target)


def fitted(name, **settings):
    data = loaded(name, **settings)
    return data.fitted_to({"all": {"train": np.arange(len(data.ids))}})


def inputs(data):
    return data.take(np.arange(len(data.ids)))


def kinds(data):
    return {column.name: column.kind for column in data.unfitted.columns}


def places(data):
    return {
        name: (SPLITS[split], data.domain_names[domain], data.classes[label])
        for name, split, domain, label in zip(
            data.ids, data.splits, data.domains, data.labels, strict=True
        )
    }


def patients(rows=60, seed=0, **columns):
    """Return a table of two measurements that say nothing about the label."""
    rng = np.random.default_rng(seed)
    table = {"age": rng.integers(20, 80, rows), "weight": rng.uniform(50, 99, rows).round(1)}
    return pd.DataFrame(table | {"label": rng.permutation(rows) % 2}).assign(**columns)


def read_new(preparation, *paths, **others):
    """Return the names and the inputs of the samples in these files, as `predict` reads them."""
    samples = [each for some in read_inputs(preparation, paths, **others) for each in some]
    return [each.name for each in samples], np.stack([each.inputs for each in samples])
