"""How often the report names a fault that was planted in the aggregate, as a Markdown table.

python benchmarks/planted.py [--seeds 20] [--first-seed 0] [--strength 1]

Four clients hold IID shares of the demo's digits, so FedAvg itself loses almost nothing. Each
seed trains once, and then has one more round for each fault.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

import torch

import fedpeel
from fedpeel.report import advice, views
from fedpeel.testing import harness

SETTINGS = {"partition": "iid", "clients": 4, "epochs": 1, "engine": "inline", "threads": 1}
BLOCKS = ("conv1", "conv2", "conv3", "fc1", "fc2")


class Planted(fedpeel.Strategy):
    """FedAvg with a fault that is added to the aggregate."""

    fault: str = "none"
    strength: float = 1.0
    early: str = ""
    """The folder of the run as it was five rounds earlier, which has stale BatchNorm statistics."""

    def aggregate(self, server, updates):
        super().aggregate(server, updates)
        weights = self.weights(server.modules)
        if self.fault in BLOCKS:
            weight = weights[f"{self.fault}.weight"]
            weight += self.strength * weight.std() * torch.randn_like(weight)
        elif self.fault == "head":
            bias = weights["head.bias"]
            bias[torch.randint(len(bias), ())] += 1.5 * self.strength
        elif self.fault == "norm statistics":
            for name, stale in fedpeel.load(self.early).network.named_buffers():
                weights[name] += (self.strength * (stale - weights[name])).to(stale.dtype)


def trials(seed, strength, scratch):
    """Yield each kind of fault with the cause named, the true cause, its share, and the loss."""

    def play(name, **settings):
        return harness.play(SETTINGS | {"seed": seed, "out": str(scratch / name)} | settings)

    unmeasured = {"analysis.every": 0, "evaluate.every": 99}
    early = play("early", rounds=2, **unmeasured)
    trained = play("trained", rounds=4, init=str(early.path), **unmeasured)
    faults = {
        "one block perturbed": BLOCKS[seed % len(BLOCKS)],
        "stale statistics": "norm statistics",
        "a shifted head": "head",
        "none": "none",
    }
    for kind, fault in faults.items():
        strategy = Planted(fault=fault, strength=strength, early=str(early.path))
        studies = {"analysis.studies": ["attribution"]}
        run = play(kind, rounds=1, init=str(trained.path), strategy=strategy, **studies)
        named = advice.causes(run)[:1]
        if block := advice.block_behind_statistics(run):
            named = [block]
        elif named == ["features"]:
            named = [views.estimates(run, "lost-block").value.idxmax()]
        parts = views.estimates(run, "lost-part").value
        share = parts.get("features" if fault in BLOCKS else fault, 0) / (parts.everything or 1)
        yield kind, named, fault, share, run.accuracy["pre"] - run.accuracy["post"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--strength", type=float, default=1, help="a factor on every fault")
    options, results = parser.parse_args(), defaultdict(list)
    for seed in range(options.first_seed, options.first_seed + options.seeds):
        with tempfile.TemporaryDirectory() as scratch:
            for kind, *found in trials(seed, options.strength, Path(scratch)):
                results[kind].append(found)
    print("| fault | points lost: median (range) | its part of them: median ", end="")
    print("| named | no cause named | a wrong one |")
    print("|---|---|---:|---:|---:|---:|")
    for kind, own in results.items():
        lost = [100 * each for *_, each in own]
        counts = [
            sum(named == [fault] for named, fault, *_ in own),
            sum(not named for named, *_ in own),
            sum(bool(named) and fault not in named for named, fault, *_ in own),
        ]
        spread = f"{median(lost):.1f} ({min(lost):.1f} to {max(lost):.1f})"
        share = median(each for *_, each, _ in own)
        print(f"| {kind} | {spread} | {share:.0%} | {' | '.join(map(str, counts))} |")


if __name__ == "__main__":
    main()
