"""SimPLe's second phase: PPO inside the world model."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp

from traxel._xla.options import small_network_options
from traxel.models.model import Tree
from traxel.rl.replay.ring import ReplayState
from traxel.rl.replay.store import ReplayStore
from traxel.rl.tracking.metrics import GRADIENTS_L2
from traxel.rl.types import Algorithm
from traxel.seeds import KeyData, derive_key
from traxel.trainer.distributed.devices import Devices, as_key
from traxel.trainer.named_arrays import NamedArrays
from traxel.trainer.schedules.scheduled import Clock
from traxel.trainer.starting.restoring import restore_component
from traxel.trainer.starting.start import Start
from traxel.trainer.state import Learner
from traxel.trainer.tracking.metrics import Metric
from traxel.world_model.algorithms.learning import OF_SIMULATION, REWARD, SIMULATED, TERMINATION_RATE
from traxel.world_model.algorithms.phases import ModelTraining, RecurringPhase
from traxel.world_model.algorithms.simple.settings import SimPLeSettings

FOLDER = "simple"
_DRAFT = "draft"

METRICS = (
    N_SIMULATED_STEPS := Metric("simple/n_simulated_steps", "The simulated steps in all.", FOLDER, "last"),
    SIMULATED_REWARD := Metric("simple/simulated_reward", "The mean reward of a simulated step.", FOLDER),
    SIMULATED_TERMINATION_RATE := Metric(
        "simple/simulated_termination_rate", "The share of simulated steps that end an episode.", FOLDER
    ),
)


def over_simulated_epochs(metric: Metric) -> Metric:
    """The real step is the same in all of them, so the last says no more than any other."""
    if metric == GRADIENTS_L2:
        return Metric(metric.tag, "The mean norm of the policy's gradient, before clipping.")
    return dataclasses.replace(metric, reduction="mean") if metric.reduction == "last" else metric


class _StoppedClock(Clock):
    """Simulated steps move no schedule."""

    def after(self, n_steps: Any) -> Self:
        return self


class PolicyTraining(RecurringPhase):
    """A part is one epoch of PPO, on a rollout that begins anew and bootstraps where it ends.

    It trains a draft of the weights, which the policy takes on when it plays. So all checkpoints of one real step
    hold the same policy.
    """

    name = SIMULATED

    def __init__(
        self,
        ppo: Algorithm,
        of_ppo: Iterable[Metric],
        training: ModelTraining,
        store: ReplayStore,
        devices: Devices,
        settings: SimPLeSettings,
    ) -> None:
        metrics = [*map(over_simulated_epochs, of_ppo), *METRICS, *OF_SIMULATION]
        super().__init__(store, settings.n_simulated_epochs * settings.rollout_size, metrics)
        self._ppo, self._training, self._devices, self._settings = ppo, training, devices, settings
        self._train = devices.jit(self._train_purely, donate_argnums=0, compiler_options=small_network_options())

    def start(self, start: Start, saved: NamedArrays) -> None:
        super().start(start, saved)
        self._draft: Learner | None = None
        if start.resumed and self._step_in_epoch:
            self._draft = self._devices.place(restore_component(start.resumed, _DRAFT, _network_of(start.learner)))

    def run_part(self, learner: Learner, clock: Clock) -> tuple[Learner, Mapping[str, float]]:
        # It needs memory of its own, because an update reuses that of what it is given.
        draft = self._draft or jax.tree.map(jnp.copy, _network_of(learner))
        size = self._settings.rollout_size
        key = derive_key(self._seed, "simulation", self.step // size)
        trained, points, of_ppo = self._train(
            _with(draft, learner), self._training.model, self._store.replay, key, clock
        )
        self._draft = _network_of(trained)
        of_epoch = of_ppo | {
            SIMULATED_REWARD.tag: points[REWARD.tag],
            SIMULATED_TERMINATION_RATE.tag: points[TERMINATION_RATE.tag],
        }
        return _with(learner, trained), self._end_part(size, points, of_epoch, 1, clock)

    def before_epoch(self, learner: Learner) -> Learner:
        draft, self._draft = self._draft, None
        return _with(draft, learner) if draft else learner

    def after_epoch(self, step: int) -> Mapping[Metric, Any]:
        return {**super().after_epoch(step), N_SIMULATED_STEPS: self.step}

    def beginning_epoch(self, n_real_epochs: int) -> int | None:
        return None if self._step_in_epoch else n_real_epochs + 1

    def trained(self, learner: Learner) -> Learner:
        return self._draft or learner

    def components(self) -> Mapping[str, Learner]:
        return {_DRAFT: self._draft} if self._draft else {}

    def _train_purely(self, policy: Learner, model: Learner, replay: ReplayState, key: KeyData, clock: Clock) -> Tree:
        keys, shape = (
            jax.random.split(as_key(key), 4),
            (self._settings.simulated_horizon, self._settings.n_simulated_envs),
        )
        simulate = self._training.learning.simulate
        rollout, points = simulate(model, replay, self._ppo.actor, policy, shape, None, keys[:3], clock)
        policy, metrics = self._ppo.learn(policy, rollout, keys[3], _StoppedClock(*clock))
        return policy, points, metrics


def _network_of(learner: Learner) -> Learner:
    return Learner(learner.weights, learner.model_state, ())


def _with(network: Learner, rest: Learner) -> Learner:
    """Joins the weights and the model state of one to the optimizer and the extras of the other."""
    return rest._replace(weights=network.weights, model_state=network.model_state)
