"""A baseline for personal.py."""

from fedpeel.strategies import Local
from fedpeel.strategies.adaptations import Average


class LocalAverage(Local):
    """`local` with the model averaging of `personal`. Its pre model is that of plain `local`."""

    def train(self, client):
        update = super().train(client)
        Average().after_training(client)
        return update

    def personalise(self, client):
        Average().personalise(client)
