"""A reply's measurements as integer tensors that add up over sites, and the way back.

Each tensor's key says what it is, so only tensors of one meaning and shape are ever added.
"""

import json
import math
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

import torch
from torch import Tensor

from fedpeel.analysis.attribution import Restorations
from fedpeel.analysis.paired import Discordant, Paired
from fedpeel.data.subgroups import Subgroup
from fedpeel.tasks.scores import packed, unpacked
from fedpeel.transport.messages import (
    EvaluateReply,
    MeasuringReply,
    Message,
    Reply,
    StudyReply,
    TrainReply,
)
from fedpeel.trees import Tensors, Tree

POOLED = "pooled"
"""The key of a reply's payload under which the masked tensors travel."""
ALL_DOMAINS = "-1"
"""The domain of statistics that are summed over domains, since a domain may be one site."""
_STEPS = 2**52  # of a fraction, so that 2,048 sites' fractions fit into 64 bits
_Term = tuple[list[Any], Tensor]


def group_of(key: str) -> str:
    """Return the group of a tensor. All of a group are added over the same sites."""
    return str(json.loads(unquote(key))[1])


def terms_of(reply: Message[Reply], samples: int) -> Tensors:
    """Return a reply's measurements as terms. Its loss is weighted by `samples`."""
    terms = {}
    for meaning, values in _measurements(reply, samples):
        if is_real := values.is_floating_point():
            whole = values.floor()
            values = torch.stack([whole, ((values - whole) * _STEPS).round()])
        terms[quote(json.dumps([is_real, *meaning]), safe="")] = values.long()
    return terms


def replies_of(total: Tensors) -> list[Message[Reply]]:
    """Return the replies that one site with all the sites' samples would have sent."""
    statistics, layers = Tree(), Tree()
    fields: dict[str, Any] = {}
    decoded = [(json.loads(unquote(key)), values) for key, values in total.items()]
    for (is_real, _, what, *place), values in sorted(decoded, key=lambda pair: pair[0][2:5]):
        if is_real:
            values = values[0].double() + values[1].double() / _STEPS
        if what == "score":
            stage, split, name = place
            domains = statistics.setdefault(stage, {}).setdefault(split, {})
            domains.setdefault(ALL_DOMAINS, {})[name] = packed(values)
        elif what == "layer":
            stage, _, layer, metrics = place
            means = (None if math.isnan(at) else at for at in (values[0] / values[1]).tolist())
            layers.setdefault(stage, {})[layer] = dict(zip(metrics, means, strict=True))
        else:
            fields[what] = _decoded(what, place, values)
    kinds = TrainReply, EvaluateReply, StudyReply
    headers = [
        kind(**{at: fields[at] for at in fields if at in kind.model_fields}) for kind in kinds
    ]
    return [*map(Message, headers), Message(MeasuringReply(layers=layers), {}, statistics)]


def _measurements(reply: Message[Reply], samples: int) -> Iterator[_Term]:
    header, is_study = reply.header, isinstance(reply.header, StudyReply)
    for stage, splits in reply.statistics.items():
        for key, domains in splits.items():
            split = Subgroup.of(key)[0]
            group = "studies" if is_study else f"{'pre' if stage == 'pre' else 'post'}/{split}"
            for name, values in unpacked(domains[ALL_DOMAINS]).items():
                dense = values.to_dense()
                wide = dense.double() if dense.is_floating_point() else dense
                yield [group, "score", stage, key, name], wide
    for stage, layers in header.layers.items() if isinstance(header, MeasuringReply) else ():
        for depth, (layer, found) in enumerate(layers.items()):
            values = _reals([math.nan if each is None else each for each in found.values()])
            sums = torch.stack([values.nan_to_num(0, 0, 0), values.isfinite()])
            yield (
                ["studies" if is_study else "analysis", "layer", stage, depth, layer, [*found]],
                sums,
            )
    if isinstance(header, TrainReply) and header.task_loss is not None:
        yield ["loss", "task_loss"], _reals([header.task_loss * samples, samples])
    if isinstance(header, EvaluateReply):
        for field in ("discordant", "paired"):
            if counts := getattr(header, field):
                yield ["pre/test", field], _reals(counts)
    if isinstance(header, StudyReply):
        for field in ("restorations", "decomposition"):
            if found := getattr(header, field):
                yield ["studies", field, found.names, found.inside, bool(found.sums)], _flat(found)


def _flat(found: Restorations) -> Tensor:
    zeros = [0.0] * len(found.names)
    rows = [*found.both_right, *(found.excess or [zeros] * len(zeros)), found.sums or zeros]
    return torch.cat([_reals(rows).flatten(), _reals([found.samples, found.repeats])])


def _decoded(field: str, place: list[Any], values: Tensor) -> object:
    if field == "task_loss":
        return float(values[0] / values[1])
    if field in ("discordant", "paired"):
        first, second, samples, excess, repeats = values.tolist()
        if field == "discordant":
            return Discordant(int(first), int(second), int(samples), excess, int(repeats))
        return Paired(first, second, int(samples), excess, int(repeats))
    names, inside, has_sums = place
    both_right, excess, sums = values[:-2].view(-1, len(names)).split(len(names))
    samples, repeats = values[-2:].long().tolist()
    return Restorations(
        list(map(tuple, names)),
        (both_right if has_sums else both_right.long()).tolist(),
        samples,
        list(map(tuple, inside)),
        sums[0].tolist() if has_sums else [],
        excess.tolist() if repeats else [],
        repeats,
    )


def _reals(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)
