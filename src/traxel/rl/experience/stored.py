"""Offline experience: a dataset, of which some shards are in the replay at a time."""

import itertools
import math
import zlib
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from traxel._xla.options import small_network_options
from traxel.errors import UsageError
from traxel.models.model import Tree
from traxel.rl.collectors.collector import round_keys
from traxel.rl.experience.experience import Epoch, Experience, Pace
from traxel.rl.experience.replayed import learn_from, observe_replay
from traxel.rl.replay.ring import ReplayState
from traxel.rl.replay.store import ReplayStore
from traxel.rl.replay.transitions import Transitions
from traxel.rl.tracking import reports
from traxel.rl.types import ReplayAlgorithm
from traxel.seeds import KeyData, derive_key
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.distributed.devices import Devices
from traxel.trainer.named_arrays import to_named, under
from traxel.trainer.schedules.scheduled import Clock
from traxel.trainer.state import Learner


class ShardSchedule:
    """Says which shards are in memory at each epoch. It goes through all of them before any comes again."""

    def __init__(self, n_shards: int, n_resident: int, n_epochs_each: int) -> None:
        self._n_shards, self.n_resident, self._n_epochs_each = n_shards, min(n_resident, n_shards), n_epochs_each

    def shards_at(self, seed: int, epoch: int) -> list[int]:
        n_passes, turn = divmod(epoch // self._n_epochs_each, math.ceil(self._n_shards / self.n_resident))
        order = np.random.default_rng(derive_key(seed, "shards", n_passes)).permutation(self._n_shards)
        return sorted(np.roll(order, -turn * self.n_resident)[: self.n_resident].tolist())


class StoredExperience(Experience):
    """Learns at the pace of an online run, and counts the environment steps that its updates stand for.

    The dataset is not saved with the run. It is read again on resume.

    Attributes:
      is_as_saved: Whether the part in memory is the one that the checkpoint had.
    """

    def __init__(
        self,
        algorithm: ReplayAlgorithm,
        store: ReplayStore,
        read_shard: Callable[[int], Iterator[Transitions]],
        shard_schedule: ShardSchedule,
        devices: Devices,
        pace: Pace,
    ) -> None:
        self._algorithm, self._store, self._read_shard, self._shard_schedule = (
            algorithm,
            store,
            read_shard,
            shard_schedule,
        )
        self._devices, self._pace = devices, pace
        self._learn = devices.jit(self._learn_rounds, donate_argnums=(0, 1), compiler_options=small_network_options())

    def start(self, learner: Learner, seed: int, checkpoint: Checkpoint | None, episodes_go_on: bool) -> Learner:
        if checkpoint and "replay" in checkpoint.logs:
            raise UsageError(
                "This run has collected a replay buffer of its own, which training on a dataset would drop. "
                "Choose a new output_dir; init_checkpoint carries weights over."
            )
        self._seed, self.is_as_saved = seed, True
        self._load(self._shard_schedule.shards_at(seed, max(checkpoint.epoch - 1, 0) if checkpoint else 0))
        if checkpoint is None:
            return observe_replay(learner, self._algorithm, self._store, self._devices)
        saved = under("replay", checkpoint.source)
        self.is_as_saved = saved["checksum"] == self._checksum
        if self.is_as_saved and saved["capacity"] == self._store.ring.capacity:
            self._store.restore_beside_same_rows(saved)
        else:
            self._store.restore_beside_other_rows(saved)
        return learner

    def state(self) -> Tree:
        return self._store.state() | {"checksum": np.int64(self._checksum)}

    def run_epoch(self, learner: Learner, epoch: int, clock: Clock) -> Epoch:
        if (shards := self._shard_schedule.shards_at(self._seed, epoch)) != self._shards:
            jax.block_until_ready(learner)  # The last epoch may still be reading the observations.
            saved = to_named(self._store.state() | {"priorities": None})
            self._load(shards)
            self._store.restore_beside_other_rows(saved)
        keys = round_keys(self._seed, "learning", epoch, self._pace.n_rounds)
        learner, self._store.replay, report = self._learn(learner, self._store.replay, keys, clock)
        return Epoch(learner, self._pace.epoch_size, [report])

    def _load(self, shards: list[int]) -> None:
        self._shards, self._checksum = shards, 0

        def summed(transitions: Transitions) -> Transitions:
            for leaf in jax.tree.leaves(transitions):
                self._checksum = zlib.crc32(np.ascontiguousarray(leaf).data, self._checksum)
            return transitions

        self._store.fill(map(summed, itertools.chain.from_iterable(map(self._read_shard, shards))))

    def _learn_rounds(self, learner: Learner, replay: ReplayState, keys: KeyData, clock: Clock) -> Tree:
        def take_round(state: tuple[Learner, ReplayState], inputs: tuple[KeyData, Array]) -> Tree:
            now = clock._replace(step=inputs[1])
            learner, replay, metrics = learn_from(self._algorithm, self._store, *state, inputs[0], now)
            return (learner, replay), metrics

        steps = clock.step + jnp.arange(len(keys), dtype=jnp.float32) * self._pace.round_size
        (learner, replay), metrics = jax.lax.scan(take_round, (learner, replay), (keys, steps))
        return learner, replay, reports.Report(metrics)
