"""`eval_fraction` gives two parts that share no example, and together have all."""

import itertools

import numpy as np
import pytest

from traxel import UsageError, models, supervised
from traxel.supervised import Inputs, Pipeline
from traxel.supervised.data.labeled_data import open_examples

X, Y = np.arange(200, dtype=np.float32)[:, None], np.arange(200) % 2
UNSEEDED = itertools.count()


def in_another_order_each_time():
    order = np.random.default_rng(next(UNSEEDED)).permutation(200)
    return X[order], Y[order]


SOURCES = {
    "arrays": (X, Y),
    "list": list(zip(X, Y, strict=True)),
    "buckets": Pipeline([(x, [y]) for x, y in zip(X, Y, strict=True)], bucket_boundaries=(1, 2), pool_size=10),
    "augmented": Pipeline((X, Y), augment=lambda inputs, targets, _: (inputs, targets), shuffle=True),
    "stream": lambda: zip(*in_another_order_each_time(), strict=True),
}


def seen(batches):
    return [int(x) for batch in batches for x in batch.inputs[:, 0]]


@pytest.mark.parametrize("kind", SOURCES)
def test_each_example_is_on_one_side(kind):
    inputs = Inputs(SOURCES[kind], eval_fraction=0.2)
    training, evaluation = open_examples("a", inputs.train_data), open_examples("b", inputs.eval_data)
    held_out = seen(batch for batch, _ in evaluation.passes(1, None, False, slice(None))())
    trained = {seed: seen(itertools.islice(training.from_position(seed, 0, 10, slice(None)), 60)) for seed in (0, 1)}
    assert len(held_out) == pytest.approx(40, abs=12 * (kind == "stream"))
    for numbers in trained.values():
        assert sorted([*set(numbers), *held_out]) == list(range(200))
    assert min(held_out) < 50 < 150 < max(held_out)


def test_a_stream_resumes_at_its_place():
    stream = Inputs(lambda: zip(X, Y, strict=True), eval_fraction=0.2).train_data
    examples = open_examples("a", stream)
    whole, rest = (seen(itertools.islice(examples.from_position(0, at, 10, slice(None)), 30)) for at in (0, 170))
    assert whole[170:] == rest[:130]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Inputs((X, Y), (X, Y), eval_fraction=0.2), "Give one of the two"),
        (lambda: Inputs((X, Y), eval_fraction=0.001), "leaves one side with none of its 200"),
        (lambda: Inputs((X, Y), eval_fraction=1), "leaves one side"),
        (lambda: Inputs(zip(X, Y, strict=True), eval_fraction=0.2), "that is an iterator"),
        (lambda: Inputs(lambda: itertools.repeat((X[0], 0)), eval_fraction=0.2), "the stream's first 1,024"),
        (lambda: Inputs(in_another_order_each_time, eval_fraction=0.2), "differs each time"),
    ],
)
def test_a_split_that_would_leak_or_be_empty_is_refused(make, message):
    with pytest.raises(UsageError, match=message):
        supervised.train(None, models.MLP((2,)), make, steps=1)


def test_a_run_is_refused_another_split(tmp_path):
    supervised.train(tmp_path, models.MLP((2,)), Inputs((X, Y), eval_fraction=0.2), steps=1)
    with pytest.raises(UsageError, match="allow_new_data"):
        supervised.train(tmp_path, models.MLP((2,)), Inputs((X, Y), eval_fraction=0.5), steps=2)
