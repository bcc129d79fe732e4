"""Random streams named by keys such as (seed, round, client, purpose).

A stream depends only on its key. It does not depend on the order of the work, on the worker that
does the work, or on draws from other streams.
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
    """Return a new NumPy generator that is seeded by the key."""
    return np.random.default_rng(_seed_of(key))


@contextmanager
def seeded(*key: int | str) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python, and restore them afterwards."""
    seed = _seed_of(key)
    generators = _torch_generators()
    torch_states = [generator.get_state() for generator in generators]
    numpy_state: Any = list(np.random.get_state())
    numpy_state[1] = numpy_state[1].tolist()  # a list is restored three times as fast as an array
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


def generator_states() -> tuple[object, ...]:
    """Return the state of all global generators, to see whether code draws from any."""
    own = (each.get_state().numpy().tobytes() for each in _torch_generators())
    return *own, *host_generators()


def _torch_generators() -> list[torch.Generator]:
    if not torch.cuda.is_initialized():
        return [torch.default_generator]
    return [torch.default_generator, torch.cuda.default_generators[torch.cuda.current_device()]]


def host_generators() -> tuple[object, ...]:
    """Return the state of Python's and NumPy's global generators, to see whether code draws."""
    _, key, *rest = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), rest
