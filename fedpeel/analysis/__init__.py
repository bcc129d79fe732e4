"""Layer-peeled analysis: what each layer's input looks like, and how two models differ in it.

Pure torch, and independent of the rest of fedpeel. Equation numbers are those of "The Other Side
of the Coin: Unveiling the Downsides of Model Aggregation in Federated Learning from a Layer-Peeled
Perspective", appendix F.
"""

from fedpeel.analysis.attribution import attribute
from fedpeel.analysis.comparing import LayerTable, compare
from fedpeel.analysis.embedding import tsne
from fedpeel.analysis.features import FeatureTap
from fedpeel.analysis.layers import LayerValues, layer_distances, layer_parameters, layer_statistics
from fedpeel.analysis.metrics import alignment, distances, variances
from fedpeel.analysis.probes import fit_probe, probe_accuracy

__all__ = [
    "FeatureTap",
    "LayerTable",
    "LayerValues",
    "alignment",
    "attribute",
    "compare",
    "distances",
    "fit_probe",
    "layer_distances",
    "layer_parameters",
    "layer_statistics",
    "probe_accuracy",
    "tsne",
    "variances",
]
