"""Use the layer analysis on its own, to see what averaging two models does to each layer."""

import copy

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fedpeel import analysis

inputs, labels = map(torch.tensor, load_digits(return_X_y=True))
inputs = inputs.float() / 16


def trained(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(64, 64),
        nn.ReLU(),
        nn.Linear(64, 32),
        nn.ReLU(),
        nn.Linear(32, 32),
        nn.ReLU(),
        nn.Linear(32, 10),
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs[:1200]), labels[:1200]).backward()
        optimizer.step()
    return model


first, second = trained(0), trained(1)
merged = copy.deepcopy(first)
merged.load_state_dict(
    {name: (own + second.state_dict()[name]) / 2 for name, own in first.state_dict().items()}
)

loader = DataLoader(TensorDataset(inputs[1200:], labels[1200:]), batch_size=128)
table = analysis.compare(first, merged, loader, attribution=True)
print(table)
print(table.attribution["prefix"])
table.plot("merge.png")
