"""The stage that a site's policy adds to the update pipeline."""

from dataclasses import dataclass

from fedpeel.accounting import Mechanism
from fedpeel.data import Dataset, Share
from fedpeel.deployment.site import counts
from fedpeel.deployment.site.policy import Policy
from fedpeel.training.client import Client
from fedpeel.trees import Tree
from fedpeel.updates.pipeline import Sender, Stage


@dataclass(frozen=True)
class BeforeMasks(Stage):
    """What the policy does to an update that the gate will only see under masks."""

    dataset: Dataset
    share: Share
    policy: Policy

    def prepare(self, client: Client, hook: str, mechanism: Mechanism | None, key: bytes) -> None:
        if not self.policy.public_data:  # so that no other run can repeat this update exactly
            client._seed = int.from_bytes(key[:8], "big")

    def send(self, update: Tree, sender: Sender) -> Tree:
        if self.policy.min_count == 1:
            return update
        return counts.rounded_update(update, self.dataset, self.share, self.policy.min_count)
