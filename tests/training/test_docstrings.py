"""The examples in the docstrings of the classes that strategies are given."""

import doctest

import pytest
from kit import play

import fedpeel

BRIEF = {"rounds": 2, "data.limit": 48, "analysis.every": 0}


def defined_by(thing, **given):
    """Run the example in a docstring, and return the names that it defines."""
    names = {"__name__": __name__, "fedpeel": fedpeel, **given}
    for example in doctest.DocTestParser().get_examples(thing.__doc__):
        exec(example.source, names)
    return names


@pytest.mark.parametrize(
    ("thing", "name"),
    [
        (fedpeel.Profile, "Sizes"),
        (fedpeel.Step, "SmallFeatures"),
        (fedpeel.Client, "HeadThenAll"),
        (fedpeel.Models, "TwoModels"),
    ],
)
def test_an_examples_strategy_trains(thing, name):
    run = play("run", strategy=defined_by(thing)[name], **BRIEF)
    assert set(run.clients.status) == {"ok"}


def test_the_example_of_a_schedule_warms_up(monkeypatch):
    monkeypatch.setattr(fedpeel, "run", lambda **settings: play("run", **BRIEF | settings))
    defined_by(fedpeel.Schedule)
    rates = fedpeel.Run("run").metrics.query("metric == 'lr'").value
    assert list(rates) == pytest.approx([0.05 / 3, 0.1 / 3])


def test_the_examples_of_a_clients_methods_work_in_a_hook():
    class Trying(fedpeel.Strategy):
        gradients = defined_by(fedpeel.Client.occasional)["gradients"]

        def train(self, client):
            defined_by(fedpeel.Client.fit, client=client)
            features = defined_by(fedpeel.Client.step, client=client)["features"]
            assert sum(map(len, features)) == client.who.samples
            assert defined_by(type(client.data))["mean_loss"](client) > 0
            return super().train(client)

    assert set(play("run", strategy=Trying, **BRIEF).clients.status) == {"ok"}
