import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import io_callback

from tests.support import events
from tests.support.layers import assert_logged, histograms
from tests.support.runs import (
    assert_same_run,
    blobs,
    record_of,
    run_python,
    small_dqn,
    small_iql,
    small_loop,
    small_ppo,
    small_sac,
    small_td3,
)
from tests.support.worlds import small_simple
from traxel import UsageError, models, supervised, train_group
from traxel.trainer import Learner, Trainer
from traxel.trainer.callbacks.layer_histograms import layer_metrics
from traxel.trainer.named_arrays import to_named
from traxel.trainer.optimizer import Optimizer

DATA = blobs(8)  # One batch, whatever its order.
SGD = {"optimizer": optax.sgd, "learning_rate": 1.0, "max_gradient_norm": None}


def gradients_by_hand(weights, data=DATA):
    """Those of the mean cross-entropy of `MLP((4, 3), "tanh")`."""
    inputs, labels = data
    hidden = np.tanh(inputs @ weights["dense_0/kernel"] + weights["dense_0/bias"])
    odds = np.exp(hidden @ weights["dense_1/kernel"] + weights["dense_1/bias"])
    of_logits = (odds / odds.sum(axis=1, keepdims=True) - np.eye(3)[labels]) / len(labels)
    of_hidden = of_logits @ weights["dense_1/kernel"].T * (1 - hidden**2)
    return {
        "dense_0/kernel": inputs.T @ of_hidden,
        "dense_0/bias": of_hidden.sum(axis=0),
        "dense_1/kernel": hidden.T @ of_logits,
        "dense_1/bias": of_logits.sum(axis=0),
    }


def one_batch_loop(folder, task, **settings):
    task = {"labeled_data": DATA, "learning_rate": 0.1, "max_gradient_norm": 1e-3} | task
    return supervised.Loop(
        models.MLP((4, 3), "tanh"),
        supervised.TrainTask(batch_size=8, **task),
        output_dir=folder,
        **{"random_seed": 0, "eval_frequency": 3} | settings,
    )


def check_last_update(folder, task, tolerance=1e-5, **settings):
    with one_batch_loop(folder, task, histograms_every_n=2, **settings) as loop:
        loop.run(5)
        expected = gradients_by_hand(to_named(loop.weights))
        loop.run(1)
        after = to_named(loop.weights)
        loop.run(6)
    trained = {name: x for name, x in expected.items() if name.partition("/")[0] not in task.get("frozen_weights", ())}
    assert_logged(f"{folder}/layers", "gradients", 6, trained, tolerance)
    assert_logged(f"{folder}/layers", "weights", 6, after)
    assert {tuple(points) for points in histograms(f"{folder}/layers").values()} == {(6, 12)}
    return loop


def test_every_second_epoch_has_its_weights_and_its_last_gradient_before_clipping(tmp_path):
    loop = check_last_update(tmp_path, {})
    assert loop.history.modes == ["train"]
    read = events.read(tmp_path / "layers")
    for metric in layer_metrics("dense_0/bias")[:4]:
        assert read.SummaryMetadata(metric.tag).summary_description == metric.description


def test_microbatches_give_their_mean_and_frozen_weights_no_gradient(tmp_path):
    task = {"n_microbatches": 2, "frozen_weights": ["dense_0"], "compute_dtype": "bfloat16"}
    check_last_update(tmp_path, task, tolerance=0.03)


@pytest.mark.slow
def test_weights_that_are_split_over_four_devices_are_logged_whole(tmp_path):
    code = f"import sys; from {__name__} import *; "
    code += "print(check_last_update(sys.argv[1], {'n_microbatches': 2}, shard_weights=True).n_devices)"
    assert run_python(code, tmp_path, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4") == "4"


def test_each_task_has_the_gradient_of_its_last_turn_also_after_a_resume_in_mid_epoch(tmp_path):
    data = [DATA, (DATA[0], 2 - DATA[1])]
    tasks = [supervised.TrainTask(each, batch_size=8, learning_rate=0.1) for each in data]
    settings = {"random_seed": 0, "eval_frequency": 4, "histograms_every_n": 1}
    with supervised.Loop(models.MLP((4, 3), "tanh"), tasks, output_dir=tmp_path, **settings) as loop:
        before = {}
        for step in range(1, 5):
            before[step] = to_named(loop.weights)
            loop.run(1)
            loop.reset()
    for index, step in [(1, 3), (0, 4)]:
        folder = tmp_path / str(index) / "layers"
        assert_logged(folder, "gradients", step, gradients_by_hand(before[step], data[index]))
        assert {stored_step for _, stored_step, _ in events.stored(folder)} == {step}


def test_training_is_the_same_and_runs_the_same_program_and_a_resume_may_turn_it_on(tmp_path, compilations):
    def updates():
        names = [each["fun_name"] for each in compilations]
        return [name for name in names if "update" in name or "capture" in name]

    def program(loop):
        (runner,) = loop._runners
        arguments = runner._own(loop.learner), runner._feed.take(), np.zeros(2, np.uint32), np.int32(0), loop._clock()
        return runner._update.lower(*arguments).as_text()

    with small_loop(tmp_path / "plain") as loop:
        loop.run(20)
        plain = program(loop)
    with small_loop(tmp_path / "logged") as loop:
        loop.run(5)
    compilations.clear()
    with small_loop(tmp_path / "logged", histograms_every_n=2) as loop:
        loop.run(4)
        assert updates() == ["jit(_update_with_key_data)"]
        loop.run(11)
        assert updates() == ["jit(_update_with_key_data)", "jit(capture)"]
        assert program(loop) == plain
    assert_same_run(tmp_path / "logged", tmp_path / "plain", with_history=False)
    assert list(histograms(tmp_path / "logged" / "layers")["gradients/dense_0/bias"]) == [10, 20]


class Halving(Trainer):
    """The loss is half the square, so a gradient equals its weights, and each update halves them."""

    def __init__(self, output_dir, weights, update, jit=None, **settings):
        self._weights = jax.tree.map(np.float32, weights, is_leaf=lambda node: isinstance(node, list))
        super().__init__(output_dir, eval_frequency=1, **settings)
        self._update = jit(update) if jit else self.devices.jit(update, donate_argnums=0)

    def init_learner(self, key):
        return Learner(self._weights, (), ())

    def train_step(self, key, clock):
        self.learner = self.learner._replace(weights=self._update(self.learner.weights, clock))


def halve(weights, clock):
    optimizer = Optimizer(optax.sgd, 0.5, 0.5)
    loss = lambda weights: (sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(weights)) / 2, None)  # noqa: E731
    return optimizer.update(weights, optimizer.init(weights), clock, loss)[0]


INNER = jax.jit(halve)
THREE_UPDATES = {
    "python": lambda w, clock: halve(halve(halve(w, clock), clock), clock),
    "loops": lambda w, clock: jax.lax.scan(
        lambda w, n: (jax.lax.fori_loop(0, n, lambda _, w: INNER(w, clock), w), None), w, jnp.array([0, 2, 1])
    )[0],
}


@pytest.mark.parametrize("how", THREE_UPDATES)
def test_of_many_updates_in_a_step_the_first_is_logged(tmp_path, how):
    with Halving(tmp_path, {"w": [8, 16]}, THREE_UPDATES[how], histograms_every_n=2) as trainer:
        trainer.run(4)
    for step, before in [(2, np.array([1, 2])), (4, np.array([1, 2]) / 64)]:
        assert_logged(tmp_path / "layers", "gradients", step, {"w": before})
        assert_logged(tmp_path / "layers", "weights", step, {"w": before / 8})


def test_the_gradient_of_a_part_gets_its_whole_name_unless_two_parts_are_alike(tmp_path, messages):
    weights = {"actor": {"w": [1, 2]}, "critics": {"first": {"w": [3]}, "second": {"w": [4]}}}

    def update(weights, clock):
        critics = {name: halve(part, clock) for name, part in weights["critics"].items()}
        return {"actor": halve(weights["actor"], clock), "critics": critics}

    with Halving(tmp_path, weights, update, histograms_every_n=1) as trainer:
        trainer.run(2)
    assert_logged(tmp_path / "layers", "gradients", 1, {"actor/w": [1, 2]})
    assert messages.text.count("could be those of critics/first or critics/second") == 1


@pytest.mark.parametrize(
    ("update", "jit", "reason"),
    [(halve, jax.jit, "finds no gradients"), (jax.vmap(halve, (0, None)), None, "jax.vmap")],
)
def test_gradients_that_cannot_be_seen_are_reported_once(tmp_path, messages, update, jit, reason):
    with Halving(tmp_path, [6, 8], update, jit, histograms_every_n=1) as trainer:
        trainer.run(2)
    assert events.scalars(tmp_path / "layers") == {"weights_l2": [(1, 5), (2, 2.5)]}
    (warning,) = [record.message for record in messages.records if "histograms_every_n" in record.message]
    assert reason in warning


def test_an_update_with_an_effect_on_the_host_is_not_run_twice(tmp_path, messages):
    calls = []

    def update(weights, clock):
        io_callback(lambda: calls.append(1), None)
        return halve(weights, clock)

    with Halving(tmp_path, [1], update, histograms_every_n=1) as trainer:
        trainer.run(2)
    jax.effects_barrier()
    assert (len(calls), messages.text.count("io_callback")) == (2, 1)


def test_what_would_be_ignored_is_refused_or_reported(tmp_path, messages):
    with pytest.raises(UsageError, match="should_write_summaries is False"):
        Halving(tmp_path / "run", [1], halve, should_write_summaries=False, histograms_every_n=1)
    with pytest.raises(UsageError, match="histograms_every_n"):
        Halving(tmp_path / "run", [1], halve, histograms_every_n=0)
    assert not (tmp_path / "run").exists()
    with Halving(None, [1], halve, histograms_every_n=1) as trainer:
        trainer.run(1)
    assert "nowhere to write" in messages.text


# Each epoch is one update of plain SGD at the rate 1, so its gradient is what the weights lose.
ONE_ROUND = {"n_interactions_per_round": 16, "n_updates_per_round": 1}
ONE_UPDATE = {
    "ppo-compiled": functools.partial(small_ppo, "CartPole-v1", batch_size=16, n_passes=1, **SGD),
    "dqn-host": functools.partial(small_dqn, "CartPole-v1", env_backend="gymnasium", **ONE_ROUND, **SGD),
    "sac": functools.partial(small_sac, "Pendulum-v1", entropy_weight=0.1, **ONE_ROUND, **SGD),
    "td3": functools.partial(small_td3, "Pendulum-v1", **ONE_ROUND, **SGD),
    "iql": functools.partial(small_iql, "Pendulum-v1", **ONE_ROUND, **SGD),
}


@pytest.mark.parametrize(
    "case", ["dqn-host", *(pytest.param(case, marks=pytest.mark.slow) for case in ("sac", "td3", "iql"))]
)
def test_an_rl_trainer_logs_the_gradient_that_has_moved_its_weights(tmp_path, case):
    with ONE_UPDATE[case](tmp_path, histograms_every_n=1) as trainer:
        trainer.run(16)
        before = to_named(trainer.learner.weights)
        trainer.run(16)
        after = to_named(trainer.learner.weights)
    assert_logged(tmp_path / "layers", "gradients", 32, {name: before[name] - after[name] for name in before}, 1e-4)
    assert_logged(tmp_path / "layers", "weights", 32, after)
    # They make no update before their buffers hold 20 steps.
    assert list(histograms(tmp_path / "layers")["gradients/policy_head/bias"]) == [32]


@pytest.mark.slow
def test_each_run_of_a_vmapped_group_has_its_own_gradients(tmp_path, compilations):
    def make(output_dir, random_seed):
        return ONE_UPDATE["ppo-compiled"](output_dir, random_seed=random_seed, histograms_every_n=2)

    train = functools.partial(train_group, make, tmp_path, n_seeds=2, random_seed=0)
    (runs,) = train(16).values()
    earlier = [record_of(run)["weights"] for run in runs]
    train(32)
    for run, before in zip(runs, earlier, strict=True):
        after = record_of(run)["weights"]
        assert_logged(run / "layers", "gradients", 32, {name: before[name] - after[name] for name in before}, 1e-4)
    assert "jit(collect_and_consume)" not in [each["fun_name"] for each in compilations]


@pytest.mark.slow
def test_a_fused_epoch_with_priorities_ends_as_without(tmp_path):
    for name, settings in [("plain", {}), ("logged", {"histograms_every_n": 1})]:
        with small_dqn("CartPole-v1", tmp_path / name, priority_exponent=0.6, **settings) as trainer:
            trainer.run(64)
    assert_same_run(tmp_path / "logged", tmp_path / "plain")
    assert list(histograms(tmp_path / "logged" / "layers")["gradients/policy_head/bias"]) == [32, 48, 64]


@pytest.mark.slow
def test_each_phase_logs_its_own_network_by_its_own_counter(tmp_path, messages):
    sizes = {"n_world_model_updates": 1, "n_simulated_epochs": 2}
    with small_simple("CartPole-v1", tmp_path, env_backend="gymnasium", **sizes, histograms_every_n=2) as trainer:
        trainer.run_until(n_epochs=2)
        model = to_named(trainer._training.model.weights)
        n_simulated = trainer.phase_steps["simulated"] // 2
        trainer.writer("world_model/layers").scalar("abandoned", 0, step=2)
        trainer.reset()
        trainer.run_until(n_epochs=4)
    assert_logged(tmp_path / "world_model" / "layers", "weights", 1, model)
    # The first epoch has nothing to learn from.
    for phase, steps in [("world_model", {1, 3}), ("simulated", {n_simulated, 5 * n_simulated})]:
        stored = events.stored(tmp_path / phase / "layers")
        assert {step for _, step, _ in stored} == {step for tag, step, _ in stored if "gradients" in tag} == steps
    assert "histograms_every_n" not in messages.text


def test_which_task_is_called_once_for_each_step_that_is_taken(tmp_path):
    asked, tasks = [], [supervised.TrainTask(DATA, batch_size=8)] * 2
    settings = {
        "eval_frequency": 4,
        "histograms_every_n": 1,
        "which_task": lambda step: asked.append(step) or step // 3 % 2,
    }
    with supervised.Loop(models.MLP((4, 3), "tanh"), tasks, output_dir=tmp_path, **settings) as loop:
        loop.run(6)
    logged = [[step for step, _ in events.scalars(tmp_path / f"{n}/layers")["weights_l2/dense_0/bias"]] for n in (0, 1)]
    assert (asked, logged) == ([1, 2, 3, 4, 5, 6], [[1, 6], [3, 5]])


class WritingInJit(Trainer):
    def __init__(self, folder):
        self.optimizer = Optimizer(optax.sgd, 0.1, 0.1)
        super().__init__(folder, eval_frequency=2, histograms_every_n=1, random_seed=0)
        self.update = self.devices.jit(functools.partial(self.descend, self.writer("own")))

    def init_learner(self, key):
        return Learner(weights := {"w": jnp.ones(2)}, {}, self.optimizer.init(weights))

    def descend(self, writer, learner, clock, step):
        weights, slots, _, metrics = self.optimizer.update(
            learner.weights, learner.slots, clock, lambda at: (at["w"].sum(), None)
        )
        writer.scalar("loss", metrics["loss"], step)
        return Learner(weights, {}, slots)

    def train_step(self, key, clock):
        self.learner = self.update(self.learner, clock, self.step)


def test_what_a_compiled_step_writes_comes_once_and_follows_a_reset(tmp_path):
    with WritingInJit(tmp_path / "a") as trainer:
        trainer.run(4)
        trainer.reset(tmp_path / "b")
        trainer.run(2)
    for name, steps in {"a": [1, 2, 3, 4], "b": [1, 2]}.items():
        assert [step for _, step, _ in events.stored(tmp_path / name / "own")] == steps
        assert "gradients/w" in histograms(tmp_path / name / "layers")
