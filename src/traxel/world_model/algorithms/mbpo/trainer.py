"""The MBPO trainer."""

import dataclasses
import math
from typing import Any

from traxel.errors import UsageError
from traxel.models import MLPWorldModel
from traxel.rl.algorithms.sac.trainer import sac_learning_for, sac_solution
from traxel.rl.phases.phase import Phase
from traxel.rl.problem import Problem, Solution, whole_multiple
from traxel.rl.replay.settings import ReplaySettings
from traxel.rl.replay.store import ReplayStore
from traxel.rl.trainer import RLSettings
from traxel.settings import signatures
from traxel.settings.checks import PathLike
from traxel.settings.documentation import documented
from traxel.settings.flat import flat_settings, flat_values, typed_as
from traxel.world_model.algorithms.mbpo.learning import MBPOLearning
from traxel.world_model.algorithms.mbpo.settings import MAX_HORIZON, MBPOModelSettings, MBPOSACSettings, MBPOSettings
from traxel.world_model.algorithms.mbpo.simulation import FOLDER, Rollouts
from traxel.world_model.algorithms.phases import ModelMetrics, ModelTraining
from traxel.world_model.algorithms.trainer import ModelBasedTrainer

_DEFAULT_EPOCH_SIZE = 250
_DEFAULT_N_MEMBERS = 5
_DEFAULT_SIMULATED_STEPS_PER_STEP = 400
_DEFAULT_UPDATES_PER_STEP = 10


@documented()
class MBPO(ModelBasedTrainer):
    """Model-based policy optimization (Janner et al., 2019): SAC on short rollouts of an ensemble, from real states.

    Args:
      n_interactions_per_epoch: The real steps between two trainings of the world model. None means 250.
    """

    _model_metrics = ModelMetrics.in_folder(FOLDER)

    @typed_as(signatures.MBPO)
    @flat_settings
    def __init__(
        self,
        train_env: Any = None,
        eval_env: Any = None,
        output_dir: PathLike | None = None,
        *,
        model_settings: MBPOModelSettings,
        mbpo: MBPOSettings,
        sac: MBPOSACSettings,
        replay_settings: ReplaySettings,
        shared: RLSettings,
    ) -> None:
        if shared.imagination.n_imagined_steps:
            raise UsageError(
                "MBPO's world model learns from its replay buffer, which n_imagined_steps would fill with imagined "
                "transitions. Leave that out; to start from the data of a world model, give it as prefill_dataset."
            )
        self._own_settings, self._sac_settings = mbpo, sac
        super().__init__(train_env, eval_env, output_dir, shared, replay_settings, model_settings)

    def solve(self, problem: Problem) -> Solution:
        of_model = self._choose_world_model(problem, MLPWorldModel(n_members=_DEFAULT_N_MEMBERS))
        sac = sac_learning_for(problem, self._sac_settings, _DEFAULT_UPDATES_PER_STEP)
        if sac.network.history.length > 1:
            raise UsageError(
                "MBPO's policy sees one observation, since its short rollouts start with no history. Set "
                "len_history_for_policy to 1, or stack frames with gymnasium.wrappers.FrameStackObservation."
            )
        solution, given = sac_solution(problem, sac, default_epoch_size=_DEFAULT_EPOCH_SIZE), self._own_settings
        default_size = _DEFAULT_SIMULATED_STEPS_PER_STEP * solution.pace.epoch_size
        size = whole_multiple("n_simulated_steps", given.n_simulated_steps, default_size, MAX_HORIZON, "its rows")
        n_real = math.ceil(given.real_ratio * sac.settings.batch_size)
        if n_real == sac.settings.batch_size:
            raise UsageError(f"With real_ratio={given.real_ratio:g} no batch holds a simulated step. Lower it.")
        self._learning = MBPOLearning(sac, size, sac.settings.batch_size - n_real)
        assert solution.replay
        return solution._replace(
            algorithm=self._learning.algorithm(),
            settings={**solution.settings, **of_model, **flat_values(given), "n_simulated_steps": size},
            replay=dataclasses.replace(solution.replay, batch_size=n_real),
        )

    def _make_simulation(self, training: ModelTraining, store: ReplayStore) -> Phase:
        return Rollouts(self._learning, self._own_settings.simulated_horizon, training, store, self.devices)
