"""Random streams named by keys such as (seed, round, client, purpose).

A stream depends on its key alone, so neither the order of work, nor the worker that does it, nor
a draw from another stream can move it.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

Key = tuple[int | str, ...]


def _seed_of(key: Key) -> int:
    return int.from_bytes(hashlib.sha256(ascii(key).encode()).digest()[:8], "big") >> 1


def stream(*key: int | str) -> np.random.Generator:
    return np.random.default_rng(_seed_of(key))


@contextmanager
def seeded(*key: int | str) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python, and restore them afterwards."""
    seed = _seed_of(key)
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    torch_states = [generator.get_state() for generator in generators]
    numpy_state: Any = list(np.random.get_state())
    numpy_state[1] = numpy_state[1].tolist()  # which is restored thrice as fast as an array
    python_state = random.getstate()
    for generator in generators:
        generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, torch_states, strict=True):
            generator.set_state(state)
        np.random.set_state(tuple(numpy_state))
        random.setstate(python_state)
