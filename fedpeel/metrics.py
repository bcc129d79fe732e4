"""A score's name, with which way is better and how it is written."""

from collections.abc import Mapping
from typing import Any, Self

from fedpeel.text import percent, points

_SHARES = ("accuracy", "macro-f1", "auroc", "-auprc", "-r2", "-dice", "-iou", "-recall")
_BUILT_IN = {*("accuracy", "balanced-accuracy", "macro-f1", "auroc", "auprc")}
_BUILT_IN |= {"r2", "rmse", "mae", "dice", "iou"}


class Metric(str):
    """A share is written in percent, and its changes in points. Any other score is as it is."""

    lower_is_better: bool

    def __new__(cls, name: str, lower_is_better: bool = False) -> Self:
        metric = super().__new__(cls, name)
        metric.lower_is_better = lower_is_better or name in ("rmse", "mae")
        return metric

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """An experiment's headline. A user's function gives its own name, if that is free."""
        given = str(settings.get("metric", "accuracy"))
        home, _, name = given.partition("#")[0].rpartition(":")
        name = name.rpartition(".")[2]
        name = f"{name}-own" if home and name in _BUILT_IN else name
        return cls(name, bool(settings.get("lower-is-better")))

    @property
    def is_share(self) -> bool:
        return f"-{self}".endswith(_SHARES)

    @property
    def sign(self) -> int:
        """Times a score, it is higher where that is better."""
        return -1 if self.lower_is_better else 1

    @property
    def factor(self) -> int:
        return 100 if self.is_share else 1

    @property
    def label(self) -> str:
        return f"{self} (%)" if self.is_share else str(self)

    @property
    def best(self) -> str:
        return "lowest" if self.lower_is_better else "highest"

    def text(self, score: float | None) -> str:
        return percent(score) if self.is_share or score is None else self.number(score)

    def number(self, score: float, sign: str = "") -> str:
        """Without a unit."""
        if score != score:
            return "–"
        if self.is_share:
            return points(score, sign)
        return f"{score:{sign},.0f}" if 1e3 <= abs(score) < 1e12 else f"{score:{sign}z.4g}"

    def change(self, difference: float, sign: str = "") -> str:
        return self.number(difference, sign) + " points" * self.is_share
