"""Adding up the measurements that sites send under masks."""

import secrets
from collections.abc import Callable, Mapping, Sequence

import torch

from fedpeel.runs.manifest import Version
from fedpeel.runs.results import ALL_SITES
from fedpeel.server.participant import Participant
from fedpeel.server.plan import Plan
from fedpeel.training.client import Profile
from fedpeel.transport import pooling
from fedpeel.transport.messages import Pool, TrainReply
from fedpeel.trees import Tensors
from fedpeel.updates.secure.protocol import FEWEST_CLIENTS


def pools_measurements(plan: Plan) -> bool:
    """Return whether the run's sites send their measurements only under masks."""
    experiment = plan.experiment
    is_masked = experiment.secure_aggregation and not experiment.dp.protects("sample")
    return is_masked and plan.population.agreement is not None


class PooledMeasurements:
    """One round's sums. A sum is lost if any of its sites does not answer."""

    def __init__(self, plan: Plan, version: Version, warn: Callable[[str], None]) -> None:
        self._sites, self._warn = {client.name: client for client in plan.clients}, warn
        self.total = Participant(Profile(-1, ALL_SITES, 0, ""), "", version)
        """A participant that stands for all sites."""

    def to_score(self, trained: Sequence[str], idle: Sequence[str]) -> Pool:
        """Return the pool of an evaluation.

        If some sites are idle, it has no pre scores. The idle sites' own would follow from those.
        """
        groups = {"loss": list(trained), "analysis": self._having(trained, "test", "analysis")}
        for split in ("validation", "test"):
            groups[f"post/{split}"] = self._having([*trained, *idle], split, "scores")
            groups[f"pre/{split}"] = [] if idle else groups[f"post/{split}"]
        self.total.covers = len(groups["post/test"])
        return _pool(groups)

    def to_study(self, sites: Sequence[str]) -> Pool:
        return _pool({"studies": self._having(sites, "test", "studies")})

    def add(self, pool: Pool, sent: Mapping[str, Tensors]) -> None:
        """Take every tensor that all sites of its group have sent. Their masks then cancel."""
        total, silent = Tensors(), set[str]()
        for key in {key for own in sent.values() for key in own}:
            sites = pool.sites.get(pooling.group_of(key), [])
            terms = [sent[name][key] for name in sites if key in sent.get(name, {})]
            silent.update(name for name in sites if not sent.get(name))
            if len(terms) == len(sites) and len({each.shape for each in terms}) == 1:
                total[key] = torch.stack(terms).sum(0)
        for name in sorted(silent):
            self._warn(f"{name} has sent no measurements, so the others' stay masked.")
        for reply in pooling.replies_of(total):
            self.total.add_measurements(reply)
            if isinstance(reply.header, TrainReply) and reply.header.task_loss is not None:
                self.total.task_loss = reply.header.task_loss

    def _having(self, names: Sequence[str], split: str, output: str) -> list[str]:
        sites = (self._sites[name] for name in names)
        return [at.name for at in sites if at.samples(split) and output not in at.withholds]


def _pool(groups: dict[str, list[str]]) -> Pool:
    large = {group: sites for group, sites in groups.items() if len(sites) >= FEWEST_CLIENTS}
    return Pool(nonce=secrets.token_hex(16), sites=large)
