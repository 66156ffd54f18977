"""Owns a replay's memory: makes room for it, fills it from the host, and reads it back to be saved."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from traxel.errors import UsageError
from traxel.models.model import Tree
from traxel.rl.batches import blank_observations
from traxel.rl.networks.base import PolicyNetwork
from traxel.rl.replay.cells import Cells, take
from traxel.rl.replay.gaps import RowsLeft
from traxel.rl.replay.priorities import Priorities
from traxel.rl.replay.ring import Replay, Ring
from traxel.rl.replay.room import check_replay_fits, n_bytes_of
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
    """It is also the `Log` by which the cells are saved.

    Attributes:
      ring: The pure functions.
      replay: The state on the devices. Whoever runs those functions puts their result back here.
    """

    replay: Replay

    def __init__(
        self,
        network: PolicyNetwork,
        devices: Devices,
        *,
        capacity: int,
        location: str,
        n_envs: int,
        is_prioritized: bool,
        step_window: int | None = None,
        fix: str = "Lower replay_capacity.",
    ) -> None:
        """Refuses a replay that is too large, and then says `fix`.

        `step_window` makes the windows `StepWindow`s of that length, and not those of the network.
        """
        self._keeps_positions = bool(step_window) or network.history.needs_positions
        self._devices, self._n_envs, self._is_prioritized = devices, n_envs, is_prioritized
        flag, action = np.zeros(1, bool), network.distribution.blank_sample()
        observation = blank_observations(network.observation_space, 1)
        self.blank = Cells(observation, action, np.zeros(1, np.float32), flag, flag, np.zeros(1, np.int32))
        if self._keeps_positions:
            self.blank = self.blank._replace(position=np.zeros(1, np.int32))
        observation_bytes, cell_bytes = n_bytes_of(observation), n_bytes_of(self.blank)
        self.is_on_host = location == "host" or (
            location == "auto" and capacity * observation_bytes > _MOST_AUTO_DEVICE_BYTES
        )
        self.n_bytes = capacity * (cell_bytes + 4 + 5 * is_prioritized)
        if not (self.is_on_host or step_window):
            fix += " With replay_location='host' it needs less."
        check_replay_fits(capacity, self.n_bytes, None if self.is_on_host else devices, fix)
        if self.is_on_host:
            _check_cpu_backend()
        self.ring = Ring(
            capacity,
            step_window or network.history.length,
            self._read_from_host if self.is_on_host else None,
            self._keeps_positions,
        )
        self._host_observations: Tree = None
        self._piece_rows = min(math.ceil(_PIECE_BYTES / cell_bytes), _MOST_PIECE_ROWS, capacity)
        self._take = devices.jit(take)

    def fill(self, pieces: Iterable[Cells], first_row: int = 0) -> None:
        """Replaces the contents by the latest of these cells that fit. No episode in them goes on."""
        capacity, end = self.ring.capacity, first_row
        vars(self).pop("replay", None)
        self._host_observations = None  # Two copies might not fit.
        cells = jax.tree.map(lambda leaf: np.zeros((capacity, *leaf.shape[1:]), leaf.dtype), self.blank)
        for piece in _with_positions(pieces) if self._keeps_positions else pieces:
            end += len(piece.back)
            piece = take(piece, slice(-capacity, None))
            _put(cells, np.arange(end - len(piece.back), end) % capacity, piece)
        size = min(end - first_row, capacity)
        ages = (end - 1 - np.arange(capacity)) % capacity
        steps = np.flatnonzero((cells.back > 0) & (ages + cells.back < size))
        ahead = np.zeros(capacity, np.int32)
        ahead[(steps - cells.back[steps]) % capacity] = cells.back[steps]
        if self.is_on_host:
            self._host_observations, cells = cells.observation, cells._replace(observation=())
        n_laps, cursor = map(np.int32, divmod(end, capacity))
        priorities = Priorities.of((cells.back > 0).astype(np.float32)) if self._is_prioritized else None
        tails = np.zeros(self._n_envs, np.int32)
        self.replay = self._devices.place(Replay(cells, ahead, cursor, n_laps, np.int32(size), tails, priorities))

    def state(self) -> dict[str, Any]:
        """What a resume needs beside the cells."""
        span = self.span()
        where = {"first_row": np.int64(span.start), "capacity": np.int64(self.ring.capacity)}
        priorities = self.replay.priorities
        return where | {"tails": self.replay.tails, "priorities": priorities and priorities.to_saved()}

    def restore(
        self, saved: NamedArrays, segments: Iterable[tuple[int, NamedArrays]], end_row: int, episodes_go_on: bool
    ) -> None:
        """Goes on with the rows that the segments hold, of those that were saved up to `end_row`."""
        span, capacity = range(int(saved["first_row"]), end_row), self.ring.capacity
        left = RowsLeft(span)
        self.fill(left.close_up((start, self._as_cells(rows)) for start, rows in segments), span.start)
        if left.count == len(span) and saved["capacity"] == capacity:
            self.restore_priorities(saved)
        else:
            self._carry_priorities_over(saved, left.saved_rows()[-capacity:])
        if left.count < len(span):
            # The rows have moved, and a log's rows never change. Whole laps give them new numbers in the same slots.
            n_laps = int(self.replay.n_laps) + math.ceil((end_row - self.span().start) / capacity)
            self.replay = self.replay._replace(n_laps=self._devices.place(np.int32(n_laps)))
        if episodes_go_on:
            self.replay = self.replay._replace(tails=self._devices.place(left.moved_tails(saved["tails"])))

    def restore_priorities(self, saved: NamedArrays) -> None:
        """Needs every row in the slot that it was saved from."""
        if self._is_prioritized and (named := under("priorities", saved)):
            priorities = Priorities.from_saved(named, self.ring.capacity)
            self.replay = self.replay._replace(priorities=self._devices.place(priorities))

    def _carry_priorities_over(self, saved: NamedArrays, saved_rows: Any) -> None:
        """`saved_rows` are the numbers under which the present rows were saved."""
        if self.replay.priorities and (named := under("priorities", saved)):
            old, span = Priorities.from_saved(named, int(saved["capacity"])), self.span()
            # So far a transition has 1, and any other cell 0.
            values = np.array(self.replay.priorities.levels[0]).ravel()[: self.ring.capacity]
            slots = np.arange(span.start, span.stop) % self.ring.capacity
            values[slots] *= old.levels[0].ravel()[saved_rows % saved["capacity"]]
            priorities = Priorities.of(values)._replace(largest=old.largest)
            self.replay = self.replay._replace(priorities=self._devices.place(priorities))

    def keep_on_host(self, slots: Any, observations: Tree) -> None:
        """Takes what `Ring.add` returned."""
        slots = np.asarray(slots)
        is_new = slots < self.ring.capacity
        _put(self._host_observations, slots[is_new], jax.tree.map(lambda leaf: np.asarray(leaf)[is_new], observations))

    def span(self) -> range:
        end = int(self.replay.n_laps) * self.ring.capacity + int(self.replay.cursor)
        return range(end - int(self.replay.size), end)

    def read(self, start: int) -> Iterator[NamedArrays]:
        end = self.span().stop
        for first in range(start, end, self._piece_rows):
            yield to_named(self.cells_at(np.arange(first, min(first + self._piece_rows, end))))

    def cells_at(self, rows: Any) -> Cells:
        """Takes at most one piece of rows."""
        slots = np.int32(rows % self.ring.capacity)
        # Always asking for as many keeps to one compiled program.
        padded = jax.device_get(self._take(self.replay.cells, np.resize(slots, self._piece_rows)))
        cells = take(padded, slice(len(rows)))
        return cells._replace(observation=take(self._host_observations, slots)) if self.is_on_host else cells

    def spread_of_observations(self) -> Tree:
        """Returns a piece's worth, from all over the replay."""
        span = self.span()
        return self.cells_at(np.linspace(span[0], span[-1], min(len(span), self._piece_rows)).astype(int)).observation

    def _as_cells(self, rows: NamedArrays) -> Cells:
        n = len(rows["back"])
        template = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((n, *leaf.shape[1:]), leaf.dtype), self.blank)
        if problems := mismatches(template, rows):
            raise UsageError(
                f"The saved replay does not fit this environment ({problems[0]}). "
                "Choose a new output_dir; init_checkpoint carries weights over."
            )
        return from_named(template, rows)

    def _read_from_host(self, slots: jax.Array) -> Tree:
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((*slots.shape, *x.shape[1:]), x.dtype), self.blank.observation
        )
        return jax.pure_callback(lambda slots: take(self._host_observations, np.asarray(slots)), shapes, slots)


def _with_positions(pieces: Iterable[Cells]) -> Iterator[Cells]:
    """Counts them for a dataset, whose episodes lie in one piece after another. A saved replay has its own."""
    latest = 0
    for piece in pieces:
        if isinstance(piece.position, tuple):
            rows = np.arange(len(piece.back))
            piece = piece._replace(position=rows - np.maximum.accumulate(np.where(piece.back > 0, -latest - 1, rows)))
            latest = int(piece.position[-1])
        yield piece


def _put(arrays: Tree, slots: Any, rows: Tree) -> None:
    for array, new in zip(jax.tree.leaves(arrays), jax.tree.leaves(rows), strict=True):
        array[slots] = new


def _check_cpu_backend() -> None:
    try:
        jax.local_devices(backend="cpu")
    except RuntimeError as error:
        raise UsageError(
            "A replay in the host's memory needs JAX's CPU backend, and JAX was started without it. "
            f"Set JAX_PLATFORMS={jax.config.values['jax_platforms']}, or replay_location='device'."
        ) from error
