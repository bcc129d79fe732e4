"""An experiment: its keys, the files that hold them, and what they describe."""

from fedpeel.experiment.files import gather
from fedpeel.experiment.keys import Experiment

__all__ = ["Experiment", "gather"]
