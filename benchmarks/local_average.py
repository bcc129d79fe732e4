from fedpeel.strategies import Local
from fedpeel.strategies.adaptations import Average


class LocalAverage(Local):
    """Training alone, with the averaging that `auto` has. Its pre model is plain `local`'s."""

    def train(self, client):
        update = super().train(client)
        Average().after_training(client)
        return update

    def personalise(self, client):
        Average().personalise(client)
