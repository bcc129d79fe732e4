"""Write FedProx and FedPer as your own strategies, and combine methods through settings.

On the command line: fedpeel run strategy=own_strategy.py:Prox strategy.mu=0.1
"""

import fedpeel


class Prox(fedpeel.Strategy):
    """FedProx: penalise the distance from the received weights."""

    mu: float = 0.01

    def loss(self, step):
        received = step.client.received["weights"]
        distance = sum(
            (weight - received[name]).square().sum()
            for name, weight in step.model.named_parameters()
            if name in received
        )
        return step.task_loss + self.mu / 2 * distance


class Per(fedpeel.Strategy):
    """FedPer: each client keeps its own head."""

    private: fedpeel.Layers = ("head",)


if __name__ == "__main__":
    small = {"data": {"limit": 200}, "epochs": 1, "analysis": {"every": 0}, "engine": "inline"}
    run = fedpeel.run(strategy=Per, rounds=1, **small)
    fedpeel.resume(run.path, rounds=2)
    # This combines FedProx's loss, private BatchNorm layers and L-DAWA's aggregation rule.
    fedpeel.run(strategy=Prox(mu=0.1, private="norm", rule="l-dawa"), rounds=4, **small)
