"""The change of within-class variance in a finished findings-controls.toml, paired by seed.

python benchmarks/findings_controls.py DIR
"""

import sys

from findings import at
from paired import by_method, show

FIGURES = {
    "the change (%) at the head's input": at(-1),
    "the same in the last round": at(-1, rounds="last"),
    "the change (%) one tap earlier": at(-2),
    "pre within-class variance (%) at the head's input, in the last round": lambda run: (
        100 * at(-1, column="pre", rounds="last")(run)
    ),
}


def main(folder):
    runs = by_method(folder)
    deep = [method for method in runs if method.startswith("ResNet")]
    for methods in ([method for method in runs if method not in deep], deep):
        for title, figure in FIGURES.items():
            figures = {method: [figure(run) for run in runs[method]] for method in methods}
            show(title, figures, methods[0])


if __name__ == "__main__":
    main(*sys.argv[1:])
