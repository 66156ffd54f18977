"""The DQN trainer."""

import dataclasses
from typing import Any

from traxel.rl.algorithms.dqn.learning import METRICS, Q_MEAN, DQNLearning
from traxel.rl.algorithms.dqn.settings import DQNSettings
from traxel.rl.algorithms.q_bounds import q_check
from traxel.rl.experience.experience import Pace
from traxel.rl.networks.kinds import QNetwork
from traxel.rl.problem import Problem, Solution, optimizer_for, whole_multiple
from traxel.rl.replay.settings import ReplaySettings, ReplaySpec
from traxel.rl.replay_setup import COLLECTS_NOTHING
from traxel.rl.trainer import PolicyBasedTrainer, RLSettings
from traxel.settings import signatures
from traxel.settings.checks import PathLike
from traxel.settings.flat import flat_settings, flat_values, typed_as

_DEFAULT_CAPACITY = 100_000
_DEFAULT_CQL_WEIGHT = 0.3
_DEFAULT_EPOCH_SIZE = 1000
_DEFAULT_IMPORTANCE_EXPONENT = 0.5
_DEFAULT_STEPS_PER_UPDATE = 4
_DEFAULT_TARGET_SYNC_UPDATES = 100
_AGAINST_DIVERGENCE = "Set double, lower learning_rate, or raise target_sync_updates; on a dataset, raise cql_weight."


class DQN(PolicyBasedTrainer):
    """Deep Q-learning.

    Its arguments are `PolicyBasedTrainer`'s, and the fields of `DQNSettings`, `ReplaySettings` and `RLSettings`.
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
        given = self._own_settings
        network = QNetwork(problem.observation_space, problem.action_space, problem.body, given.dueling)
        optimizer = optimizer_for(network, given.optimizer, given.learning_rate, given.max_gradient_norm)
        settings = dataclasses.replace(
            _with_defaults(given, problem.n_envs), learning_rate=optimizer.learning_rate, cql_weight=self._cql_weight()
        )
        size = settings.n_interactions_per_round
        pace = Pace(size, problem.epoch_size(_DEFAULT_EPOCH_SIZE, size) // size)
        if problem.is_offline:
            idle = {"exploration_rate": DQNSettings.exploration_rate}
            self._replay_setup.refuse_idle(flat_values(given), idle, COLLECTS_NOTHING)
            settings = dataclasses.replace(settings, min_replay_size=0)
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
            DQNLearning(network, optimizer, settings, is_online=not problem.is_offline).algorithm(),
            network,
            pace,
            flat_values(settings),
            {"The learning rate": optimizer.learning_rate},
            replay,
            METRICS,
            [q_check(Q_MEAN, settings.gamma, _AGAINST_DIVERGENCE)],
        )

    def _cql_weight(self) -> float:
        """With no play to correct them, the values of actions that a dataset lacks grow without bound."""
        given, saved = self._own_settings.cql_weight, self._replay_setup.saved_settings
        if given is not None or not self._replay_setup.dataset:
            return given or 0.0
        return float(saved.get("cql_weight", _DEFAULT_CQL_WEIGHT))


def _with_defaults(given: DQNSettings, n_envs: int) -> Any:
    name = "n_interactions_per_round"
    size = whole_multiple(name, given.n_interactions_per_round, _DEFAULT_STEPS_PER_UPDATE, n_envs, "n_envs")
    sync_updates = given.target_sync_updates or (_DEFAULT_TARGET_SYNC_UPDATES if given.target_tau == 1 else 1)
    needs_exponent = given.priority_exponent and given.importance_exponent is None
    return dataclasses.replace(
        given,
        n_interactions_per_round=size,
        n_updates_per_round=given.n_updates_per_round or max(size // _DEFAULT_STEPS_PER_UPDATE, 1),
        target_sync_updates=None if given.target_sync_steps else sync_updates,
        importance_exponent=_DEFAULT_IMPORTANCE_EXPONENT if needs_exponent else given.importance_exponent,
    )
