"""The PPO trainer."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from gymnasium.spaces import Box
from jaxtyping import PRNGKeyArray

from traxel.errors import UsageError
from traxel.rl.algorithms.ppo.health import health_checks
from traxel.rl.algorithms.ppo.learning import METRICS, ExtraLosses, Minibatch, PPOLearning
from traxel.rl.algorithms.ppo.recurrent import RecurrentPPOLearning
from traxel.rl.algorithms.ppo.settings import PPOSettings
from traxel.rl.experience.experience import Pace
from traxel.rl.networks.kinds import PolicyAndValue
from traxel.rl.problem import Problem, Solution, optimizer_for
from traxel.rl.trainer import PolicyBasedTrainer, RLSettings
from traxel.rl.types import Algorithm
from traxel.settings import signatures
from traxel.settings.checks import PathLike
from traxel.settings.documentation import documented
from traxel.settings.flat import flat_settings, flat_values, typed_as
from traxel.settings.memory import check_fits_in_memory
from traxel.trainer.optimizer import DEFAULT_LEARNING_RATE
from traxel.trainer.running.overrides import overrides
from traxel.trainer.schedules.scheduled import Scalar
from traxel.trainer.state import Learner

_DEFAULT_N_MINIBATCHES = 4
_DEFAULT_RATE_WITH_MEMORY = 4e-4
_DEFAULT_STEPS_PER_ENV = 128


@documented()
class PPO(PolicyBasedTrainer):
    """Proximal policy optimization (Schulman et al., 2017), for every kind of action.

    An epoch collects one rollout, and makes `n_passes` shuffled passes over it.

    Args:
      n_interactions_per_epoch: The size of a rollout, summed over all environments, and so a multiple of `n_envs`. None
        means 128 steps of each.
    """

    @typed_as(signatures.PPO)
    @flat_settings
    def __init__(
        self,
        train_env: Any,
        eval_env: Any = None,
        output_dir: PathLike | None = None,
        *,
        ppo: PPOSettings,
        shared: RLSettings,
    ) -> None:
        self._ppo_settings = ppo
        super().__init__(train_env, eval_env, output_dir, shared)

    def solve(self, problem: Problem) -> Solution:
        size = problem.epoch_size(default=problem.n_envs * _DEFAULT_STEPS_PER_ENV)
        given = self._with_own_defaults(self._ppo_settings, normalize_rewards=isinstance(problem.action_space, Box))
        solution = solve_by_ppo(problem, given, size, extra_losses=self.extra_losses)
        assert isinstance(solution.algorithm, Algorithm)
        # A subclass that wraps `learn` is promised real transitions only.
        takes_reset_steps = not overrides(self, PPO, "solve")
        return solution._replace(algorithm=solution.algorithm._replace(takes_reset_steps=takes_reset_steps))

    def extra_losses(self, batch: Minibatch) -> Mapping[str, Scalar]:
        """Override it to add terms to each update's loss. Returns them by the tag to log each under. JAX traces it.

        Args:
          batch: The minibatch, with the policy and the value that the present weights give.
        """
        return {}


def solve_by_ppo(
    problem: Problem,
    given: PPOSettings,
    size: int,
    size_name: str = "n_interactions_per_epoch",
    extra_losses: ExtraLosses | None = None,
) -> Solution:
    """`size` is a rollout's, over all environments."""
    spaces = problem.observation_space, problem.action_space
    network = PolicyAndValue(*spaces, problem.body, given.initial_std, given.two_towers)
    network.check_batch_fits(size_name, size)
    check_fits_in_memory(
        f"The order of n_passes = {given.n_passes:,} over {size:,} steps", 4 * given.n_passes * size, "Lower n_passes."
    )
    rate = _DEFAULT_RATE_WITH_MEMORY if network.memory else DEFAULT_LEARNING_RATE
    optimizer = optimizer_for(network, given.optimizer, given.learning_rate, given.max_gradient_norm, default_rate=rate)
    if network.memory:
        given = dataclasses.replace(given, batch_size=_whole_columns(given.batch_size, size, problem.n_envs))
    settings = dataclasses.replace(
        given,
        batch_size=_choose_batch_size(given, size, size_name),
        learning_rate=optimizer.learning_rate,
        normalize_rewards=bool(given.normalize_rewards),
    )
    kind = RecurrentPPOLearning if network.memory else PPOLearning
    learning = kind(network, optimizer, settings, problem.n_envs, extra_losses)

    def init(key: PRNGKeyArray) -> Learner:
        learner = learning.init(key)
        network.check_batch_fits(size_name, size, learner.weights)
        return learner

    return Solution(
        learning.algorithm()._replace(init=init),
        network,
        Pace(size),
        flat_values(settings),
        {"The learning rate": optimizer.learning_rate, "clip_epsilon": settings.clip_epsilon},
        metrics=METRICS,
        health_checks=health_checks(network.distribution.n_shared),
    )


def _whole_columns(batch_size: int | None, n_interactions: int, n_envs: int) -> int:
    n_steps = n_interactions // n_envs
    sizes = [n * n_steps for n in range(1, n_envs + 1) if n_envs % n == 0]
    if batch_size is not None and batch_size not in sizes:
        raise UsageError(
            f"With memory, a minibatch holds all {n_steps} steps of some environments, whose number divides n_envs "
            f"({n_envs}). So batch_size cannot be {batch_size}: use one of {', '.join(map(str, sizes))}."
        )
    return batch_size or n_interactions // math.gcd(n_envs, _DEFAULT_N_MINIBATCHES)


def _choose_batch_size(settings: PPOSettings, n_interactions: int, name: str) -> int:
    batch_size = settings.batch_size or n_interactions // math.gcd(n_interactions, _DEFAULT_N_MINIBATCHES)
    if n_interactions % batch_size:
        small = [size for size in range(1, math.isqrt(n_interactions) + 1) if n_interactions % size == 0]
        divisors = small + [n_interactions // size for size in reversed(small)]
        raise UsageError(
            f"batch_size ({batch_size}) does not divide {name} ({n_interactions}). "
            f"Use a divisor, such as {min(divisors, key=lambda size: abs(size - batch_size))}."
        )
    if batch_size == 1 and settings.normalize_advantages:
        raise UsageError("One advantage alone normalizes to 0. Raise batch_size, or set normalize_advantages=False.")
    return batch_size
