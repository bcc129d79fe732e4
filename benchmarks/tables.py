"""The exact fits against scikit-learn and lifelines, and `auto` on two real tables.

python benchmarks/tables.py DATA OUT

DATA holds heart_disease/heart.csv and tcga_brca/tcga_brca.csv. lifelines must be installed.
"""

import sys
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import pandas as pd
from lifelines import CoxPHFitter
from sklearn.linear_model import LogisticRegression, Ridge

import fedpeel
from fedpeel.report.views import latest_by
from fedpeel.trained import SavedRun

# Rows that are alike are different patients here, and the peers get all rows too.
COMMON = {"quiet": True, "threads": 1, "engine": "inline", "data.leaks": "allow"}
METHODS = {
    "fedavg": {},
    "local": {"strategy": "local"},
    "newton": {"strategy": "newton"},
    "newton, evidence": {"strategy": {"name": "newton", "penalty": "evidence"}},
    "auto": {"strategy": "auto"},
}


def run(out, **settings):
    return fedpeel.Run(out) if out.exists() else fedpeel.run(out=out, **COMMON | settings)


def agreement(heart, tcga, out):
    """Print the largest difference of a standardised coefficient from the peer's."""

    def ours(name, file, penalty, **more):
        found = {}
        for masked in (False, True):
            strategy, folder = (
                {"name": name, "penalty": penalty},
                out / f"{file.stem}-{name}-{masked}",
            )
            run(folder, data=file, strategy=strategy, secure_aggregation=masked, **more)
            rows = pd.read_csv(file).query("split == 'train'")
            saved = SavedRun(folder)
            found[masked] = saved.network().head.weight[-1].detach()
            if name == "ridge":
                found[masked] /= (
                    fedpeel.Run(folder).metrics.query("metric == 'logit-scale'").value.item()
                )
        names = [column.name for column in saved.preparation.columns]
        inputs = rows.rename(columns=str.lower)[names]
        return found, (inputs - inputs.mean()) / inputs.std(ddof=0), rows

    def show(title, found, expected):
        plain, masked = (np.abs(own.numpy() - expected).max() for own in found.values())
        print(f"| {title} | {plain:.0e} | {masked:.0e} |")

    print("| fit | plain | masked |\n|---|---:|---:|")
    found, inputs, rows = ours("newton", heart, 1)
    peer = LogisticRegression(C=1, solver="newton-cholesky", tol=1e-13).fit(inputs, rows.label)
    show("logistic, heart", found, peer.coef_[0])
    found, inputs, rows = ours("ridge", heart, 1)
    show("ridge, heart", found, Ridge(alpha=1).fit(inputs, rows.label).coef_)
    found, inputs, rows = ours("newton", tcga, 10, task="survival")
    peer = CoxPHFitter(penalizer=10 * (len(rows) - 1) / len(rows) ** 2).fit(
        inputs.join(rows[["site", "time", "event"]]),
        "time",
        "event",
        strata="site",
        fit_options={"precision": 1e-14, "r_precision": 1e-16},
    )
    show("Cox, tcga_brca", found, peer.params_.to_numpy())


def scores(file, metric, out, **settings):
    print(f"\n| {file.stem}: {metric} | pooled | by site |\n|---|---:|---|")
    for label, method in METHODS.items():
        folders = {seed: out / f"{file.stem}-{label}-{seed}" for seed in range(3)}
        runs = [run(at, data=file, seed=seed, **method | settings) for seed, at in folders.items()]
        for stage in ("post", "pre") if label == "newton" else ("post",):
            pooled = [100 * each.score(metric, stage) for each in runs]
            sites = sum(latest_by(each, "client", metric)[stage] for each in runs) * 100 / len(runs)
            cells = f"{fmean(pooled):.1f} ± {stdev(pooled):.1f}", sites.round(1).to_dict()
            print(f"| {label}, {stage} | {cells[0]} | {cells[1]} |")


def main(data, out):
    heart, tcga = Path(data, "heart_disease/heart.csv"), Path(data, "tcga_brca/tcga_brca.csv")
    agreement(heart, tcga, Path(out))
    scores(heart, "accuracy", Path(out))
    scores(tcga, "c-index", Path(out), task="survival")


if __name__ == "__main__":
    main(*sys.argv[1:])
