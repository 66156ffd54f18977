"""The AWR trainer."""

from typing import Any

from traxel.errors import UsageError
from traxel.rl.algorithms.awr.learning import METRICS, AWRLearning
from traxel.rl.algorithms.awr.settings import AWRSettings
from traxel.rl.experience.experience import Pace
from traxel.rl.networks.distributions import distribution_for
from traxel.rl.networks.kinds import PolicyAndValue
from traxel.rl.problem import Problem, Solution, optimizer_for
from traxel.rl.replay.settings import ReplaySettings, ReplaySpec
from traxel.rl.trainer import PolicyBasedTrainer, RLSettings
from traxel.settings import signatures
from traxel.settings.checks import PathLike
from traxel.settings.documentation import documented
from traxel.settings.flat import flat_settings, flat_values, typed_as

_DEFAULT_ACTOR_RATE = 1e-4
_DEFAULT_CAPACITY = 50_000
_DEFAULT_CRITIC_RATE = 1e-3
_DEFAULT_EPOCH_SIZE = 2048
_DEFAULT_STD = 0.4
_STEPS_BETWEEN_COUNTS = 8


@documented()
class AWR(PolicyBasedTrainer):
    """Advantage-weighted regression (Peng et al., 2019), for every kind of action, online or on a dataset.

    Args:
      n_interactions_per_epoch: The environment steps in an epoch, summed over all environments. None means 2,048.
    """

    @typed_as(signatures.AWR)
    @flat_settings
    def __init__(
        self,
        train_env: Any = None,
        eval_env: Any = None,
        output_dir: PathLike | None = None,
        *,
        awr: AWRSettings,
        replay_settings: ReplaySettings,
        shared: RLSettings,
    ) -> None:
        self._own_settings = awr
        super().__init__(train_env, eval_env, output_dir, shared, replay_settings)

    def solve(self, problem: Problem) -> Solution:
        given, has_box = self._own_settings, bool(distribution_for(problem.action_space).n_shared)
        if given.learn_std and not has_box:
            raise UsageError(f"learn_std is for Box actions, and {problem.action_space} has none. Leave it out.")
        std = given.initial_std or (_DEFAULT_STD if has_box else None)
        network = PolicyAndValue(problem.observation_space, problem.action_space, problem.body, std)
        actor, critic = (
            optimizer_for(network, kind, rate, given.max_gradient_norm, default_rate=default, tower=tower)
            for tower, kind, rate, default in [
                ("torso", given.actor_optimizer, given.actor_learning_rate, _DEFAULT_ACTOR_RATE),
                ("value_torso", given.critic_optimizer, given.critic_learning_rate, _DEFAULT_CRITIC_RATE),
            ]
        )
        if has_box and not given.learn_std:
            actor = actor.freezing("policy_head/log_std")
        rates = {"actor_learning_rate": actor.learning_rate, "critic_learning_rate": critic.learning_rate}
        pace = _choose_pace(problem, given.n_trajectories_per_epoch)
        network.check_batch_fits("n_interactions_per_epoch", pace.round_size)
        replay = ReplaySpec(given.batch_size, given.gamma, default_capacity=_DEFAULT_CAPACITY)
        return Solution(
            AWRLearning(network, {"actor": actor, "critic": critic}, given).algorithm(),
            network,
            pace,
            flat_values(given) | rates | {"initial_std": std},
            rates,
            replay,
            METRICS,
        )


def _choose_pace(problem: Problem, n_trajectories: int | None) -> Pace:
    if n_trajectories is None:
        return Pace(problem.epoch_size(_DEFAULT_EPOCH_SIZE))
    if problem.n_interactions_per_epoch is not None:
        raise UsageError("n_trajectories_per_epoch and n_interactions_per_epoch are both set. Set one of them to None.")
    return Pace(_STEPS_BETWEEN_COUNTS * problem.n_envs, n_trajectories=n_trajectories)
