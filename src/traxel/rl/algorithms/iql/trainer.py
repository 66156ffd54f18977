"""The IQL trainer."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from traxel.rl.algorithms.iql.learning import METRICS, IQLLearning
from traxel.rl.algorithms.iql.network import ActorCriticsAndValue
from traxel.rl.algorithms.iql.settings import IQLSettings
from traxel.rl.algorithms.off_policy import Q_MEAN, off_policy_solution
from traxel.rl.algorithms.q_bounds import q_check
from traxel.rl.problem import Problem, Solution
from traxel.rl.replay.settings import ReplaySettings
from traxel.rl.replay.transitions import Transitions
from traxel.rl.trainer import PolicyBasedTrainer, RLSettings
from traxel.settings import signatures
from traxel.settings.checks import PathLike
from traxel.settings.documentation import documented
from traxel.settings.flat import flat_settings, typed_as
from traxel.trainer.checkpoints.reading import saved_settings

_DEFAULT_RATE = 3e-4
_LEAST_SPREAD = 0.1
_AGAINST_DIVERGENCE = "Lower learning_rate, target_tau or expectile."


@documented()
class IQL(PolicyBasedTrainer):
    """Implicit Q-learning (Kostrikov et al., 2022), for actions in a bounded Box: from a dataset, and then online."""

    default_n_envs = 1

    @typed_as(signatures.IQL)
    @flat_settings
    def __init__(
        self,
        train_env: Any = None,
        eval_env: Any = None,
        output_dir: PathLike | None = None,
        *,
        iql: IQLSettings,
        replay_settings: ReplaySettings,
        shared: RLSettings,
    ) -> None:
        self._own_settings = iql
        super().__init__(train_env, eval_env, output_dir, shared, replay_settings)

    def solve(self, problem: Problem) -> Solution:
        given, spaces = self._own_settings, (problem.observation_space, problem.action_space)
        network = ActorCriticsAndValue(*spaces, problem.body, given.n_critics, given.critic_widths)
        settings, optimizers = given.in_rounds(problem).for_network(network, _DEFAULT_RATE)
        settings = settings.with_defaults(reward_scale=given.reward_scale or self._default_reward_scale(problem))
        algorithm = IQLLearning(network, optimizers, settings).algorithm()
        health_check = q_check(Q_MEAN, settings.gamma, _AGAINST_DIVERGENCE)
        return off_policy_solution(problem, algorithm, network, settings, METRICS, health_check)

    def _default_reward_scale(self, problem: Problem) -> float:
        """Critics that have been trained keep their units."""
        earlier = self._replay_setup.saved_settings or saved_settings(self._shared.run.init_checkpoint) or {}
        return earlier.get("reward_scale") or reward_scale_for(self._replay_setup.logged_rows(problem))


def reward_scale_for(pieces: Iterable[Transitions]) -> float:
    """The longest episode / (the best return - the worst), so that good and bad play are about 1 apart in each step.

    Returns that are all alike say nothing of the scale, so the difference is at least a tenth of the largest in size.
    """
    columns = [(piece.reward * piece.is_step, piece.is_step) for piece in pieces]
    if not columns:
        return 1.0
    rewards, is_step = map(np.concatenate, zip(*columns, strict=True))
    episode = np.cumsum(~is_step)[is_step]
    lengths = np.bincount(episode)
    returns = np.bincount(episode, rewards[is_step])[lengths > 0]
    spread = max(np.ptp(returns), _LEAST_SPREAD * np.abs(returns).max())
    return float(lengths.max() / spread) if spread else 1.0
