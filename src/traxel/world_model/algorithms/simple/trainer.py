"""The SimPLe trainer."""

import dataclasses
from typing import Any

from traxel.errors import UsageError
from traxel.models import MLPWorldModel
from traxel.models.world.pixels import default_world_model
from traxel.rl.algorithms.ppo.settings import PPOSettings
from traxel.rl.algorithms.ppo.trainer import solve_by_ppo
from traxel.rl.experience.experience import Pace
from traxel.rl.masks import unmasked_space
from traxel.rl.phases.phase import Phase
from traxel.rl.problem import Problem, Solution
from traxel.rl.replay.settings import ReplaySettings, ReplaySpec
from traxel.rl.replay.store import ReplayStore
from traxel.rl.tracking.metrics import REPLAY_SIZE
from traxel.rl.trainer import RLSettings
from traxel.rl.types import Algorithm, ReplayAlgorithm
from traxel.settings import signatures
from traxel.settings.checks import PathLike
from traxel.settings.documentation import documented
from traxel.settings.flat import flat_settings, flat_values, typed_as
from traxel.world_model.algorithms.phases import ModelMetrics, ModelTraining
from traxel.world_model.algorithms.settings import WorldModelSettings
from traxel.world_model.algorithms.simple.settings import SimPLeSettings
from traxel.world_model.algorithms.simple.simulation import FOLDER, PolicyTraining
from traxel.world_model.algorithms.trainer import ModelBasedTrainer

_DEFAULT_EPOCH_SIZE = 1000


@documented()
class SimPLe(ModelBasedTrainer):
    """Simulated policy learning (Kaiser et al., 2020): PPO inside a world model that learns from real play.

    Args:
      n_interactions_per_epoch: The real steps between two trainings of the world model. None means 1,000.
      normalize_rewards: Divides rewards by the running standard deviation of the discounted return. None means False.
    """

    _model_metrics = ModelMetrics.in_folder(FOLDER)

    @typed_as(signatures.SimPLe)
    @flat_settings
    def __init__(
        self,
        train_env: Any,
        eval_env: Any = None,
        output_dir: PathLike | None = None,
        *,
        model_settings: WorldModelSettings,
        simple: SimPLeSettings,
        ppo: PPOSettings,
        shared: RLSettings,
    ) -> None:
        self._own_settings, self._ppo_settings = simple, ppo
        replay_settings = ReplaySettings(simple.replay_capacity)
        super().__init__(train_env, eval_env, output_dir, shared, replay_settings, model_settings)

    def solve(self, problem: Problem) -> Solution:
        """Real play only fills the replay buffer. All learning is in the phases."""
        given, epoch_size = self._own_settings, problem.epoch_size(_DEFAULT_EPOCH_SIZE)
        has_begun_with_mlp = self._saved_model.get("name") == MLPWorldModel.__name__  # Once the default for images too.
        default = (
            MLPWorldModel() if has_begun_with_mlp else default_world_model(unmasked_space(problem.observation_space))
        )
        of_model = self._choose_world_model(problem, default)
        if given.replay_capacity < 2 * epoch_size:
            raise UsageError(
                f"replay_capacity must hold two epochs. Raise it to {2 * epoch_size} or more, "
                "or lower n_interactions_per_epoch."
            )
        simulated = dataclasses.replace(problem, n_envs=given.n_simulated_envs)
        self._ppo = ppo = solve_by_ppo(
            simulated, self._ppo_settings, given.rollout_size, "n_simulated_envs x simulated_horizon"
        )
        playing = ReplayAlgorithm(
            ppo.algorithm.init,
            ppo.algorithm.actor,
            observe=lambda model_state, observations: model_state,
            learn=lambda learner, replay, key, clock: (learner, replay, {}),
        )
        return ppo._replace(
            algorithm=playing,
            pace=Pace(problem.n_envs, epoch_size // problem.n_envs),
            settings={**ppo.settings, **of_model, **flat_values(given)},
            replay=ReplaySpec(self._model_settings.world_model_batch_size, self._ppo_settings.gamma),
            metrics=[REPLAY_SIZE],
            health_checks=(),  # PPO's bounds are for one rollout, and its curves here are means over many.
        )

    def _solution_in_imagination(self) -> tuple[Solution, int]:
        return self._ppo, self._own_settings.n_simulated_envs

    def _make_simulation(self, training: ModelTraining, store: ReplayStore) -> Phase:
        ppo = self._ppo.algorithm
        assert isinstance(ppo, Algorithm)
        return PolicyTraining(ppo, self._ppo.metrics, training, store, self.devices, self._own_settings)
