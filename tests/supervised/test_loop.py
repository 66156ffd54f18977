import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from hypothesis import given
from hypothesis import strategies as st

import traxel
from tests.support.runs import blobs, small_loop
from traxel import UsageError
from traxel.models import MLP, Model
from traxel.supervised import EvalTask, Inputs, Loop, TrainTask, accuracy, cross_entropy, digits, l2_loss, train
from traxel.supervised.inputs import Examples
from traxel.trainer import linear_decay

# Its outputs are its inputs times one weight, which starts at 1.
SCALE = Model(lambda key, x: ({"w": jnp.ones(())}, {}), lambda w, state, x, key, train: (w["w"] * x, state))


def evaluate_as_logits(logits, labels, *weights, batch_size):
    data = (logits, labels, *weights)
    with Loop(SCALE, TrainTask(data), EvalTask(data, [accuracy, cross_entropy], batch_size)) as loop:
        return loop.evaluate()


@pytest.mark.smoke
def test_updates_and_logged_means_match_a_hand_calculation():
    # The loss is (2w - 6)^2, so w goes 1, 2.6, 2.92 and the losses are 16 and 0.64.
    task = TrainTask(([2.0], [6.0]), l2_loss, optax.sgd, learning_rate=0.1, batch_size=1)
    with Loop(SCALE, task, eval_frequency=2, n_devices=1) as loop:
        loop.train_epoch()
        assert loop.state.weights["w"] == pytest.approx(2.92)
        loop.run(1)
    assert loop.history.get("train", "metrics/loss") == [(2, pytest.approx(8.32)), (3, pytest.approx(0.0256, rel=1e-4))]


def test_evaluation_counts_each_example_once():
    labels = np.array([0] * 496 + [1] * 3)
    metrics = evaluate_as_logits(np.tile(np.log([0.8, 0.2]), (499, 1)), labels, batch_size=8)
    assert metrics["metrics/accuracy"] == 496 / 499
    assert metrics["metrics/cross_entropy"] == pytest.approx(-(496 * np.log(0.8) + 3 * np.log(0.2)) / 499)


def test_padding_does_not_count():
    targets = np.array([[5, 7, 0, 0], [3, 0, 0, 0], [0, 0, 0, 0]])
    logits = np.eye(8)[np.where(targets == 7, 1, targets)]
    assert evaluate_as_logits(logits, targets, targets > 0, batch_size=2)["metrics/accuracy"] == 2 / 3


@given(n=st.integers(1, 40), sizes=st.lists(st.integers(1, 50), min_size=1, max_size=8), seed=st.integers(0, 9))
def test_each_pass_holds_each_example_once_however_it_is_batched(n, sizes, seed):
    examples = Examples("data", (np.arange(n), np.arange(n)))
    starts = np.cumsum([0, *sizes])
    seen = np.concatenate(
        [examples.shuffled_batch(seed, int(at), size).targets for at, size in zip(starts, sizes, strict=False)]
    )
    np.testing.assert_array_equal(seen, examples.shuffled_batch(seed, 0, sum(sizes)).targets)
    assert all(sorted(seen[at : at + n]) == list(range(n)) for at in range(0, len(seen) - n + 1, n))


def test_each_pass_and_seed_has_its_own_order():
    examples = Examples("data", (np.arange(50), np.arange(50)))
    assert len({tuple(examples.shuffled_batch(seed, at, 50).targets) for seed in (0, 1) for at in (0, 50)}) == 4


def test_metrics_are_fetched_once_in_an_epoch_and_not_at_each_step(monkeypatch):
    fetches, fetch = [], jax.device_get
    with Loop(SCALE, TrainTask(([2.0], [6.0]), l2_loss), eval_frequency=100) as loop:
        monkeypatch.setattr(jax, "device_get", lambda tree: fetches.append(1) or fetch(tree))
        loop.run(1000)
    assert len(fetches) == 10


@pytest.mark.parametrize("lr_schedule_fn", [linear_decay(0.01, 10), lambda: linear_decay(0.01, 10)])
def test_train_takes_a_schedule_or_its_maker(lr_schedule_fn):
    loop = train(None, MLP((3,)), Inputs(blobs()), lr_schedule_fn=lr_schedule_fn, steps=4)
    assert loop.history.get("train", "training/learning_rate") == [(4, pytest.approx(0.006))]


def test_a_classifier_learns_real_digits_and_loads_in_one_call(tmp_path):
    loop = train(tmp_path, MLP((64, 10)), digits, steps=400, lr_schedule_fn=0.003, random_seed=0)
    images, labels = digits().eval_data
    score = np.mean(traxel.load_model(tmp_path)(images).argmax(axis=1) == labels)
    assert score > 0.9
    assert loop.history.get("eval", "metrics/accuracy")[-1] == (400, score)
    with pytest.raises(UsageError, match=r"shape \(8, 8\) and type float32, but got shape \(8, 8\). For one example"):
        traxel.load_model(tmp_path)(images[0])
    with pytest.raises(UsageError, match="load_model"):
        traxel.load_policy(tmp_path)


def test_an_own_network_loads_when_it_is_passed_in(tmp_path):
    with small_loop(tmp_path, model=linen.Dense(3)) as loop:
        loop.run(3)
    inputs, weights = blobs()[0], jax.device_get(loop.state.weights)
    outputs = traxel.load_model(tmp_path, linen.Dense(3))(inputs)
    np.testing.assert_allclose(outputs, inputs @ weights["kernel"] + weights["bias"], atol=1e-5)
    with pytest.raises(UsageError, match=r"kernel: float32\[4, 3\] in the checkpoint, float32\[4, 5\] now"):
        traxel.load_model(tmp_path, linen.Dense(5))


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"labeled_data": (np.zeros((0, 4)), np.zeros(0, int))}, "empty"),
        ({"labeled_data": (np.zeros((3, 4)), [0, 1])}, r"lengths \[3, 2\]"),
        ({"labeled_data": ([[1, 2], [3]], [0, 1])}, "one shape"),
        ({"labeled_data": (np.zeros((3, 4)), [0, 3, 1])}, "Example 1 of the training data has label 3"),
        ({"labeled_data": (np.zeros((2, 4)), ["cat", "dog"])}, "array of numbers"),
        ({"labeled_data": ([[0.0] * 4, [np.nan] * 4], [0, 1])}, "not finite in example 1"),
        ({"labeled_data": (np.zeros((2, 4)), [0.5, 1.5])}, "integer labels"),
        ({"labeled_data": (np.zeros((2, 5)), [0, 1])}, "Evaluation inputs have shape"),
        ({"labeled_data": ([[0], [2**32]], [0, 1])}, "do not fit int32 in example 1"),
        ({"labeled_data": iter([])}, "must be arrays"),
        ({"loss_fn": lambda logits, labels: logits.mean()}, "Leave the mean to the loop"),
        ({"loss_fn": l2_loss}, "The model gives shape"),
    ],
)
def test_bad_tasks_are_refused_before_a_folder_is_made(tmp_path, task, message):
    with pytest.raises(UsageError, match=message):
        small_loop(tmp_path / "run", task=task)
    assert not (tmp_path / "run").exists()
