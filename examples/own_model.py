"""Train your own nn.Module, and one of torchvision's classifiers by its name."""

from torch import nn

import fedpeel


def build(num_classes, input_shape, width=8):
    """Return a small CNN. On the command line: model=own_model.py:build model.width=16"""
    return nn.Sequential(
        nn.Conv2d(input_shape[0], width, 3, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(4),
        nn.Flatten(),
        nn.Linear(16 * width, num_classes),  # the last linear layer to run is the head
    )


if __name__ == "__main__":
    small = {"data": {"limit": 200}, "rounds": 1, "analysis": {"every": 0}, "engine": "inline"}
    fedpeel.run(model={"name": build, "width": 16}, strategy="fedper", **small)
    fedpeel.run(model="shufflenet-v2-x0-5", epochs=1, **small)
