"""FedAvg in the shape of Flower's PyTorch tutorial: a DataLoader, a loop, and scoring on clients.

Its samples are decoded beforehand, whereas the tutorial decodes each image in every round.
"""

import time

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

client = ClientApp()
server = ServerApp()


def network():
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(1600, 512), nn.ReLU(), nn.Linear(512, 10)),
    )


def prepared(message, context, split):
    model = network()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    file = f"{context.run_config['folder']}/{context.node_config['partition-id']}-{split}.pt"
    return model, DataLoader(TensorDataset(*torch.load(file)), 10, shuffle=split == "train")


@client.train()
def train(message, context):
    model, loader = prepared(message, context, "train")
    optimizer, total = torch.optim.SGD(model.parameters(), 0.01), 0.0
    for inputs, labels in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        total += loss.item()
    metrics = MetricRecord({"loss": total / len(loader), "num-examples": len(loader.dataset)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@client.evaluate()
@torch.no_grad()
def evaluate(message, context):
    model, loader = prepared(message, context, "test")
    right = sum((model(inputs).argmax(1) == labels).sum().item() for inputs, labels in loader)
    count = len(loader.dataset)
    metrics = MetricRecord({"accuracy": right / count, "num-examples": count})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


@server.main()
def main(grid, context):
    first = torch.load(f"{context.run_config['folder']}/weights.pt")
    arrays, times = ArrayRecord(dict(zip(network().state_dict(), first, strict=True))), []
    strategy = FedAvg(min_train_nodes=20, min_evaluate_nodes=20, min_available_nodes=20)
    result = strategy.start(grid, arrays, 2, evaluate_fn=lambda *_: times.append(time.monotonic()))
    print("RESULT", times[2] - times[1], result.evaluate_metrics_clientapp[2]["accuracy"])
