"""Each client alone and from scratch, on as many samples as auto.py has.

python benchmarks/scratch.py DATA OUT
"""

import sys
from pathlib import Path

from auto import COMMON, LABEL_SKEW, SEEDS
from encode import SAMPLES

import fedpeel


def main(data, out):
    for name, sample in SAMPLES.items():
        settings = COMMON | {key: sample[key] for key in sample if key != "data.tokens"}
        if name in ("cifar100", "tiny_imagenet"):
            settings |= LABEL_SKEW
        settings |= {"data": Path(data, name), "strategy": "local", "lr": 0.1, "seed": SEEDS}
        runs = fedpeel.compare(out=Path(out, name), quiet=True, **settings).runs
        print(name, *(f"{100 * run.accuracy['post']:.1f}" for run in runs))


if __name__ == "__main__":
    main(*sys.argv[1:])
