"""Stops a run whose relabelled rewards would mean something else than its collected ones."""

import numpy as np

from traxel.errors import UsageError
from traxel.rl import masks
from traxel.rl.envs.goals import GoalReward
from traxel.rl.replay.hindsight import ACHIEVED, DESIRED
from traxel.rl.replay.store import ReplayStore
from traxel.rl.replay.transitions import take
from traxel.rl.spaces import Space
from traxel.trainer.callbacks.callback import TrainingStepCallback

_N_ROWS = 1000
_MOST_MISMATCHED = 0.01  # Goals are stored in single precision, so one at a threshold may fall on its other side.


class GoalRewardCheck(TrainingStepCallback):
    """After each epoch, `compute_reward` must give the rewards of the latest steps for their own goals."""

    def __init__(self, store: ReplayStore, observation_space: Space, reward: GoalReward) -> None:
        super().__init__()
        self._store, self._space, self._reward = store, observation_space, reward

    def on_step_end(self, step: int) -> None:
        rows = self._store.transitions_at(np.resize(self._store.span()[-_N_ROWS:], _N_ROWS))
        observed, _ = masks.split(self._space, rows.observation)
        computed = self._reward.on_host(observed[ACHIEVED], observed[DESIRED])
        stored, computed = take((rows.reward, computed), rows.is_step)
        differs = ~np.isclose(stored, computed, rtol=1e-3, atol=1e-4)
        if differs.sum() > _MOST_MISMATCHED * len(differs):
            raise UsageError(
                f"hindsight needs each step's reward to be compute_reward of its own goals, but {differs.mean():.0%} "
                f"of the latest are not: one is {stored[differs][0]:.6g} where compute_reward gives "
                f"{computed[differs][0]:.6g}. Move what else changes rewards or goals, such as a wrapper or a cost of "
                "actions, into compute_reward and the goals. To standardize goals, set normalize_observations."
            )
