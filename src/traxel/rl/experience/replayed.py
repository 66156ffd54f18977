"""Experience that is collected into a replay buffer, and learned from there."""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping

import jax

from traxel._xla.options import small_network_options
from traxel.errors import RunError
from traxel.models.model import Tree
from traxel.rl.collectors.collector import Collector, round_keys
from traxel.rl.collectors.compiled import FusedEpoch
from traxel.rl.experience.experience import Epoch, Experience, FusedCall, Pace
from traxel.rl.replay.ring import ReplayState
from traxel.rl.replay.store import ReplayStore
from traxel.rl.replay.transitions import Transitions
from traxel.rl.tracking import reports
from traxel.rl.tracking.metrics import REPLAY_SIZE
from traxel.rl.types import EpisodeTotals, Metrics, ReplayAlgorithm, Rollout, in_a_row
from traxel.seeds import KeyData
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.checkpoints.logs import Log
from traxel.trainer.checkpoints.reading import read_log
from traxel.trainer.distributed.devices import Devices, as_key
from traxel.trainer.named_arrays import under
from traxel.trainer.schedules.scheduled import Clock
from traxel.trainer.state import Learner

logger = logging.getLogger(__name__)


class ReplayedExperience(Experience):
    """A round is one program, unless the host must step in: to keep the observations, or to count episodes."""

    def __init__(
        self,
        algorithm: ReplayAlgorithm,
        store: ReplayStore,
        collector: Collector,
        devices: Devices,
        pace: Pace,
        prefill: Callable[[], Iterator[Transitions]] | None,
        should_keep_play: bool,
    ) -> None:
        self._algorithm, self._store, self._collector, self._pace = algorithm, store, collector, pace
        self._prefill, self._should_keep_play, self._devices = prefill, should_keep_play, devices
        self._is_round_one_call = not store.is_on_host and not pace.n_trajectories
        self._run_rounds = collector.epoch_runner(self._consume, pace.n_rounds)
        self._add_compiled = devices.jit(self._add, donate_argnums=1)
        self._learn_compiled = devices.jit(self._learn, donate_argnums=(0, 1), compiler_options=small_network_options())

    def start(self, learner: Learner, seed: int, checkpoint: Checkpoint | None, episodes_go_on: bool) -> Learner:
        if checkpoint and "replay" in checkpoint.logs:
            restore_replay(self._store, checkpoint, episodes_go_on)
            return learner
        self._store.fill(self._prefill() if self._prefill else ())
        if checkpoint:
            self._store.restore_beside_other_rows(under("replay", checkpoint.source))
        if checkpoint and not self._prefill:
            logger.info("Going online with an empty replay buffer. To keep the dataset in it, set prefill_dataset.")
        if self._prefill and not checkpoint:
            return observe_replay(learner, self._algorithm, self._store, self._devices)
        return learner

    def state(self) -> Tree:
        return self._store.state()

    def logs(self) -> Mapping[str, Log]:
        return {"replay": self._store}

    def run_epoch(self, learner: Learner, epoch: int, clock: Clock) -> Epoch:
        store, pace = self._store, self._pace
        if self._is_round_one_call:
            learner, store.replay, parts = self._run_rounds(learner, store.replay, epoch, clock)
            return Epoch(learner, pace.epoch_size, parts)
        parts, n_steps, round_indices = [], 0, itertools.count()
        for key in round_keys(self._collector.seed, "learning", epoch, pace.n_rounds):
            start, n_episodes = n_steps, 0
            while n_steps == start or n_episodes < (pace.n_trajectories or 0):
                self._refuse_endless(n_steps - start, n_episodes)
                rollout, totals = self._collector.collect(learner, epoch, next(round_indices), clock.after(n_steps))
                state, store.replay, report, *new = self._add_compiled(
                    learner.model_state, store.replay, rollout, totals
                )
                if store.is_on_host:
                    store.keep_on_host(*new)
                learner, n_steps = learner._replace(model_state=state), n_steps + pace.round_size
                n_episodes += int(totals.n_episodes)
                parts.append(report)
            learner, store.replay, report = self._learn_compiled(learner, store.replay, key, clock.after(start))
            parts.append(report)
        return Epoch(learner, n_steps, parts)

    def next_fused_call(self, learner: Learner, epoch: int, clock: Clock) -> FusedCall | None:
        run = self._run_rounds
        if not (isinstance(run, FusedEpoch) and self._is_round_one_call):
            return None
        return FusedCall(run, run.arguments(learner, self._store.replay, epoch, clock))

    def _refuse_endless(self, n_steps: int, n_episodes: int) -> None:
        if n_steps >= self._store.ring.capacity:
            raise RunError(
                f"{n_steps:,} steps filled the whole replay buffer, and ended only {n_episodes} episodes. Lower "
                "n_trajectories_per_epoch, raise replay_capacity, or cut episodes with max_timestep."
            )

    def _add(self, model_state: Tree, replay: ReplayState, rollout: Rollout, totals: EpisodeTotals) -> Tree:
        replay, *new = self._store.binding.add(replay, rollout)
        model_state = self._algorithm.observe(model_state, in_a_row(rollout.observation))
        report = reports.of_collecting(rollout, totals, self._should_keep_play)
        return model_state, replay, report, *(new if self._store.is_on_host else ())

    def _learn(
        self, learner: Learner, replay: ReplayState, key: KeyData, clock: Clock
    ) -> tuple[Learner, ReplayState, reports.Report]:
        learner, replay, metrics = learn_from(self._algorithm, self._store, learner, replay, key, clock)
        return learner, replay, reports.of_replay_learning(metrics | {REPLAY_SIZE.tag: replay.size})

    def _consume(
        self, learner: Learner, replay: ReplayState, rollout: Rollout, totals: EpisodeTotals, key: KeyData, clock: Clock
    ) -> tuple[Learner, ReplayState, reports.Report]:
        model_state, replay, collected = self._add(learner.model_state, replay, rollout, totals)
        learner, replay, learned = self._learn(learner._replace(model_state=model_state), replay, key, clock)
        return learner, replay, collected._replace(metrics=learned.metrics, has_learned=learned.has_learned)


def learn_from(
    algorithm: ReplayAlgorithm, store: ReplayStore, learner: Learner, replay: ReplayState, key: KeyData, clock: Clock
) -> tuple[Learner, ReplayState, Metrics]:
    """Lends the algorithm the buffer as a `Replay`."""
    learner, changed, metrics = algorithm.learn(learner, store.binding.bind(replay), as_key(key), clock)
    return learner, store.binding.contents_of(changed, "A ReplayAlgorithm's learn"), metrics


def restore_replay(store: ReplayStore, checkpoint: Checkpoint, episodes_go_on: bool) -> None:
    saved = under("replay", checkpoint.source)
    end_row = max((segment["end"] for segment in checkpoint.logs["replay"]), default=int(saved["first_row"]))
    store.restore(saved, read_log(checkpoint, "replay"), end_row, episodes_go_on)


def observe_replay(learner: Learner, algorithm: ReplayAlgorithm, store: ReplayStore, devices: Devices) -> Learner:
    """Fits the observation statistics to a dataset that has just been read."""
    state = jax.jit(algorithm.observe)(learner.model_state, store.spread_of_observations())
    return learner._replace(model_state=devices.place(state))
