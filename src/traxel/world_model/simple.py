"""The SimPLe trainer."""

import dataclasses
from typing import Any

from jaxtyping import PRNGKeyArray

from traxel.errors import UsageError
from traxel.models import MLPWorldModel
from traxel.models.adapters import instantiate
from traxel.models.world.world_model import WorldModel
from traxel.rl import masks
from traxel.rl.algorithms.ppo.settings import PPOSettings
from traxel.rl.algorithms.ppo.trainer import solve_by_ppo
from traxel.rl.experience.experience import Pace
from traxel.rl.problem import Problem, Solution
from traxel.rl.replay.room import bytes_held, check_batch_fits
from traxel.rl.replay.settings import ReplaySpec
from traxel.rl.replay.store import ReplayStore
from traxel.rl.running.source import RLSource
from traxel.rl.trainer import PolicyBasedTrainer, RLSettings
from traxel.rl.types import Algorithm
from traxel.settings import signatures
from traxel.settings.checks import PathLike
from traxel.settings.flat import flat_settings, flat_values, typed_as
from traxel.supervised.trained.model import model_spec
from traxel.trainer.optimizer import DEFAULT_LEARNING_RATE, Optimizer
from traxel.trainer.state import Learner
from traxel.world_model.alternation import Alternation
from traxel.world_model.simple_learning import SimPLeLearning, SimPLeSettings, simple_metrics
from traxel.world_model.simulation import check_rule

_DEFAULT_EPOCH_SIZE = 1000
_DEFAULT_SERIALIZED_WINDOW = 4
_MAX_MODEL_GRADIENT_NORM = 1.0


class SimPLe(PolicyBasedTrainer):
    """Simulated policy learning (Kaiser et al., 2020): PPO inside a world model that learns from real play.

    Its arguments are `PolicyBasedTrainer`'s, and the fields of `SimPLeSettings`, `PPOSettings` and `RLSettings`.
    """

    default_n_envs = 1

    @typed_as(signatures.SimPLe)
    @flat_settings
    def __init__(
        self,
        train_env: Any,
        eval_env: Any = None,
        output_dir: PathLike | None = None,
        *,
        simple: SimPLeSettings,
        ppo: PPOSettings,
        shared: RLSettings,
    ) -> None:
        self._own_settings, self._ppo_settings = simple, ppo
        super().__init__(train_env, eval_env, output_dir, shared)

    def solve(self, problem: Problem) -> Solution:
        if masks.is_masked(problem.observation_space):
            raise UsageError("SimPLe's world model predicts no action masks. Leave action_masks out, or use PPO.")
        if problem.body.memory:
            raise UsageError("memory is for PPO: SimPLe's rollouts start with nothing to recall. Leave it out.")
        given, pace = self._own_settings, Pace(problem.epoch_size(_DEFAULT_EPOCH_SIZE))
        model = MLPWorldModel() if given.world_model is None else instantiate("world_model", given.world_model)
        if not isinstance(model, WorldModel):
            raise UsageError(
                f"world_model must be a SerializedModel or an MLPWorldModel, but is a {type(model).__name__}."
            )
        window = given.window or (2 if isinstance(model, MLPWorldModel) else _DEFAULT_SERIALIZED_WINDOW)
        model = model.suited_to((problem.observation_space, problem.action_space), window)
        if given.replay_capacity < 2 * pace.epoch_size:
            raise UsageError(
                f"replay_capacity must hold two epochs. Raise it to {2 * pace.epoch_size} or more, "
                "or lower n_interactions_per_epoch."
            )
        blank = model.spaces.observation.blank(2)
        for name in ("reward_fn", "done_fn"):
            check_rule(name, getattr(given, name), blank)
        simulated = dataclasses.replace(problem, n_envs=given.n_simulated_envs)
        policy = solve_by_ppo(
            simulated,
            self._ppo_settings,
            given.n_simulated_envs * given.simulated_horizon,
            "n_simulated_envs x simulated_horizon",
        )
        assert isinstance(policy.algorithm, Algorithm)
        optimizer = Optimizer(
            given.world_model_optimizer,
            given.world_model_learning_rate,
            DEFAULT_LEARNING_RATE,
            _MAX_MODEL_GRADIENT_NORM,
        )
        spec = ReplaySpec(given.world_model_batch_size, self._ppo_settings.gamma)
        self._store = store = ReplayStore(
            policy.network,
            self.devices,
            capacity=given.replay_capacity,
            location="device",
            n_envs=problem.n_envs,
            spec=spec,
            step_window=window,
        )
        self._learning = SimPLeLearning(
            model, optimizer, policy.algorithm, policy.network.distribution, store.ring, given
        )
        own = flat_values(given) | {
            "world_model": model,
            "window": window,
            "world_model_learning_rate": optimizer.learning_rate,
        }
        metrics = simple_metrics(policy.metrics)
        return policy._replace(pace=pace, settings={**policy.settings, **own}, replay=spec, metrics=metrics)

    def _make_source(self, solution: Solution) -> RLSource:
        assert self._collector is not None
        assert self._store is not None
        self._alternation = Alternation(
            self._learning,
            self._store,
            self._collector,
            self.devices,
            solution.pace,
            self._dump is not None,
            self._declared,
        )
        return RLSource(self._collector, self._alternation, self._dump)

    def _check_shapes(self, shapes: Learner) -> None:
        super()._check_shapes(shapes)
        given, model = self._own_settings, shapes.slots["world_model"]
        example_bytes = bytes_held(self._learning.predict, model, self._learning.example)
        check_batch_fits("world_model_batch_size", given.world_model_batch_size, example_bytes, self.devices)

    def init_learner(self, key: PRNGKeyArray) -> Learner:
        return self._alternation.init(key)

    def _describe_network(self) -> dict[str, Any]:
        return super()._describe_network() | {"world_model": model_spec(self._learning.model, self._learning.example())}
