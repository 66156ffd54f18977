"""The SAC trainer."""

import math
from typing import Any

from traxel.errors import UsageError
from traxel.rl.algorithms.off_policy import Q_MEAN, off_policy_solution
from traxel.rl.algorithms.q_bounds import q_check
from traxel.rl.algorithms.sac.learning import ENTROPY, ENTROPY_WEIGHT, METRICS, SACLearning
from traxel.rl.algorithms.sac.settings import SACSettings
from traxel.rl.networks.critics import ActorAndCritics
from traxel.rl.problem import Problem, Solution
from traxel.rl.replay.settings import ReplaySettings
from traxel.rl.trainer import PolicyBasedTrainer, RLSettings
from traxel.settings import signatures
from traxel.settings.checks import PathLike
from traxel.settings.documentation import documented
from traxel.settings.flat import flat_settings, typed_as
from traxel.trainer.tracking.history import History

_DEFAULT_RATE = 3e-4
_AGAINST_DIVERGENCE = "Lower learning_rate, target_tau or n_updates_per_round, or raise n_critics."


@documented()
class SAC(PolicyBasedTrainer):
    """Soft actor-critic (Haarnoja et al., 2018), for actions in a bounded Box."""

    default_n_envs = 1

    @typed_as(signatures.SAC)
    @flat_settings
    def __init__(
        self,
        train_env: Any = None,
        eval_env: Any = None,
        output_dir: PathLike | None = None,
        *,
        sac: SACSettings,
        replay_settings: ReplaySettings,
        shared: RLSettings,
    ) -> None:
        self._own_settings = sac
        super().__init__(train_env, eval_env, output_dir, shared, replay_settings)

    def solve(self, problem: Problem) -> Solution:
        return sac_solution(problem, sac_learning_for(problem, self._own_settings))


def sac_learning_for(problem: Problem, given: SACSettings, default_updates_per_step: int = 1) -> SACLearning:
    spaces = problem.observation_space, problem.action_space
    network = ActorAndCritics(*spaces, problem.body, given.n_critics, given.critic_widths)
    settings = _with_entropy_defaults(given, problem).in_rounds(problem, 1, default_updates_per_step)
    settings, optimizers = settings.for_network(network, _DEFAULT_RATE, temperature="")  # That one has no tower.
    return SACLearning(network, optimizers, settings)


def sac_solution(problem: Problem, learning: SACLearning, **defaults: int) -> Solution:
    """`defaults` are those that `off_policy_solution` takes."""
    network, settings = learning.network, learning.settings
    health_check = q_check(Q_MEAN, settings.gamma, _AGAINST_DIVERGENCE, _most_entropy_bonus)
    return off_policy_solution(problem, learning.algorithm(), network, settings, METRICS, health_check, **defaults)


def _most_entropy_bonus(history: History) -> float:
    """A soft value adds this to each reward. The largest so far counts, since values follow it slowly."""
    return math.prod(history.fold(*metric.curve, _larger_size, 0.0) for metric in (ENTROPY, ENTROPY_WEIGHT))


def _larger_size(size: float, value: float) -> float:
    return max(size, abs(value))


def _with_entropy_defaults(given: SACSettings, problem: Problem) -> SACSettings:
    n_actions = math.prod(problem.action_space.shape or ())
    if given.target_entropy is not None and given.target_entropy >= (most := n_actions * math.log(2)):
        raise UsageError(
            f"target_entropy is {given.target_entropy}, and even uniform actions have only {most:.3f}, so the "
            "entropy's weight would grow without end. Lower it."
        )
    if given.entropy_weight is not None:
        return given
    return given.with_defaults(initial_entropy_weight=1.0, target_entropy=-float(n_actions))
