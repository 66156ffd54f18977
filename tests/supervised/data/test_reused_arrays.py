"""Whoever makes the examples may refill one array, or work in place."""

import numpy as np
import optax
import pytest

from tests.supervised.data.test_sources import INPUTS, LABELS, ROWS, batches
from tests.support.networks import SCALE
from tests.support.runs import assert_identical
from traxel.supervised import EvalTask, Loop, Pipeline, TrainTask, l2_loss


def doubling():
    x = np.zeros(1, np.float32)
    for value in np.linspace(-1, 1, 100):
        x[0] = value
        yield x, 2 * value


def test_a_generator_that_refills_one_array_fits_the_true_slope():
    with Loop(SCALE, TrainTask(doubling, l2_loss, optax.sgd, 0.5), EvalTask(doubling(), [l2_loss])) as loop:
        # The mean of (x - 2x)^2 over 100 evenly spaced points from -1 to 1.
        assert loop.evaluate()["metrics/l2_loss"] == pytest.approx(101 / 297)
        loop.run(60)
    assert loop.weights["w"] == pytest.approx(2, abs=1e-4)


class Refilled:
    def __init__(self):
        self.example = {"inputs": np.zeros(4, np.float32), "targets": np.zeros((), int)}

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, number):
        self.example["inputs"][:], self.example["targets"][...] = ROWS[number]
        return self.example


class RefilledInBulk(Refilled):
    """As PyTorch's `Subset` fetches."""

    def __getitems__(self, numbers):
        return [self[number] for number in numbers]


def refilled_batches():
    inputs, labels = np.zeros((5, 4), np.float32), np.zeros(5, int)
    for start in (0, 5):
        inputs[:], labels[:] = INPUTS[start : start + 5], LABELS[start : start + 5]
        yield inputs, labels


def halve_in_place(example):
    example["inputs"] /= 2
    example["targets"] = example["targets"] // 2
    return example


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"source": Refilled()},
        lambda: {"source": RefilledInBulk()},
        lambda: {"source": map(Refilled().__getitem__, list(range(10)) * 10)},
        lambda: {"source": refilled_batches, "is_batched": True},
        lambda: {"source": range(10), "preprocess": Refilled().__getitem__},
        lambda: {"source": {"inputs": 2 * INPUTS, "targets": 2 * LABELS}, "preprocess": halve_in_place},
        lambda: {"source": [{"inputs": 2 * x, "targets": 2 * y} for x, y in ROWS], "preprocess": halve_in_place},
    ],
    ids=["lookup", "bulk", "iterator", "batches", "preprocess", "columns-in-place", "list-in-place"],
)
def test_the_batches_are_those_of_copies(make):
    expected = batches(Pipeline((INPUTS, LABELS), shuffle=False), 6)
    assert_identical(batches(Pipeline(**make(), shuffle=False), 6), expected)


def test_an_augment_that_refills_its_arrays_changes_no_waiting_batch():
    example = np.zeros((4, 4), np.float32), np.zeros(4, np.int32)

    def refill(inputs, targets, rng):
        example[0][:], example[1][:] = inputs, targets
        return example

    assert_identical(batches(Pipeline((INPUTS, LABELS), augment=refill), 3), batches((INPUTS, LABELS), 3))
