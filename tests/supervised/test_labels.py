"""The forms in which people keep their labels."""

import functools

import numpy as np
import pytest
from scipy import special

from tests.supervised.test_evaluation import evaluate
from tests.support.runs import blobs, small_loop
from traxel import UsageError, supervised
from traxel.models import MLP
from traxel.supervised import Pipeline

FORMS = {
    "floats": lambda labels: labels.astype(float),
    "booleans": lambda labels: labels.astype(bool),
    "column": lambda labels: labels[..., None],
    "column-of-floats": lambda labels: labels[..., None].astype(float),
    "one-hot": lambda labels: np.eye(3)[labels],
    "one-hot-booleans": lambda labels: np.eye(3, dtype=bool)[labels],
}


@functools.cache
def kernel_after_training(form):
    inputs, labels = blobs()
    task = supervised.TrainTask((inputs, form(labels % 2)), learning_rate=0.1)
    with supervised.Loop(MLP((3,)), task, random_seed=0) as loop:
        loop.run(3)
    return loop.weights["dense_0"]["kernel"]


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_labels_train_as_integers_do(form):
    np.testing.assert_allclose(kernel_after_training(form), kernel_after_training(np.asarray), atol=1e-5)


@pytest.mark.parametrize("form", ["column-of-floats", "one-hot"])
def test_the_labels_of_sequences_are_measured_as_integers_are(form):
    logits = np.log([[[0.5, 0.25, 0.25], [0.5, 0.25, 0.25]], [[0.25, 0.5, 0.25], [0.5, 0.25, 0.25]]])
    data = logits, FORMS[form](np.array([[0, 1], [1, 1]])), [[1, 1], [1, 0]]
    metrics = [supervised.accuracy, supervised.sequence_accuracy, supervised.bits_per_token]
    assert evaluate(data, metrics) == pytest.approx([2 / 3, 1 / 2, 4 / 3])


def test_a_column_of_labels_can_be_masked():
    data = Pipeline((np.eye(3), [[0], [-1], [1]]), id_to_mask=-1)
    assert evaluate(data, [supervised.accuracy, supervised.sequence_accuracy]) == [1 / 2, 1 / 2]


def test_rows_of_probabilities_give_their_cross_entropy():
    logits, shares = np.array([[1.0, -2.0, 0.5]]), np.array([[0.2, 0.0, 0.8]])
    expected = -((0.9 * shares + 0.1 / 3) * special.log_softmax(logits)).sum()
    assert supervised.cross_entropy(logits, shares, label_smoothing=0.1)[0] == pytest.approx(expected)


def test_a_single_output_matches_a_column_of_targets():
    assert evaluate(([1.0, 2.0], [[1.0], [4.0]]), [supervised.l2_loss]) == [2]


def test_a_fraction_is_never_cut_to_a_class_inside_a_loss_of_ones_own():
    losses = supervised.cross_entropy(np.zeros((2, 4)), np.array([1.0, 1.5]))
    np.testing.assert_allclose(losses, [np.log(4), np.nan], rtol=1e-6)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((np.zeros((2, 4)), [1.0, 3.0]), r"Example 1 .* has label 3\., but the model has 3 outputs"),
        ((np.zeros((2, 4)), [[1], [-1]]), "Example 1 .* has label -1"),
        ((np.zeros((2, 4)), [[1.0], [0.5]]), "Example 1 .* has label 0.5, .* For regression"),
        ((np.zeros((2, 4)), [[0, 1, 0], [1, 1, 0]]), r"Example 1 .* has label \[1 1 0\], .* binary_cross_entropy"),
        ((np.zeros((2, 4)), [[0, 1, 0], [2, -1, 0]]), "Example 1 .* must be one-hot"),
        ((np.zeros((2, 4)), np.eye(2)), "one output for each class"),
        (Pipeline(blobs(), augment=lambda x, y, rng: (x, y + 0.5)), "an augmented batch .* has label 0.5"),
    ],
)
def test_labels_that_name_no_class_are_refused(data, message):
    with pytest.raises(UsageError, match=message):
        small_loop(task={"labeled_data": data})
