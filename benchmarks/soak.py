"""Kill a stateful run at random moments, and watch memory over many rounds and many clients.

    python benchmarks/soak.py kills [--kills 50] [--engine ray]
    python benchmarks/soak.py memory

The exit status is 1 if a bit differs or memory grows.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil

STATEFUL = ["strategy=scaffold", "threads=1", "epochs=1", "device=cpu", "partition=iid"]
# Small, so that saving takes as long as training and many kills land in the middle of it.
SMALL = ["data.size=8", "model=convnet", "model.widths=[8,8,16,256,64]", "batch-size=16"]
ALLOWED_GROWTH = 1.10


def start(*words: str) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "fedpeel", *words]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True)


def rounds_done(folder: Path) -> int:
    """Return the number of committed rounds, or −1 before the run has begun."""
    with suppress(FileNotFoundError):
        return int(json.loads((folder / "summary.json").read_text())["rounds"])
    return -1


def outcome(folder: Path) -> dict[str, object]:
    """Return all that a run leaves except times. A stored state's name covers its content."""
    names = ("model.safetensors", "layers.csv", "metrics.csv", "partition.csv")
    clients = pd.read_csv(folder / "clients.csv", dtype=str).drop(columns="seconds")
    manifest = json.loads((folder / "checkpoint/manifest.json").read_text())
    return {name: (folder / name).read_bytes() for name in names} | {
        "clients.csv": clients.to_csv(),
        "server and client state": (manifest["last"], manifest["exports"]),
        "files": sorted(path.relative_to(folder) for path in folder.rglob("*")),
    }


def kills(scratch: Path, count: int, engine: str) -> bool:
    chance, rounds = random.Random(0), 3 * count + 10
    settings = [*STATEFUL, *SMALL, "strategy.private=head", "clients=12", "fraction=0.34"]
    settings += [f"engine={engine}", f"rounds={rounds}"]
    whole, broken = scratch / "whole", scratch / "broken"
    if start("run", *settings, f"out={whole}").wait():
        return False
    a_round = json.loads((whole / "summary.json").read_text())["seconds"] / rounds
    moments: Counter[str] = Counter()
    for _ in range(count):
        before, begun = rounds_done(broken), (broken / "experiment.toml").exists()
        process = (
            start("resume", str(broken)) if begun else start("run", *settings, f"out={broken}")
        )
        # Starting takes longer than many rounds, so most kills wait until rounds are under way.
        early = chance.random() < 0.2
        while not early and process.poll() is None and rounds_done(broken) <= max(before, 0):
            time.sleep(0.005)
        time.sleep(chance.uniform(0, 8 if early else 2 * a_round))
        if process.poll() is not None:
            print(f"The run ended by itself, with status {process.returncode}.")
            return False
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        moment = "between rounds' commits" if rounds_done(broken) > before else "while starting"
        moments[moment] += 1
    print(f"{count} kills by round {rounds_done(broken)} of {rounds}: {dict(moments)}")
    if start("resume", str(broken)).wait():
        return False
    expected, found = outcome(whole), outcome(broken)
    differing = [name for name in expected if expected[name] != found[name]]
    print(f"Differences from the unbroken run: {', '.join(differing) or 'none'}")
    return not differing


def memory_by_round(folder: Path, *settings: str) -> dict[int, float]:
    """Return each round's peak memory in MB: the proportional set size of all its processes."""
    process, peaks = start("run", *settings, f"out={folder}"), dict[int, float]()
    while process.poll() is None:
        round = rounds_done(folder) + 1
        with suppress(psutil.Error):
            family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(True)]
            used = sum(member.memory_full_info().pss for member in family) / 1e6
            peaks[round] = max(used, peaks.get(round, 0))
        time.sleep(0.1)
    if process.returncode:
        sys.exit(f"The run failed with status {process.returncode}.")
    return peaks


def many_samples() -> list[tuple[object, int]]:
    import torch

    return [(torch.randn(3, 8, 8) + row % 10 / 5, row % 10) for row in range(16_000)]


def memory(scratch: Path, engine: str) -> bool:
    def peak(peaks: dict[int, float], last: int) -> float:
        return max(peaks[round] for round in range(last - 4, last + 1) if round in peaks)

    common = [*STATEFUL, f"engine={engine}"]
    long = memory_by_round(scratch / "long", *common, "clients=12", "fraction=0.34", "rounds=200")
    figures = {round: peak(long, round) for round in (10, 100, 200)}
    print("12 clients, MB:", ", ".join(f"round {at}: {mb:.0f}" for at, mb in figures.items()))
    flat = max(figures.values()) <= ALLOWED_GROWTH * figures[10]

    common += [f"data={__file__}:many_samples", "model=mlp", "model.widths=[1024,256]"]
    common += ["rounds=30", "analysis.every=0", "evaluate.every=5"]
    at_end = {}
    for clients in (100, 1000):
        folder = scratch / f"clients-{clients}"
        peaks = memory_by_round(folder, *common, f"clients={clients}", f"fraction={100 / clients}")
        at_end[clients] = peak(peaks, 30)
        stored = sum(file.stat().st_size for file in (folder / "checkpoint/clients").iterdir())
        print(
            f"{clients:,} clients, 100 a round, MB: round 10: {peak(peaks, 10):.0f}, "
            f"round 30: {at_end[clients]:.0f}; client state on disk: {stored / 1e6:,.0f}"
        )
        flat &= at_end[clients] <= ALLOWED_GROWTH * peak(peaks, 10)
    return flat and at_end[1000] <= ALLOWED_GROWTH * at_end[100]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trial", choices=["kills", "memory"])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--engine", choices=["ray", "inline"], default="ray")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.trial == "kills":
            held = kills(Path(scratch), options.kills, options.engine)
        else:
            held = memory(Path(scratch), options.engine)
    sys.exit(0 if held else 1)


if __name__ == "__main__":
    main()
