"""Rank patients by their risk of an event, from follow-up that is often cut short (Cox, 1972)."""

import numpy as np
import pandas as pd

import fedpeel

rng = np.random.default_rng(0)


def hospital(size: int, usual_days: float) -> pd.DataFrame:
    """Return made-up patients, whose hazard rises with their age and their stage."""
    age, stage = rng.integers(40, 85, size), rng.integers(1, 5, size)
    until_event = rng.exponential(usual_days / np.exp(0.04 * (age - 60) + 0.5 * (stage - 2)))
    until_last_visit = rng.uniform(100, 2000, size)
    time, event = np.minimum(until_event, until_last_visit).round(), until_event <= until_last_visit
    return pd.DataFrame({"age": age, "stage": stage, "time": time, "event": event})


sites = {"north": hospital(300, usual_days=900), "south": hospital(200, usual_days=2500)}
run = fedpeel.run(data=sites, task="survival", rounds=5, engine="inline")

risks = fedpeel.load(run.path).predict([{"age": 50, "stage": 1}, {"age": 75, "stage": 3}])
print(f"The second patient's hazard is {np.exp(risks[1] - risks[0]):.1f} times the first's.")
