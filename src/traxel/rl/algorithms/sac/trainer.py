"""The SAC trainer."""

import dataclasses
import math
from typing import Any

from traxel.errors import UsageError
from traxel.rl.algorithms.q_bounds import q_check
from traxel.rl.algorithms.sac.learning import ENTROPY, ENTROPY_WEIGHT, METRICS, Q_MEAN, SACLearning
from traxel.rl.algorithms.sac.settings import SACSettings
from traxel.rl.experience.experience import Pace
from traxel.rl.networks.critics import ActorAndCritics
from traxel.rl.problem import Problem, Solution, optimizer_for, whole_multiple
from traxel.rl.replay.settings import ReplaySettings, ReplaySpec
from traxel.rl.trainer import PolicyBasedTrainer, RLSettings
from traxel.settings import signatures
from traxel.settings.checks import PathLike
from traxel.settings.flat import flat_settings, flat_values, typed_as
from traxel.trainer.tracking.history import History

_DEFAULT_CAPACITY = 1_000_000
_DEFAULT_EPOCH_SIZE = 1000
_DEFAULT_IMPORTANCE_EXPONENT = 0.5
_DEFAULT_RATE = 3e-4
_AGAINST_DIVERGENCE = "Lower learning_rate, target_tau or n_updates_per_round, or raise n_critics."
# Each optimizer, and the tower that it leaves alone if that is frozen. The temperature has none.
_TOWERS = {"actor": "torso", "critics": "critic_torso", "temperature": ""}


class SAC(PolicyBasedTrainer):
    """Soft actor-critic, for actions in a bounded Box.

    Its arguments are `PolicyBasedTrainer`'s, and the fields of `SACSettings`, `ReplaySettings` and `RLSettings`.
    """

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
    chosen = network, given.optimizer, given.learning_rate, given.max_gradient_norm
    optimizers = {
        name: optimizer_for(*chosen, default_rate=_DEFAULT_RATE, tower=tower) for name, tower in _TOWERS.items()
    }
    settings = dataclasses.replace(
        _with_defaults(given, problem, default_updates_per_step),
        learning_rate=optimizers["actor"].learning_rate,
        critic_widths=network.arguments["critic_widths"],
    )
    return SACLearning(network, optimizers, settings)


def sac_solution(problem: Problem, learning: SACLearning, default_epoch_size: int = _DEFAULT_EPOCH_SIZE) -> Solution:
    settings, size = learning.settings, learning.settings.n_interactions_per_round
    replay = ReplaySpec(
        settings.batch_size,
        settings.gamma,
        settings.n_step_return,
        settings.min_replay_size,
        settings.priority_exponent,
        settings.importance_exponent or 0.0,
        _DEFAULT_CAPACITY,
    )
    return Solution(
        learning.algorithm(),
        learning.network,
        Pace(size, problem.epoch_size(default_epoch_size, size) // size),
        flat_values(settings),
        {"The learning rate": settings.learning_rate},
        replay,
        METRICS,
        [q_check(Q_MEAN, settings.gamma, _AGAINST_DIVERGENCE, _most_entropy_bonus)],
    )


def _most_entropy_bonus(history: History) -> float:
    """A soft value adds this to each reward. The largest so far counts, since values follow it slowly."""
    return math.prod(history.fold(*metric.curve, _larger_size, 0.0) for metric in (ENTROPY, ENTROPY_WEIGHT))


def _larger_size(size: float, value: float) -> float:
    return max(size, abs(value))


def _with_defaults(given: SACSettings, problem: Problem, updates_per_step: int) -> Any:
    size = whole_multiple("n_interactions_per_round", given.n_interactions_per_round, 1, problem.n_envs, "n_envs")
    defaults: dict[str, Any] = {"n_interactions_per_round": size, "n_updates_per_round": updates_per_step * size}
    if given.priority_exponent:
        defaults["importance_exponent"] = _DEFAULT_IMPORTANCE_EXPONENT
    n_actions = math.prod(problem.action_space.shape or ())
    if given.entropy_weight is None:
        defaults |= {"initial_entropy_weight": 1.0, "target_entropy": -float(n_actions)}
    if given.target_entropy is not None and given.target_entropy >= (most := n_actions * math.log(2)):
        raise UsageError(
            f"target_entropy is {given.target_entropy}, and even uniform actions have only {most:.3f}, so the "
            "entropy's weight would grow without end. Lower it."
        )
    return dataclasses.replace(given, **{name: x for name, x in defaults.items() if getattr(given, name) is None})
