"""An ablation of FedFIP, which separates the cost of pruning from that of a changing mask."""

from fedpeel.strategies.submodels.fedfip import FedFIP
from fedpeel.strategies.submodels.pruning import Pruner


class FirstMask(FedFIP):
    """FedFIP, with the mask and the prototypes of its first round in every later one."""

    def round(self, server):
        if server.round == 1:
            return super().round(server)
        list(server.ask(self.importance))  # each client's training needs its own result
        mask = Pruner.of(server.modules["model"]).mask
        server.state["rounds"][str(server.round)] = 2 * mask.byte()
        extra = {"mask": mask, "prototypes": server.state["prototypes"]}
        return self.aggregate(server, server.ask(self.train, extra))
