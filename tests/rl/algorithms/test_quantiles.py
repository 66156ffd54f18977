"""DQN with quantile regression."""

import gymnasium
import hypothesis
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import strategies

from tests.support.runs import small_dqn
from traxel import UsageError, load_policy
from traxel.rl import masks
from traxel.rl.algorithms.dqn.learning import td_target
from traxel.rl.algorithms.dqn.quantiles import quantile_loss
from traxel.trainer import linear_decay


class Gamble(gymnasium.Env):
    """After a step that pays nothing, action 0 pays 5, and action 1 pays 0 or 20. Action 2 is forbidden."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.is_last = False
        return 0, {}

    def step(self, action):
        was_last, self.is_last = self.is_last, True
        return 1, was_last * [5, 20 * self.np_random.integers(2), 100][action], was_last, False, {}

    def action_masks(self):
        return [True, True, False]


@hypothesis.given(strategies.lists(strategies.floats(-5, 5, width=32), min_size=6, max_size=6))
def test_the_loss_is_the_papers_over_half_the_number_of_quantiles(numbers):
    quantiles, targets = numbers[:3], numbers[3:]
    papers = sum(
        abs(tau - (target < quantile)) * (d**2 / 2 if (d := abs(target - quantile)) <= 1 else d - 0.5) / 3
        for tau, quantile in zip([1 / 6, 1 / 2, 5 / 6], quantiles, strict=True)
        for target in targets
    )
    assert quantile_loss(np.float32([quantiles]), np.float32([targets])) == pytest.approx(papers / 1.5, abs=1e-5)


def test_the_target_moves_all_quantiles_of_the_chosen_action():
    quantiles, chooser = np.float32([[[0, 8], [2, 4]]]), np.float32([[0, 1]])
    assert td_target(np.float32([1]), np.float32([0.5]), quantiles, chooser).tolist() == [[2, 3]]


@pytest.mark.slow
def test_it_finds_the_known_quantiles_online_and_from_its_log(tmp_path):
    settings = {"n_quantiles": 2, "action_masks": True, "gamma": 0.5, "n_step_return": 1, "target_sync_updates": 10}
    settings |= {"n_updates_per_round": 4, "n_interactions_per_epoch": 200, "batch_size": 32, "replay_capacity": 3000}
    settings |= {"learning_rate": linear_decay(0.05, 1600)}
    with small_dqn(Gamble, tmp_path / "online", exploration_rate=1.0, dueling=True, **settings) as online:
        online.run(1600)
        log = online.replay.transitions()
    with small_dqn(Gamble, tmp_path / "offline", dataset=log, cql_weight=0.001, **settings) as offline:
        offline.run(1600)
    for trainer in (online, offline):
        network, state = trainer._solution.network, trainer.learner
        windows = masks.join(np.arange(2), np.uint8([[1, 1, 0]] * 2))
        quantiles = network.quantiles(state.weights, state.model_state, windows)[0][:, :2]
        # The Huber loss draws each a third of the way to its threshold, 1, inwards.
        np.testing.assert_allclose(quantiles, [[[0.5, 9.5], [0.5, 9.5]], [[5, 5], [1 / 3, 20 - 1 / 3]]], atol=0.4)
        policy = load_policy(trainer.output_dir)
        assert policy(1, action_mask=[1, 1, 0]) == 1
        assert policy.value(1, action_mask=[1, 1, 0]) == pytest.approx(10, abs=0.3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_quantiles": 5, "loss": "squared"}, "Leave loss out"),
        ({"n_quantiles": 1001}, "at most 1,000"),
        ({"n_quantiles": 1000, "batch_size": 10**7}, "Lower one of them"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        small_dqn(**settings)
