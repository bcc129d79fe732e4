import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from fedpeel.tasks import Supervised
from fedpeel.tasks import scores as scoring
from fedpeel.training.batches import Batches
from fedpeel.trees import size_in_bytes


def count(outputs, labels, domains):
    batches = Batches(outputs, labels, domains, outputs.shape[1], 64)
    return scoring.by_domain(Supervised().statistics, outputs, batches)


def counted(outputs, labels, domains=None):
    sent = count(outputs, labels, torch.zeros_like(labels) if domains is None else domains)
    return scoring.added(map(scoring.unpacked, sent.values()))


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@settings(max_examples=25)  # scikit-learn takes most of the time
@given(st.integers(0, 1000), st.integers(2, 6), st.sampled_from([0.05, 1, 8]), st.booleans())
def test_scores_agree_with_scikit_learn(seed, classes, scale, one_missing):
    generator = torch.Generator().manual_seed(seed)
    shares = torch.arange(1.0, classes + 1) ** 2
    labels = torch.multinomial(shares, 300, replacement=True, generator=generator)
    outputs = torch.randn(300, classes + 1 if one_missing else classes, generator=generator)
    outputs[torch.arange(300), labels] += 1
    outputs *= scale
    counts = counted(outputs, labels, torch.arange(300) % 3)
    predicted, p, present = outputs.argmax(1), outputs.double().softmax(1), labels.unique().tolist()
    scores = scoring.class_metrics(counts)
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(labels, predicted))
    balanced = metrics.balanced_accuracy_score(labels, predicted)
    assert scores["balanced-accuracy"] == pytest.approx(balanced)
    assert scores["macro-f1"] == pytest.approx(metrics.f1_score(labels, predicted, average="macro"))
    auroc = np.mean([metrics.roc_auc_score(labels == c, p[:, c]) for c in present])
    assert scores["auroc"] == pytest.approx(auroc, abs=0.002 if scale >= 1 else 0.01)
    recalls = metrics.recall_score(labels, predicted, labels=present, average=None)
    assert scoring.recalls(counts) == pytest.approx(dict(zip(present, recalls, strict=True)))
    matrix = metrics.confusion_matrix(labels, predicted, labels=range(outputs.shape[1]))
    assert (counts["confusion"].to_dense().numpy() == matrix).all()


def test_auroc_still_ranks_where_softmax_has_saturated():
    outputs = torch.tensor([[0.0, 45], [0, 50], [0, 60], [0, 65]])
    assert scoring.class_metrics(counted(outputs, torch.tensor([0, 0, 1, 1])))["auroc"] == 1


def test_auroc_is_undefined_for_one_class():
    assert scoring.class_metrics(counted(torch.eye(3), torch.tensor([1, 1, 1])))["auroc"] is None


def test_counts_say_nothing_of_which_sample_was_which():
    outputs, labels, order = torch.randn(50, 3), torch.arange(50) % 3, torch.randperm(50)
    domains = torch.zeros(50, dtype=torch.long)
    torch.testing.assert_close(
        count(outputs, labels, domains), count(outputs[order], labels[order], domains)
    )


def test_the_counts_of_5000_classes_grow_with_the_samples():
    labels = torch.arange(100) * 50
    sent = count(torch.eye(5000)[labels], labels, torch.zeros_like(labels))["0"]
    assert size_in_bytes(sent["confusion"]) < 20 * 100
    total = scoring.added([scoring.unpacked(sent)] * 2)
    assert len(total["confusion"].coalesce().values()) == 100
    assert scoring.class_metrics(total)["accuracy"] == 1
