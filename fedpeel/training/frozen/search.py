"""Finding a model's frozen prefix by watching it run, and testing that it can be skipped."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from fedpeel.analysis.kinds import is_inside
from fedpeel.models.parts import training_mode
from fedpeel.randomness import generator_states, seeded
from fedpeel.training.flops import FlopMeter
from fedpeel.training.frozen.prefix import INPUT, Cut, Output, Prefix
from fedpeel.training.tracing import Observer, flattened

TRIAL_SAMPLES = 5
_LEAST_FLOPS_A_BYTE = 100  # below this, computing a value is as quick as reading it from a disk
_STORABLE = (torch.float32, torch.float64, torch.int64, torch.bool)


@torch.no_grad()
def find_prefix(model: nn.Module, frozen: Collection[str], inputs: Tensor) -> Prefix | None:
    """Return the layers that run before anything trainable or random, if skipping them pays.

    `frozen` holds the state-dict names that never change. The search may alter the buffers.
    """
    before = _attributes(model)
    prefix = _watched(training_mode(model), frozen, inputs)
    # A model that leaves a tensor in an attribute may have a loss that reads it from there.
    if prefix is None or [*map(id, _attributes(model))] != [*map(id, before)]:
        return None
    options = _reduced(prefix, model.eval(), inputs)
    prefix = min(options, key=lambda option: option.bytes, default=None)
    if prefix is None or not _holds_in_training_and_for_each_sample(prefix, model, inputs):
        return None
    flops = _flops(prefix, model.eval(), inputs)
    return replace(prefix, flops=flops) if flops >= _LEAST_FLOPS_A_BYTE * prefix.bytes else None


class _Watch(Observer):
    """Notes the modules that finish before a pass reads a changing tensor or draws a number."""

    def __init__(self, changing: set[int], samples: int) -> None:
        super().__init__()
        self._changing, self._samples = changing, samples
        self._generators = generator_states()
        self._over = False
        self.calls: Counter[str] = Counter()
        self.inputs: dict[str, Cut] = {}
        self.outputs: dict[str, Output | None] = {}

    def observe(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        given = flattened([*args, *kwargs.values()])
        self._over = self._over or not self._changing.isdisjoint(map(id, given))

    def enter(self, name: str, _: nn.Module, args: Any) -> None:
        self.calls[name] += 1
        if self._is_in_prefix() and args and self._has_rows(args[0]):
            self.inputs[name] = Cut.of(name, INPUT, args[0])

    def leave(self, name: str, module: nn.Module, _: Any, output: Any) -> None:
        held = map(id, (*module.parameters(), *module.buffers()))
        if not (self._is_in_prefix() and self._changing.isdisjoint(held)):
            return
        leaves, structure = tree_flatten(output)
        self.outputs[name] = None
        if all(each is None or self._has_rows(each) for each in leaves):
            cuts = (None if t is None else Cut.of(name, at, t) for at, t in enumerate(leaves))
            self.outputs[name] = Output(structure, tuple(cuts))

    def _is_in_prefix(self) -> bool:
        self._over = self._over or generator_states() != self._generators
        return not self._over

    def _has_rows(self, value: Any) -> bool:
        plain = isinstance(value, Tensor) and not (value.is_sparse or value.is_nested)
        return plain and value.dtype in _STORABLE and value.shape[:1] == (self._samples,)


def _watched(model: nn.Module, frozen: Collection[str], inputs: Tensor) -> Prefix | None:
    """Return the widest candidate: the prefix with every tensor that it gives as `kept`."""
    modules = {name: module for name, module in model.named_modules() if name}
    tensors = model.state_dict(keep_vars=True)
    changing = {id(tensors[name]) for name in tensors if name not in frozen}
    with seeded("prefix"), ExitStack() as hooks:
        watch = _Watch(changing, len(inputs))
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_pre_hook(partial(watch.enter, name)))
            hooks.enter_context(module.register_forward_hook(partial(watch.leave, name)))
        with watch:
            model(inputs.clone())
    covered = frozenset(name for name in modules if is_inside(name, watch.outputs))
    able = {name: own for name, own in watch.outputs.items() if own and watch.calls[name] == 1}
    skipped = {name: able[name] for name in able if not is_inside(name, able.keys() - {name})}
    if not skipped or any(_is_altered(modules[name]) for name in covered):
        return None
    kept = [cut for output in skipped.values() for cut in output.leaves if cut]
    # The first trained module may need only part of the frozen output, such as a class token.
    for name, cut in watch.inputs.items():
        if watch.calls[name] == 1 and not any(is_inside(each, [name]) for each in covered):
            kept.append(cut)
            break
    return Prefix(skipped, tuple(kept), covered)


def _reduced(prefix: Prefix, model: nn.Module, inputs: Tensor) -> Iterator[Prefix]:
    """Yield the prefix with only the `kept` tensors that are needed, with and without `dense`."""
    wanted, values = _output(model, inputs), prefix.record(model, inputs)
    if not values:
        return
    recorded = dict(zip(prefix.kept, values, strict=True))

    def suffices(option: Prefix) -> bool:
        return _gives(wanted, option, model, inputs, [recorded[cut] for cut in option.kept])

    for option in filter(suffices, (prefix, replace(prefix, dense=True))):
        for cut in (cut for cut in prefix.kept if cut.dtype.is_floating_point):
            fewer = replace(option, kept=tuple(each for each in option.kept if each != cut))
            if fewer.kept and suffices(fewer):
                option = fewer
        trimming = replace(option, trims=inputs.ndim > 3)
        yield trimming if suffices(trimming) else option


def _holds_in_training_and_for_each_sample(
    prefix: Prefix, model: nn.Module, inputs: Tensor
) -> bool:
    values, some = prefix.record(model.eval(), inputs), prefix.record(model, inputs[1:3])
    if values is None or some is None:
        return False
    if not all(_is_close(part, whole[1:3]) for whole, part in zip(values, some, strict=True)):
        return False
    return _gives(_output(training_mode(model), inputs), prefix, model, inputs, values)


def _gives(
    wanted: Tensor, prefix: Prefix, model: nn.Module, inputs: Tensor, values: list[Tensor]
) -> bool:
    """Return whether the model gives the `wanted` output without running its prefix."""
    with suppress(Exception), prefix.skipping(dict(model.named_modules()), values):
        return _is_close(_output(model, prefix.trimmed(inputs)), wanted)
    return False


def _is_close(found: Tensor, wanted: Tensor) -> bool:
    if found.shape != wanted.shape:
        return False
    found, wanted = found.cpu().double(), wanted.cpu().double()
    return found.allclose(wanted, rtol=0, atol=1e-4 * float(wanted.nan_to_num().abs().max()))


def _flops(prefix: Prefix, model: nn.Module, inputs: Tensor) -> int:
    """Return the FLOPs that skipping the prefix saves for one sample."""
    whole, rest = FlopMeter(), FlopMeter()
    values = prefix.record(model, inputs)
    with whole.apart():
        _output(model, inputs)
    with rest.apart(), prefix.skipping(dict(model.named_modules()), values or ()):
        _output(model, inputs)
    return (whole.total - rest.total) // len(inputs)


def _output(model: nn.Module, inputs: Tensor) -> Tensor:
    with seeded("prefix"):
        output: Tensor = model(inputs.clone())
    return output


def _is_altered(module: nn.Module) -> bool:
    """Return whether other code runs with the module, which skipping it would leave out."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def _attributes(model: nn.Module) -> list[Tensor]:
    """Return the tensors that the modules hold, as attributes or in their lists and dicts."""
    values = (value for module in model.modules() for value in vars(module).values())
    items = flattened([list(each.values()) if isinstance(each, dict) else each for each in values])
    return [each for each in items if isinstance(each, Tensor)]
