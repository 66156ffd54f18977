"""Phases that come before every epoch, and the first of them: training the world model."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from traxel._xla.options import small_network_options
from traxel.models.model import Tree
from traxel.rl.phases.phase import Phase
from traxel.rl.replay.reader import ReplayReader
from traxel.rl.replay.ring import ReplayState
from traxel.rl.replay.store import ReplayStore
from traxel.seeds import derive_key, derive_seed
from traxel.trainer.distributed.devices import Devices, as_key
from traxel.trainer.named_arrays import NamedArrays, under
from traxel.trainer.schedules.scheduled import Clock, Scalar
from traxel.trainer.starting.initializer import Initializer
from traxel.trainer.starting.restoring import restore_component
from traxel.trainer.starting.start import Start
from traxel.trainer.state import Learner
from traxel.trainer.tracking.metrics import DeclaredMetrics, Metric
from traxel.world_model.algorithms.learning import ModelLearning

WORLD_MODEL = "world_model"
"""The name of the phase, and of its component."""

_UPDATES_IN_A_PART = 100
_MOST_NEW_TRANSITIONS = 512
_MOST_FITTED_VALUES = 1 << 25

LOSS = Metric(f"{WORLD_MODEL}/loss", "The world model's loss, by its updates.", WORLD_MODEL, must_be_finite=True)


class ModelMetrics(NamedTuple):
    """The curves of a trainer's world model that go by the real step."""

    loss: Metric
    new_play_loss: Metric
    n_updates: Metric

    @classmethod
    def in_folder(cls, folder: str) -> "ModelMetrics":
        of_epoch, of_play = "mean loss in the epoch's updates.", "loss on new play, which it has not seen."
        return cls(
            Metric(f"{folder}/world_model_loss", f"The world model's {of_epoch}", folder, must_be_finite=True),
            Metric(f"{folder}/new_play_loss", f"The world model's {of_play}", folder, must_be_finite=True),
            Metric(f"{folder}/n_world_model_updates", "The world model's updates in all.", folder, "last"),
        )


class RecurringPhase(Phase):
    """Takes `steps_per_epoch` before each epoch, once the replay buffer is ready, and sums up metrics over them."""

    def __init__(self, store: ReplayStore, steps_per_epoch: int, metrics: Iterable[Metric]) -> None:
        self._store, self._steps_per_epoch, self.metrics = store, steps_per_epoch, list(metrics)
        self._declared = DeclaredMetrics(self.metrics)

    def start(self, start: Start, saved: NamedArrays) -> None:
        self._seed, self._step_in_epoch = start.seed, int(saved.get("step_in_epoch", 0))
        self._totals = under("totals", saved)

    @property
    def is_due(self) -> bool:
        least_size = max(self._store.binding.spec.min_replay_size, 1)
        return self._step_in_epoch < self._steps_per_epoch and int(self._store.replay.size) >= least_size

    def after_epoch(self, step: int) -> Mapping[Metric, Any]:
        totals, self._totals, self._step_in_epoch = self._totals, {}, 0
        declared = self._declared
        return {
            declared[tag]: total if declared[tag].reduction == "sum" else total / n
            for tag, (total, n) in totals.items()
        }

    def state(self) -> Tree:
        return {"step_in_epoch": np.int64(self._step_in_epoch), "totals": self._totals}

    def _end_part(
        self, n_steps: int, points: Mapping[str, Scalar], of_epoch: Mapping[str, Scalar], weight: int, clock: Clock
    ) -> dict[str, float]:
        """Counts the steps, and adds `of_epoch` to the totals. Returns the `points` of the phase's own curves."""
        self.step, self._step_in_epoch = self.step + n_steps, self._step_in_epoch + n_steps
        points, of_epoch = jax.device_get((points, of_epoch))
        for tag, value in {**points, **of_epoch}.items():
            self._declared[tag].check(value, int(clock.step), "Try a lower learning rate.")
        for tag, value in of_epoch.items():
            earlier = 0 if self._declared[tag].reduction == "last" else self._totals.get(tag, 0)
            self._totals[tag] = earlier + weight * np.array([value, 1], np.float64)
        return {tag: float(value) for tag, value in points.items()}


class ModelTraining(RecurringPhase):
    """A step is one update. Before the first, the model's ranges and scales are fitted to the replay buffer.

    Attributes:
      learning: The pure functions.
      model: The weights, the state and the optimizer's.
      shapes: Theirs.
    """

    name = WORLD_MODEL
    model: Learner

    def __init__(
        self,
        learning: ModelLearning,
        store: ReplayStore,
        reader: ReplayReader,
        devices: Devices,
        n_updates: int,
        n_played: int,
        of_trainer: ModelMetrics,
    ) -> None:
        """`n_played` are the real steps of an epoch. A run on a dataset has none."""
        metrics = [each for each in (LOSS, *of_trainer) if n_played or each != of_trainer.new_play_loss]
        super().__init__(store, n_updates, metrics)
        self.learning, self._reader, self._devices = learning, reader, devices
        self._n_played, self._of_trainer = n_played, of_trainer
        self._initializer = Initializer(learning.init, devices, type(learning.module).__name__)
        self.shapes = self._initializer.shapes
        self._train = devices.jit(
            lambda model, replay, key, clock, n: learning.train(model, replay, as_key(key), clock, n),
            donate_argnums=0,
            compiler_options=small_network_options(),
        )
        self._loss_on_new_play = devices.jit(self._loss_on_new_play_purely)

    def start(self, start: Start, saved: NamedArrays) -> None:
        super().start(start, saved)
        if start.resumed:
            self.model = self._devices.place(restore_component(start.resumed, WORLD_MODEL, self.shapes))
        else:
            self.model = self._initializer(derive_seed(start.seed, WORLD_MODEL))

    def run_part(self, learner: Learner, clock: Clock) -> tuple[Learner, Mapping[str, float]]:
        if not self.step:
            self._fit_ranges()
        n = min(_UPDATES_IN_A_PART, self._steps_per_epoch - self._step_in_epoch)
        key = derive_key(self._seed, "model", self.step)
        self.model, loss = self._train(self.model, self._store.replay, key, clock, np.int32(n))
        return learner, self._end_part(n, {LOSS.tag: loss}, {self._of_trainer.loss.tag: loss}, n, clock)

    def after_epoch(self, step: int) -> Mapping[Metric, Any]:
        points = {**super().after_epoch(step), self._of_trainer.n_updates: self.step}
        if self.step and self._n_played:
            points[self._of_trainer.new_play_loss] = self._loss_on_new_play(self.model, self._store.replay)
        return points

    def beginning_epoch(self, n_real_epochs: int) -> int | None:
        return None if self._step_in_epoch else n_real_epochs + 1

    def trained(self, learner: Learner) -> Learner:
        return self.model

    def components(self) -> Mapping[str, Learner]:
        return {WORLD_MODEL: self.model}

    def _fit_ranges(self) -> None:
        seen, acted = self.learning.module.spaces
        played = self._reader.transitions(n_latest=math.ceil(_MOST_FITTED_VALUES / seen.size))
        before, after = seen.cast(played["observations"]), seen.cast(played["next_observations"])
        state = self.learning.module.fitted_state(
            self.model.model_state, before, acted.cast(played["actions"]), played["rewards"], after
        )
        self.model = self.model._replace(model_state=self._devices.place(state))

    def _loss_on_new_play_purely(self, model: Learner, replay: ReplayState) -> Scalar:
        ages = jnp.arange(0, self._n_played, math.ceil(self._n_played / _MOST_NEW_TRANSITIONS))
        indices = self._store.ring.indices_at(replay, ages)
        return self.learning.loss(model.weights, model.model_state, replay, indices, None)[0]
