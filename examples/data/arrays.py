"""Train on NumPy arrays from an .npz file."""

import numpy as np

import fedpeel

x = np.random.default_rng(0).normal(size=(200, 8))
y = (x.sum(axis=1) > 0).astype(int)
np.savez("vectors.npz", x_train=x[:160], y_train=y[:160], x_test=x[160:], y_test=y[160:])

fedpeel.run(data="vectors.npz", clients=2, lr=0.1, rounds=2, engine="inline")
