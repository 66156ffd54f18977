"""A policy that sees its latest observations."""

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces

import traxel
from tests.support.runs import small_ppo
from traxel import UsageError
from traxel.extend import Rollout
from traxel.rl.networks.memory import Memory, ObservationHistory


class Recall(gymnasium.Env):
    """Shows a sign, then two blanks, and pays for naming the sign at the last."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer, self.count = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.answer - 1]), {}

    def step(self, action):
        self.count += 1
        return np.float32([0]), float(self.count == 3 and action == self.answer), self.count == 3, False, {}


def test_windows_never_cross_an_episodes_start():
    def column(*values):
        return np.array(values)[:, None]

    ends = column(False, True, False, False)
    memory = Memory(np.float32([[1, 2]]), np.array([True]))
    rollout = Rollout(column(3.0, 4, 7, 8), ends, ends, np.zeros_like(ends), ends, column(4.0, 5, 8, 9), memory)
    windows = ObservationHistory(spaces.Box(0, 9, ()), 3).in_windows(rollout)
    assert windows.observation[:, 0].tolist() == [[1, 2, 3], [2, 3, 4], [7, 7, 7], [7, 7, 8]]
    assert windows.next_observation[:, 0].tolist() == [[2, 3, 4], [3, 4, 5], [7, 7, 8], [7, 8, 9]]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recall")
    settings = {"n_envs": 8, "n_interactions_per_epoch": 128, "batch_size": 64, "learning_rate": 0.02}
    with small_ppo(Recall, folder, len_history_for_policy=3, **settings) as trainer:
        trainer.run(3000)  # Episodes straddle the epochs.
    return folder


def test_it_learns_what_needs_memory(run):
    assert traxel.load_policy(run).evaluate(Recall, n_episodes=30).returns == [1.0] * 30


def test_memory_is_kept_for_each_row_until_reset(run):
    policy, blank = traxel.load_policy(run), np.zeros((2, 1))
    policy([[-1], [1]])
    values = [policy.value(blank) for _ in range(2)]
    np.testing.assert_array_equal(*values)
    policy.reset([True, False])
    policy([[1], [0]])
    assert policy(blank)[1] == 1
    assert policy(blank)[0] == 1
    with pytest.raises(UsageError, match=r"remembers 2 episodes, but got 1.*reset"):
        policy([0])
    with pytest.raises(UsageError, match="must be 2 booleans"):
        policy.reset([0, 1])
    for sign, answer in [(-1, 0), (1, 1)]:
        policy.reset()
        assert [policy([x]) for x in (sign, 0, 0)][-1] == answer


def test_the_pure_form_scans_and_leaves_the_policy_alone(run):
    policy, observations = traxel.load_policy(run), np.float32([[[-1], [1]], [[0], [0]], [[0], [0]]])
    _, actions = jax.lax.scan(policy.step, policy.initial_carry(2), observations)
    assert actions[-1].tolist() == [0, 1]
    assert [policy(batch).tolist() for batch in observations] == actions.tolist()
