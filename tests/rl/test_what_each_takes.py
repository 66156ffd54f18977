"""The table in docs/how-to/algorithms.md is true, cell by cell."""

import functools
import re

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from tests.support import runs, worlds
from traxel import UsageError, rl, world_model

TABLE = (runs.REPOSITORY / "docs/how-to/algorithms.md").read_text().partition("## What each takes")[2]
(_, *COLUMNS), *ROWS = [re.findall(r"\| `?(\w[\w ]*)`? ", line) for line in TABLE.splitlines() if line.startswith("| ")]
CELLS = {(row[0], column): cell for row in ROWS for column, cell in zip(COLUMNS, row[1:], strict=True)}

BOX = spaces.Box(-1, 1, (1,))
ACTIONS = {
    "Discrete": spaces.Discrete(2),
    "Box": BOX,
    "MultiDiscrete": spaces.MultiDiscrete([2, 2]),
    "Dict actions": spaces.Dict(push=BOX, grip=spaces.Discrete(2)),
}
VALUES = {"action_masks": True, "memory": "gru", "hindsight": "future", "priority_exponent": 0.6}
MAKERS = {
    "PPO": runs.small_ppo,
    "DQN": runs.small_dqn,
    "SAC": runs.small_sac,
    "TD3": runs.small_td3,
    "IQL": runs.small_iql,
    "AWR": runs.small_awr,
    "BehaviorCloning": functools.partial(rl.BehaviorCloning, n_eval_episodes=0),
    "MBPO": worlds.small_mbpo,
    "SimPLe": worlds.small_simple,
}


class Willing(gymnasium.Env):
    """It has goals and masks, so whatever is refused is refused by the trainer."""

    observation_space = spaces.Dict(achieved_goal=BOX, desired_goal=BOX)
    observation = dict.fromkeys(observation_space, np.zeros(1, np.float32))

    def __init__(self, actions):
        self.action_space = ACTIONS[actions]

    def reset(self, *, seed=None, options=None):
        return self.observation, {}

    def step(self, action):
        return self.observation, 0.0, True, False, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return 0 * achieved_goal[:, 0]

    def action_masks(self):
        return [True, True]

    def log(self):
        self.action_space.seed(0)
        episode = {"observations": [self.observation] * 2, "actions": [self.action_space.sample()], "rewards": [0]}
        return [episode | {"terminals": [1], "action_masks": [self.action_masks()] * 2}] * 20


def make(trainer, column):
    actions = column if column in ACTIONS else "Discrete" if CELLS[trainer, "Discrete"] == "yes" else "Box"
    settings = {column: VALUES[column]} if column in VALUES else {}
    if column == "dataset" or (column != "Online" and CELLS[trainer, "Online"] == "no"):
        settings |= {"dataset": Willing(actions).log()}
    return MAKERS[trainer](functools.partial(Willing, actions), **settings)


def test_it_lists_every_trainer():
    public = [getattr(package, name) for package in (rl, world_model) for name in package.__all__]
    trainers = [each for each in public if isinstance(each, type) and rl.PolicyBasedTrainer in each.__mro__[1:]]
    assert sorted(row[0] for row in ROWS) == sorted(each.__name__ for each in trainers)


@pytest.mark.slow
@pytest.mark.parametrize(("trainer", "column"), CELLS)
def test_each_cell(trainer, column):
    if CELLS[trainer, column] == "yes":
        make(trainer, column).close()
    else:
        cause = "actions" if column in ACTIONS else "dataset" if column == "Online" else column
        with pytest.raises(UsageError, match=cause):
            make(trainer, column)
