"""Episodes in the host's memory, and windows of them for a `Loop`."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
import numpy.typing as npt

from traxel.errors import UsageError
from traxel.models.model import Tree
from traxel.models.world.ranges import Spaces, outside
from traxel.models.world.world_model import WorldModel, has_given_range, spaces_of
from traxel.rl.replay.transitions import Transitions
from traxel.supervised.data.described import Described

_MOST_CLIPPED = 0.05


@dataclasses.dataclass(frozen=True)
class Episodes:
    """One after another. Each row is an observation, with the action, reward and termination that led to it.

    Attributes:
      n_left: For each row, how many of its episode there are from it on.
    """

    spaces: Spaces
    observations: npt.NDArray[Any]
    actions: npt.NDArray[Any]
    outcomes: npt.NDArray[np.float32]
    n_left: npt.NDArray[np.int64]

    @classmethod
    def of(cls, spaces: Spaces, episodes: Sequence[Transitions]) -> Self:
        transitions = jax.tree.map(lambda *parts: np.concatenate(parts), *episodes)
        observations, actions = (
            x.astype(value_range.blank().dtype) for x, value_range in zip(transitions[:2], spaces, strict=True)
        )
        n_left = np.concatenate([np.arange(episode.n_rows, 0, -1) for episode in episodes])
        outcomes = np.stack([transitions.reward, transitions.terminated], axis=1, dtype=np.float32)
        return cls(spaces, observations, actions, outcomes, n_left)

    def at(self, starts: Any, length: int) -> tuple[dict[str, Any], Any, Any]:
        """Returns the windows from these rows on, as inputs, targets, and a mask that ends with each one's episode."""
        observations, actions, outcomes = (
            _windows(x, length)[starts] for x in (self.observations, self.actions, self.outcomes)
        )
        return (
            {"observations": observations, "actions": actions},
            outcomes,
            np.arange(length)[None] < self.n_left[starts, None],
        )


class Windows(Described):
    """One from every row of the `episodes`."""

    episodes: Episodes

    @classmethod
    def of(cls, episodes: Episodes, length: int) -> Self:
        made = cls(episodes.at(slice(None), length))
        made.episodes = episodes
        return made

    def completed(self, module: Any) -> Any:
        return module.suited_to(self.episodes.spaces, self[2].shape[1]) if isinstance(module, WorldModel) else module

    def fitted(self, module: Any, model_state: Tree) -> Tree:
        if not isinstance(module, WorldModel):
            return model_state
        episodes, steps = self.episodes, np.flatnonzero(self.episodes.n_left > 1) + 1
        if not len(steps):
            raise UsageError("No episode has a step. Give longer ones.")
        _check_chosen_ranges(module, episodes.observations)
        changes = episodes.observations[steps] - episodes.observations[steps - 1]
        return module.fitted_state(
            model_state, episodes.observations, episodes.actions[steps], episodes.outcomes[steps, 0], changes
        )


def _check_chosen_ranges(module: WorldModel, observations: npt.NDArray[Any]) -> None:
    """The other ranges follow the data."""
    own = spaces_of(module).observation
    shares = np.logical_or(*outside(observations, own)).mean(axis=0) * (has_given_range(module) | module.has_own_bounds)
    if shares[worst := shares.argmax()] > (0 if own.is_discrete else _MOST_CLIPPED):
        values = observations.reshape(-1, own.size)[:, worst]
        fix = (
            "Correct the space or the data" if own.is_discrete else "Widen observation_range, or a series' low and high"
        )
        raise UsageError(
            f"In element {worst}, {shares[worst]:.1%} of the observed values lie outside the model's range of "
            f"{own.low[worst]:.4g} to {own.high[worst]:.4g}: they reach from {values.min():.4g} to {values.max():.4g}. "
            f"{fix}."
        )


def _windows(rows: npt.NDArray[Any], length: int) -> npt.NDArray[Any]:
    padded = np.pad(rows, [(0, length - 1), *[(0, 0)] * (rows.ndim - 1)], mode="edge")
    return np.moveaxis(np.lib.stride_tricks.sliding_window_view(padded, length, axis=0), -1, 1)
