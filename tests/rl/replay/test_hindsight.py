"""Hindsight relabelling, on an environment whose goals say which episode and step they are from."""

import collections
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from tests.support.goals import Counting, Point, goal_space
from tests.support.runs import record_of, small_dqn, small_td3
from tests.support.worlds import small_mbpo
from traxel import UsageError, extend, rl
from traxel.models import MLP

# It only collects.
IDLE = {"hindsight": "future", "min_replay_size": 100}


def sampled(env=Counting, n=6000, **settings):
    """The buffer has gone round, and holds two environments' rows between one another."""
    with small_dqn(env, **IDLE | settings) as trainer:
        trainer.run(96)
        assert (trainer.replay.transitions()["observations"]["desired_goal"] == -1).all()
        return trainer.replay.sample(n, seed=0)


@pytest.mark.parametrize(
    ("strategy", "goals_of_step"),
    [
        ("future", lambda step: range(step, 5)),
        pytest.param("final", lambda step: [4], marks=pytest.mark.slow),
        pytest.param("episode", lambda step: range(1, 5), marks=pytest.mark.slow),
    ],
)
def test_goals_are_drawn_evenly_from_where_the_strategy_says(strategy, goals_of_step):
    batch = sampled(hindsight=strategy, n_sampled_goals=3, replay_capacity=120)
    reached, goals = batch["next_observations"]["achieved_goal"], batch["observations"]["desired_goal"]
    np.testing.assert_array_equal(batch["next_observations"]["desired_goal"], goals)
    np.testing.assert_array_equal(batch["rewards"], 10 * reached[:, 1] + goals[:, 1])
    np.testing.assert_allclose(batch["discounts"], 0.99 * (reached[:, 1] < 4))
    is_new = goals[:, 1] >= 0
    assert is_new.mean() == pytest.approx(3 / 4, abs=0.02)
    np.testing.assert_array_equal(goals[is_new, 0], reached[is_new, 0])
    for step in range(1, 5):
        counts = collections.Counter(goals[is_new & (reached[:, 1] == step), 1].tolist())
        shares = {goal: count / counts.total() for goal, count in counts.items()}
        assert shares == pytest.approx(dict.fromkeys(goals_of_step(step), 1 / len(goals_of_step(step))), abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"replay_location": "host", "action_masks": True},
        {"n_workers": 1},
        {"env": lambda: gymnasium.vector.SyncVectorEnv([Counting] * 2)},
        {"env": lambda: gymnasium.vector.AsyncVectorEnv([Counting] * 2, context="spawn")},
    ],
)
def test_a_whole_window_and_each_reward_of_a_return_get_the_goal(settings):
    sizes = {
        "len_history_for_policy": 2,
        "n_step_return": 3,
        "gamma": 0.5,
        "replay_capacity": 70,
        "min_replay_size": 70,
    }
    batch = sampled(n=500, **sizes | settings)
    start, windows = batch["observations"]["achieved_goal"][:, -1], batch["observations"]["desired_goal"]
    goals = windows[:, 0]
    for each in (windows[:, 1], *batch["next_observations"]["desired_goal"].swapaxes(0, 1)):
        np.testing.assert_array_equal(each, goals)
    assert set(goals[:, 1]) == {-1, 1, 2, 3, 4}
    assert ((goals[:, 0] == start[:, 0]) & (goals[:, 1] > start[:, 1]) | (goals[:, 0] == -1)).all()
    expected = [
        sum(0.5**k * (10 * (step + 1 + k) + goal) for k in range(3) if step + k < 4)
        for step, goal in zip(start[:, 1], goals[:, 1], strict=True)
    ]
    np.testing.assert_allclose(batch["rewards"], expected)


@pytest.mark.slow
def test_clipping_statistics_and_a_replay_of_ones_own_all_see_the_new_goals(tmp_path):
    class Doubled(extend.Replay):
        def read(self, indices, key):
            batch = super().read(indices, key)
            return batch._replace(reward=2 * batch.reward)

    batch = sampled(n=50, output_dir=tmp_path, replay=Doubled, clip_rewards=True, normalize_observations=True)
    assert set(batch["rewards"]) == {2}
    # Half are the real goal's -1, and half the steps 0 to 3.
    assert record_of(tmp_path)["model_state"]["normalizer/desired_goal/mean"][1] == pytest.approx((-1 + 1.5) / 2)


@pytest.mark.slow
def test_a_dataset_is_relabelled_if_it_has_each_last_observation():
    with small_dqn(Counting, min_replay_size=100) as player:
        player.run(32)
        log = player.replay.transitions()
    with small_dqn(Counting, dataset=log, hindsight="final") as trainer:
        trainer.run(16)
        assert set(trainer.replay.sample(100, seed=0)["observations"]["desired_goal"][:, 1]) == {-1, 4}
    with pytest.raises(UsageError, match="a dataset has none"):
        small_dqn(None, dataset=log, hindsight="final")
    del log["next_observations"]
    with pytest.raises(UsageError, match="Add next_observations"):
        small_dqn(Counting, dataset=log, hindsight="final")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [rl.SAC, rl.TD3])
def test_it_learns_to_reach_goals(kind):
    sizes = {"model": MLP((32, 32), out_activation=True), "batch_size": 64, "n_envs": 4, "n_eval_episodes": 0}
    learning = {"gamma": 0.8, "learning_rate": 0.003, "target_tau": 0.05, "n_updates_per_round": 2}
    with kind(Point(), hindsight="future", random_seed=0, **sizes, **learning) as trainer:
        trainer.run(5000)
        assert trainer.policy.evaluate(n_episodes=50, seed=0).success_rate > 0.9


@pytest.mark.slow
def test_rewards_that_compute_reward_does_not_give_stop_the_run():
    def scaled():
        return gymnasium.wrappers.TransformReward(Counting(), lambda reward: reward / 2)

    with (
        small_dqn(scaled, **IDLE) as trainer,
        pytest.raises(UsageError, match=r"one is 4\.5 where compute_reward gives 9"),
    ):
        trainer.run(16)


def changed(**attributes):
    return type("Changed", (Counting,), attributes)


class NoReward(gymnasium.Env):
    observation_space, action_space = Counting.observation_space, Counting.action_space


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (functools.partial(small_td3, "Pendulum-v1"), "a Dict with 'achieved_goal' and 'desired_goal'"),
        (functools.partial(small_dqn, NoReward), "Give NoReward a method compute_reward"),
        (changed(compute_reward=lambda _, a, b, info: np.abs(a - b).sum()), r"the shape \(\) for 2 goals.*axis=-1"),
        (changed(compute_reward=lambda _, a, b, info: np.abs(a - b).sum(0)), r"the shape \(2,\) for 3 goals"),
        (changed(compute_reward=lambda _, a, b, info: [each["cost"] for each in info]), "cost.*Its info is empty"),
        (
            changed(
                observation_space=spaces.Dict(achieved_goal=spaces.Box(0, 1, (3,)), desired_goal=spaces.Discrete(2))
            ),
            "Give them one shape",
        ),
        (small_mbpo, "For hindsight, use SAC"),
        (lambda hindsight: small_dqn(Counting, hindsight="past"), "hindsight must be one of"),
        (lambda hindsight: small_dqn(Counting, n_sampled_goals=2), "n_sampled_goals would be ignored"),
    ],
)
def test_what_cannot_be_relabelled_is_refused(make, message):
    with pytest.raises(UsageError, match=message):
        (functools.partial(small_dqn, make) if isinstance(make, type) else make)(hindsight="future")


@pytest.mark.slow
def test_goals_may_be_whole_numbers():
    class Numbered(Counting):
        observation_space = goal_space(spaces.Discrete(6))

        def compute_reward(self, achieved_goal, desired_goal, info):
            return achieved_goal == desired_goal

        def observation(self):
            return {"achieved_goal": int(self.achieved[1]), "desired_goal": 5}

    with small_dqn(Numbered, **IDLE) as trainer:
        trainer.run(32)
        batch = trainer.replay.sample(100, seed=0)
    after = batch["next_observations"]
    assert 0 < batch["rewards"].mean() < 1
    np.testing.assert_array_equal(batch["rewards"], after["achieved_goal"] == after["desired_goal"])
