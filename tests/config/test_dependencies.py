"""When two versions of a user's code may be taken for the same."""

import pytest

from fedpeel.config import code
from fedpeel.config.dependencies import digest_of

HEAD = """
import os, pathlib, types, functools, enum, dataclasses, numpy as np, torch, fedpeel
"""
READERS = {
    "a dict": "C = {'width': X}\ndef own(): return C['width']",
    "a namespace": "C = types.SimpleNamespace(a=[X])\ndef own(): return C.a",
    "an array": "C = np.full(9999, 1); C[5000] = X\ndef own(): return C",
    "a tensor": "C = torch.ones(9999); C[5000] = X\ndef own(): return C",
    "a network": "torch.manual_seed(X); C = torch.nn.Linear(2, 2)\ndef own(): return C",
    "a helper's global": "C = X\ndef helper(): return C\ndef own(): return helper()",
    "a cached helper": "C = X\n@functools.cache\ndef helper(): return C\nown = lambda: helper()",
    "a closure": "def make(c): return lambda: c\nown = make({X})",
    "a partial": "def make(c): return c\nC = functools.partial(make, X)\nown = lambda: C()",
    "a comprehension": "C = X\ndef own(): return [C for _ in 'a']",
    "a class attribute": "class C: width = X\ndef own(): return C.width",
    "a data class": "@dataclasses.dataclass\nclass D: a: int\nC = D(X)\ndef own(): return C",
    "an enum": "C = enum.Enum('C', {'a': X})\ndef own(): return C.a",
    "the environment": "os.environ['WIDTH'] = 'X'\ndef own(): return os.environ['WIDTH']",
    "a hook": "C = [X]\nclass own(fedpeel.Strategy):\n  mu: float = 1\n  def loss(self, step):"
    " return C[0] * super().loss(step)",
    "an option's default": "class own(fedpeel.Strategy):\n  mu: float = X",
    "a module": "C = [X]\nclass own(torch.nn.Module):\n  def forward(self, x): return C[0]",
}


def digest(source, value):
    """Run the source as a notebook's cell, with `value` for X, and return its `own`'s digest."""
    cells = {"__name__": "__main__"}
    exec(HEAD + source.replace("X", str(value)), cells)
    return digest_of([code.reference_to(cells["own"])])


@pytest.mark.parametrize("source", READERS.values(), ids=READERS)
def test_the_digest_changes_with_what_the_code_reads_and_only_then(source, monkeypatch):
    monkeypatch.setenv("WIDTH", "")
    assert digest(source, 2) == digest(f"UNREAD = object()\n{source}", 2) != digest(source, 3)


@pytest.mark.parametrize(
    "source",
    [
        "def own(): return open('width.txt').read()",
        "def own(): return pathlib.Path('width.txt').read_text()",
        "def own(): return np.load('width.npy')",
        "def own(): return globals()['C']",
        "C = (each for each in 'ab')\ndef own(): return next(C)",
    ],
)
def test_code_that_may_read_anything_never_counts_as_the_same(source):
    assert digest(source, 1) != digest(source, 1)
