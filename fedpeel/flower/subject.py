"""The app's model and test samples, which each process builds once for an analysis."""

import copy
import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from flwr.app import Context
from torch import Tensor, nn

from fedpeel.analysis.loaders import Batch
from fedpeel.analysis.subspaces import Subspaces
from fedpeel.errors import InputError, located
from fedpeel.flower.samples import MOST_BYTES, Samples
from fedpeel.randomness import generator_states, seeded
from fedpeel.training.hardware import breaks_in_channels_last, suits_channels_last

_CHECKED_SAMPLES, _MOST_GAP, _ROUNDING = 8, 0.05, 1e-4
ModelSource = Callable[..., nn.Module] | nn.Module
DataSource = Callable[[Context], Iterable[Any]]


@dataclass
class _Cache:
    model: nn.Module | None = None
    samples: dict[int, Samples] = field(default_factory=dict)
    """By node, as many as `MOST_BYTES` hold."""
    subspaces: Subspaces = field(default_factory=dict)
    laid_out: nn.Module | None = None
    """The model whose memory layout has been chosen."""


@lru_cache(maxsize=1)
def _cache(run: str) -> _Cache:
    """Return this process's cache. It is not in the mod, which Ray may copy for each message."""
    return _Cache()


class Subject:
    """What one client is measured with."""

    def __init__(self, model: ModelSource, data: DataSource, context: Context, run: str) -> None:
        self._data, self._context, self._cache = data, context, _cache(run)
        self.subspaces = self._cache.subspaces
        self.model = self._built(model)
        """fedpeel's own instance, into which weights are loaded."""
        self.model.eval()

    def samples(self) -> Samples:
        """Return the client's test samples. The model must have trained weights by now."""
        known, node = self._cache.samples, self._context.node_id
        if node in known:
            return known[node]
        samples, is_drawn = self._read(0)
        if is_drawn and not samples.are_those_of(self._read(1)[0]):
            raise InputError(
                "analysis_mod's `data` gives other samples on each call, so they may be ones that "
                "the app trains on. Seed the split inside that function, as the app does.",
                code="flower.data",
            )
        if sum(each.nbytes for each in (samples, *known.values())) <= MOST_BYTES:
            known[node] = samples
        return samples

    @torch.no_grad()
    def choose_layout(self, samples: Samples) -> None:
        """Store the filters channels-last, which is faster, if the outputs then stay the same."""
        model, filters = self.model, [each for each in self.model.parameters() if each.ndim == 4]
        if not filters or model is self._cache.laid_out:
            return
        self._cache.laid_out = model
        if breaks_in_channels_last(filters[0].device, model):
            return
        if not suits_channels_last(filters[0].device, lambda: sum(map(torch.numel, filters))):
            return
        batch = samples.batches(0, _CHECKED_SAMPLES)[0]
        expected, plain = _outputs(model, batch), [each.data for each in filters]
        for each in filters:
            each.data = each.data.to(memory_format=torch.channels_last)
        with suppress(Exception):  # such as that of a `view`
            if (_outputs(model, batch) - expected).norm() <= _ROUNDING * expected.norm():
                return
        for each, data in zip(filters, plain, strict=True):
            each.data = data

    def check_against(self, own: nn.Module) -> None:
        """Raise unless the app's model and fedpeel's, with the same weights, agree."""
        batch = self.samples().batches(0, _CHECKED_SAMPLES)[0]
        try:
            twin = copy.deepcopy(own)
            twin.eval()
            expected = _outputs(twin, batch)
        except Exception:  # a model that cannot be copied, or takes other inputs, tells nothing
            return
        gap = (_outputs(self.model, batch) - expected).norm()
        if gap > _MOST_GAP * expected.norm():
            raise InputError(
                "With the same weights, analysis_mod's `model` gives other outputs than the app's. "
                "Build it as the app does, in a function of `context` if need be.",
                code="flower.other-model",
            )

    def _read(self, attempt: int) -> tuple[Samples, bool]:
        """Return the samples, and whether `data` has drawn from a global random generator."""
        try:
            with seeded("data", attempt):
                before = generator_states()
                loader = self._data(self._context)
                is_drawn = generator_states() != before
            with seeded("loader"):
                return Samples.read(loader, self.model), is_drawn
        except Exception as error:
            raise InputError(
                f"{located(error).rstrip('.')}. analysis_mod's `data` must take the context and "
                "return one loader, whose batches the model takes as they are.",
                code="flower.data",
            ) from error

    def _built(self, source: ModelSource) -> nn.Module:
        """Return a copy, since even a function may return the very model that the app uses."""
        if not isinstance(source, nn.Module) and "context" in inspect.signature(source).parameters:
            return copy.deepcopy(source(context=self._context))
        if self._cache.model is None:
            self._cache.model = copy.deepcopy(source if isinstance(source, nn.Module) else source())
        return self._cache.model


def _outputs(model: nn.Module, batch: Batch) -> Tensor:
    with seeded("check"):  # some models drop units even in eval mode
        return batch.through(model).float()
