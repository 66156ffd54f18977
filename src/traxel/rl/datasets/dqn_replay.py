"""The DQN Replay format: Dopamine's circular buffer, dumped as shards of gzipped NumPy files."""

import contextlib
import gzip
import io
import math
import pickle
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from traxel.errors import UsageError, summarize
from traxel.rl.datasets.columns import read_npy_header
from traxel.rl.datasets.dataset import FolderDataset, checked_rewards, checked_values, misfit
from traxel.rl.replay.transitions import START, UNKNOWN, Transitions
from traxel.rl.spaces import Space

_SHARD_FILE = re.compile(r"(?:\$store\$_\w+|add_count)_ckpt\.(\d+)\.gz")
_NAMES = (
    *(f"$store$_{field}" for field in ("observation", "action", "reward", "terminal")),
    *("add_count", "invalid_range", "episode_end_indices"),
)
_GZIP_TRAILER_BYTES = 8
_PIECE_BYTES = 1 << 25
_MAX_PICKLE_BYTES = 1 << 24


def find_shards(folder: Path) -> list[int]:
    return sorted({int(match[1]) for path in folder.glob("*.gz") if (match := _SHARD_FILE.fullmatch(path.name))})


class _Plan(NamedTuple):
    """The transitions of a shard, each with the row of the frame that it shows."""

    frame_rows: Any
    transitions: Transitions


class DQNReplayDataset(FolderDataset):
    """Row i holds a frame, the action taken on it, the reward that followed, and whether that ended the episode.

    Zero rows come before each episode, and an episode's last frame is never stored.
    """

    is_sharded = True
    has_terminal_observations = False

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._suffixes = find_shards(path)
        with self._opened("$store$_observation", self._suffixes[0]) as file:
            shape, dtype = _read_header(file)
        pixels, numbers = spaces.Box(0, 255, shape[1:], np.uint8), spaces.Box(-np.inf, np.inf, shape[1:])
        self.observation_space = pixels if dtype == np.uint8 else numbers
        self.shard_sizes, largest_action = [], 0
        for suffix in self._suffixes:
            transitions = self._plan(suffix).transitions
            self.shard_sizes.append(transitions.n_rows)
            largest_action = max(largest_action, int(transitions.action.max(initial=0)))
            if not transitions.is_step.any():
                raise misfit(
                    self._file("add_count", suffix), "add_count", "leaves no transition, so the shard is empty"
                )
        self.action_space = spaces.Discrete(largest_action + 1)

    def adopt_spaces(self, observation_space: Space, action_space: Space) -> None:
        own: Any = self.observation_space
        sides = [[n for n in space.shape or () if n != 1] for space in (own, observation_space)]
        if (
            not isinstance(observation_space, spaces.Box)
            or sides[0] != sides[1]
            or ((own.dtype == np.uint8) != (observation_space.dtype == np.uint8))
        ):
            file = self._file("$store$_observation", self._suffixes[0])
            raise UsageError(
                f"{file}: each observation is {own}, but the environment has {observation_space}. Name another."
            )
        if not isinstance(action_space, spaces.Discrete) or action_space.start or action_space.n < self.action_space.n:  # type: ignore[attr-defined]
            file = self._file("$store$_action", "*")
            raise UsageError(
                f"{file}: the actions need {self.action_space}, but the environment has {action_space}. Name another."
            )
        self.observation_space, self.action_space = observation_space, action_space

    def read(self, shard: int) -> Iterator[Transitions]:
        """Unpacks the frames bit by bit, so that a shard is never in memory twice."""
        suffix = self._suffixes[shard]
        (frame_rows, transitions), name = self._plan(suffix), self._file("$store$_observation", suffix)
        actions = checked_values(
            self._file("$store$_action", suffix), "actions", self.action_space, transitions.action, True
        )
        transitions = transitions._replace(action=actions)
        with self._opened("$store$_observation", suffix) as file:
            shape, dtype = _read_header(file)
            if shape[0] <= frame_rows[-1]:
                raise ValueError(f"it has only {shape[0]} rows")
            row_bytes = math.prod(shape[1:]) * dtype.itemsize
            for start in range(0, shape[0], n_rows := math.ceil(_PIECE_BYTES / row_bytes)):
                n = min(n_rows, shape[0] - start)
                frames = np.frombuffer(file.read(n * row_bytes), dtype).reshape(n, *shape[1:])
                part = slice(*np.searchsorted(frame_rows, [start, start + n]))
                shown = checked_values(name, "observations", self.observation_space, frames[frame_rows[part] - start])
                yield Transitions(shown, *(column[part] for column in transitions[1:-1]))
            file.read(1)  # gzip checks its sum only at the end.

    def _files(self) -> list[Path]:
        files = (self._file(name, suffix) for suffix in find_shards(self.path) for name in _NAMES)
        return list(filter(Path.exists, files))

    def _digest_of(self, file: Path) -> bytes:
        """A gzip file ends in the checksum and length of its contents, so that gigabytes need not be read."""
        with file.open("rb") as opened:
            opened.seek(max(file.stat().st_size - _GZIP_TRAILER_BYTES, 0))
            return opened.read()

    def _plan(self, suffix: int) -> _Plan:
        action, reward, terminal = (self._array(f"$store$_{name}", suffix) for name in ("action", "reward", "terminal"))
        for name, column in [("action", action), ("reward", reward)]:
            if column.shape != terminal.shape or column.ndim != 1:
                raise misfit(
                    self._file(f"$store$_{name}", suffix), name, f"has shape {column.shape}, not {terminal.shape}"
                )
        is_end = terminal != 0
        is_end[[row for row in self._episode_ends(suffix) if 0 <= row < len(is_end)]] = True
        # It runs from the writer's horizon before the cursor to its stack size after.
        add_count, invalid_range = int(self._array("add_count", suffix)), self._array("invalid_range", suffix)
        horizon = (add_count - int(invalid_range[0])) % len(is_end) if invalid_range.size and len(is_end) else 0
        n_padding = invalid_range.size - horizon - 1
        if not horizon or n_padding < 0:
            raise misfit(
                self._file("invalid_range", suffix), "invalid_range", f"does not go with add_count {add_count}"
            )
        is_blank = (action == 0) & (reward == 0) & ~is_end
        rows, previous_offset = _link_rows(is_end, is_blank, add_count, n_padding)
        # A terminal row leads to a frame that was never stored. Its own stands in, since nothing bootstraps from it.
        finals = rows[terminal[rows] != 0]
        frame_rows, sources = np.concatenate([rows, finals]), np.concatenate([rows - 1, finals])
        order = np.argsort(frame_rows, kind="stable")
        previous_offset = np.concatenate([previous_offset, np.ones_like(finals)])[order].astype(np.int32)
        sources = sources[order]
        rewards = checked_rewards(
            self._file("$store$_reward", suffix), "rewards", np.where(previous_offset > 0, reward[sources], 0)
        )
        is_terminated = order >= len(rows)
        transitions = Transitions(
            (),
            np.where(previous_offset > 0, action[sources], 0),
            rewards,
            is_terminated,
            np.zeros_like(is_terminated),
            previous_offset,
        )
        return _Plan(frame_rows[order], transitions)

    def _episode_ends(self, suffix: int) -> list[int]:
        """Newer writers also mark the episodes that were cut."""
        if not self._file("episode_end_indices", suffix).exists():
            return []
        with self._opened("episode_end_indices", suffix) as file:
            return list(map(int, _NumbersOnlyUnpickler(io.BytesIO(file.read(_MAX_PICKLE_BYTES))).load()))

    def _array(self, name: str, suffix: int) -> Any:
        with self._opened(name, suffix) as file:
            return np.load(io.BytesIO(file.read()), allow_pickle=False)

    def _file(self, name: str, suffix: object) -> Path:
        return self.path / f"{name}_ckpt.{suffix}.gz"

    @contextlib.contextmanager
    def _opened(self, name: str, suffix: int) -> Iterator[Any]:
        try:
            with gzip.open(self._file(name, suffix)) as file:
                yield file
        except UsageError:
            raise
        except (OSError, EOFError, ValueError, TypeError, zlib.error, pickle.UnpicklingError) as error:
            field = name.removeprefix("$store$_")
            raise misfit(self._file(name, suffix), field, f"cannot be read ({summarize(error)})") from error


def _link_rows(is_end: Any, is_blank: Any, add_count: int, n_padding: int) -> tuple[Any, Any]:
    """Returns the rows that hold real frames, and each one's `previous_offset`."""
    capacity = len(is_end)
    # Beyond the cursor is junk; or, once the ring has gone round, older play that does not follow what is before it.
    cursor = add_count % capacity
    spans = [(0, add_count)] if add_count <= capacity else [(0, cursor), (cursor, capacity)]
    rows, previous_offsets = [np.zeros(0, int)], [np.zeros(0, int)]
    for first, last in spans:
        # A span may begin inside padding. Only the frames would tell, so blank-looking rows are left out.
        start = first + int(np.logical_and.accumulate(is_blank[first : first + n_padding]).sum())
        opening = START if start == n_padding and add_count <= capacity else UNKNOWN
        for end in [*(first + np.flatnonzero(is_end[first:last])), last - 1]:
            if start <= end:
                rows.append(np.arange(start, end + 1))
                previous_offsets.append(np.where(rows[-1] == start, opening, 1))
            start, opening = end + 1 + n_padding, START
    return np.concatenate(rows), np.concatenate(previous_offsets)


class _NumbersOnlyUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name == "scalar" and module.startswith("numpy."):
            return lambda dtype, data: np.frombuffer(data, dtype)[0]
        if (module, name) in (("numpy", "dtype"), ("builtins", "set")):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def _read_header(file: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    shape, is_fortran, dtype = read_npy_header(file)
    if is_fortran or dtype.kind not in "biuf" or not shape or not math.prod(shape):
        raise ValueError(f"it holds {dtype}{list(shape)}, and no rows of numbers")
    return shape, dtype
