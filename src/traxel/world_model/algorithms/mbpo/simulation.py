"""MBPO's second phase: short rollouts from real steps fill the simulated buffer."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from traxel.models.model import Tree
from traxel.rl.replay.ring import ReplayState
from traxel.rl.replay.store import ReplayStore
from traxel.seeds import KeyData, derive_key
from traxel.trainer.distributed.devices import Devices, as_key
from traxel.trainer.schedules.scheduled import Clock, ScheduledValue, value_at
from traxel.trainer.state import Learner
from traxel.trainer.tracking.metrics import Metric
from traxel.world_model.algorithms.learning import OF_SIMULATION, SIMULATED
from traxel.world_model.algorithms.mbpo.learning import BUFFER, MBPOLearning
from traxel.world_model.algorithms.mbpo.settings import MAX_HORIZON
from traxel.world_model.algorithms.phases import ModelTraining, RecurringPhase

FOLDER = "mbpo"
HORIZON = Metric("mbpo/simulated_horizon", "The most steps of a rollout before the epoch.", FOLDER, "last")


class Rollouts(RecurringPhase):
    """It has one part in each epoch. An environment whose rollout has ended goes on from another real step."""

    name = SIMULATED

    def __init__(
        self, mbpo: MBPOLearning, horizon: ScheduledValue, training: ModelTraining, store: ReplayStore, devices: Devices
    ) -> None:
        super().__init__(store, mbpo.buffer_size, [HORIZON, *OF_SIMULATION])
        self._mbpo, self._horizon, self._training = mbpo, horizon, training
        self._simulate = devices.jit(self._simulate_purely, donate_argnums=0)

    def run_part(self, learner: Learner, clock: Clock) -> tuple[Learner, Mapping[str, float]]:
        key = derive_key(self._seed, "simulation", self.step)
        learner, points, horizon = self._simulate(learner, self._training.model, self._store.replay, key, clock)
        return learner, self._end_part(self._mbpo.buffer_size, points, {HORIZON.tag: horizon}, 1, clock)

    def _simulate_purely(
        self, policy: Learner, model: Learner, replay: ReplayState, key: KeyData, clock: Clock
    ) -> Tree:
        horizon = jnp.clip(value_at(self._horizon, clock), 1, MAX_HORIZON).astype(jnp.int32)
        network, keys = self._mbpo.sac.network, jax.random.split(as_key(key), 3)
        shape = MAX_HORIZON, self._mbpo.buffer_size // MAX_HORIZON
        rollout, points = self._training.learning.simulate(
            model, replay, network.actor(), policy, shape, horizon, keys, clock, network.observation_space
        )
        return policy._replace(extras=policy.extras | {BUFFER: self._mbpo.as_batch(rollout)}), points, horizon
