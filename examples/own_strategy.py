"""Two published methods, written as you would write your own, and one made without code.

On the command line: fedpeel run strategy=own_strategy.py:Prox strategy.mu=0.1
"""

import fedpeel


class Prox(fedpeel.Strategy):
    """FedProx: stay near the weights that came."""

    mu: float = 0.01

    def loss(self, step):
        came = step.client.received["weights"]
        own = dict(step.model.named_parameters())
        distance = sum((own[name] - came[name]).square().sum() for name in own if name in came)
        return step.task_loss + self.mu / 2 * distance


class Per(fedpeel.Strategy):
    """FedPer: the head stays at home."""

    private: fedpeel.Layers = ("head",)


if __name__ == "__main__":
    small = {"data": {"limit": 200}, "epochs": 1, "analysis": {"every": 0}, "engine": "inline"}
    run = fedpeel.run(strategy=Per, rounds=1, **small)
    fedpeel.resume(run.path, rounds=2)
    # FedProx's loss, private BatchNorm and L-DAWA's rule.
    fedpeel.run(strategy=Prox(mu=0.1, private="norm", rule="l-dawa"), rounds=4, **small)
