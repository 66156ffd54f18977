"""The behaviour cloning trainer."""

from typing import Any

from traxel.errors import UsageError
from traxel.rl.algorithms.cloning import CloningLearning, CloningSettings
from traxel.rl.experience.contract import Pace
from traxel.rl.networks.heads import PolicyAlone
from traxel.rl.policy_based_trainer import RLSettings
from traxel.rl.problem import Problem, Solution
from traxel.rl.replay.settings import ReplaySettings
from traxel.rl.replay_trainer import ReplayTrainer
from traxel.settings.flat import flat_settings, flat_values
from traxel.trainer.optimizer import Optimizer
from traxel.trainer.trainer import PathLike

_DEFAULT_EPOCH_SIZE = 1000
_DEFAULT_LEARNING_RATE = 1e-3


class BehaviorCloning(ReplayTrainer):
    """Learns to take the actions of a dataset: the baseline for offline RL. A step is one update.

    Args:
      train_env: A Gymnasium id, a function that returns an environment, or an environment. A dataset needs none.
      eval_env: The same for evaluation, if it differs.
      output_dir: The run's folder, or None to write no files.
      **settings: The fields of `CloningSettings`, `ReplaySettings` and the groups in `RLSettings`.
    """

    default_n_envs = 1

    @flat_settings
    def __init__(
        self,
        train_env: Any = None,
        eval_env: Any = None,
        output_dir: PathLike | None = None,
        *,
        cloning: CloningSettings,
        replay: ReplaySettings,
        shared: RLSettings,
    ) -> None:
        self._own_settings = cloning
        super().__init__(train_env, eval_env, output_dir, shared, replay)

    def _solve(self, problem: Problem) -> Solution:
        if not self._replay_settings.dataset:
            raise UsageError("BehaviorCloning learns from a dataset alone. Give one. In gin: train_rl.dataset = 'DIR'.")
        given, pace = self._own_settings, Pace(problem.epoch_size(_DEFAULT_EPOCH_SIZE))
        network = PolicyAlone(problem.observation_space, problem.action_space, problem.body)
        optimizer = Optimizer(
            given.optimizer,
            given.learning_rate,
            _DEFAULT_LEARNING_RATE,
            given.max_gradient_norm,
            is_looped=True,
            frozen_weights=network.frozen_towers,
        )
        store = self._make_replay(network, pace, default_capacity=0)
        return Solution(
            CloningLearning(network, optimizer, store.ring, given.batch_size, pace.round_size).algorithm(),
            network,
            pace,
            flat_values(given) | {"learning_rate": optimizer.learning_rate} | self._replay_values(store),
            {"The learning rate": optimizer.learning_rate},
            store,
        )
