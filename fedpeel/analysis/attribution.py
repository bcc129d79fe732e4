"""Where a loss of accuracy comes from: put earlier layers back, and see how much of it returns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedpeel.analysis.blocks import blocks
from fedpeel.analysis.kinds import NORMS
from fedpeel.analysis.outputs import logits_of

Attribution = dict[str, dict[str, float]]
"""The accuracy with one `block`, a `prefix` up to a block, or a `part` put back, by name."""

_FEWEST_BLOCKS, _MOST_BLOCKS = 8, 20


@torch.no_grad()
def attribute(
    model: nn.Module,
    earlier: Mapping[str, Tensor],
    batches: Sequence[Sequence[Tensor]],
    head: str | None = None,
) -> Attribution:
    """Score `model`, in the mode that it is in, with groups of its tensors taken from `earlier`.

    A batch begins with inputs and labels. The parts are `nothing`, `everything`, `head` (default:
    the last linear layer that runs), `norm` and `norm statistics`. The model is left as it was.
    """
    own, order = model.state_dict(), _execution_order(model, batches[0][0])
    changed = {key for key in own if not own[key].equal(earlier[key].to(own[key].device))}
    known: dict[frozenset[str], float] = {}

    def accuracy(keys: Iterable[str]) -> float:
        chosen = frozenset(changed.intersection(keys))
        if chosen not in known:
            with _replaced(own, {key: earlier[key] for key in chosen}):
                right = [logits_of(model(x)).argmax(1) == labels for x, labels, *_ in batches]
                known[chosen] = float(torch.cat(right).cpu().double().mean())
        return known[chosen]

    cut = blocks(model, _FEWEST_BLOCKS, _MOST_BLOCKS, order)
    groups = list(cut.values())
    return {
        "part": {name: accuracy(keys) for name, keys in _parts(model, order, head).items()},
        "block": {name: accuracy(keys) for name, keys in cut.items()},
        "prefix": {
            name: accuracy(key for keys in groups[: at + 1] for key in keys)
            for at, name in enumerate(cut)
        },
    }


def _parts(model: nn.Module, order: list[str], head: str | None) -> dict[str, list[str]]:
    keys, modules = list(model.state_dict()), dict(model.named_modules())
    linear = [name for name in order if isinstance(modules[name], nn.Linear)]
    head = head or next(reversed(linear), None)
    norm = [key for key in keys if isinstance(modules.get(key.rpartition(".")[0]), NORMS)]
    parts = {
        "head": [key for key in keys if key.startswith(f"{head}.")],
        "norm": norm,
        "norm statistics": [key for key in norm if ".running_" in key],
    }
    return {"nothing": [], **{name: own for name, own in parts.items() if own}, "everything": keys}


def _execution_order(model: nn.Module, example: Tensor) -> list[str]:
    order: list[str] = []

    def note(name: str, module: nn.Module, *_: Any) -> None:
        # Attention uses its output projection without calling it.
        inner = module.named_children() if isinstance(module, nn.MultiheadAttention) else ()
        order.extend([name, *(f"{name}.{child}" for child, _ in inner)])

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(note, name)))
        model(example)
    return order


@contextmanager
def _replaced(own: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> Iterator[None]:
    kept = {key: own[key].clone() for key in other}
    try:
        for key, tensor in other.items():
            own[key].copy_(tensor)
        yield
    finally:
        for key, tensor in kept.items():
            own[key].copy_(tensor)
