"""Class weights, and the moving average of the weights."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special
from sklearn.utils import compute_class_weight

import traxel
from traxel import UsageError, supervised
from traxel.supervised import EvalTask, Loop, TrainTask

LABELS = np.array([0] * 9 + [1] * 2 + [2])
ZEROS = np.zeros((12, 1), np.float32)


def biases(n):
    return lambda key, x: {"bias": jnp.zeros(n)}, lambda weights, x: x + weights["bias"][None]


def after_one_step(n_outputs, targets, class_weights, **options):
    task = TrainTask((ZEROS, targets), None, optax.sgd, 1.0, 12, class_weights=class_weights, **options)
    with Loop(biases(n_outputs), task) as loop:
        loop.run(1)
        return np.asarray(loop.weights["bias"])


@pytest.mark.parametrize(
    ("targets", "class_weights", "options"),
    [(LABELS, [1, 2, 5], {}), (np.eye(3)[LABELS], {2: 5, 0: 1, 1: 2}, {"n_microbatches": 3})],
)
def test_each_example_counts_as_its_class_does(targets, class_weights, options):
    # The gradient of the cross-entropy is the prediction less the weighted share of each class.
    assert after_one_step(3, targets, class_weights, **options) == pytest.approx(np.array([9, 4, 5]) / 18 - 1 / 3)


@pytest.mark.parametrize(
    ("n_outputs", "labels", "loss"),
    [(4, LABELS, supervised.cross_entropy), (1, np.minimum(LABELS, 1), supervised.binary_cross_entropy)],
)
def test_balanced_weights_are_those_of_scikit_learn(n_outputs, labels, loss):
    task = TrainTask(list(zip(ZEROS, labels, strict=True)), loss, class_weights="balanced")
    with Loop(biases(n_outputs), task) as loop:
        found = loop._runners[0].descent.class_weights
    expected = compute_class_weight("balanced", classes=np.unique(labels), y=labels)
    assert found == pytest.approx([*expected, *[0] * (len(found) - len(expected))])


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        ((ZEROS, LABELS), {"class_weights": [1, 2]}, "has 2 weights, but the model has 3 classes"),
        ((ZEROS, LABELS), {"class_weights": {1: 2}}, "must have the keys 0, 1"),
        ((ZEROS, LABELS), {"class_weights": [0, 0, 0]}, "are all 0"),
        ((ZEROS, LABELS), {"class_weights": [1, 1, 1], "loss_fn": supervised.l2_loss}, "for a classifier"),
        (
            (ZEROS, np.ones((12, 3))),
            {"class_weights": [1, 1, 1], "loss_fn": supervised.binary_cross_entropy},
            "one-hot",
        ),
        (lambda: zip(ZEROS, LABELS, strict=True), {"class_weights": "balanced"}, "that is a stream"),
    ],
)
def test_unusable_class_weights_are_refused(data, settings, message):
    with pytest.raises(UsageError, match=message):
        Loop(biases(3), TrainTask(data, **settings))


def averaging_loop(folder=None, **settings):
    task = TrainTask((ZEROS, LABELS), None, optax.sgd, 1.0, 12)
    return Loop(biases(3), task, EvalTask((ZEROS, LABELS), {"loss": supervised.cross_entropy}), folder, **settings)


def averaged(start, n_steps, decay):
    steps = [np.asarray(start, float)]
    for _ in range(n_steps):
        steps.append(steps[-1] - special.softmax(steps[-1]) + np.bincount(LABELS) / 12)
    return np.average(steps[1:], axis=0, weights=decay ** np.arange(n_steps)[::-1])


def test_the_average_is_evaluated_and_loaded_and_training_goes_on_from_the_other_weights(tmp_path):
    with averaging_loop(tmp_path / "a", ema_decay=0.8) as loop:
        loop.run(3)
        loop.reset()
        loop.run(2)
        expected = averaged(np.zeros(3), 5, 0.8)
        assert loop.evaluate()["metrics/loss"] == pytest.approx(-special.log_softmax(expected)[LABELS].mean())
        loop.reset(tmp_path / "b", init_checkpoint=tmp_path / "a")
        loop.run(2)
        assert loop.weights["bias"] == pytest.approx(averaged(expected, 2, 0.8), abs=1e-6)
        loop.update_weights_and_state({"bias": np.ones(3, np.float32)})
        loop.run(1)
        rate = 0.2 / (1 - 0.8**3)
        assert loop.weights["bias"] == pytest.approx(1 + rate * (averaged(np.ones(3), 1, 0.8) - 1), abs=1e-6)
    for step in ("latest", "best"):
        assert traxel.load_model(tmp_path / "a", step=step).weights["bias"] == pytest.approx(expected, abs=1e-6)


def test_an_average_cannot_begin_in_mid_run_or_stand_still(tmp_path):
    with averaging_loop(tmp_path) as loop:
        loop.run(1)
    with pytest.raises(UsageError, match="optimizer"):
        averaging_loop(tmp_path, ema_decay=0.9)
    with pytest.raises(UsageError, match="must be below 1"):
        averaging_loop(ema_decay=1)
