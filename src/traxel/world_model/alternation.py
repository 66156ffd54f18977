"""SimPLe's epoch, in parts that are short enough to save between."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from traxel._xla.options import small_network_options
from traxel.models.model import Tree
from traxel.rl.collectors.collector import Collector
from traxel.rl.experience.experience import Epoch, Experience, Pace
from traxel.rl.experience.replayed import restore_replay
from traxel.rl.replay.ring import ReplayState
from traxel.rl.replay.store import ReplayStore
from traxel.rl.replay.transitions import take
from traxel.rl.tracking import reports
from traxel.rl.types import EpisodeTotals, Rollout
from traxel.seeds import KeyData, derive_key
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.checkpoints.logs import Log
from traxel.trainer.distributed import hosts
from traxel.trainer.distributed.devices import Devices, as_key
from traxel.trainer.named_arrays import under
from traxel.trainer.schedules.scheduled import Clock
from traxel.trainer.state import Learner
from traxel.trainer.tracking.metrics import DeclaredMetrics
from traxel.world_model.simple_learning import N_SIMULATED_STEPS, N_WORLD_MODEL_UPDATES, NEW_PLAY_LOSS, SimPLeLearning

_MODEL_UPDATES_IN_A_PART = 100
_MOST_NEW_TRANSITIONS = 512


class Alternation(Experience):
    """Trains the world model, then the policy inside it, and then plays. With an empty replay it only plays.

    The step moves only with real play. Until then the policy is trained as a draft among the extras, so that all
    checkpoints of one step hold the same policy. The world model lies among the slots.

    Attributes:
      progress: The `model_updates` and `simulated_epochs` so far in this epoch, and in all.
    """

    def __init__(
        self,
        learning: SimPLeLearning,
        store: ReplayStore,
        collector: Collector,
        devices: Devices,
        pace: Pace,
        should_keep_play: bool,
        declared: DeclaredMetrics,
    ) -> None:
        self._declared = declared
        self._learning, self._store, self._collector, self._devices = learning, store, collector, devices
        self._pace, self._should_keep_play, self._settings = pace, should_keep_play, learning.settings
        options = {"donate_argnums": 0, "compiler_options": small_network_options()}
        self._train_model = devices.jit(self._train_model_purely, **options)
        self._train_policy = devices.jit(self._train_policy_purely, **options)
        self._add = devices.jit(self._add_purely, donate_argnums=1)
        self._steps_at = devices.jit(learning.steps_at)

    def init(self, key: PRNGKeyArray) -> Learner:
        policy_key, model_key = jax.random.split(key)
        policy = self._learning.policy.init(policy_key)
        slots = {"policy": policy.slots, "world_model": self._learning.init_model(model_key)}
        return policy._replace(slots=slots, extras={"draft": policy._replace(slots=())})

    def start(self, learner: Learner, seed: int, checkpoint: Checkpoint | None, episodes_go_on: bool) -> Learner:
        saved = under("replay", checkpoint.source) if checkpoint else {}
        if checkpoint:
            restore_replay(self._store, checkpoint, episodes_go_on)
        else:
            self._store.fill(())
            learner = self._with_new_draft(learner)
        self.progress = {
            name: saved.get(f"progress/{name}", np.zeros(2, np.int64)).copy()
            for name in ("model_updates", "simulated_epochs")
        }
        self._has_play = bool((hosts.fetch(self._store.replay.transitions.previous_offset) > 0).any())
        self._totals = {tag: total.copy() for tag, total in under("totals", saved).items()}
        return learner

    @property
    def is_in_mid_epoch(self) -> bool:
        return any(in_this_epoch for in_this_epoch, _ in self.progress.values())

    def state(self) -> Tree:
        return self._store.state() | {"progress": self.progress, "totals": self._totals}

    def logs(self) -> Mapping[str, Log]:
        return {"replay": self._store}

    def run_epoch(self, learner: Learner, epoch: int, clock: Clock) -> Epoch:
        settings, seed, replay = self._settings, self._collector.seed, self._store.replay
        (n_updates, all_updates), (n_simulated, all_simulated) = (counts.tolist() for counts in self.progress.values())
        if self._has_play and n_updates < settings.n_world_model_updates:
            n = min(_MODEL_UPDATES_IN_A_PART, settings.n_world_model_updates - n_updates)
            learner, metrics = self._train_model(
                learner, replay, derive_key(seed, "model", all_updates), clock, np.int32(n)
            )
            self._count("model_updates", n, metrics, clock)
        elif self._has_play and n_simulated < settings.n_simulated_epochs:
            learner, metrics = self._train_policy(learner, replay, derive_key(seed, "simulation", all_simulated), clock)
            self._count("simulated_epochs", 1, metrics, clock)
        else:
            return self._play(learner, epoch, clock)
        return Epoch(learner, 0, [])

    def _count(self, phase: str, n: int, metrics: Mapping[str, Array], clock: Clock) -> None:
        self.progress[phase] += n
        for tag, value in jax.device_get(metrics).items():
            metric = self._declared[tag]
            metric.check(value, int(clock.step), "Try a lower learning rate.")
            earlier = 0 if metric.reduction == "last" else self._totals.get(tag, 0)
            self._totals[tag] = earlier + n * np.array([value, 1], np.float64)

    def _play(self, learner: Learner, epoch: int, clock: Clock) -> Epoch:
        draft, n_steps = learner.extras["draft"], self._pace.epoch_size
        learner = self._with_new_draft(learner._replace(weights=draft.weights, model_state=draft.model_state))
        rollout, totals = self._collector.collect(learner, epoch, 0, clock)
        new_loss, self._store.replay, report = self._add(
            learner.slots["world_model"], self._store.replay, rollout, totals
        )
        # The world model must not learn from a value that is not finite.
        start = int(clock.step)
        reports.check(reports.join([report]), self._declared, start, start + n_steps, rollout.reward.shape[1])
        metrics: dict[str, Any] = {
            tag: total if self._declared[tag].reduction == "sum" else total / n
            for tag, (total, n) in self._totals.items()
        }
        if epoch:
            metrics[NEW_PLAY_LOSS.tag] = new_loss
        else:
            learner = self._with_fitted_ranges(learner)
        metrics[N_WORLD_MODEL_UPDATES.tag] = self.progress["model_updates"][1]
        metrics[N_SIMULATED_STEPS.tag] = (
            self.progress["simulated_epochs"][1] * self._settings.n_simulated_envs * self._settings.simulated_horizon
        )
        for counts in self.progress.values():
            counts[0] = 0
        self._totals, self._has_play = {}, True
        by_tag: Any = {tag: np.array([value], float) for tag, value in metrics.items()}
        return Epoch(learner, n_steps, [report._replace(metrics=by_tag)])

    def _with_new_draft(self, learner: Learner) -> Learner:
        """It needs memory of its own, because an update reuses that of what it is given."""
        weights, model_state = jax.tree.map(jnp.copy, (learner.weights, learner.model_state))
        return learner._replace(
            extras={"draft": learner.extras["draft"]._replace(weights=weights, model_state=model_state)}
        )

    def _with_fitted_ranges(self, learner: Learner) -> Learner:
        replay, model = self._store.replay, learner.slots["world_model"]
        indices = np.arange(min(2 * self._pace.epoch_size, self._store.ring.capacity))
        (observations, actions, n_real), _ = jax.device_get(self._steps_at(replay, indices))
        is_step = (n_real > 1) & (indices < int(replay.size))
        before, after = take(observations, (is_step, -2)), take(observations, (is_step, -1))
        rewards = hosts.fetch(replay.transitions.reward)[indices][is_step]
        state = self._learning.model.fitted_state(model.model_state, before, actions[is_step, -1], rewards, after)
        return learner._replace(
            slots=learner.slots | {"world_model": model._replace(model_state=self._devices.place(state))}
        )

    def _train_model_purely(self, learner: Learner, replay: ReplayState, key: KeyData, clock: Clock, n: Array) -> Tree:
        model, metrics = self._learning.train_model(learner.slots["world_model"], replay, as_key(key), clock, n)
        return learner._replace(slots=learner.slots | {"world_model": model}), metrics

    def _train_policy_purely(self, learner: Learner, replay: ReplayState, key: KeyData, clock: Clock) -> Tree:
        draft = learner.extras["draft"]._replace(slots=learner.slots["policy"])
        draft, metrics = self._learning.train_policy(draft, learner.slots["world_model"], replay, as_key(key), clock)
        return learner._replace(
            slots=learner.slots | {"policy": draft.slots}, extras={"draft": draft._replace(slots=())}
        ), metrics

    def _add_purely(self, model: Learner, replay: ReplayState, rollout: Rollout, totals: EpisodeTotals) -> Tree:
        """Also measures the model on the new play, which it has not been trained on."""
        ring, n = self._store.ring, rollout.reward.size
        replay, *_ = ring.add(replay, rollout)
        indices = ring.indices_at(replay, jnp.arange(0, n, math.ceil(n / _MOST_NEW_TRANSITIONS)))
        loss = self._learning.model_loss(model.weights, model.model_state, replay, indices, None)
        return loss, replay, reports.of_collecting(rollout, totals, self._should_keep_play)
