"""Logged arrays as a dataset, whose spaces are an environment's or else follow from the values."""

import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from traxel.errors import UsageError
from traxel.rl import masks
from traxel.rl.datasets.columns import MASKS, OBSERVATIONS, Columns, field_of
from traxel.rl.datasets.dataset import Dataset, checked_leaf
from traxel.rl.datasets.logged_masks import first_forbidden
from traxel.rl.datasets.logged_steps import LoggedSteps
from traxel.rl.given_masks import as_mask_batch
from traxel.rl.networks.distributions import distribution_for
from traxel.rl.replay.transitions import Transitions
from traxel.rl.spaces import Space

logger = logging.getLogger(__name__)

_MOST_OPTIONS = 10_000
_OWN_MASKS = f"{OBSERVATIONS}/{masks.KEY}"


class ArrayDataset(Dataset):
    """The spaces are inferred only if they are asked for before an environment's are adopted."""

    def __init__(self, steps: LoggedSteps) -> None:
        self.name, self._steps, self._rows = steps.name, steps, steps.rows
        self.shard_sizes = [steps.rows.n_rows]
        self.has_terminal_observations = steps.has_terminal_observations
        self._masks_name = next((name for name in (_OWN_MASKS, MASKS) if name in steps.rows.observation), None)

    @functools.cached_property
    def observation_space(self) -> Space:  # type: ignore[override]
        return self._inferred(OBSERVATIONS, self._rows.observation, _observation_space)

    @functools.cached_property
    def action_space(self) -> Space:  # type: ignore[override]
        actions = self._rows.action.get("actions")
        if self._masks_name and actions is not None and actions.size == len(actions):
            return spaces.Discrete(self._rows.observation[self._masks_name][0].size)
        return self._inferred("actions", self._rows.action, self._action_space)

    def has_masks(self) -> bool:
        return self._masks_name is not None

    def fingerprint(self) -> str:
        return self._steps.fingerprint

    def adopt_spaces(self, observation_space: Space, action_space: Space) -> None:
        """`read` holds the values against them."""
        self.observation_space, self.action_space = observation_space, action_space

    def read(self, shard: int) -> Iterator[Transitions]:
        rows, is_masked = self._rows, masks.is_masked(self.observation_space)
        unread = (MASKS, _OWN_MASKS) if is_masked else (MASKS,)
        seen = {name: column for name, column in rows.observation.items() if name not in unread}
        observations = self._fitted(OBSERVATIONS, seen, masks.unmasked_space(self.observation_space))
        samples = distribution_for(self.action_space).to_sample(self._fitted("actions", rows.action, self.action_space))
        samples[~rows.is_step] = 0
        if is_masked:
            joined = masks.join(observations, self._checked_masks(samples))
            observations = masks.at_episode_end(self.action_space, joined, rows.terminated, rows.truncated)
        yield rows._replace(observation=observations, action=samples)

    def _fitted(self, field: str, columns: Columns, space: Space) -> Any:
        """Returns the columns nested as the space is, in a replay's types."""
        left = dict(columns)

        def fit(name: str, part: Any) -> Any:
            if isinstance(part, spaces.Dict):
                return {key: fit(f"{name}/{key}", child) for key, child in part.items()}
            if isinstance(part, spaces.Tuple):
                if name in left and left[name].shape[1:2] == (len(part),):  # Each row was logged as a tuple.
                    whole = left.pop(name)
                    left.update({f"{name}/{index}": whole[:, index] for index in range(len(part))})
                return tuple(fit(f"{name}/{index}", child) for index, child in enumerate(part))
            if name not in left:
                raise UsageError(
                    f"{self.name} has {', '.join(columns)}, but the environment's {field} are {space}, which needs "
                    f"{name}. Give an array for each of its parts."
                )
            try:
                return checked_leaf(part, left.pop(name), is_action=field == "actions")
            except ValueError as error:
                raise UsageError(
                    f"{self.name}: {name} do not fit {part}: {error}. Log them as the environment "
                    f"{'got' if field == 'actions' else 'gave'} them, or name the one that they are from."
                ) from error

        fitted = fit(field, space)
        if left:
            raise UsageError(f"{self.name} has {min(left)}, which is no part of the environment's {space}. Remove it.")
        return fitted

    def _checked_masks(self, samples: Any) -> Any:
        name, steps = self._masks_name, np.flatnonzero(self._rows.is_step)
        try:
            given = as_mask_batch(self.action_space, self._rows.observation[name], self._rows.n_rows)
        except UsageError as error:
            raise UsageError(f"{self.name}: {name} does not fit {self.action_space}. {error}") from error
        if (place := first_forbidden(self.action_space, given[steps - 1], samples[steps])) is not None:
            step = self._steps.place_of(steps[place])
            raise UsageError(
                f"{self.name}: actions{step} is forbidden by {name}{step}, {given[steps[place] - 1]}. "
                "Give each step the mask under which its action was chosen."
            )
        return given

    def _inferred(self, name: str, columns: Columns, space_of: Callable[[str, Any], Space]) -> Space:
        if name in columns:
            return space_of(name, columns[name])
        keys = {field_of(each.removeprefix(f"{name}/")) for each in columns if each.startswith(f"{name}/")}
        return spaces.Dict({key: self._inferred(f"{name}/{key}", columns, space_of) for key in keys})

    def _action_space(self, name: str, values: Any) -> Space:
        is_one_number = values.size == len(values)
        if values.dtype.kind == "f":
            if (values == np.round(values)).all():
                logger.warning(
                    "%s: %s are floats, so they count as continuous, though all are whole. If they are choices, give "
                    "them an integer type.",
                    *(self.name, name),
                )
            values = values.reshape(-1, 1) if values.ndim == 1 else values
            return spaces.Box(values.min(axis=0), values.max(axis=0))
        if values.dtype == bool and not is_one_number:
            return spaces.MultiBinary(values.shape[1] if values.ndim == 2 else values.shape[1:])
        starts, sizes = _options(values.ravel() if is_one_number else values)
        if sizes.sum() > _MOST_OPTIONS:
            raise UsageError(
                f"{self.name}: {name} are whole numbers, and as choices they would have over {_MOST_OPTIONS:,} "
                "options. If they are amounts, give them as floats; or name the environment."
            )
        if is_one_number:
            return spaces.Discrete(int(sizes), start=int(starts))
        return spaces.MultiDiscrete(sizes.astype(np.int64), start=starts.astype(np.int64))


def _observation_space(name: str, values: Any) -> Space:
    if values.ndim == 1 and values.dtype.kind != "f":
        start, size = _options(values)
        if size <= _MOST_OPTIONS:
            return spaces.Discrete(int(size), start=int(start))
    if values.dtype == np.uint8:
        return spaces.Box(0, 255, values.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, values.shape[1:])


def _options(values: Any) -> tuple[Any, Any]:
    """Returns the first option and their number, as floats, which cannot overflow. 0 and 1 are always among them."""
    start = np.minimum(values.min(axis=0).astype(float), 0)
    return start, np.maximum(values.max(axis=0).astype(float), 1) + 1 - start
