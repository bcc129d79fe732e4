"""Load any other kind of data with a function that returns a Dataset of (x, label, domain)."""

import torch
from torch.utils.data import TensorDataset

import fedpeel


def signals() -> TensorDataset:
    labels, sensors = torch.arange(120) % 2, torch.arange(120) % 3
    waves = torch.sin(torch.linspace(0, 6, 32) * (1 + labels[:, None]))
    return TensorDataset(waves + 0.3 * torch.randn(120, 32), labels, sensors)


if __name__ == "__main__":
    fedpeel.run(data=signals, lr=0.1, rounds=2, engine="inline")
