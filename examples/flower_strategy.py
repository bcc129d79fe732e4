"""Run Flower's own strategies without changing them.

On the command line: fedpeel run strategy=flwr.serverapp.strategy:FedAdam strategy.private=norm
"""

from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAdam, FedMedian

import fedpeel

small = {"data": {"limit": 200}, "rounds": 2, "epochs": 1, "engine": "inline"}
fedpeel.run(strategy=FedMedian, analysis={"studies": []}, **small)

# Noise or an adaptive step could make BatchNorm's variances negative, so BatchNorm stays private.
private = {
    "name": DifferentialPrivacyServerSideFixedClipping,
    "inner": {"name": FedAdam, "eta": 0.01},
    "noise_multiplier": 0.01,
    "clipping_norm": 1.0,
    "num_sampled_clients": 4,
    "private": "norm",
}
fedpeel.run(strategy=private, **small)
