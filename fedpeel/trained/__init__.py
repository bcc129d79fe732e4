"""Using the models that a run leaves."""

from fedpeel.trained.classifier import Classifier, load
from fedpeel.trained.saved import SavedRun

__all__ = ["Classifier", "SavedRun", "load"]
