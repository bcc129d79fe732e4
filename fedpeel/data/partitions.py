"""The partitions, which deal training samples out to clients."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from fedpeel.config import Catalogue, Component
from fedpeel.data.integrations import integration
from fedpeel.data.source import UNLABELLED, Rows
from fedpeel.errors import InputError
from fedpeel.text import listed

NOBODY = -1
"""The client index of a sample that no client gets."""


@dataclass(frozen=True)
class Pool:
    """The training samples that a partition deals out. With `data.group`, each entry is a group.

    Args:
        labels: Each entry's class index, or −1 if it has no label.
        domains: Each entry's index into `domain_names`.
        domain_names: The names of the domains. Data without domains has one empty name.

    Example:
        >>> in_first_domain = pool.domains == 0
    """

    labels: Rows
    """Each entry's class index, or −1 if it has no label."""
    domains: Rows
    """Each entry's index into `domain_names`."""
    domain_names: list[str]


class Partition(Component):
    """A way of dealing samples out to clients, such as a non-IID one.

    Subclass it and write `assign`. Fields become settings, such as `partition.alpha`.

    Example:
        >>> class ByClass(fedpeel.Partition):
        ...     def assign(self, pool, clients, rng):
        ...         return pool.labels % clients
        >>> run = fedpeel.run(partition=ByClass, clients=5)
    """

    seed: NonNegativeInt | None = None
    """The seed of `data.limit`, the partition and the splits. Default: the run's `seed`."""
    leaves_some_out: ClassVar[bool] = False
    """Whether `assign` may return −1 for a sample that no client gets."""

    def names(self, pool: Pool, clients: int | None) -> list[str]:
        """Return the names of the clients.

        Args:
            pool: The samples to deal out.
            clients: The `clients` setting, or None if it is not set.

        Returns:
            One distinct name per client. By default there are ten: `client-0` to `client-9`.
        """
        count = clients or 10
        return [f"client-{number:0{len(str(count - 1))}}" for number in range(count)]

    def assign(self, pool: Pool, clients: int, rng: np.random.Generator) -> Rows:
        """Return the client that gets each entry of the pool.

        Args:
            pool: The samples to deal out.
            clients: The number of clients.
            rng: The seeded generator to draw all random numbers from.

        Returns:
            An integer array with each entry's index into the list that `names` returned.
        """
        raise NotImplementedError

    def suited_to(self, has_domains: bool, seed: int) -> "Partition":
        """Return the partition to use on such data, with its seed filled in."""
        return self.model_copy(update={"seed": seed if self.seed is None else self.seed})


class Automatic(Partition):
    """Chooses `domain` if the data has domains, and `iid` otherwise."""

    def suited_to(self, has_domains: bool, seed: int) -> Partition:
        return (ByDomain if has_domains else IID)(seed=self.seed).suited_to(has_domains, seed)


class IID(Partition):
    """Gives each client an equal share, with the classes in the same proportions."""

    def assign(self, pool: Pool, clients: int, rng: np.random.Generator) -> Rows:
        return _in_turn(pool.labels, clients, rng)


class ByDomain(Partition):
    """Gives each client one domain. If clients outnumber domains, several share one evenly."""

    def names(self, pool: Pool, clients: int | None) -> list[str]:
        _require_domains(self, pool)
        return [
            name if count == 1 else f"{name}-{number:0{len(str(count - 1))}}"
            for name, count in zip(pool.domain_names, self._counts(pool, clients), strict=True)
            for number in range(count)
        ]

    def assign(self, pool: Pool, clients: int, rng: np.random.Generator) -> Rows:
        owners, first = np.zeros_like(pool.labels), 0
        order = np.argsort(pool.domains, kind="stable")
        members = np.split(order, np.bincount(pool.domains).cumsum()[:-1])
        for inside, count in zip(members, self._counts(pool, clients), strict=True):
            owners[inside] = first + _in_turn(pool.labels[inside], count, rng)
            first += count
        return owners

    def _counts(self, pool: Pool, clients: int | None) -> list[int]:
        """Return the number of clients of each domain. Larger domains get the extra ones."""
        domains = len(pool.domain_names)
        each, extra = divmod(clients or domains, domains)
        if each == 0:
            raise InputError(
                f"clients={clients} is fewer than the {domains} domains "
                f"({listed(pool.domain_names)}). Raise it, or use partition=iid.",
                code="partition.client-count",
            )
        larger_first = np.argsort(-np.bincount(pool.domains, minlength=domains), kind="stable")
        larger = set(larger_first[:extra].tolist())
        return [each + 1 if domain in larger else each for domain in range(domains)]


class Mixed(Partition):
    """Each client holds a mixture of domains, and each domain is spread over several clients."""

    domains: Annotated[int, Field(ge=2)] = 2
    """The number of domains that each client holds."""

    def names(self, pool: Pool, clients: int | None) -> list[str]:
        _require_domains(self, pool)
        total = len(pool.domain_names)
        if self.domains > total:
            raise InputError(
                f"partition.domains={self.domains}, but there are only {total} "
                f"({listed(pool.domain_names)}).",
                code="partition.impossible",
            )
        if (clients or total) * self.domains < 2 * total:
            raise InputError(
                f"clients={clients} with {self.domains} domains each cannot give each of the "
                f"{total} domains two clients. Raise clients to {-(-2 * total // self.domains)}, "
                "or raise partition.domains.",
                code="partition.client-count",
            )
        return super().names(pool, clients or total)

    def assign(self, pool: Pool, clients: int, rng: np.random.Generator) -> Rows:
        total = len(pool.domain_names)
        # Each client takes neighbours on a ring of the domains. The clients that are left over
        # from whole turns of the ring start where the one before ended, which keeps it even.
        whole = clients - clients % total
        starts = np.concatenate([np.arange(whole), np.arange(clients - whole) * self.domains])
        owners = np.zeros_like(pool.labels)
        for domain in range(total):
            holders = np.flatnonzero((domain - starts) % total < self.domains)
            inside = pool.domains == domain
            if inside.sum() < len(holders):
                raise InputError(
                    f"The domain `{pool.domain_names[domain]}` is too small for its "
                    f"{len(holders)} clients. Lower clients or partition.domains.",
                    code="partition.too-few-samples",
                )
            owners[inside] = holders[_in_turn(pool.labels[inside], len(holders), rng)]
        return owners


class LabelSkew(Partition):
    """The base of partitions that deal by class. Unlabelled samples are dealt evenly."""

    def assign(self, pool: Pool, clients: int, rng: np.random.Generator) -> Rows:
        known = pool.labels != UNLABELLED
        if not known.any():
            raise InputError(
                f"partition={self.name} deals by class, but the training data has no labels. "
                "Use partition=iid, domain or mixed.",
                code="partition.needs-labels",
            )
        owners = np.zeros_like(pool.labels)
        owners[known] = self.assign_labelled(pool.labels[known], clients, rng)
        owners[~known] = _in_turn(pool.labels[~known], clients, rng)
        return owners

    def assign_labelled(self, labels: Rows, clients: int, rng: np.random.Generator) -> Rows:
        raise NotImplementedError


class Dirichlet(LabelSkew):
    """Each class is spread over the clients in proportions drawn from Dirichlet(alpha)."""

    alpha: Annotated[float, Field(ge=1e-6, le=1e6)] = 0.5
    """The concentration. A smaller value gives each client fewer classes."""
    min_samples: PositiveInt | None = None
    """Smaller clients are topped up to this from the largest. Default: 10, if possible."""
    self_balancing: bool = False
    """Give no further class to a client that has an even share already, as PFLlib does."""

    def assign_labelled(self, labels: Rows, clients: int, rng: np.random.Generator) -> Rows:
        total = len(labels)
        least = self.min_samples or min(10, total // clients)
        if least * clients > total:
            raise InputError(
                f"{total:,} samples cannot give {clients:,} clients {least} each. "
                "Lower clients or partition.min-samples.",
                code="partition.too-few-samples",
            )
        owners, sizes = np.zeros_like(labels), np.zeros(clients, int)
        for label in np.unique(labels):
            members = rng.permutation(np.flatnonzero(labels == label))
            # A Dirichlet over fewer clients is the whole one's, zeroed and scaled to a sum of 1.
            takers = np.flatnonzero(sizes < (total / clients if self.self_balancing else np.inf))
            shares = rng.dirichlet([self.alpha] * len(takers))
            owners[members] = takers[in_proportion(shares, len(members), rng)]
            sizes += np.bincount(owners[members], minlength=clients)
        # Small clients are topped up, because the usual way of drawing again may never end.
        for client in np.flatnonzero(sizes < least):
            while sizes[client] < least:
                donor = sizes.argmax()
                held = np.flatnonzero(owners == donor)
                commonest = held[labels[held] == np.bincount(labels[held]).argmax()]
                given = commonest[: min(least - sizes[client], sizes[donor] - least)]
                owners[given] = client
                sizes[[client, donor]] += len(given), -len(given)
        return owners


class Pathological(LabelSkew):
    """Each client holds only a few classes."""

    classes: PositiveInt = 2
    """The number of classes that each client holds."""
    unequal: bool = False
    """Use PFLlib's sizes: a class's clients get small random shares, and one the rest."""

    def assign_labelled(self, labels: Rows, clients: int, rng: np.random.Generator) -> Rows:
        present = rng.permutation(np.unique(labels))
        if self.classes > len(present):
            raise InputError(
                f"partition.classes={self.classes}, but there are only {len(present)}.",
                code="partition.impossible",
            )
        if self.classes * clients < len(present):
            raise InputError(
                f"{clients} clients with {self.classes} classes each cannot hold all "
                f"{len(present)} classes. Raise clients or partition.classes.",
                code="partition.client-count",
            )
        holders: list[list[int]] = [[] for _ in present]
        for client in rng.permutation(clients).tolist() if self.unequal else range(clients):
            ties = np.arange(len(present)) if self.unequal else rng.random(len(present))
            least_held = np.lexsort((ties, np.array([*map(len, holders)])))
            for position in least_held[: self.classes]:
                holders[position].append(client)
        owners = np.zeros_like(labels)
        for label, held in zip(present, holders, strict=True):
            members = rng.permutation(np.flatnonzero(labels == label))
            owners[members] = np.resize(held, len(members))
            if self.unequal and (even := len(members) // len(held)) > 1:
                counts = rng.integers(max(even // 10, min(4, even - 1)), even, len(held) - 1)
                owners[members] = np.repeat(held, [*counts, len(members) - counts.sum()])
        return owners


class Saved(Partition):
    """Reads the clients and splits from a file, as `fedpeel data out=FILE.json` writes it."""

    file: str
    """The JSON file that lists each client's samples."""


def in_proportion(weights: np.ndarray, count: int, rng: np.random.Generator) -> Rows:
    """Return `count` indices into `weights`, each within one of its expected frequency."""
    bounds = np.cumsum(weights, dtype=np.float64)
    points = (np.arange(count) + rng.random()) / count * bounds[-1]
    indices: Rows = np.searchsorted(bounds, points, side="right")
    return indices.clip(max=int(np.flatnonzero(weights)[-1]))


def _in_turn(labels: Rows, clients: int, rng: np.random.Generator) -> Rows:
    """Return each sample's client, dealing the shuffled samples of each class in turn."""
    owners = np.zeros_like(labels)
    # Unlabelled samples come last and have a stream of their own, so that the labelled ones go to
    # the same clients in pre-training as in the supervised run that follows it.
    missing, draws = labels == UNLABELLED, np.zeros(len(labels))
    draws[~missing] = rng.random(np.count_nonzero(~missing))
    draws[missing] = rng.spawn(1)[0].random(np.count_nonzero(missing))
    owners[np.lexsort((draws, labels, missing))] = np.arange(len(labels)) % clients
    return owners


def _require_domains(partition: Partition, pool: Pool) -> None:
    if pool.domain_names == [""]:
        raise InputError(
            f"partition={partition.name} needs data with domains. Use partition=iid or dirichlet, "
            "or name the column with data.domain.",
            code="partition.needs-domains",
        )


class _Partitions(Catalogue[Partition]):
    """The built-in partitions, users' own, and the partitioners of flwr-datasets."""

    def find(self, name: Any) -> type[Partition]:
        if isinstance(name, str) and name in self.entries:
            return self.entries[name]
        adapted: type[Partition] | None = integration("flower-partitioner")(name)
        return adapted or super().find(name)


PARTITIONS: Catalogue[Partition] = _Partitions(
    "partition",
    Partition,
    {
        "auto": Automatic,
        "iid": IID,
        "domain": ByDomain,
        "mixed": Mixed,
        "dirichlet": Dirichlet,
        "pathological": Pathological,
        "saved": Saved,
    },
)
