"""What every strategy has to satisfy, with no code of its own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import pytest
import torch
from torch import Tensor, nn

from fedpeel import client_app
from fedpeel.config import sources
from fedpeel.errors import InputError
from fedpeel.models import select
from fedpeel.models.parts import ties
from fedpeel.runs.reader import Run
from fedpeel.strategies import STRATEGIES
from fedpeel.strategies.payload import Payload
from fedpeel.strategies.traits import declared_payload
from fedpeel.testing import harness
from fedpeel.testing.device import stand_in_device
from fedpeel.testing.grids import Lossy, Reordering, Tapped
from fedpeel.testing.harness import assert_same, bits, committed
from fedpeel.testing.privacy import found_in
from fedpeel.text import listed
from fedpeel.trained import SavedRun, load
from fedpeel.transport.engines import InlineGrid
from fedpeel.trees import leaves, size_in_bytes

# Three clients with two classes each, two of them a round: each lacks classes and sits rounds out.
_HARD = {"partition": "pathological", "clients": 3, "fraction": 0.67, "rounds": 4}
_HARD |= {"data.limit": 96, "batch-size": 12, "evaluate.every": 2, "analysis.every": 2}
_HARD |= {"evaluate.all-clients": True}
_UNMEASURED = _HARD | {"evaluate.every": 9, "analysis.every": 0}
_BRIEF = _UNMEASURED | {"data.limit": 48, "fraction": 1, "rounds": 2}
_SHORT = {"data.limit": 96, "rounds": 3, "batch-size": 6, "evaluate.every": 9, "analysis.every": 9}
_TOYS = "fedpeel.testing.toys"
_TASKS: dict[str, tuple[dict[str, Any], str, float]] = {
    "regression": ({"data": f"{_TOYS}:numbers", "lr": 0.04}, "r2", 0.1),
    "multilabel": ({"data": f"{_TOYS}:labels", "lr": 0.2}, "auroc", 0.7),
    "segmentation": (
        {"data": f"{_TOYS}:masks", "model": "unet", "model.widths": [4], "lr": 0.3},
        "dice",
        0.6,
    ),
}
"""The settings, and a score that no constant answer reaches."""

Play = Callable[..., Run]


class StrategyContract:
    """Subclass it under a name that starts with `Test`, and set `strategy`.

    The experiment has four classes of 8×8 images in three domains, and a small network with
    BatchNorm and dropout. `settings` changes it, with the keys of `fedpeel.run`.
    """

    strategy: ClassVar[Any]
    settings: ClassVar[dict[str, Any]] = {}
    tasks: ClassVar[tuple[str, ...]] = ()
    """Those of regression, multilabel and segmentation that it has to learn, or to refuse."""
    _network: ClassVar[str] = "fedpeel.testing.toys:network"
    """It takes `tied`."""

    @pytest.fixture(scope="class")
    @classmethod
    def play(cls, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Play]:
        def run(grid: InlineGrid | None = None, **changes: Any) -> Run:
            flat = harness.TINY | {"out": str(tmp_path_factory.mktemp("run"))}
            for table in ({"strategy": cls.strategy, "model": cls._network}, cls.settings, changes):
                flat = sources.override(flat, sources.flatten(table))
            return harness.play(flat, grid)

        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FEDPEEL_CACHE", str(tmp_path_factory.getbasetemp() / "fedpeel-cache"))
            yield run

    @pytest.fixture(scope="class")
    @classmethod
    def tapped(cls) -> Tapped:
        return Tapped()

    @pytest.fixture(scope="class")
    @classmethod
    def usual(cls, play: Play, tapped: Tapped) -> Run:
        return play(tapped, **_HARD)

    def test_it_learns_well_above_chance(self, play: Play) -> None:
        run = play(rounds=6, epochs=2, analysis={"every": 0}, evaluate={"every": 9})
        assert (run.accuracy["pre"] or 0) > 0.6  # chance is 0.25
        assert (run.accuracy["post"] or 0) > 0.45

    def test_it_learns_the_other_tasks_or_refuses_them_before_any_work(self, play: Play) -> None:
        for task in self.tasks:
            settings, metric, least = _TASKS[task]
            with _unless_refused_for("one class for each sample", "linear head") as refusal:
                run = play(task=task, **_SHORT | settings)
                assert set(run.clients.status) == {"ok"}, task
                assert max(run.score(metric, at) or 0 for at in ("pre", "post")) > least, task
                assert not run.layers.dropna(subset="value").empty, task
            assert "is saved as of round" not in "".join(refusal), task

    def test_it_survives_partial_participation_and_missing_classes(self, usual: Run) -> None:
        assert set(usual.clients.status) == {"ok"}
        assert set(usual.clients["round"]) == {1, 2, 3, 4}
        measured = usual.clients.query("round % 2 == 0")
        assert measured[["accuracy_pre", "accuracy_post", "loss"]].notna().all(axis=None)
        assert set(committed(usual).exports) == set(usual.partition.client)

    def test_order_repetition_and_reused_workers_change_no_bit(
        self, play: Play, usual: Run
    ) -> None:
        assert_same(play(Reordering(client_app.app), **_HARD), usual)

    def test_stopping_and_going_on_changes_no_bit(self, play: Play, usual: Run) -> None:
        assert_same(harness.go_on(play(**_HARD | {"rounds": 2}).path, rounds=4), usual)

    def test_measuring_changes_no_bit(self, play: Play, usual: Run) -> None:
        run = play(**_UNMEASURED)
        assert bits(run) == bits(usual)
        assert run.layers.empty
        assert set(run.clients.dropna(subset="accuracy_pre")["round"]) == {4}

    def test_a_rejected_reply_leaves_no_trace(self, play: Play, usual: Run) -> None:
        rejected, unasked = (play(Lossy(what), **_UNMEASURED) for what in ("reply", "request"))
        assert bits(rejected) == bits(unasked) != bits(usual)
        assert rejected.clients.status.str.startswith("non-finite").sum() == 1

    def test_what_stays_with_a_client_is_in_no_message(self, usual: Run, tapped: Tapped) -> None:
        strategy = STRATEGIES.build(usual.settings["strategy"])
        down = [leaf for _, sent, _ in tapped.exchanges for leaf in leaves(sent)]
        up = [leaf for reply in tapped.replies for leaf in leaves(reply.payload)]
        assert tapped.private or (strategy.shared == "model" and not strategy.private)
        own = [path for path, _ in tapped.private if path.startswith(f"modules/{strategy.shared}/")]
        assert not {at.split("/")[-1] for at in own} & {at.split("/")[-1] for at, _ in down + up}

        def is_declared(path: str) -> bool:
            part, key, *_ = path.split("/")
            return part == "state" and key in (strategy.payload or Payload()).state

        secrets = [(path, tensor) for path, tensor in tapped.private if not is_declared(path)]
        runtime = SavedRun(usual.path).site
        for name, share in runtime.shares.items():
            batches = (batch for split in share for batch in runtime.batches(name, split))
            secrets += [(f"a sample of {name}", x) for batch in batches for x in batch.inputs]
        found = found_in(tapped.replies, secrets, [tensor for _, tensor in down])
        assert not found, (
            f"Sent: {listed(found)}. If a `state` key is to travel, add it to `payload.state`."
        )

    def test_its_replies_hold_only_declared_keys(self, usual: Run, tapped: Tapped) -> None:
        payload = declared_payload(STRATEGIES.build(usual.settings["strategy"]))
        if payload is None:
            pytest.skip("The strategy declares no `payload`, so its clients may send any key.")
        sent = {key for _, _, answer in tapped.exchanges for key in answer}
        undeclared = sorted(sent - {"weights", *payload.keys})
        assert not undeclared, f"Add {listed(undeclared)} to `payload.keys`."

    def test_the_bytes_recorded_are_those_that_travelled(self, usual: Run, tapped: Tapped) -> None:
        assert usual.summary["bytes_down"] == sum(
            size_in_bytes(each[1]) for each in tapped.exchanges
        )
        assert usual.summary["bytes_up"] == sum(size_in_bytes(each[2]) for each in tapped.exchanges)

    def test_the_analysis_covers_every_client_of_its_rounds(self, usual: Run) -> None:
        values = usual.layers.dropna(subset="value").groupby(["round", "client"])
        assert len(values) == len(usual.clients.query("round % 2 == 0"))
        for _, rows in values:
            found = set(zip(rows.metric, rows.stage, strict=True))
            assert found >= {("within_variance", "pre"), ("within_variance", "post")}
            assert found >= {
                ("alignment", "post"),
                ("feature_mse", "pair"),
                ("parameter_l1", "pair"),
            }

    def test_a_loaded_model_scores_what_was_recorded(self, usual: Run) -> None:
        rows = usual.metrics
        rows = rows[(rows.stage == "final") & (rows.metric == "accuracy") & (rows.client != "")]
        saved, rows = SavedRun(usual.path), rows[rows.split == "test"]
        assert set(rows.client) == set(usual.partition.client)
        for client, recorded in zip(rows.client, rows.value, strict=True):
            model = load(usual.path, client=client)
            right = [model(x).argmax(1) == y for x, y, _ in saved.site.batches(client, "test")]
            assert float(torch.cat(right).double().mean()) == pytest.approx(recorded)

    def test_init_is_used_or_refused(self, play: Play) -> None:
        old = play(strategy="fedavg", **_BRIEF | {"rounds": 1, "seed": 1})
        given = SavedRun(old.path).network()
        matrices = [each for each in _matrices(given) if each in select(given, ("extractor",))]
        with _unless_refused_for("init"):
            new = play(init=str(old.path), **_BRIEF | {"rounds": 1, "lr": 1e-9})
            for client, model in _whole_models(new).items():
                lost = [at for at in matrices if not _holds(model, given.get_parameter(at), 0.5)]
                assert not lost, f"{client} did not start with the old run's {listed(lost)}."

    def test_frozen_weights_neither_change_nor_travel(self, play: Play, usual: Run) -> None:
        tapped, network = Tapped(), SavedRun(usual.path).site.make()
        name = _matrices(network)[:2][-1]
        with _unless_refused_for("frozen"):
            run = play(tapped, freeze=[name.rpartition(".")[0]], **_BRIEF)
            for client, model in _whole_models(run).items():
                frozen = [each for each in model.parameters() if not each.requires_grad]
                assert frozen, f"{client} has thawed {name}."
                assert _holds(model, network.get_parameter(name), 0), f"{client} changed {name}."
            sent = [at for _, *trees in tapped.exchanges for t in trees for at, _ in leaves(t)]
            assert not [at for at in sent if at.endswith((f"/{name}", f".{name}"))]

    def test_tied_weights_stay_tied_and_a_private_one_private(self, play: Play) -> None:
        tapped = Tapped()
        own = {} if "model" in self.settings else {"model.tied": True}
        with _unless_refused_for("tied"):
            run = play(tapped, **_BRIEF | own)
            saved = SavedRun(run.path)
            strategy, tied = saved.site.experiment.strategy, ties(saved.site.make())
            sent = {at for _, *trees in tapped.exchanges for t in trees for at, _ in leaves(t)}
            for client, model in _whole_models(run).items():
                assert len(ties(model)) >= len(tied), f"{client} has undone a tie."
                private = strategy.kept_home(model) if strategy.shared == "model" else set()
                for names in ties(model):
                    travelling = [name for name in names if f"weights/{name}" in sent]
                    assert not (travelling and private.intersection(names)), travelling

    def test_it_keeps_its_tensors_on_one_device(self, play: Play) -> None:
        with stand_in_device() as device:
            small = {"data.limit": 32, "evaluate.every": 2, "analysis.every": 0}
            run = play(device=device, partition="iid", clients=2, rounds=2, **small)
        assert set(run.clients.status) == {"ok"}
        assert run.clients.query("round == 2").accuracy_post.notna().all()
        assert set(committed(run).exports) == set(run.partition.client)


@contextmanager
def _unless_refused_for(*words: str) -> Iterator[list[str]]:
    """Bad input is found before any work, and the message must name the cause."""
    refusal: list[str] = []
    try:
        yield refusal
    except InputError as error:
        refusal.append(str(error))
        if not any(word in str(error) for word in words):
            raise


def _matrices(model: nn.Module) -> list[str]:
    return [name for name, each in model.named_parameters() if each.ndim > 1]


def _holds(model: nn.Module, tensor: Tensor, tolerance: float) -> bool:
    """Under whichever name. Two initialisations lie 1.4 norms apart."""
    alike = (each for each in model.parameters() if each.shape == tensor.shape)
    return any(each.dist(tensor) <= tolerance * tensor.norm() for each in alike)


def _whole_models(run: Run) -> dict[str, nn.Module]:
    """Of the first client and those of its variant. Others may have a part of the network."""
    saved = SavedRun(run.path)
    variants = {name: saved.site.variant(who) for name, who in saved.site.profiles.items()}
    first = next(iter(variants.values()))
    return {name: saved.network(name) for name in variants if variants[name] == first}
