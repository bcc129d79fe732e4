"""Stored runs and comparisons hold hashes of notebook objects, so those hashes may never change."""

import sys
from types import ModuleType
from unittest.mock import patch

import pytest

from fedpeel.config import code, fingerprints
from fedpeel.config.dependencies import digest_of

OBJECTS = {
    "a function": """
WIDTH, SIZES, TABLE = 3, (1, 2.5, "a", b"b", None, 1j, ...), {"rows": [1, 2]}
def helper(count): return [helper(WIDTH) for _ in range(count)]
def own(x, scale=2, *, shift=1):
    import math
    return helper(x), SIZES, SIZES, TABLE, TABLE, math.pi, torch.relu
""",
    "a closure": """
def make(factor, names): return lambda x: (factor * x, names)
own = make(0.5, ("a", "b"))
""",
    "a class": """
class Base(torch.nn.Module):
    depth, _hidden = 2, 5
    @staticmethod
    def scale(): return 0.1
    @property
    def width(self): return 4
class own(Base):
    def forward(self, x): return super().forward(x) * self.scale()
""",
    "a strategy": """
class own(fedpeel.Strategy):
    mu: float = 0.1
    def loss(self, step): return self.mu * super().loss(step)
""",
    "a partial": "own = functools.partial(torch.nn.Linear, 3, out_features=2)",
    "a network": """
own = torch.nn.Sequential(torch.nn.Linear(2, 1), torch.nn.ReLU())
own.load_state_dict({"0.weight": torch.tensor([[1.0, 2.0]]), "0.bias": torch.tensor([3.0])})
""",
}
# The first 16 digits of what commit 5553aef gives under Python 3.11. A strategy's also cover the
# `__hash__` that pydantic writes for it.
FINGERPRINTS = {
    "a function": "cd250c1fc1f623ae",
    "a closure": "f603b517bf76e35b",
    "a class": "a9931866dac73336",
    "a strategy": "6a90609e83807e25",
    "a partial": "1d1cfbfa3987aec8",
    "a network": "5b2c49e7f29b42bb",
}
DIGESTS = {
    "a function": "fed5226f7f300aeb",
    "a closure": "e76e7f5e81afb381",
    "a class": "879faad684fbe110",
    "a strategy": "02fed05d01defe18",
    "a partial": "f3a5d64a2a76b8de",
}
WITHOUT_BYTECODE = ("a partial", "a network")


def reference_to(source):
    """Run the source as a notebook's cell, and return the reference to its `own`."""
    cells = {"__name__": "__main__"}
    exec(f"import functools, torch, fedpeel\n{source}", cells)
    with patch.dict(sys.modules, __main__=ModuleType("__main__")):  # which has no file
        return code.reference_to(cells["own"])


def fingerprint(source):
    (found,) = fingerprints.of_objects([reference_to(source)]).values()
    return found


def skip_other_bytecode(name):
    if name not in WITHOUT_BYTECODE and sys.version_info[:2] != (3, 11):
        pytest.skip("Each version of Python has its own bytecode.")


@pytest.mark.parametrize("name", FINGERPRINTS)
def test_a_fingerprint_is_the_one_that_stored_runs_hold(name):
    skip_other_bytecode(name)
    assert fingerprint(OBJECTS[name])[:16] == FINGERPRINTS[name]


@pytest.mark.parametrize("name", DIGESTS)
def test_a_digest_is_the_one_that_named_stored_comparisons_runs(name):
    skip_other_bytecode(name)
    assert digest_of([reference_to(OBJECTS[name])])[:16] == DIGESTS[name]


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("a function", "= 3,", "= 4,"),
        ("a function", "scale=2", "scale=3"),
        ("a closure", "0.5", "0.6"),
        ("a class", "0.1", "0.2"),
        ("a strategy", "self.mu *", "self.mu +"),
        ("a partial", "=2", "=3"),
        ("a network", "3.0", "4.0"),
    ],
)
def test_a_fingerprint_changes_with_code_constants_and_weights(name, old, new):
    assert fingerprint(OBJECTS[name].replace(old, new)) != fingerprint(OBJECTS[name])


def test_a_list_that_a_run_may_append_to_is_no_part_of_a_fingerprint():
    source = OBJECTS["a function"]
    assert fingerprint(source.replace("[1, 2]", "[1, 2, 3]")) == fingerprint(source)
