"""Owns a replay buffer's memory: makes room for it, fills it from the host, and reads it back to be saved."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from traxel.errors import UsageError
from traxel.models.model import Tree
from traxel.rl import masks
from traxel.rl.batches import blank_observations
from traxel.rl.networks.base import PolicyNetwork
from traxel.rl.replay.gaps import RowsLeft
from traxel.rl.replay.hindsight import Hindsight, RewardOfGoals
from traxel.rl.replay.own_state import Move, restored
from traxel.rl.replay.priorities import Priorities
from traxel.rl.replay.replay import Binding, Replay
from traxel.rl.replay.ring import ReplayState, Ring
from traxel.rl.replay.room import check_replay_fits, n_bytes_of
from traxel.rl.replay.settings import ReplaySpec
from traxel.rl.replay.transitions import StoredTransitions, Transitions, take
from traxel.trainer.distributed.devices import Devices
from traxel.trainer.named_arrays import NamedArrays, from_named, mismatches, to_named, under

_MOST_AUTO_DEVICE_BYTES = 1 << 29
_PIECE_BYTES = 1 << 25
_MOST_PIECE_ROWS = 1 << 16

# A callback gets its arguments on the CPU backend, which JAX_PLATFORMS=tpu leaves out. It has to be named before the
# first computation. The first platform stays the default.
if (_platforms := jax.config.values["jax_platforms"]) and "cpu" not in _platforms.split(","):
    jax.config.update("jax_platforms", f"{_platforms},cpu")


class ReplayStore:
    """It is also the `Log` by which the transitions are saved.

    Attributes:
      ring: The pure functions.
      binding: The same as a `Replay`, with the user's hooks.
      replay: The state on the devices. Whoever runs those functions puts their result back here.
    """

    replay: ReplayState

    def __init__(
        self,
        network: PolicyNetwork,
        devices: Devices,
        *,
        capacity: int,
        location: str,
        n_envs: int,
        spec: ReplaySpec,
        hooks: Replay | None = None,
        goal_reward: RewardOfGoals | None = None,
        fix: str = "Lower replay_capacity.",
    ) -> None:
        """Refuses a replay buffer that is too large, and then says `fix`."""
        is_prioritized = bool(spec.priority_exponent)
        self._keeps_positions = network.history.needs_positions
        self._devices, self._n_envs, self._is_prioritized = devices, n_envs, is_prioritized
        self._is_masked = masks.is_masked(network.observation_space)
        flag, action = np.zeros(1, bool), network.distribution.blank_sample()
        observation = blank_observations(network.observation_space, 1)
        self.blank = Transitions(observation, action, np.zeros(1, np.float32), flag, flag, np.zeros(1, np.int32))
        if self._keeps_positions:
            self.blank = self.blank._replace(position=np.zeros(1, np.int32))
        observation_bytes, row_bytes = n_bytes_of(observation), n_bytes_of(self.blank)
        self.is_on_host = location == "host" or (
            location == "auto" and capacity * observation_bytes > _MOST_AUTO_DEVICE_BYTES
        )
        self.n_bytes = capacity * (row_bytes + 4 + 5 * is_prioritized)
        if not self.is_on_host:
            fix += " If the trainer takes replay_location, it needs less with 'host'."
        check_replay_fits(capacity, self.n_bytes, None if self.is_on_host else devices, fix)
        if self.is_on_host:
            _check_cpu_backend()
        read_from_host = self._read_from_host if self.is_on_host else None
        self.ring = Ring(capacity, network.history.length, read_from_host, self._keeps_positions)
        hindsight = Hindsight(self.ring, spec, network.observation_space, goal_reward) if goal_reward else None
        self.binding = Binding(hooks or Replay(), self.ring, spec, hindsight)
        self._initial_state = devices.jit(lambda replay: self.binding.bind(replay).initial_state())
        self._host_observations: Tree = None
        self._piece_rows = min(math.ceil(_PIECE_BYTES / row_bytes), _MOST_PIECE_ROWS, capacity)
        self._take = devices.jit(take)
        self._keep_latest = devices.jit(self.ring.keep_latest, donate_argnums=0)

    def fill(self, pieces: Iterable[Transitions], first_row: int = 0) -> None:
        """Replaces the contents by the latest of these rows that fit. No episode in them goes on."""
        capacity, end = self.ring.capacity, first_row
        vars(self).pop("replay", None)
        self._host_observations = None  # Two copies might not fit.
        transitions = jax.tree.map(lambda leaf: np.zeros((capacity, *leaf.shape[1:]), leaf.dtype), self.blank)
        for piece in _with_positions(pieces) if self._keeps_positions else pieces:
            end += piece.n_rows
            piece = take(piece, slice(-capacity, None))
            _put(transitions, np.arange(end - piece.n_rows, end) % capacity, piece)
        size = min(end - first_row, capacity)
        ages = (end - 1 - np.arange(capacity)) % capacity
        steps = np.flatnonzero(transitions.is_step & (ages + transitions.previous_offset < size))
        next_offset = np.zeros(capacity, np.int32)
        next_offset[(steps - transitions.previous_offset[steps]) % capacity] = transitions.previous_offset[steps]
        if self.is_on_host:
            self._host_observations, transitions = transitions.observation, transitions._replace(observation=())
        n_laps, cursor = map(np.int32, divmod(end, capacity))
        priorities = Priorities.of(transitions.is_step.astype(np.float32)) if self._is_prioritized else None
        tails = np.zeros(self._n_envs, np.int32)
        replay = ReplayState(transitions, next_offset, cursor, n_laps, np.int32(size), tails, priorities)
        self.replay = self._devices.place(replay)
        if self.binding.overrides("initial_state"):
            self.replay = self.replay._replace(own=self._initial_state(self.replay))

    def reward_range(self) -> tuple[float, float]:
        """Returns the lowest and the highest reward on this host's devices. No other host need ask."""
        parts = [np.asarray(shard.data) for shard in self.replay.transitions.reward.addressable_shards]
        return float(min(map(np.min, parts))), float(max(map(np.max, parts)))

    def state(self) -> dict[str, Any]:
        """What a resume needs beside the transitions."""
        span = self.span()
        where = {"first_row": np.int64(span.start), "capacity": np.int64(self.ring.capacity)}
        priorities = self.replay.priorities and self.replay.priorities.to_saved()
        return where | {"tails": self.replay.tails, "priorities": priorities, "own": self.replay.own}

    def restore(
        self, saved: NamedArrays, segments: Iterable[tuple[int, NamedArrays]], end_row: int, episodes_go_on: bool
    ) -> None:
        """Goes on with the rows that the segments hold, of those that were saved up to `end_row`."""
        span, capacity = range(int(saved["first_row"]), end_row), self.ring.capacity
        left = RowsLeft(span)
        self.fill(left.close_up((start, self._as_transitions(rows)) for start, rows in segments), span.start)
        if left.count == len(span) and saved["capacity"] == capacity:
            self.restore_beside_same_rows(saved)
        else:
            self.restore_beside_other_rows(saved, left.saved_rows()[-capacity:])
        if left.count < len(span):
            # The rows have moved, and a log's rows never change. Whole laps give them new numbers at the same indices.
            n_laps = int(self.replay.n_laps) + math.ceil((end_row - self.span().start) / capacity)
            self.replay = self.replay._replace(n_laps=self._devices.place(np.int32(n_laps)))
        if episodes_go_on:
            self.replay = self.replay._replace(tails=self._devices.place(left.moved_tails(saved["tails"])))

    def restore_beside_same_rows(self, saved: NamedArrays) -> None:
        """Restores the priorities and the user's state. It needs every row at the index that it was saved from."""
        self._restore_own(saved, None)
        if self._is_prioritized and (named := under("priorities", saved)):
            priorities = Priorities.from_saved(named, self.ring.capacity)
            self.replay = self.replay._replace(priorities=self._devices.place(priorities))

    def restore_beside_other_rows(self, saved: NamedArrays, saved_rows: Any = None) -> None:
        """`saved_rows` are the numbers under which the present rows were saved, or None if they are all new."""
        move, span = Move(int(saved.get("capacity", 0))), self.span()
        if saved_rows is not None:
            indices = np.arange(span.start, span.stop) % self.ring.capacity
            move = Move(move.old_capacity, saved_rows % move.old_capacity, indices)
        self._restore_own(saved, move)
        if saved_rows is not None and self.replay.priorities and (named := under("priorities", saved)):
            old = Priorities.from_saved(named, move.old_capacity)
            # So far a transition has 1, and any other row 0.
            values = np.array(self.replay.priorities.levels[0]).ravel()[: self.ring.capacity]
            values[move.indices] *= old.levels[0].ravel()[move.old_indices]
            priorities = Priorities.of(values)._replace(largest=old.largest)
            self.replay = self.replay._replace(priorities=self._devices.place(priorities))

    def _restore_own(self, saved: NamedArrays, move: Move | None) -> None:
        own = restored({"own": self.replay.own}, saved, self.ring.capacity, move)["own"]
        self.replay = self.replay._replace(own=self._devices.place(own))

    def end_episodes(self) -> None:
        """The next rows begin new ones."""
        self.replay = self.replay._replace(tails=self._devices.place(np.zeros(self._n_envs, np.int32)))

    def drop_rows_before(self, row: int) -> None:
        """Takes a number from `span`. Their memory is cleared, as a resume would find it."""
        span = self.span()
        if row <= span.start:
            return
        self.replay = self._keep_latest(self.replay, np.int32(span.stop - row))
        for observations in jax.tree.leaves(self._host_observations):
            observations[np.arange(span.start, row) % self.ring.capacity] = 0

    def keep_on_host(self, indices: Any, observations: Tree) -> None:
        """Takes what `Ring.add` returned."""
        indices = np.asarray(indices)
        is_new = indices < self.ring.capacity
        new = jax.tree.map(lambda leaf: np.asarray(leaf)[is_new], observations)
        _put(self._host_observations, indices[is_new], new)

    def span(self) -> range:
        end = int(self.replay.n_laps) * self.ring.capacity + int(self.replay.cursor)
        return range(end - int(self.replay.size), end)

    def read(self, start: int) -> Iterator[NamedArrays]:
        end = self.span().stop
        for first in range(start, end, self._piece_rows):
            rows = np.arange(first, min(first + self._piece_rows, end))
            yield to_named(StoredTransitions(*self.transitions_at(rows)))

    def transitions_at(self, rows: Any) -> Transitions:
        if len(rows) > self._piece_rows:
            pieces = map(self.transitions_at, np.split(rows, range(self._piece_rows, len(rows), self._piece_rows)))
            return jax.tree.map(lambda *parts: np.concatenate(parts), *pieces)
        indices = np.int32(rows % self.ring.capacity)
        # Always asking for as many keeps to one compiled program.
        padded = jax.device_get(self._take(self.replay.transitions, np.resize(indices, self._piece_rows)))
        piece = take(padded, slice(len(rows)))
        return piece._replace(observation=take(self._host_observations, indices)) if self.is_on_host else piece

    def spread_of_observations(self) -> Tree:
        """Returns a piece's worth, from all over the replay."""
        span = self.span()
        rows = np.linspace(span[0], span[-1], min(len(span), self._piece_rows)).astype(int)
        return self.transitions_at(rows).observation

    def _as_transitions(self, rows: NamedArrays) -> Transitions:
        n, blank = len(rows["reward"]), StoredTransitions(*self.blank)
        # SimPLe's rows once held positions for its world model.
        rows = {name: column for name, column in rows.items() if name != "position" or self._keeps_positions}
        template = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((n, *leaf.shape[1:]), leaf.dtype), blank)
        was_masked = f"observation/{masks.MASK}" in rows
        if was_masked != self._is_masked:
            raise UsageError(
                f"The saved replay buffer holds observations {'with' if was_masked else 'without'} masks. Set "
                f"action_masks={was_masked} again, or choose a new output_dir; init_checkpoint carries weights over."
            )
        if problems := mismatches(template, rows):
            raise UsageError(
                f"The saved replay buffer does not fit this environment ({problems[0]}). "
                "Choose a new output_dir; init_checkpoint carries weights over."
            )
        return Transitions(*from_named(template, rows))

    def _read_from_host(self, indices: jax.Array) -> Tree:
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((*indices.shape, *x.shape[1:]), x.dtype), self.blank.observation
        )
        return jax.pure_callback(
            lambda indices: take(self._host_observations, np.asarray(indices)),
            shapes,
            indices,
            vmap_method="expand_dims",
        )


def _with_positions(pieces: Iterable[Transitions]) -> Iterator[Transitions]:
    """Counts them for a dataset, whose episodes lie in one piece after another. A saved replay has its own."""
    latest = 0
    for piece in pieces:
        if isinstance(piece.position, tuple):
            rows = np.arange(piece.n_rows)
            piece = piece._replace(position=rows - np.maximum.accumulate(np.where(piece.is_step, -latest - 1, rows)))
            latest = int(piece.position[-1])
        yield piece


def _put(arrays: Tree, indices: Any, rows: Tree) -> None:
    for array, new in zip(jax.tree.leaves(arrays), jax.tree.leaves(rows), strict=True):
        array[indices] = new


def _check_cpu_backend() -> None:
    try:
        jax.local_devices(backend="cpu")
    except RuntimeError as error:
        raise UsageError(
            "A replay buffer in the host's memory needs JAX's CPU backend, and JAX was started without it. "
            f"Set JAX_PLATFORMS={jax.config.values['jax_platforms']}, or replay_location='device'."
        ) from error
