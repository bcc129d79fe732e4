"""The change of within-class variance in a finished findings-controls.toml, paired by seed.

python benchmarks/findings_controls.py DIR
"""

import sys

from paired import by_method, show

from fedpeel.report import views

FIGURES = {  # the column, the depth, and how many of the last analysed rounds to average
    "the change (%) at the head's input": ("size", -1, None),
    "the same in the last round": ("size", -1, 1),
    "the change (%) one tap earlier": ("size", -2, None),
    "pre within-class variance (%) at the head's input, in the last round": ("pre", -1, 1),
}


def figure(run, column, depth, rounds):
    table = views.before_and_after(run, "within_variance")
    table["pre"] *= 100
    by_round = table[column].droplevel("layer").unstack("depth").iloc[:, depth]
    return by_round.tail(rounds or len(by_round)).mean()


def main(folder):
    runs = by_method(folder)
    deep = [method for method in runs if method.startswith("ResNet")]
    for methods in ([method for method in runs if method not in deep], deep):
        for title, which in FIGURES.items():
            figures = {method: [figure(run, *which) for run in runs[method]] for method in methods}
            show(title, figures, methods[0])


if __name__ == "__main__":
    main(*sys.argv[1:])
