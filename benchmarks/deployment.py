"""Run strategies on the Compose file's three sites, time their rounds, and compare with simulation.

python benchmarks/deployment.py fedavg l-dawa "fedar strategy.encoder=random"

The services run as plain processes, as in the test. The exit status is 1 if a bit differs.
"""

import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from fedpeel import Run
from fedpeel.config.sources import parse_words
from fedpeel.testing.harness import bits, play

ROOT = Path(__file__).resolve().parent.parent
COMMON = "rounds=1 epochs=1 threads=1 analysis.studies=[]"


def deploy(stack, strategy):
    words, folder = f"strategy={strategy} {COMMON}", stack.project / "federation/runs"
    before = set(folder.iterdir())
    said = stack.run("submit", f"clients=3 set='{words}'")[1]
    assert "Report:" in said, said
    (run,) = map(Run, set(folder.iterdir()) - before)
    places = {"data": str(stack.project / "federation/data"), "out": tempfile.mkdtemp(dir=".")}
    simulated = play(parse_words(words.split()) | places)
    same = bits(run) == bits(simulated)
    extra = run.summary["seconds"] - simulated.summary["seconds"]
    took = f"{run.summary['seconds']:.1f} s a round, {extra:.1f} s more than simulated"
    print(f"{strategy}: {'the same' if same else 'OTHER'} bits, {took}", flush=True)
    return same


if __name__ == "__main__":
    sys.path.append(str(ROOT / "tests"))
    from compose import Stack

    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        stack = Stack(Path(scratch))
        for folder in (stack.project, scratch):
            shutil.copy(ROOT / "examples/own_strategy.py", folder)
        try:
            stack.up()
            results = [deploy(stack, strategy) for strategy in sys.argv[1:]]
        finally:
            stack.down()
    sys.exit(not all(results))
