"""Ways of dealing training samples out to clients."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from fedpeel.data.source import Rows
from fedpeel.errors import InputError
from fedpeel.settings import Catalogue, Component
from fedpeel.text import listed


@dataclass(frozen=True)
class Pool:
    """What is to be dealt out. Under `data.group` an entry is a whole group."""

    labels: Rows
    domains: Rows
    """Indices into `domain_names`."""
    domain_names: list[str]


class Partition(Component):
    seed: NonNegativeInt | None = None
    """Decides the sample, the partition and the splits. Default: the experiment's `seed`."""

    def names(self, pool: Pool, clients: int | None) -> list[str]:
        count = clients or 10
        return [f"client-{number:0{len(str(count - 1))}}" for number in range(count)]

    def assign(self, pool: Pool, clients: int, rng: np.random.Generator) -> Rows:
        """For each entry of the pool, the position of its client in `names`."""
        raise NotImplementedError

    def suited_to(self, has_domains: bool, seed: int) -> "Partition":
        return self.model_copy(update={"seed": seed if self.seed is None else self.seed})


class Automatic(Partition):
    """`domain` if the data has domains, else `iid`."""

    def suited_to(self, has_domains: bool, seed: int) -> Partition:
        return (ByDomain if has_domains else IID)(seed=self.seed).suited_to(has_domains, seed)


class IID(Partition):
    """Equal shares, each with the classes in the same proportions."""

    def assign(self, pool: Pool, clients: int, rng: np.random.Generator) -> Rows:
        return _in_turn(pool.labels, clients, rng)


class ByDomain(Partition):
    """One domain a client. With more clients than domains, a domain's clients share it evenly."""

    def names(self, pool: Pool, clients: int | None) -> list[str]:
        if pool.domain_names == [""]:
            raise InputError(
                "partition=domain needs data with domains. Use partition=iid or dirichlet, "
                "or name the column with data.domain."
            )
        return [
            name if count == 1 else f"{name}-{number:0{len(str(count - 1))}}"
            for name, count in zip(pool.domain_names, self._counts(pool, clients), strict=True)
            for number in range(count)
        ]

    def assign(self, pool: Pool, clients: int, rng: np.random.Generator) -> Rows:
        owners, first = np.zeros_like(pool.labels), 0
        for domain, count in enumerate(self._counts(pool, clients)):
            inside = pool.domains == domain
            owners[inside] = first + _in_turn(pool.labels[inside], count, rng)
            first += count
        return owners

    def _counts(self, pool: Pool, clients: int | None) -> list[int]:
        domains = len(pool.domain_names)
        each, extra = divmod(clients or domains, domains)
        if each == 0:
            raise InputError(
                f"clients={clients} is fewer than the {domains} domains "
                f"({listed(pool.domain_names)}). Raise it, or use partition=iid."
            )
        larger_first = np.argsort(-np.bincount(pool.domains, minlength=domains), kind="stable")
        return [each + (domain in larger_first[:extra]) for domain in range(domains)]


class Dirichlet(Partition):
    """Each class is spread over the clients in proportions drawn from Dirichlet(alpha)."""

    alpha: Annotated[float, Field(ge=1e-6, le=1e6)] = 0.5
    """Smaller is more skewed."""
    min_samples: PositiveInt | None = None
    """Smaller clients are topped up from the largest. Default: 10, where there are enough."""

    def assign(self, pool: Pool, clients: int, rng: np.random.Generator) -> Rows:
        total = len(pool.labels)
        least = self.min_samples or min(10, total // clients)
        if least * clients > total:
            raise InputError(
                f"{total:,} samples cannot give {clients:,} clients {least} each. "
                "Lower clients or partition.min-samples."
            )
        owners = np.zeros_like(pool.labels)
        for label in np.unique(pool.labels):
            members = rng.permutation(np.flatnonzero(pool.labels == label))
            owners[members] = in_proportion(
                rng.dirichlet([self.alpha] * clients), len(members), rng
            )
        # Drawing again until all are large enough, as is usual, may never end.
        sizes = np.bincount(owners, minlength=clients)
        for client in np.flatnonzero(sizes < least):
            while sizes[client] < least:
                donor = sizes.argmax()
                held = np.flatnonzero(owners == donor)
                commonest = held[pool.labels[held] == np.bincount(pool.labels[held]).argmax()]
                given = commonest[: min(least - sizes[client], sizes[donor] - least)]
                owners[given] = client
                sizes[[client, donor]] += len(given), -len(given)
        return owners


class Pathological(Partition):
    """Each client holds only a few classes."""

    classes: PositiveInt = 2
    """Classes a client."""

    def assign(self, pool: Pool, clients: int, rng: np.random.Generator) -> Rows:
        present = rng.permutation(np.unique(pool.labels))
        if self.classes > len(present):
            raise InputError(
                f"partition.classes={self.classes}, but there are only {len(present)}."
            )
        if self.classes * clients < len(present):
            raise InputError(
                f"{clients} clients with {self.classes} classes each cannot hold all "
                f"{len(present)} classes. Raise clients or partition.classes."
            )
        holders: list[list[int]] = [[] for _ in present]
        for client in range(clients):
            least_held = np.lexsort((rng.random(len(present)), np.array([*map(len, holders)])))
            for position in least_held[: self.classes]:
                holders[position].append(client)
        owners = np.zeros_like(pool.labels)
        for label, held in zip(present, holders, strict=True):
            members = rng.permutation(np.flatnonzero(pool.labels == label))
            owners[members] = np.resize(held, len(members))
        return owners


class Saved(Partition):
    """The clients and splits that `fedpeel data out=FILE.json` wrote, or another program did."""

    file: str


def in_proportion(weights: np.ndarray, count: int, rng: np.random.Generator) -> Rows:
    """`count` indices into `weights`, each within one of its expected number of times."""
    bounds = np.cumsum(weights, dtype=np.float64)
    points = (np.arange(count) + rng.random()) / count * bounds[-1]
    indices: Rows = np.searchsorted(bounds, points, side="right")
    return indices.clip(max=int(np.flatnonzero(weights)[-1]))


def _in_turn(labels: Rows, clients: int, rng: np.random.Generator) -> Rows:
    owners = np.zeros_like(labels)
    owners[np.lexsort((rng.random(len(labels)), labels))] = np.arange(len(labels)) % clients
    return owners


PARTITIONS: Catalogue[Partition] = Catalogue(
    "partition",
    Partition,
    {
        "auto": Automatic,
        "iid": IID,
        "domain": ByDomain,
        "dirichlet": Dirichlet,
        "pathological": Pathological,
        "saved": Saved,
    },
)
