"""An ordinary Flower app. The lines marked `+` add the layer analysis to it."""

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from sklearn.datasets import load_digits
from torch import nn

from fedpeel import analysis  # +

client = ClientApp()
server = ServerApp()


def network(arrays=None):
    model = nn.Sequential(
        nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 24), nn.ReLU(), nn.Linear(24, 10)
    )
    if arrays is not None:
        model.load_state_dict(arrays.to_torch_state_dict())
    return model


def batches(context):
    """Return a training and a test batch. Every second client sees its digits inverted."""
    index, count = (context.node_config[key] for key in ("partition-id", "num-partitions"))
    inputs, labels = (torch.tensor(each[index::count]) for each in load_digits(return_X_y=True))
    inputs = inputs.float() / 16
    if index % 2:
        inputs = 1 - inputs
    cut = 3 * len(labels) // 4
    return (inputs[:cut], labels[:cut]), (inputs[cut:], labels[cut:])


@client.train()
def train(message, context):
    model = network(message.content["arrays"])
    (inputs, labels), _ = batches(context)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(30):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    context.state["pre"] = ArrayRecord(model.state_dict())  # +
    metrics = MetricRecord({"num-examples": len(labels)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@client.evaluate()
def evaluate(message, context):
    model = network(message.content["arrays"])
    _, test = batches(context)
    metrics = MetricRecord({"num-examples": len(test[1])})
    table = analysis.compare(network(context.state["pre"]), model, [test])  # +
    for stage in ("pre", "post"):  # +
        metrics[f"accuracy-{stage}"] = table.accuracy[stage]  # +
        metrics[f"within-variance-{stage}"] = table.frame[f"within_variance_{stage}"].tolist()  # +
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


@server.main()
def main(grid, context):
    FedAvg().start(grid, ArrayRecord(network().state_dict()), num_rounds=2)
