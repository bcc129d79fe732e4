"""`auto` against its baselines from the same frozen encoder, as Markdown tables.

python benchmarks/auto.py FEATURES OUT [NAME ...]

FEATURES is the folder that encode.py has filled. Each baseline gets the best of its candidates and
of its two stages, judged on validation data in a separate seed. `auto` gets no tuning. All are then
measured on three other seeds. Running the command again continues where it stopped.
"""

import sys
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
from paired import by_method
from scipy.stats import ttest_rel

import fedpeel
from fedpeel.report.views import latest_by

COMMON = {"evaluate.every": 500, "analysis.every": 0, "engine": "inline", "threads": 1}
COMMON |= {"run-reports": False}
LABEL_SKEW = {"clients": 8, "partition": "dirichlet", "partition.alpha": 0.1}
TRAINING = {"model": "skip-mlp", "rounds": 20}
TRAINED = ("local", "fedavg", "fedavg-ft", "fedpac", "feddbe", "gpfl", "personal")
IMAGE_RATES, TEXT_RATES = (0.003, 0.01, 0.03), (0.03, 0.1, 0.3)
STAGES, SEEDS = ("pre", "post"), [0, 1, 2]


def candidates(rates):
    """Return the settings that each baseline is tuned over."""
    found = {name: [TRAINING | {"strategy": name, "lr": lr} for lr in rates] for name in TRAINED}
    found["pfedfda"] = [
        {"strategy": {"name": "pfedfda", "ridge": ridge}, "model": "linear", "rounds": 3}
        for ridge in (0.001, 0.1, 1)
    ]
    return found


def measure(file, out):
    """Return each method's runs in the order of the seeds, and the stage that it is scored at."""
    settings = COMMON | {"data": str(file)} | ({} if "domain" in np.load(file) else LABEL_SKEW)

    def compare(folder, methods, **more):
        labelled = [{"label": label} | own for label, own in methods.items()]
        fedpeel.compare(methods=labelled, out=out / folder, quiet=True, **settings | more)
        return by_method(out / folder)

    def merit(run, stage):
        finished = run.summary["status"] == "finished"
        return (run.score("accuracy", stage, "validation") or 0) if finished else 0

    methods, stages = {"ridge": {"strategy": "ridge"}, "auto": {"strategy": "auto"}}, {}
    for name, options in candidates(TEXT_RATES if "reviews" in file.name else IMAGE_RATES).items():
        numbered = {str(at): own for at, own in enumerate(options)}
        tried = compare(f"tuning-{name}", numbered, seed=100, **{"data.validation": 0.25})
        merits = {
            (at, stage): merit(run, stage) for at, (run,) in tried.items() for stage in STAGES
        }
        best, stages[name] = max(merits, key=merits.get)
        methods[name] = numbered[best.split()[0]]
    found = {
        name: (
            next(iter(compare(name, {name: own}, seed=SEEDS).values())),
            stages.get(name, "post"),
        )
        for name, own in methods.items()
    }
    return found | {"ridge, alone": (found["ridge"][0], "pre")}


def gap(ours, theirs):
    low, high = ttest_rel(ours, theirs).confidence_interval()
    return f"{(low + high) / 2:+.1f} ({low:+.1f} to {high:+.1f})"


def sites_below(auto, alone):
    """Return how many sites score lower than alone, and how many of those beyond noise."""
    own, theirs = (
        np.array([latest_by(run, "client", "accuracy")[stage].sort_index() for run in runs])
        for runs, stage in (auto, alone)
    )
    sizes = np.array(
        [run.partition.query("split == 'test'").groupby("client").samples.sum() for run in auto[0]]
    )
    noise = 2 * np.sqrt((own * (1 - own) + theirs * (1 - theirs)) / sizes)
    return f"{(own < theirs).sum()} and {(own + noise < theirs).sum()} of {own.size}"


def show(results):
    columns = {
        name: {at: [100 * run.accuracy[stage] for run in runs] for at, (runs, stage) in own.items()}
        for name, own in results.items()
    }
    labels = [*(at for at in next(iter(columns.values())) if at != "auto"), "auto"]
    by_seed = {at: np.mean([own[at] for own in columns.values()], 0).tolist() for at in labels}
    columns["mean"] = by_seed

    def row(title, cells):
        print(f"| {title} | {' | '.join(cells)} |")

    def best(column, among):
        return max(among, key=lambda at: fmean(column[at]))

    row("accuracy (%)", columns)
    row("---", ["---:"] * len(columns))
    for label in labels:
        row(label, (f"{fmean(at[label]):.1f} ± {stdev(at[label]):.1f}" for at in columns.values()))
    alone, older = ("local", "ridge, alone"), [at for at in labels[:-1] if "ridge" not in at]
    for title, among in (("baseline", labels[:-1]), ("that trains", older), ("alone", alone)):
        gaps = (gap(at["auto"], at[best(at, among)]) for at in columns.values())
        row(f"auto less the best {title}", gaps)
    counts = (
        sites_below(own["auto"], own[best(columns[at], alone)]) for at, own in results.items()
    )
    row("sites below alone, and beyond noise", [*counts, ""])
    for name, own in results.items():
        print(f"\n{name}:")
        for label, ((run, *_), stage) in own.items():
            summary = run.summary
            print(f"- {label}: {stage}, lr {run.settings['lr']}, {summary['seconds']:.0f} s")
        for run in own["auto"][0]:
            print("- kept by sites:", [row[-1] for row in run.attachment("exhibits")[0].rows])


def main(features, out, *names):
    files = [Path(features, f"{name}.npz") for name in names] or sorted(
        Path(features).glob("*.npz")
    )
    show({file.stem: measure(file.resolve(), Path(out, file.stem)) for file in files})


if __name__ == "__main__":
    main(*sys.argv[1:])
