"""Walking over everything that a Python object refers to, through its functions' bytecode too.

Two hashes are made from a walk, and each passes its own rule for an object's parts. A resume
compares `fingerprints`, which cover code. A comparison reuses runs by `dependencies`, which also
covers the values that the code reads.
"""

import dis
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

_PLAIN = (type(None), type(...), int, float, complex, str, bytes, range, slice)


@dataclass(frozen=True)
class Marker:
    """The start or the end of an object in a walk, or a mention of one that was visited before."""

    label: object


def walk(
    root: Any, parts_of: Callable[[Any], Iterable[Any]], revisits_tuples: bool
) -> Iterator[object]:
    """Yield the plain values that `root` leads to, depth first, with markers around each object.

    An object is visited once. With `revisits_tuples`, a tuple is visited wherever it occurs, so
    that the result does not depend on whether Python shares equal tuples.
    """
    # Holding each object keeps its id from being used again.
    visited: dict[int, tuple[int, Any]] = {}

    def visit(thing: Any) -> Iterator[object]:
        if isinstance(thing, _PLAIN):
            yield thing
        elif id(thing) in visited:
            position, _ = visited[id(thing)]
            yield Marker(("again", position))
        else:
            if not (revisits_tuples and isinstance(thing, tuple)):
                visited[id(thing)] = len(visited), thing
            yield Marker(type(thing).__name__)
            for part in parts_of(thing):
                yield from visit(part)
            yield Marker("end")

    return visit(root)


def code_blocks(block: CodeType) -> Iterator[CodeType]:
    """Yield a function's code, and that of the functions and comprehensions inside it."""
    yield block
    for constant in block.co_consts:
        if isinstance(constant, CodeType):
            yield from code_blocks(constant)


def names_in(code: CodeType) -> list[str]:
    """Return the names of the globals, attributes and modules that the code mentions, in order."""
    return [name for block in code_blocks(code) for name in block.co_names]


def operands(code: CodeType, *operations: str) -> list[str]:
    """Return the names that the code passes to these bytecode operations, in order."""
    steps = (step for block in code_blocks(code) for step in dis.get_instructions(block))
    return [step.argval for step in steps if step.opname in operations]
