import jax
import numpy as np
import pytest

import traxel
from tests.support.compiled_envs import CompiledCounter
from tests.support.envs import Counter, Faulty, Fork
from tests.support.runs import assert_identical, record_of, replay_of, small_dqn
from traxel import RunError, UsageError
from traxel.rl.algorithms.dqn.learning import conservative_penalty, td_target
from traxel.rl.replay.replay import importance_weights
from traxel.trainer import linear_decay

LEARNING = {"gamma": 0.5, "exploration_rate": 1.0, "learning_rate": linear_decay(0.03, 800), "target_sync_updates": 10}
LEARNING |= {"n_updates_per_round": 4, "n_interactions_per_epoch": 200, "batch_size": 32, "n_step_return": 1}
LEARNING |= {"double": False}


def q_values(folder, observations):
    return traxel.load_policy(folder).apply({}, observations)["action_parameters"]


def test_formulas_by_hand():
    next_q, chooser = np.float32([[1, 5], [1, 5]]), np.float32([[9, 0], [0, 9]])
    assert td_target(np.float32([2, 2]), np.float32([0.5, 0]), next_q, chooser).tolist() == [2.5, 2]
    np.testing.assert_allclose(conservative_penalty(np.log([[1.0, 3.0]]), np.int32([1])), [np.log(4 / 3)], 1e-6)
    np.testing.assert_allclose(importance_weights(np.float32([1, 4, 16]), 0.5), [1, 0.5, 0.25])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [[1, 2], [4, -2]]),
        ({"double": True, "dueling": True, "priority_exponent": 0.6, "target_tau": 0.5}, [[1, 2], [4, -2]]),
        # Two steps of random play: half of the mean of 4 and -2.
        ({"n_step_return": 2, "loss": "squared", "replay_capacity": 2000}, [[1, 0.5], [4, -2]]),
    ],
)
def test_it_finds_the_known_q_values(tmp_path, settings, expected):
    with small_dqn(Fork, tmp_path, **LEARNING | settings) as trainer:
        trainer.run(800)
    np.testing.assert_allclose(q_values(tmp_path, [0, 1]), expected, atol=0.25)
    assert traxel.load_policy(tmp_path).value(1) == pytest.approx(4, abs=0.25)


def test_a_time_limit_bootstraps(tmp_path):
    class Endless(CompiledCounter):
        def step(self, *arguments):
            result = super().step(*arguments)
            return result._replace(observation=np.zeros(2), terminated=False)

        def reset(self, key):
            return super().reset(key)[0], np.zeros(2)

    with small_dqn(Endless(), tmp_path, max_timestep=1, **LEARNING) as trainer:
        trainer.run(800)
    np.testing.assert_allclose(q_values(tmp_path, [0, 0]), [2, 2], atol=0.05)  # 1 / (1 - gamma)


def test_each_period_counts_what_its_name_says():
    burst = {"n_interactions_per_round": 16, "n_updates_per_round": 3, "min_replay_size": 0}

    def targets(**period):
        """For each epoch, whether the target then equals the weights at its start."""
        with small_dqn(**burst | period) as trainer:
            for _ in range(4):
                before = trainer.state.weights
                trainer.train_epoch()
                same = jax.tree.map(np.array_equal, before, trainer.state.learner.extras["target"])
                yield jax.tree.all(same)
            assert trainer.history.get("train", "training/n_updates") == [(16, 3), (32, 6), (48, 9), (64, 12)]

    assert list(targets(target_sync_steps=32)) == [True, True, False, True]
    assert list(targets(target_sync_updates=6)) == [True, False, True, False]


def test_exploration_follows_its_schedule_and_no_update_comes_before_the_replay_has_filled(tmp_path):
    settings = {"exploration_rate": lambda step: (step >= 400) * 0.5, "n_interactions_per_epoch": 800}
    with small_dqn(
        lambda: Counter(length=1), tmp_path, min_replay_size=2000, replay_capacity=2000, **settings
    ) as trainer:
        before = trainer.state.weights
        trainer.run(800)
    assert_identical(before, trainer.state.weights)
    assert "train/td_loss" not in trainer.history.metrics_for_mode("train")
    rows = replay_of(tmp_path)
    is_other = rows["action"][1::2, 0] != traxel.load_policy(tmp_path)(rows["observation"][::2])
    assert (is_other[:400].mean(), is_other[400:].mean()) == (0, pytest.approx(0.25, abs=0.06))


def test_where_the_observations_are_kept_changes_nothing():
    states = []
    for location in ("device", "host"):
        with small_dqn(env_backend="gymnasium", replay_location=location, len_history_for_policy=2) as trainer:
            trainer.run(160)
        states.append(trainer.state.weights)
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-6), *states)


def test_nothing_compiles_after_the_first_epochs(tmp_path, compilations):
    with small_dqn(output_dir=tmp_path, save_every_n=1, priority_exponent=0.5) as trainer:
        trainer.run(32)
        compilations.clear()
        trainer.run(160)
        trainer.reset(tmp_path)
        trainer.run(16)
    assert compilations == []


def test_a_bad_reward_is_traced_to_its_step(tmp_path):
    with (
        small_dqn(lambda: Faulty("reward", at=14), tmp_path) as trainer,
        pytest.raises(RunError, match=r"step 27: the reward"),
    ):
        trainer.run(64)
    assert record_of(tmp_path)["step"] == 16


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("Pendulum-v1", {}, "needs Discrete actions"),
        (None, {}, "needs an environment to collect in, or a dataset"),
        (Fork, {"target_sync_steps": 5, "target_sync_updates": 5}, "both set"),
        (Fork, {"importance_exponent": 0.4}, "would be ignored"),
        (Fork, {"exploration_rate": 1.5}, "exploration_rate must be a number from 0 to 1"),
        (Fork, {"n_interactions_per_round": 3}, "does not divide among n_envs"),
        (Fork, {"n_interactions_per_round": 6}, "Use a multiple of 6, such as 18"),
        (Fork, {"two_towers": False}, "no setting 'two_towers'"),
    ],
)
def test_bad_settings(env, settings, message):
    with pytest.raises(UsageError, match=message):
        small_dqn(env, **settings)
