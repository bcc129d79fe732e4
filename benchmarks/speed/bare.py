"""Plain PyTorch as the baseline: the cores' peak arithmetic, and a loop with nothing around it."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from torch.nn import functional

from fedpeel.training import hardware

CORES = len(os.sched_getaffinity(0))


def on_processes(function, arguments):
    """Run the function on each argument in a process of its own. Return the longest time."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(arguments), context) as pool:
        barrier = manager.Barrier(len(arguments))
        return max(pool.map(function, arguments, [barrier] * len(arguments)))


def flops_limit():
    """Return the FLOP/s of large convolutions, on all cores at once."""
    return CORES * 2 * 32 * 32 * 32 * 128 * 128 * 9 / on_processes(_convolve, [None] * CORES)


def _convolve(_, barrier):
    hardware.keep_freed_memory()
    torch.set_num_threads(1)
    inputs, weight = (
        torch.randn(shape).contiguous(memory_format=torch.channels_last)
        for shape in ((32, 128, 32, 32), (128, 128, 3, 3))
    )
    functional.conv2d(inputs, weight, padding=1)
    barrier.wait()
    started = time.perf_counter()
    for _ in range(20):
        functional.conv2d(inputs, weight, padding=1)
    return (time.perf_counter() - started) / 20


def resnet_seconds(clients, steps, processes, channels_last):
    """Return the time for `steps` batches of 64 on each client, without exchanging weights."""
    share = clients * steps // processes
    return on_processes(_train, [(share, CORES // processes, channels_last)] * processes)


def _train(arguments, barrier):
    from torchvision.models import resnet18

    steps, threads, channels_last = arguments
    hardware.keep_freed_memory()
    torch.set_num_threads(threads)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model = resnet18(num_classes=7).to(memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.5)
    inputs = torch.randn(64, 3, 64, 64).contiguous(memory_format=layout)
    labels = torch.randint(7, (64,))
    for step in range(-1, steps):
        if step == 0:
            barrier.wait()
            started = time.perf_counter()
        optimizer.zero_grad()
        functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return time.perf_counter() - started


def resnet_forward_seconds(images):
    """Return the time that all cores need to score this many 64 px images with a ResNet."""
    return on_processes(_forward, [images // CORES] * CORES)


@torch.no_grad()
def _forward(images, barrier):
    from torchvision.models import resnet18

    hardware.keep_freed_memory()
    torch.set_num_threads(1)
    model = resnet18(num_classes=7).eval().to(memory_format=torch.channels_last)
    inputs = torch.randn(64, 3, 64, 64).contiguous(memory_format=torch.channels_last)
    model(inputs)
    barrier.wait()
    started = time.perf_counter()
    for done in range(0, images, len(inputs)):
        model(inputs[: images - done])
    return time.perf_counter() - started
