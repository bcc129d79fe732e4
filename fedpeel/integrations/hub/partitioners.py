"""Offers the partitioners of flwr-datasets as partitions, as in `partition=flwr-dirichlet`."""

import inspect
import re
from functools import cache
from typing import Any, ClassVar

import numpy as np
from pydantic import create_model

from fedpeel.config import code
from fedpeel.data.partitions import NOBODY, Partition, Pool
from fedpeel.data.source import UNLABELLED, Rows
from fedpeel.errors import InputError, describe
from fedpeel.integrations.hub.data import optional
from fedpeel.text import suggest

_SHORT, _MODULE = "flwr-", "flwr_datasets.partitioner"
_SUPPLIED = ("num_partitions", "seed")


class Partitioner(Partition):
    """The base of partitions that wrap a partitioner, whose arguments become their settings."""

    reference: ClassVar[str]
    partitioner: ClassVar[Any]
    leaves_some_out = True

    @property
    def name(self) -> str:
        return self.reference

    def names(self, pool: Pool, clients: int | None) -> list[str]:
        count = len(self._members(pool, clients or 10, seed=self.seed or 0, count_only=True))
        if clients not in (None, count):
            raise InputError(
                f"partition={self.name} makes {count} clients: leave out `clients`.",
                code="partition.client-count",
            )
        return super().names(pool, count)

    def assign(self, pool: Pool, clients: int, rng: np.random.Generator) -> Rows:
        owners = np.full_like(pool.labels, NOBODY)
        for client, members in enumerate(self._members(pool, clients, int(rng.integers(2**31)))):
            if (owners[members] != NOBODY).any():
                raise InputError(
                    f"partition={self.name} gives one sample to two clients.",
                    code="partition.bad-assignment",
                )
            owners[members] = client
        return owners

    def _members(self, pool: Pool, clients: int, seed: int, count_only: bool = False) -> list[Rows]:
        """Return each client's entries of the pool. With `count_only`, they are left empty."""
        arguments = {key: value for key, value in self if key != "seed"}
        by = arguments.get("partition_by")
        if by not in (None, "label", "domain"):
            raise InputError(
                f"partition.partition-by is `label` or `domain`. To deal by the column `{by}`, "
                f"write data.domain={by} partition.partition-by=domain.",
                code="data.bad-setting",
            )
        if by == "label" and (pool.labels == UNLABELLED).any():
            raise InputError(
                f"partition={self.name} deals by class, but some samples have none.",
                code="partition.needs-labels",
            )
        accepted = inspect.signature(self.partitioner).parameters
        supplied = zip(_SUPPLIED, (clients, seed), strict=True)
        arguments |= {key: value for key, value in supplied if key in accepted}
        arguments |= {key: np.array(arguments[key]) for key in arguments if key.endswith("_array")}
        # Several partitioners cut the rows in the order given, and a folder's are sorted by class.
        rows = np.random.default_rng(seed).permutation(len(pool.labels))
        columns = {"row": rows, "label": pool.labels[rows], "domain": pool.domains[rows]}
        try:
            partitioner = self.partitioner(**arguments)
            partitioner.dataset = optional("datasets", self.name).Dataset.from_dict(columns)
            return [
                rows[:0] if count_only else np.array(partitioner.load_partition(at)[:]["row"], int)
                for at in range(partitioner.num_partitions)
            ]
        except Exception as error:
            raise InputError(
                f"partition={self.name} failed: {describe(error)}", code="partition.failed"
            ) from None


def partition_for(name: Any) -> type[Partition] | None:
    """Return the partition for a name, reference or class of flwr-datasets, or else None."""
    found = name
    if isinstance(name, str) and re.fullmatch(rf"({_SHORT}|{_MODULE}:)[\w-]+", name):
        found = _flowers(name)
    elif isinstance(name, str) and code.is_reference(name):
        found = code.load(name)
    ancestors = found.__mro__ if inspect.isclass(found) else ()
    if any(ancestor.__module__.startswith(_MODULE) for ancestor in ancestors):
        return _adapted(found)
    return None


def _short_name(name: str) -> str:
    return re.sub("(?<=[a-z])(?=[A-Z])", "-", name.removesuffix("Partitioner")).lower()


def _flowers(name: str) -> Any:
    """Return the partitioner class of flwr-datasets that has this short or long name."""
    module = optional(_MODULE, f"partition={name}")
    # A vertical partitioner deals out columns, and here every client has them all.
    usable = {
        _short_name(own): getattr(module, own)
        for own in module.__all__
        if own != "Partitioner" and not own.startswith("Vertical")
    }
    wanted = _short_name(name.removeprefix(_SHORT).rpartition(":")[2])
    if wanted not in usable:
        advice = suggest(_SHORT + wanted, (_SHORT + each for each in usable))
        raise InputError(
            f"flwr-datasets has no `{name}` that deals out rows. {advice}",
            code="settings.unknown-name",
        )
    return usable[wanted]


@cache
def _adapted(partitioner: Any) -> type[Partitioner]:
    """Return a partition class with one field for each argument of the partitioner."""
    fields: dict[str, Any] = {
        key: (Any, ... if parameter.default is parameter.empty else parameter.default)
        for key, parameter in inspect.signature(partitioner).parameters.items()
        if key not in _SUPPLIED and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    }
    if "partition_by" in fields:
        fields["partition_by"] = (str, "domain" if "NaturalId" in partitioner.__name__ else "label")
    adapted = create_model(
        partitioner.__name__,
        __base__=Partitioner,
        __doc__=(inspect.getdoc(partitioner) or "").partition("\n")[0],
        **fields,
    )
    adapted.partitioner = partitioner
    adapted.reference = (
        _SHORT + _short_name(partitioner.__name__)
        if partitioner.__module__.startswith(_MODULE)
        else code.reference_to(partitioner)
    )
    return adapted
