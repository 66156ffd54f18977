"""What SimPLe and MBPO share."""

import abc
import functools
from typing import Any, ClassVar

from traxel.errors import UsageError
from traxel.inference.network_specs import NetworkSpec
from traxel.models.adapters import instantiate
from traxel.models.world.own.model import as_world_model
from traxel.models.world.world_model import WorldModel
from traxel.rl import masks
from traxel.rl.phases.phase import Phase
from traxel.rl.problem import Problem
from traxel.rl.replay.room import bytes_held, check_batch_fits
from traxel.rl.replay.settings import ReplaySettings
from traxel.rl.replay.store import ReplayStore
from traxel.rl.trainer import PolicyBasedTrainer, RLSettings
from traxel.settings.checks import PathLike
from traxel.settings.flat import flat_values
from traxel.supervised.trained.spec import model_spec
from traxel.trainer.checkpoints.reading import saved_checkpoint
from traxel.trainer.optimizer import DEFAULT_LEARNING_RATE, Optimizer
from traxel.trainer.state import Learner
from traxel.world_model.algorithms.learning import ModelLearning
from traxel.world_model.algorithms.phases import WORLD_MODEL, ModelMetrics, ModelTraining
from traxel.world_model.algorithms.settings import WorldModelSettings

_MAX_GRADIENT_NORM = 1.0


class ModelBasedTrainer(PolicyBasedTrainer):
    """Before each epoch it trains a world model on its replay buffer, and then simulates in that model.

    A subclass's `solve` calls `_choose_world_model`.
    """

    default_n_envs = 1
    _learns_a_world_model = True
    _model_metrics: ClassVar[ModelMetrics]

    def __init__(
        self,
        train_env: Any,
        eval_env: Any,
        output_dir: PathLike | None,
        shared: RLSettings,
        replay_settings: ReplaySettings,
        model_settings: WorldModelSettings,
    ) -> None:
        self._model_settings = model_settings
        super().__init__(train_env, eval_env, output_dir, shared, replay_settings)

    @abc.abstractmethod
    def _make_simulation(self, training: ModelTraining, store: ReplayStore) -> Phase:
        """Returns the phase that uses the model."""

    @functools.cached_property
    def _saved_model(self) -> NetworkSpec:
        """That of the world model of the run that is resumed. It is empty for a new run."""
        saved = saved_checkpoint(*self._places)
        return saved.network_spec.get(WORLD_MODEL, {}).get("network", {}) if saved else {}

    def _choose_world_model(self, problem: Problem, default: WorldModel) -> dict[str, Any]:
        """Returns the model's settings, with their defaults filled in."""
        name, given = type(self).__name__, self._model_settings
        if masks.is_masked(problem.observation_space):
            raise UsageError(f"{name}'s world model predicts no action masks. Leave action_masks out, or use PPO.")
        if problem.body.memory:
            raise UsageError(f"memory is for PPO: {name}'s rollouts start with nothing to recall. Leave it out.")
        module = default if given.world_model is None else as_world_model(instantiate("world_model", given.world_model))
        had_them = self._saved_model.get("arguments", {}).get("has_terminal_observations", True)
        if not (had_them and self._replay_setup.has_terminal_observations):
            module = module.clone(has_terminal_observations=False)
        window = given.window or module.default_window
        self._module = module.suited_to((problem.observation_space, problem.action_space), window)
        self._shared.imagination.simulation.check_fits(self._module)
        self._model_optimizer = Optimizer(
            given.world_model_optimizer,
            given.world_model_learning_rate,
            DEFAULT_LEARNING_RATE,
            _MAX_GRADIENT_NORM,
            is_looped=True,
        )
        chosen = {"world_model": self._module, "window": window}
        return flat_values(given) | chosen | {"world_model_learning_rate": self._model_optimizer.learning_rate}

    def _make_phases(self) -> list[Phase]:
        given, solution, store = self._model_settings, self._solution, self._store
        assert store
        learning = ModelLearning(
            self._module,
            self._model_optimizer,
            given.world_model_batch_size,
            self._shared.imagination.simulation,
            solution.network.distribution,
            store.ring,
        )
        self._training = ModelTraining(
            learning,
            store,
            self._read_replay(store),
            self.devices,
            given.n_world_model_updates,
            0 if self._problem.is_offline else solution.pace.epoch_size,
            self._model_metrics,
        )
        return [*super()._make_phases(), self._training, self._make_simulation(self._training, store)]

    def _check_shapes(self, shapes: Learner) -> None:
        example_bytes = bytes_held(self._training.learning.predict, self._training.shapes, self._module.blank_inputs)
        batch_size = self._model_settings.world_model_batch_size
        check_batch_fits("world_model_batch_size", batch_size, example_bytes, self.devices)
        super()._check_shapes(shapes)

    def _describe_network(self) -> dict[str, Any]:
        return super()._describe_network() | {WORLD_MODEL: model_spec(self._module, self._module.blank_inputs())}
