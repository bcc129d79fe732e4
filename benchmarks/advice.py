"""How often the report's advice is right, as a Markdown table.

python benchmarks/advice.py DATA OUT

DATA is the folder of the data sets. Each setting is run and diagnosed, and then run again with the
advised remedy. That repeats the same training, so as an independent check all four remedies are
also run from another seed, on the same sites.
"""

import argparse
from pathlib import Path

import fedpeel
from fedpeel.report import advice, views

COMMON = {"data.train-samples": 200, "data.test-samples": 250, "partition.seed": 0}
COMMON |= {"rounds": 8, "epochs": 2, "lr": 0.05, "evaluate.every": 8}
COMMON |= {"engine": "inline", "threads": 1, "run-reports": False}
CIFAR = {"data": "cifar10", "data.limit": 9000, "clients": 4}
REMEDIES = ("prior", "recalibrate", "average", "fine-tune")


def dirichlet(alpha):
    return {"partition": "dirichlet", "partition.alpha": alpha, "clients": 4}


SETTINGS = {
    "demo": {},
    "digits": {"data": "digits"},
    "digits, mlp": {"data": "digits", "model": "mlp"},
    "digits, Dirichlet 0.3": {"data": "digits"} | dirichlet(0.3),
    "digits, Dirichlet 0.3, mlp": {"data": "digits", "model": "mlp"} | dirichlet(0.3),
    "pacs": {"data": "pacs"},
    "pacs, fedbn": {"data": "pacs", "strategy": "fedbn"},
    "pacs, fedper": {"data": "pacs", "strategy": "fedper"},
    "pacs, mlp": {"data": "pacs", "model": "mlp", "lr": 0.02},
    "pacs, Dirichlet 0.3": {"data": "pacs"} | dirichlet(0.3),
    "cifar10, Dirichlet 0.1": CIFAR | dirichlet(0.1),
    "cifar10, Dirichlet 0.1, fedper": CIFAR | dirichlet(0.1) | {"strategy": "fedper"},
    "cifar10, Dirichlet 1": CIFAR | dirichlet(1.0),
    "cifar10, 3 classes each": CIFAR | {"partition": "pathological", "partition.classes": 3},
    "cifar10, iid": CIFAR,
}


def trial(settings, out):
    def accuracies(folder, seed, remedies):
        plain = {"strategy.adapt": remedies, "analysis.every": 0, "seed": seed}
        runs = fedpeel.compare(out=out / folder, quiet=True, **settings | plain).runs
        return {at.settings["strategy"]["adapt"]["name"]: 100 * at.accuracy["post"] for at in runs}

    studied = {"analysis.every": 8, "analysis.studies": ["attribution"]}
    (run,) = fedpeel.compare(out=out / "diagnosed", quiet=True, **settings | studied).runs
    parts, remedy = 100 * views.estimates(run, "lost-part").value, advice.remedy_for(run)
    cells = [f"{part:z.1f}" for part in parts]
    if remedy:
        expected = 100 * views.estimates(run, "gain-remedy").loc[remedy]
        gained = accuracies("advised", 0, [remedy])[remedy] - 100 * run.accuracy["post"]
        cells += [remedy, "{:.1f} ({:.1f} to {:.1f})".format(*expected), f"{gained:z.1f}"]
    else:
        cells += ["personal" if advice.causes(run) else "none", "", ""]
    has_norms = settings.get("model") != "mlp"
    remedies = [at for at in REMEDIES if has_norms or at != "recalibrate"]
    again = accuracies("again", 1, ["none", *remedies])
    gains = {name: again[name] - again["none"] for name in remedies}
    return cells + [f"{gains[at]:z.1f}" if at in gains else "" for at in REMEDIES]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    given = parser.parse_args()
    header = ["setting", "lost", *advice.NAMES, "advised", "expected", "gained"]
    header += [f"again: {remedy}" for remedy in REMEDIES]
    print(f"| {' | '.join(header)} |\n|---|{'---:|' * (len(header) - 1)}")
    for number, (name, own) in enumerate(SETTINGS.items()):
        source = {"data": str(given.data / own["data"])} if own else {}
        cells = trial(COMMON | own | source, given.out / str(number))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
