import functools
import json

import numpy as np
import pytest
from scipy import special

from tests.support.networks import SCALE
from tests.support.runs import run_python
from traxel import UsageError, supervised
from traxel.supervised import EvalTask, Loop, Pipeline, TrainTask, l2_loss

RNG = np.random.default_rng(0)


def evaluate(data, metrics, batch_size=2, **options):
    """The inputs are the outputs."""
    task = TrainTask(([0.0], [0.0]), l2_loss, batch_size=4)
    with Loop(SCALE, task, EvalTask(data, metrics, batch_size, **options)) as loop:
        return list(loop.evaluate().values())


def on_499_examples():
    data = np.tile(np.log([0.8, 0.2]), (499, 1)), [0] * 496 + [1] * 3
    return evaluate(data, [supervised.accuracy, supervised.cross_entropy], batch_size=8)


@pytest.mark.parametrize("n_devices", [1, 4])
def test_each_example_counts_once_on_any_number_of_devices(n_devices):
    code = f"import jax; from {__name__} import *; print([jax.device_count(), *on_499_examples()])"
    results = json.loads(run_python(code, JAX_NUM_CPU_DEVICES=str(n_devices), JAX_PLATFORMS="cpu"))
    assert results == [n_devices, 496 / 499, pytest.approx(-(496 * np.log(0.8) + 3 * np.log(0.2)) / 499)]


TARGETS = np.array([[5, 7, 0, 0], [3, 0, 0, 0], [0, 0, 0, 0]])
LOGITS = np.eye(8)[np.select([TARGETS == 7, TARGETS == 0], [1, 2], TARGETS)]


@pytest.mark.parametrize(
    "data",
    [
        (LOGITS, TARGETS, TARGETS > 0),
        Pipeline((LOGITS, np.where(TARGETS, TARGETS, -100)), id_to_mask=-100),
        Pipeline([(LOGITS[0, :2], [5, 7]), (LOGITS[1, :1], [3])], bucket_boundaries=(1, 6)),
    ],
    ids=["weights", "id_to_mask", "buckets"],
)
def test_padding_does_not_count(data):
    metrics = [supervised.accuracy, supervised.sequence_accuracy, supervised.perplexity]
    assert evaluate(data, metrics) == [2 / 3, 1 / 2, pytest.approx((np.e + 7) / np.e ** (2 / 3))]


def test_losses_over_classes_match_scipy():
    logits, labels, weights = RNG.normal(size=(7, 5)), RNG.integers(5, size=7), RNG.uniform(size=7)
    log_p, smoothed = special.log_softmax(logits, axis=1), 0.9 * np.eye(5)[labels] + 0.02
    metrics = [functools.partial(supervised.cross_entropy, label_smoothing=0.1), supervised.bits_per_token]
    expected = [-(smoothed * log_p).sum(axis=1), -np.log2(np.exp(log_p[range(7), labels]))]
    assert evaluate((logits, labels, weights), metrics) == pytest.approx(np.average(expected, 1, weights), rel=1e-5)


def test_binary_and_own_metrics():
    def largest_error(outputs, targets):
        return abs(outputs[:, 0] - targets)

    data = [[np.log(3)], [np.log(3)], [-200.0]], [True, False, False]
    metrics = {"a": supervised.binary_accuracy, "b": supervised.binary_cross_entropy, "c": largest_error}
    assert evaluate(data, metrics) == pytest.approx([2 / 3, np.log(16 / 3) / 3, (199 + 2 * np.log(3)) / 3])
    with pytest.raises(UsageError, match="Example 1 of the evaluation data has label -1, but a binary target"):
        evaluate(([0.0, 0.0], [1, -1]), [supervised.binary_accuracy])


def test_an_endless_stream_needs_a_number_of_batches(monkeypatch):
    def numbers():
        return ((float(n), 0.0) for n in range(10**9))

    assert evaluate(numbers, [l2_loss], n_eval_batches=2) == [(0 + 1 + 4 + 9) / 4]
    monkeypatch.setattr("traxel.supervised.data.examples.one_by_one.MAX_STREAM_PASS", 100)
    with pytest.raises(UsageError, match=r"does not end within 100 examples.*n_eval_batches"):
        evaluate(numbers, [l2_loss])


@pytest.mark.parametrize("is_batched", [False, True])
def test_an_iterator_is_measured_whole_or_refused(monkeypatch, is_batched):
    def numbers(n):
        column = np.zeros(1)
        for number in range(n):
            column[0] = number
            yield column, np.zeros(1)

    monkeypatch.setattr("traxel.supervised.data.examples.one_by_one.MAX_STREAM_PASS", 1500)
    mean_square = 1499 * 2999 / 6
    assert evaluate(Pipeline(numbers(1500), is_batched=is_batched), [l2_loss], 500) == [pytest.approx(mean_square)]
    with pytest.raises(UsageError, match="does not end within 1,500 examples"):
        evaluate(Pipeline(numbers(1501), is_batched=is_batched), [l2_loss])


def test_augmentation_is_refused():
    with pytest.raises(UsageError, match="augment would be ignored"):
        evaluate(Pipeline(([0.0], [0.0]), augment=supervised.shift_and_flip), [l2_loss])
