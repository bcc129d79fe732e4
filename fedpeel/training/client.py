"""A client as a strategy sees it, and the one local training loop."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn

from fedpeel.errors import InputError
from fedpeel.models import Layers, head_inputs, select
from fedpeel.models.parts import NO_HEAD, training_mode
from fedpeel.randomness import seeded
from fedpeel.tasks import Objective
from fedpeel.tasks.batch import Batch
from fedpeel.training import products
from fedpeel.training.augmentation import augmented
from fedpeel.training.batches import Batches
from fedpeel.training.dp_sgd import NoisyGradients
from fedpeel.training.eager import Fit
from fedpeel.training.loops import Loops
from fedpeel.training.noise import Mechanism
from fedpeel.training.recipe import Recipe
from fedpeel.trees import Tree, read_back


@dataclass(frozen=True)
class Profile:
    """What a strategy knows of a client."""

    index: int
    """Its position among the clients' sorted names."""
    name: str
    samples: int
    """The size of its training split."""
    model: str
    """The name of its model: of its own member, where `model` is a family."""


@dataclass(frozen=True)
class Step:
    """One forward pass."""

    client: "Client"
    index: int
    """Steps before this one in the same `fit`."""
    steps: int
    """Of the whole `fit`."""
    model: nn.Module
    batch: Batch
    output: Tensor
    task_loss: Tensor
    head_inputs: list[Tensor]

    @property
    def features(self) -> Tensor:
        """The input of the model's head."""
        if not self.head_inputs:
            raise InputError(NO_HEAD)
        return self.head_inputs[-1]


class _WatchedStep(Step):
    def __getattribute__(self, name: str) -> Any:
        if name == "index":
            self.client._loops.policy.index_is_read()
        return super().__getattribute__(name)


Loss = Callable[[Step], Tensor]


class StepHooks(Protocol):
    def loss(self, step: Step) -> Tensor: ...
    def gradients(self, step: Step) -> None: ...


@dataclass(eq=False)
class Client:
    """What a strategy's client hooks work on: its data, modules and state, and what it received."""

    round: int
    who: Profile
    data: Batches
    """The training split. No hook sees held-out samples."""
    modules: nn.ModuleDict
    state: Tree
    """Whatever the method wants to find again in the client's next round."""
    received: Tree
    _recipe: Recipe
    _hooks: StepHooks
    _seed: int
    _loops: Loops
    epochs_done: Counter[str] = field(default_factory=Counter)
    _class_shares: Sequence[float] = ()
    _losses: list[tuple[Tensor, int]] = field(default_factory=list)
    steps: int = 0
    """The optimiser's steps that `fit` has taken so far in this hook."""
    _mechanism: Mechanism | None = None
    """Of DP-SGD: the steps that its round has been charged for."""
    _secret: bytes = field(default=b"", repr=False)
    """Of DP-SGD: the key from which its batches and its noise follow."""

    @property
    def model(self) -> nn.Module:
        """The module whose `forward` is this client's prediction."""
        return self.modules["model"]

    @property
    def epochs(self) -> int:
        """Of a `fit` that is not told otherwise. Under `local-steps` the last may be cut short."""
        steps = self._recipe.local_steps
        return math.ceil(steps / len(self.data)) if steps else self._recipe.epochs

    @property
    def lr(self) -> float:
        """This round's learning rate, after the schedule."""
        return self._recipe.lr_in(self.round)

    @property
    def task_loss(self) -> float | None:
        """The mean over all samples that `fit` has trained on, or None if it has not run."""
        return self._read_back({})[1]

    def _read_back(self, tree: Tree) -> tuple[str | None, float | None]:
        """Return `first_non_finite(tree)` and `task_loss`, waiting for a GPU only once."""
        path, totals = read_back(tree, [total for total, _ in self._losses])
        samples = sum(count for _, count in self._losses)
        return path, sum(totals) / samples if samples else None

    def fit(
        self,
        modules: Sequence[str] = ("model",),
        *,
        only: Layers = (),
        loss: Loss | None = None,
        epochs: int | None = None,
        lr: float | Mapping[str, float] | None = None,
    ) -> None:
        """Train `modules`, or `only` some parts of them, with a fresh optimiser.

        The first module makes each `Step`. `loss` stands in for the strategy's own, and `epochs`
        and `lr`, which may go by module, for the experiment's. Randomness follows from how many
        epochs the first module has had, so training another one apart does not move its bits.
        """
        trained = [self.modules[name] for name in modules]
        if self._mechanism:
            if self.steps or loss or epochs is not None or len(trained) > 1:
                raise InputError("DP-SGD allows one `fit` a round, of one module and no `loss`.")
            self._fit_with_noise(modules[0], only, lr, self._mechanism)
            return
        recipe, data, run = self._recipe, self.data, self._objective
        most = recipe.local_steps if epochs is None else None
        epochs = self.epochs if epochs is None else epochs
        sizes = (data.sizes() * epochs)[:most]
        steps, kind = len(sizes), _WatchedStep if self._loops.replays else Step

        def backward(batch: Batch, index: int) -> Tensor:
            batch = self._augmented(batch)
            with self._precision():
                output, task_loss = run(trained[0], batch)
                step = kind(self, index, steps, trained[0], batch, output, task_loss, tapped[:])
                objective = (loss or self._hooks.loss)(step)
            objective.backward()
            self._finish_gradients(step, parameters)
            tapped.clear()
            return task_loss.detach()

        detour = data.labels.is_cpu and products.mkl_holds_back()
        with (
            in_training(trained, only) as parameters,
            head_inputs(trained[0]) as tapped,
            products.through_onednn() if detour else nullcontext(),
        ):
            groups = self._by_rate(parameters, lr)
            named = dict(zip(modules, trained, strict=True))
            fit = Fit(named, groups, data, sizes, backward, self._trees, repeats=loss is None)
            with self._loops.running(fit) as loop:
                for done in range(epochs):
                    epoch = self.epochs_done[modules[0]]
                    self.epochs_done[modules[0]] += 1
                    with seeded(self._seed, self.round, self.who.name, "epoch", epoch):
                        first = done * len(data)
                        loop.epoch(data.shuffled().first(steps - first), backward, first)
        self._losses.append((loop.total.clone(), sum(sizes)))
        self.steps += steps

    def _fit_with_noise(
        self, name: str, only: Layers, lr: float | Mapping[str, float] | None, mechanism: Mechanism
    ) -> None:
        """Train by DP-SGD. The strategy's hooks get the noisy gradient, and no sample."""
        model, hidden = self.modules[name], cast(Any, None)
        kind = _WatchedStep if self._loops.replays else Step

        def run_hooks(index: int) -> Tensor:
            zero = torch.zeros((), device=self.data.labels.device)
            step = kind(self, index, mechanism.steps, model, hidden, hidden, zero, [])
            if (penalty := self._hooks.loss(step)).requires_grad:
                penalty.backward()
            self._finish_gradients(step, parameters)
            return zero

        with in_training([model], only) as parameters:
            noisy = NoisyGradients(self._recipe, model, self.data)
            groups = self._by_rate(parameters, lr)
            noisy.fit(self._loops, groups, mechanism, self._secret, run_hooks, self._trees)
        self.steps += mechanism.steps

    def _trees(self) -> list[Tree]:
        return [self.state, self.received]

    @torch.no_grad()
    def _finish_gradients(self, step: Step, parameters: list[nn.Parameter]) -> None:
        for parameter in parameters:  # Adam, clipping and drift corrections need it whole
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
        self._hooks.gradients(step)
        if self._recipe.clip is not None:
            nn.utils.clip_grad_norm_(parameters, self._recipe.clip)

    def _augmented(self, batch: Batch) -> Batch:
        masks = self._recipe.task.target == "mask"
        return augmented(batch, self._recipe.augment, self.data.num_classes * masks)

    def step(self, batch: Batch, module: str = "model") -> Step:
        """A forward pass outside `fit`, in whichever mode the module is."""
        with head_inputs(self.modules[module]) as tapped:
            output, task_loss = self._objective(self.modules[module], batch)
        return Step(self, 0, 1, self.modules[module], batch, output, task_loss, tapped)

    def occasional(self) -> AbstractContextManager[None]:
        """Wraps work that only some steps do, so that its FLOPs are counted as often as it runs."""
        return self.data.meter.apart() if self.data.meter else nullcontext()

    @cached_property
    def _objective(self) -> Objective:
        return self._recipe.task.objective(self.data)

    def _by_rate(
        self, parameters: list[nn.Parameter], lr: float | Mapping[str, float] | None
    ) -> dict[float, list[nn.Parameter]]:
        own = lr if isinstance(lr, Mapping) else {}
        usual = self._recipe.lr if lr is None or isinstance(lr, Mapping) else lr
        rates = {each: own[name] for name in own for each in self.modules[name].parameters()}
        factor = self._recipe.schedule.factor(self.round)
        groups: dict[float, list[nn.Parameter]] = {}
        for parameter in parameters:
            groups.setdefault(rates.get(parameter, usual) * factor, []).append(parameter)
        return groups

    def _precision(self) -> Any:
        if self._recipe.precision != "bf16":
            return nullcontext()
        return torch.autocast(self.data.labels.device.type, torch.bfloat16)


@contextmanager
def in_training(modules: list[nn.Module], only: Layers) -> Iterator[list[nn.Parameter]]:
    """Put the modules in training mode, with all but `only` frozen for the time being."""
    paused: list[nn.Parameter] = []
    for module in modules:
        chosen = select(module, only)
        for name, parameter in module.named_parameters():
            if only and parameter.requires_grad and name not in chosen:
                parameter.requires_grad_(False)
                paused.append(parameter)
        training_mode(module)
    try:
        parameters = [each for each in nn.ModuleList(modules).parameters() if each.requires_grad]
        if not parameters:
            raise InputError("Nothing is left to train: `freeze` fewer layers.")
        yield parameters
    finally:
        for parameter in paused:
            parameter.requires_grad_(True)
