"""Layer-peeled analysis: measures of each layer's input, and of how two models differ in them.

It works on any PyTorch model, without a federated run. Equation numbers are those of appendix F in
"The Other Side of the Coin: Unveiling the Downsides of Model Aggregation in Federated Learning from
a Layer-Peeled Perspective".
"""

from fedpeel.analysis.model_pair import LayerTable, compare

__all__ = ["LayerTable", "compare"]
