"""Layer-peeled analysis: what each layer's input looks like, and how two models differ in it.

Pure torch, and independent of the rest of fedpeel. Equation numbers are those of "The Other Side
of the Coin: Unveiling the Downsides of Model Aggregation in Federated Learning from a Layer-Peeled
Perspective", appendix F.
"""

from fedpeel.analysis.model_pair import LayerTable, compare

__all__ = ["LayerTable", "compare"]
