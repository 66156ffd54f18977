"""The DQN trainer."""

import dataclasses
import logging
from typing import Any

from traxel.rl.algorithms.dqn.learning import METRICS, DQNLearning
from traxel.rl.algorithms.dqn.quantiles import QuantileLearning
from traxel.rl.algorithms.dqn.settings import DQNSettings
from traxel.rl.algorithms.off_policy import Q_MEAN, off_policy_solution
from traxel.rl.algorithms.q_bounds import q_check
from traxel.rl.networks.kinds import QNetwork
from traxel.rl.problem import Problem, Solution, optimizer_for
from traxel.rl.replay.settings import ReplaySettings
from traxel.rl.replay_setup import COLLECTS_NOTHING
from traxel.rl.trainer import PolicyBasedTrainer, RLSettings
from traxel.settings import signatures
from traxel.settings.checks import PathLike
from traxel.settings.documentation import documented
from traxel.settings.flat import flat_settings, flat_values, typed_as
from traxel.settings.memory import check_fits_in_memory
from traxel.trainer.schedules.scheduled import ScheduledValue, linear_decay

logger = logging.getLogger(__name__)

_DEFAULT_CAPACITY = 100_000
_DEFAULT_CQL_WEIGHT = 0.3
_DEFAULT_N_STEP_RETURN = 5
_DEFAULT_STEPS_PER_UPDATE = 4
_DEFAULT_TARGET_SYNC_UPDATES = 100
_AGAINST_DIVERGENCE = "Lower learning_rate or raise target_sync_updates; on a dataset, set double or raise cql_weight."


@documented()
class DQN(PolicyBasedTrainer):
    """Deep Q-learning (Mnih et al., 2015), for Discrete actions, online or on a dataset.

    A resumed run keeps its own `n_step_return`, `double`, `loss`, `cql_weight` and constant `exploration_rate`, unless
    they are given.
    """

    default_n_envs = 1

    @typed_as(signatures.DQN)
    @flat_settings
    def __init__(
        self,
        train_env: Any = None,
        eval_env: Any = None,
        output_dir: PathLike | None = None,
        *,
        dqn: DQNSettings,
        replay_settings: ReplaySettings,
        shared: RLSettings,
    ) -> None:
        self._own_settings = dqn
        super().__init__(train_env, eval_env, output_dir, shared, replay_settings)

    def solve(self, problem: Problem) -> Solution:
        given, spaces = self._with_target_and_loss(problem), (problem.observation_space, problem.action_space)
        network = QNetwork(*spaces, problem.body, given.dueling, given.n_quantiles)
        if n := given.n_quantiles:
            what = f"The loss of n_quantiles = {n:,} in a batch_size of {given.batch_size:,}"
            check_fits_in_memory(what, 4 * given.batch_size * n**2, "Lower one of them.")
        optimizer = optimizer_for(network, given.optimizer, given.learning_rate, given.max_gradient_norm)
        sync_updates = given.target_sync_updates or (_DEFAULT_TARGET_SYNC_UPDATES if given.target_tau == 1 else 1)
        settings = dataclasses.replace(
            given.in_rounds(problem, _DEFAULT_STEPS_PER_UPDATE, 1 / _DEFAULT_STEPS_PER_UPDATE),
            learning_rate=optimizer.learning_rate,
            target_sync_updates=None if given.target_sync_steps else sync_updates,
            cql_weight=self._cql_weight(),
            exploration_rate=self._exploration_rate(problem),
        )
        if problem.is_offline:
            # Every config.gin of 0.1.0 binds this rate, also on a dataset.
            idle = {} if given.exploration_rate == 0.1 else {"exploration_rate": None}
            if not idle:
                logger.warning("exploration_rate has no effect on a dataset, where nothing is collected. Leave it out.")
            self._replay_setup.refuse_idle(flat_values(given), idle, COLLECTS_NOTHING)
            settings = dataclasses.replace(settings, min_replay_size=0)
        kind = QuantileLearning if given.n_quantiles else DQNLearning
        algorithm = kind(network, optimizer, settings, is_online=not problem.is_offline).algorithm()
        health_check = q_check(Q_MEAN, settings.gamma, _AGAINST_DIVERGENCE)
        return off_policy_solution(problem, algorithm, network, settings, METRICS, health_check, _DEFAULT_CAPACITY)

    def _with_target_and_loss(self, problem: Problem) -> DQNSettings:
        """Several steps' rewards misjudge an action that was followed by another policy's, or for another goal."""
        given = self._own_settings
        return self._with_own_defaults(
            given,
            n_step_return=1 if problem.is_offline or given.hindsight else _DEFAULT_N_STEP_RETURN,
            loss="huber" if problem.is_offline or given.n_quantiles else "squared",
            double=not problem.is_offline,
        )

    def _exploration_rate(self, problem: Problem) -> ScheduledValue | None:
        """A run that began with a constant rate keeps it."""
        given, saved = self._own_settings.exploration_rate, self._replay_setup.saved_settings.get("exploration_rate")
        if given is not None:
            return given
        if isinstance(saved, float):
            return saved
        return None if problem.is_offline else linear_decay(1.0, decay_steps=10_000, final_value=0.03)

    def _cql_weight(self) -> float:
        """With no play to correct them, the values of actions that a dataset lacks grow without bound."""
        given, saved = self._own_settings.cql_weight, self._replay_setup.saved_settings
        if given is not None or not self._replay_setup.dataset:
            return given or 0.0
        return float(saved.get("cql_weight", _DEFAULT_CQL_WEIGHT))
