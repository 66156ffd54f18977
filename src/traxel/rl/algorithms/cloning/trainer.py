"""The behaviour cloning trainer."""

from typing import Any

from traxel.errors import UsageError
from traxel.rl.algorithms.cloning.learning import METRICS, CloningLearning
from traxel.rl.algorithms.cloning.settings import CloningSettings
from traxel.rl.experience.experience import Pace
from traxel.rl.networks.kinds import PolicyAlone
from traxel.rl.problem import Problem, Solution, optimizer_for
from traxel.rl.replay.settings import ReplaySettings, ReplaySpec
from traxel.rl.trainer import PolicyBasedTrainer, RLSettings
from traxel.settings import signatures
from traxel.settings.checks import PathLike
from traxel.settings.documentation import documented
from traxel.settings.flat import flat_settings, flat_values, typed_as

_DEFAULT_EPOCH_SIZE = 1000


@documented()
class BehaviorCloning(PolicyBasedTrainer):
    """Learns to take the actions of a dataset: imitation learning, and the baseline for offline RL.

    Args:
      n_interactions_per_epoch: The updates in an epoch, since here a step is one update. None means 1,000.
    """

    default_n_envs = 1

    @typed_as(signatures.BehaviorCloning)
    @flat_settings
    def __init__(
        self,
        train_env: Any = None,
        eval_env: Any = None,
        output_dir: PathLike | None = None,
        *,
        cloning: CloningSettings,
        replay_settings: ReplaySettings,
        shared: RLSettings,
    ) -> None:
        self._own_settings = cloning
        super().__init__(train_env, eval_env, output_dir, shared, replay_settings)

    def solve(self, problem: Problem) -> Solution:
        if not problem.is_offline:
            raise UsageError("BehaviorCloning learns from a dataset alone. Give one. In gin: train_rl.dataset = 'DIR'.")
        given, pace = self._own_settings, Pace(problem.epoch_size(_DEFAULT_EPOCH_SIZE))
        network = PolicyAlone(problem.observation_space, problem.action_space, problem.body)
        optimizer = optimizer_for(network, given.optimizer, given.learning_rate, given.max_gradient_norm)
        replay = ReplaySpec(given.batch_size)
        return Solution(
            CloningLearning(network, optimizer, pace.round_size).algorithm(),
            network,
            pace,
            flat_values(given) | {"learning_rate": optimizer.learning_rate},
            {"The learning rate": optimizer.learning_rate},
            replay,
            METRICS,
        )
