import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

import traxel
from tests.support import events
from tests.support.networks import SCALE
from tests.support.runs import assert_identical, blobs, record_of, small_loop
from traxel import UsageError
from traxel.models import MLP
from traxel.supervised import (
    EvalTask,
    Inputs,
    Loop,
    TrainTask,
    digits,
    l2_loss,
    perplexity,
    train,
)
from traxel.trainer import linear_decay
from traxel.trainer.named_arrays import to_named


@pytest.mark.smoke
def test_updates_and_logged_means_match_a_hand_calculation():
    # The loss is (2w - 6)^2, so w goes 1, 2.6, 2.92 and the losses are 16 and 0.64.
    task = TrainTask(([2.0], [6.0]), l2_loss, optax.sgd, learning_rate=0.1, batch_size=1)
    with Loop(SCALE, task, eval_frequency=2, n_devices=1) as loop:
        loop.train_epoch()
        assert loop.state.weights["w"] == pytest.approx(2.92)
        loop.run(1)
    assert loop.history.get("train", "metrics/loss") == [(2, pytest.approx(8.32)), (3, pytest.approx(0.0256, rel=1e-4))]


def pull_to(target, **options):
    """The loss is (w - target)^2, so a step at this rate halves the distance."""
    return TrainTask(
        ([1.0], [target]), l2_loss, **{"optimizer": optax.sgd, "learning_rate": 0.25, "batch_size": 1} | options
    )


def test_tasks_take_turns_with_their_own_slots_and_folders(tmp_path):
    momentum = functools.partial(optax.sgd, momentum=0.5)
    tasks = [pull_to(5.0, optimizer=momentum, export_prefix="up"), pull_to(-1.0, optimizer=momentum)]
    eval_tasks = [EvalTask(([1.0], [target]), {"loss": l2_loss}) for target in (0.0, 1.0)]
    with Loop(
        SCALE, tasks, eval_tasks, tmp_path, which_task=lambda step: step == 2, checkpoint_lowest="1/loss"
    ) as loop:
        loop.run(3)
    # Gradients are -8, 8, -8. With shared momentum w would end at 3.5.
    assert loop.weights["w"] == 1 + 2 - 2 + (8 + 4) / 4
    curves = events.curves(tmp_path)
    assert [curves[folder, "metrics/loss"] for folder in ("up/train", "1/train", "0/eval", "1/eval")] == [
        [(3, 16)],
        [(3, 16)],
        [(3, 16)],
        [(3, 9)],
    ]
    assert (curves["up/train", "training/weights_l2"], curves["1/train", "training/gradients_l2"]) == (
        [(3, 4)],
        [(3, 8)],
    )
    assert loop.best_checkpoints["lowest"] == {"metric": "1/eval/metrics/loss", "value": 9, "step": 3}


def test_a_task_without_a_turn_reports_nothing():
    with Loop(SCALE, [pull_to(0.0), pull_to(0.0)], eval_frequency=1) as loop:
        loop.run(3)
    assert [loop.history.get(f"{task}/train", "metrics/loss") for task in (0, 1)] == [
        [(2, 0.25)],
        [(1, 1), (3, 0.0625)],
    ]


def test_evaluations_and_saves_come_at_the_steps_asked_for(tmp_path):
    with small_loop(tmp_path, eval_at=[2, 7], checkpoint_at=lambda step: step == 8) as loop:
        loop.run(11)
    assert [step for step, _ in loop.history.get("eval", "metrics/loss")] == [2, 7, 11]
    assert sorted(int(path.name) for path in tmp_path.glob("checkpoints/[0-9]*")) == [5, 8, 11]


@pytest.mark.parametrize("steps", [[1, 2, 3], range(1, 4), lambda step: step < 4], ids=["list", "range", "predicate"])
def test_the_steps_that_checkpoint_at_names_are_kept(tmp_path, steps):
    with Loop(SCALE, pull_to(0.0), None, tmp_path, checkpoint_at=steps, n_checkpoints_to_keep=1) as loop:
        loop.run(4)
        loop.run(1)
    assert [record_of(tmp_path / "checkpoints" / step)["weights"]["w"] for step in "123"] == [1 / 2, 1 / 4, 1 / 8]
    assert not (tmp_path / "checkpoints" / "4").exists()


def test_a_task_may_outlast_anothers_schedule():
    tasks = [pull_to(0.0, learning_rate=linear_decay(0.25, n_steps)) for n_steps in (2, 40)]
    with Loop(SCALE, tasks) as loop:
        loop.run(40)
    assert loop.weights["w"] < 0.01


def test_the_training_sample_is_measured_in_evaluation_mode_and_changes_nothing():
    with small_loop(train_sample_size=100) as loop, small_loop() as plain:
        loop.run(5)
        plain.run(5)
        inputs, labels = blobs()
        expected = np.mean(loop.predict(inputs).argmax(axis=1) == labels)
        assert loop.evaluate()["train_sample/metrics/accuracy"] == expected
    assert_identical(loop.state, plain.state)


def test_microbatches_add_up_to_the_whole_batch_however_it_is_weighted():
    data = (*blobs(8), [0, 0, 3, 1, 0, 1, 2, 2])
    ends = []
    for n in (1, 4):
        with small_loop(
            model=MLP((3,)),
            task={"labeled_data": data, "optimizer": optax.sgd, "learning_rate": 0.5, "n_microbatches": n},
        ) as loop:
            loop.run(3)
        ends.append([*loop.weights["dense_0"]["kernel"].ravel(), loop.history.latest("train", "metrics/loss")[1]])
    np.testing.assert_allclose(*ends, atol=1e-6)


def test_clipping_limits_the_step_and_the_log_shows_the_norm_before():
    with Loop(SCALE, pull_to(5.0, max_gradient_norm=2)) as loop:
        loop.run(1)
    assert (loop.weights["w"], loop.history.get("train", "training/gradients_l2")) == (1.5, [(1, 8)])


def test_bfloat16_is_for_the_forward_pass_of_training_only():
    close_to_one = 1 + 2**-10  # bfloat16 rounds it to 1.
    data = ([close_to_one], [0.0])
    task = TrainTask(data, l2_loss, optax.sgd, 2**-13, 1, compute_dtype=jnp.bfloat16)
    with Loop(SCALE, task, EvalTask(data, [l2_loss])) as loop:
        assert loop.evaluate()["metrics/l2_loss"] == close_to_one**2
        loop.run(1)
    assert (loop.history.get("train", "metrics/loss"), loop.weights["w"]) == ([(1, 1)], 1 - 2**-12)


def test_frozen_weights_stay_put_even_under_weight_decay():
    task = {"optimizer": functools.partial(optax.adamw, weight_decay=0.5), "frozen_weights": ["dense_0", "*/bias"]}
    with small_loop(task=task) as loop:
        before = to_named(loop.weights)
        loop.run(2)
    assert [name for name, array in to_named(loop.weights).items() if (array != before[name]).any()] == [
        "dense_1/kernel"
    ]


def test_weights_can_be_replaced_by_name():
    with small_loop() as loop:
        loop.update_weights_and_state({"dense_1/kernel": np.zeros((8, 3)), "dense_1": {"bias": np.arange(3)}})
        assert loop.predict(blobs(1)[0]).tolist() == [[0, 1, 2]]
        with pytest.raises(UsageError, match="Did you mean 'dense_1/bias'"):
            loop.update_weights_and_state({"dense1/bias": np.arange(3)})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Loop(SCALE, []), "nothing to train on"),
        (lambda: Loop(SCALE, [pull_to(0.0, export_prefix="1"), pull_to(0.0)]), "would share a folder"),
        (lambda: pull_to(0.0, export_prefix="../up"), "new subfolder"),
        (lambda: Loop(SCALE, pull_to(0.0), eval_at=[3]), "nothing to evaluate"),
        (lambda: Loop(SCALE, pull_to(0.0), which_task=lambda step: 1).run(1), "gives 1 at step 1"),
        (lambda: Loop(SCALE, pull_to(0.0, n_microbatches=2)), "multiple of 2"),
        (lambda: Loop(SCALE, pull_to(0.0, frozen_weights="v")), "matches no weight"),
        (lambda: pull_to(0.0, compute_dtype="float16"), "Did you mean 'bfloat16'"),
        (lambda: TrainTask(None, perplexity), "only for evaluation"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(UsageError, match=message):
        build()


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
        (
            {"labeled_data": (np.zeros((2, 5)), [0, 1])},
            r"evaluation data have shape \(4,\), but the model was made for \(5,\)",
        ),
        ({"labeled_data": ([[0], [2**32]], [0, 1])}, "do not fit int32 in example 1"),
        ({"labeled_data": iter([])}, "empty"),
        ({"loss_fn": lambda logits, labels: logits.mean()}, "Leave the mean to the loop"),
        ({"loss_fn": l2_loss}, "The model gives shape"),
    ],
)
def test_bad_tasks_are_refused_before_a_folder_is_made(tmp_path, task, message):
    with pytest.raises(UsageError, match=message):
        small_loop(tmp_path / "run", task=task)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: small_loop(task={"batch_size": 1e12}), "training data, of batch_size=1,000,000,000,000, takes"),
        (
            lambda: small_loop(model=MLP((10**7, 3)), task={"batch_size": 10**6}),
            "An update with batch_size=1,000,000 and n_microbatches=1 takes",
        ),
        (
            lambda: Loop(SCALE, pull_to(0.0), EvalTask(lambda: iter([(0.0, 0.0)]), [l2_loss], 1e13)),
            "evaluation data, of batch_size=10,000,000,000,000, takes",
        ),
    ],
)
def test_a_batch_that_memory_cannot_hold_is_refused_from_its_shapes(build, message):
    with pytest.raises(UsageError, match=message):
        build()


def test_inputs_that_a_checkpoint_could_not_describe_are_refused_before_training():
    inputs, labels = blobs()
    with pytest.raises(UsageError, match="in plain dicts, lists and tuples"):
        small_loop(task={"labeled_data": (collections.OrderedDict(x=inputs), labels)})
