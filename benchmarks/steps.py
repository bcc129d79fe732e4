"""The time of a training step on one thread: by rank ratio, by library, and beside SimCLR's views.

python benchmarks/steps.py
"""

import statistics
import time

import torch
from torch.nn import functional

from fedpeel.models import Models, ModelSettings
from fedpeel.tasks.views import view
from fedpeel.training import products


def milliseconds(jobs, repeats):
    """Return each job's median processor time. Jobs take turns, so that load affects all alike."""
    times = {name: [] for name in jobs}
    for _ in range(repeats + 1):
        for name, job in jobs.items():
            started = time.process_time()
            job()
            times[name].append(1000 * (time.process_time() - started))
    return {name: statistics.median(own[1:]) for name, own in times.items()}


def images(count):
    return (2 * torch.rand(count, 3, 32, 32) - 1).contiguous(memory_format=torch.channels_last)


def step_of(table, batch):
    model = Models(ModelSettings.from_table(table), 10, (3, 32, 32))()
    model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.005)
    inputs, labels = images(batch), torch.randint(10, (batch,))

    def step():
        optimizer.zero_grad()
        functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

    return step


def detoured(step):
    def run():
        with products.through_onednn():
            step()

    return run


if __name__ == "__main__":
    torch.set_num_threads(1)
    resnet = {"name": "resnet18", "small-stem": True}
    for table, repeats in (({"name": "cnn1"}, 60), (resnet, 5)):
        steps = {at: step_of(table | {"rank": at}, 16) for at in (1, 0.5, 0.35, 0.25, 0.15)}
        for ratio, taken in milliseconds(steps, repeats).items():
            print(f"{table['name']}, batch 16, rank ratio {ratio}: {taken:.1f} ms")
    plain = step_of({"name": "cnn1"}, 16)
    for name, taken in milliseconds({"MKL": plain, "oneDNN": detoured(plain)}, 60).items():
        print(f"cnn1, batch 16, products by {name}: {taken:.1f} ms")
    batch = images(128)
    jobs = {"views": lambda: view(batch), "resnet18": step_of({"name": "resnet18"}, 128)}
    for name, taken in milliseconds(jobs | {"small stem": step_of(resnet, 128)}, 3).items():
        print(f"128 images, {name}: {taken:.1f} ms")
