"""Finds the episodes in logged arrays, and lays them out as rows of transitions."""

import dataclasses
import functools
import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from traxel.errors import UsageError
from traxel.rl.datasets.columns import MASKS, NEXT, OBSERVATIONS, Columns, check_size, field_of, read_columns, read_file
from traxel.rl.replay.transitions import START, Transitions, take

logger = logging.getLogger(__name__)

Place = Callable[[int], str]
"""Gives what follows an array's name in a message: '[7]', or '[2] of episode 1'."""

_FLAGS = ("terminals", "timeouts")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LoggedSteps:
    """A checked copy of a user's arrays, which knows nothing of spaces yet.

    Where the observation after an episode's last step was not logged, a terminal step is kept, with its own
    observation as a stand-in, since nothing bootstraps from that. A step that was cut is left out.

    Attributes:
      name: What messages call it.
      rows: One episode after another. The observations and actions are `Columns`.
      logged_at: For each row, the index in the log of the step that led to it.
      place: Tells a user where the step with such an index is.
      has_terminal_observations: Whether there is no stand-in.
    """

    name: str
    rows: Transitions
    logged_at: Any
    place: Place
    has_terminal_observations: bool

    @classmethod
    def of_file(cls, path: Path) -> Self:
        return cls._of_steps(str(path), read_file(path))

    @classmethod
    def of_arrays(cls, name: str, arrays: Mapping[str, Any]) -> Self:
        return cls._of_steps(name, read_columns(name, arrays))

    @classmethod
    def of_episodes(cls, name: str, episodes: Sequence[Any]) -> Self:
        if not episodes:
            raise UsageError(f"{name} is an empty list. Give at least one episode.")
        parts = [_read_episode(f"Episode {index} of {name}", episode) for index, episode in enumerate(episodes)]
        steps, finals = zip(*parts, strict=True)
        _check_alike(name, steps)
        check_size(name, (column for episode in steps for column in episode.values()))
        ends = np.cumsum([len(episode["rewards"]) for episode in steps]) - 1
        place = functools.partial(_place_in_list, ends)
        columns = _in_own_types(name, _joined(steps), place)
        is_end = columns["terminals"] | columns["timeouts"]
        is_end[ends] = False
        if is_end.any():
            raise UsageError(
                f"{name}: terminals or timeouts marks an end at step {place(is_end.argmax())}, which goes "
                "on after it. Give each episode a dict of its own, or give one dict for all."
            )
        if _has_next(columns):
            return cls._with_next(name, place, columns, ends)
        has_final = np.array([bool(final) for final in finals])
        known = _joined([final for final in finals if final])
        known = _in_own_types(name, known, lambda index: f"[-1] of episode {np.flatnonzero(has_final)[index]}")
        return cls._laid_out(name, place, columns, ends, has_final, known)

    @classmethod
    def _of_steps(cls, name: str, columns: Columns) -> Self:
        _check_shapes(name, columns, may_have_final=False)
        has_timeouts, place = "timeouts" in columns, "[{}]".format
        columns = _in_own_types(name, _with_timeouts(columns), place)
        is_end = columns["terminals"] | columns["timeouts"]
        if not is_end.any() and not _has_next(columns):
            raise UsageError(
                f"{name}: neither terminals nor timeouts marks the end of any episode. Mark in timeouts where each "
                "was cut; if the steps are all of one episode, mark the last."
            )
        ends = np.append(np.flatnonzero(is_end[:-1]), len(is_end) - 1)
        if _has_next(columns):
            return cls._with_next(name, place, columns, ends)
        if not has_timeouts:
            logger.warning(
                "%s has neither timeouts nor next_observations, so each episode is taken to last until a terminal "
                "step. If a time limit cut any, mark that in timeouts.",
                name,
            )
        return cls._laid_out(name, place, columns, ends, np.zeros(len(ends), bool), {})

    @classmethod
    def _with_next(cls, name: str, place: Place, columns: Columns, ends: Any) -> Self:
        finals = {}
        for part, seen in _seen_in(columns).items():
            after = columns[NEXT + part]
            is_break = (after[:-1] != seen[1:]).any(axis=tuple(range(1, seen.ndim)))
            is_break[ends[:-1]] = False
            if is_break.any():
                step = int(is_break.argmax())
                raise UsageError(
                    f"{name}: {NEXT}{part}{place(step)} differs from {part}{place(step + 1)}, but no episode ends "
                    f"there; that is so at {is_break.sum():,} of {len(seen):,} steps. Put each episode's steps in "
                    "order, and mark in timeouts where it was cut. For shuffled transitions, mark every step so."
                )
            finals[part] = after[ends]
        _warn_of_resets(name, _seen_in(columns), ends, finals)
        return cls._laid_out(name, place, columns, ends, np.ones(len(ends), bool), finals)

    @classmethod
    def _laid_out(cls, name: str, place: Place, columns: Columns, ends: Any, has_final: Any, finals: Columns) -> Self:
        """`ends` are the episodes' last steps, and `finals` what followed those with `has_final`."""
        is_terminal = columns["terminals"][ends]
        firsts = np.append(0, ends[:-1] + 1)
        n_steps = ends + 1 - firsts - (~is_terminal & ~has_final)
        if not n_steps.any():
            raise UsageError(f"{name} has no step whose outcome is known. Give longer episodes, or next_observations.")
        n_rows = np.where(n_steps > 0, n_steps + 1, 0)
        last_rows = np.cumsum(n_rows) - 1
        positions = np.arange(n_rows.sum()) - np.repeat(last_rows + 1 - n_rows, n_rows)
        shown = np.repeat(firsts, n_rows) + positions
        is_step = positions > 0
        # A first row has no action. It repeats the next row's, which fits whatever space the others fit.
        led_by = np.where(is_step, shown - 1, shown)

        observations = take(_seen_in(columns), np.minimum(shown, np.repeat(ends, n_rows)))
        for part, final in finals.items():
            observations[part] = observations[part].astype(np.result_type(observations[part], final), copy=False)
            observations[part][last_rows[has_final]] = final
        actions = {part: column[led_by] for part, column in columns.items() if field_of(part) == "actions"}
        terminated = columns["terminals"][led_by] & is_step
        is_last = np.append(~is_step[1:], True)
        rewards = np.where(is_step, columns["rewards"][led_by], 0).astype(np.float32)
        previous_offset = np.where(is_step, 1, START).astype(np.int32)
        rows = Transitions(observations, actions, rewards, terminated, is_last & ~terminated, previous_offset)
        return cls(name, rows, led_by, place, not (is_terminal & ~has_final).any())

    def place_of(self, row: int) -> str:
        return self.place(self.logged_at[row])

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the values, whatever their form and types were."""
        rows, digest = self.rows, hashlib.sha256()
        others = {"rewards": rows.reward, "terminals": rows.terminated, "timeouts": rows.truncated}
        for name, column in sorted((rows.observation | rows.action | others).items()):
            is_image = column.dtype == np.uint8 and column.ndim > 2
            digest.update(f"{name} {column.size}".encode())
            digest.update(np.ascontiguousarray(column, np.uint8 if is_image else np.float32).data)
        return digest.hexdigest()

    def __str__(self) -> str:
        return f"arrays of {self.rows.is_step.sum():,} steps with fingerprint {self.fingerprint[:12]}"


def _read_episode(owner: str, episode: Any) -> tuple[Columns, Columns]:
    """Returns a row for each step, and the one observation more that it may have."""
    if not isinstance(episode, Mapping):
        raise UsageError(f"{owner} is of the type {type(episode).__name__}. Give a dict of arrays for each episode.")
    columns = read_columns(owner, episode)
    n_steps = _check_shapes(owner, columns, may_have_final=not _has_next(columns))
    finals = {name: column[n_steps:] for name, column in columns.items() if len(column) > n_steps}
    return {name: column[:n_steps] for name, column in _with_timeouts(columns).items()}, finals


def _check_shapes(owner: str, columns: Columns, may_have_final: bool) -> int:
    """Returns the number of steps."""
    n_steps, seen = len(columns["rewards"]), _seen_in(columns)
    if not n_steps:
        raise UsageError(f"{owner} has no steps: rewards is empty. Give at least one.")
    for name in ("rewards", *_FLAGS):
        if name in columns and columns[name].size != len(columns[name]):
            raise UsageError(
                f"{owner}: {name} has the shape {columns[name].shape}, where one number for each step is due. "
                "Put the episodes, and several environments' steps, end to end."
            )
    is_one_more = all(len(column) == n_steps + 1 for column in seen.values())
    for name, column in columns.items():
        if len(column) != n_steps and not (may_have_final and is_one_more and name in seen):
            raise UsageError(
                f"{owner}: {name} has {len(column):,} rows, and rewards has {n_steps:,}. Give a row for each step. "
                "Only in a list of episodes without next_observations may all the observations have one more."
            )
    due = {NEXT + name: column.shape for name, column in seen.items()} if _has_next(columns) else {}
    for name in sorted(due.keys() | {name for name in columns if name.startswith(NEXT)}):
        if name not in due or name not in columns or columns[name].shape != due[name]:
            raise UsageError(
                f"{owner}: {name.removeprefix(NEXT)} is {_shape_of(columns, name.removeprefix(NEXT))}, but {name} is "
                f"{_shape_of(columns, name)}. Give both in one shape, or nothing that begins with {NEXT!r}."
            )
    return n_steps


def _shape_of(columns: Columns, name: str) -> str:
    return f"of the shape {columns[name].shape}" if name in columns else "missing"


def _check_alike(name: str, episodes: Sequence[Columns]) -> None:
    first = {part: column.shape[1:] for part, column in episodes[0].items()}
    for index, episode in enumerate(episodes):
        if differences := first.items() ^ {part: column.shape[1:] for part, column in episode.items()}.items():
            part = min(differences)[0]
            raise UsageError(
                f"{name}: {part} is {_shape_of(episodes[0], part)} in episode 0, but {_shape_of(episode, part)} in "
                f"episode {index}. Give every episode the same arrays, with rows of one shape."
            )


def _in_own_types(owner: str, columns: Columns, place: Place) -> Columns:
    """Floats become float32, as a replay holds them, and flags become booleans."""
    converted = {}
    for name, column in columns.items():
        if name in _FLAGS:
            converted[name] = column != 0
            is_wrong, due = converted[name] & (column != 1), "0 or 1"
        elif column.dtype.kind == "f":
            with np.errstate(over="ignore"):
                converted[name] = column.astype(np.float32, copy=False)
            is_wrong, due = ~np.isfinite(converted[name]), "a finite number that float32 can hold"
        else:
            converted[name] = column
            continue
        if is_wrong.any():
            first = np.unravel_index(is_wrong.argmax(), column.shape)
            raise UsageError(
                f"{owner}: {name}{place(int(first[0]))} holds {column[first]}, where {due} is due. Correct it."
            )
    return converted


def _warn_of_resets(owner: str, seen: Columns, ends: Any, finals: Columns) -> None:
    """One long episode that was logged in parts looks the same, so this is no error."""
    is_reset = all((finals[name][:-1] == column[ends[:-1] + 1]).all() for name, column in seen.items())
    if len(ends) > 1 and is_reset and any((finals[name] != column[ends]).any() for name, column in seen.items()):
        logger.warning(
            "%s: each episode's last next_observations is the next episode's first observation. If an environment "
            "that resets itself gave those, log its final observations, or leave next_observations out.",
            owner,
        )


def _with_timeouts(columns: Columns) -> Columns:
    """Also makes a plain column of each that has one number for a step."""
    columns = {"timeouts": np.zeros(len(columns["rewards"]), bool)} | columns
    return columns | {name: columns[name].ravel() for name in ("rewards", *_FLAGS)}


def _place_in_list(ends: Any, step: Any) -> str:
    episode = np.searchsorted(ends, step)
    return f"[{step - np.append(0, ends + 1)[episode]}] of episode {episode}"


def _has_next(columns: Columns) -> bool:
    return any(name.startswith(NEXT) for name in columns)


def _seen_in(columns: Columns) -> Columns:
    return {name: column for name, column in columns.items() if field_of(name) in (OBSERVATIONS, MASKS)}


def _joined(parts: Sequence[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in (parts[0] if parts else ())}
