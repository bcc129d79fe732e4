"""Families of different models. Clients take the members in turn, by their sorted names."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field

from fedpeel.config import Reference

Members = list[dict[str, Any]]
"""The `model` table of each member of a family."""
Ratio = Annotated[float, Field(gt=0, le=1)]


def cnn1_5() -> Members:
    """A family: the FedARA paper's CNN1 to CNN5."""
    return [{"name": f"cnn{number}"} for number in range(1, 6)]


def low_rank(
    base: Reference = "cnn1", ratios: tuple[Ratio, ...] = (1, 0.5, 0.35, 0.25, 0.15)
) -> Members:
    """A family: one model, factorised at several rank ratios as in FedARA."""
    return [{"name": base, "rank": ratio} for ratio in ratios]


def mixed(members: tuple[Reference, ...] = ("cnn", "small-convnet")) -> Members:
    """A family of the models that you list, which may be your own, with 512 features each."""
    return [{"name": name, "features": 512} for name in members]


def _extractors(*names: str) -> Callable[..., Members]:
    def members(small_stem: bool = True) -> Members:
        stems = [{} if name == "cnn" else {"small-stem": small_stem} for name in names]
        return [table | stem for table, stem in zip(mixed(names), stems, strict=True)]

    members.__doc__ = (
        f"A family with CIFAR stems and 512 features: {', '.join(names)}.\n\n"
        "With `small-stem=false` they keep their ImageNet stems."
    )
    return members


_FOUR = ("cnn", "googlenet", "mobilenet-v2", "resnet18")
_DEEP = ("resnet34", "resnet50", "resnet101", "resnet152")

FAMILIES: dict[str, Callable[..., Members]] = {
    "cnn1-5": cnn1_5,
    "low-rank": low_rank,
    "htfe2": _extractors("cnn", "resnet18"),
    "htfe3": _extractors("resnet10", "resnet18", "resnet34"),
    "htfe4": _extractors(*_FOUR),
    "htfe8": _extractors(*_FOUR, *_DEEP),
    "htfe9": _extractors("resnet4", "resnet6", "resnet8", "resnet10", "resnet18", *_DEEP),
    "mixed": mixed,
}
