"""The change of within-class variance in a finished findings-controls.toml, paired by seed.

python benchmarks/findings_controls.py DIR
"""

import sys

from findings import at
from paired import by_method, show


def main(folder):
    runs = by_method(folder)
    for title, depth in (("before pooling", -2), ("the head's input", -1)):
        changes = {method: [at(depth)(run) for run in own] for method, own in runs.items()}
        show(f"the change (%), {title}", changes, "fedavg")


if __name__ == "__main__":
    main(*sys.argv[1:])
