"""The TD3 trainer."""

from typing import Any

from traxel.rl.algorithms.off_policy import Q_MEAN, off_policy_solution
from traxel.rl.algorithms.q_bounds import q_check
from traxel.rl.algorithms.td3.learning import METRICS, TD3Learning
from traxel.rl.algorithms.td3.settings import TD3Settings
from traxel.rl.networks.critics import ActorAndCritics
from traxel.rl.problem import Problem, Solution
from traxel.rl.replay.settings import ReplaySettings
from traxel.rl.replay_setup import COLLECTS_NOTHING
from traxel.rl.trainer import PolicyBasedTrainer, RLSettings
from traxel.settings import signatures
from traxel.settings.checks import PathLike
from traxel.settings.documentation import documented
from traxel.settings.flat import flat_settings, flat_values, typed_as

_DEFAULT_CLONING_WEIGHT = 0.4  # The paper's alpha, 2.5, weighs the other term.
_DEFAULT_RATE = 1e-3
_AGAINST_DIVERGENCE = "Lower learning_rate or target_tau, or raise n_critics; on a dataset, raise cloning_weight."


@documented()
class TD3(PolicyBasedTrainer):
    """Twin delayed DDPG (Fujimoto et al., 2018), for actions in a bounded Box. On a dataset it is TD3+BC."""

    default_n_envs = 1

    @typed_as(signatures.TD3)
    @flat_settings
    def __init__(
        self,
        train_env: Any = None,
        eval_env: Any = None,
        output_dir: PathLike | None = None,
        *,
        td3: TD3Settings,
        replay_settings: ReplaySettings,
        shared: RLSettings,
    ) -> None:
        self._own_settings = td3
        super().__init__(train_env, eval_env, output_dir, shared, replay_settings)

    def solve(self, problem: Problem) -> Solution:
        given, spaces = self._own_settings, (problem.observation_space, problem.action_space)
        if problem.is_offline:
            idle = {"exploration_noise": TD3Settings.exploration_noise}
            self._replay_setup.refuse_idle(flat_values(given), idle, COLLECTS_NOTHING)
        network = ActorAndCritics(*spaces, problem.body, given.n_critics, given.critic_widths, is_deterministic=True)
        settings, optimizers = given.in_rounds(problem).for_network(network, _DEFAULT_RATE)
        settings = settings.with_defaults(cloning_weight=_DEFAULT_CLONING_WEIGHT if problem.is_offline else 0.0)
        algorithm = TD3Learning(network, optimizers, settings).algorithm()
        health_check = q_check(Q_MEAN, settings.gamma, _AGAINST_DIVERGENCE)
        return off_policy_solution(problem, algorithm, network, settings, METRICS, health_check)
