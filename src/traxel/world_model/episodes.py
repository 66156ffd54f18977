"""Episodes in the host's memory, and windows of them for a `Loop`."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
import numpy.typing as npt

from traxel.errors import UsageError
from traxel.models.model import Tree
from traxel.models.world.fitting import shares_outside
from traxel.models.world.own.model import as_world_model
from traxel.models.world.own.network import OwnNetwork
from traxel.models.world.ranges import as_spaces, fixed_entries
from traxel.models.world.torso import has_given_range, spaces_of
from traxel.models.world.world_model import WorldModel
from traxel.rl.replay.transitions import Transitions, take
from traxel.rl.spaces import Space
from traxel.supervised.data.described import Described

_MOST_CLIPPED = 0.05

Spaces = tuple[Space, Space]
"""Those of observations and of actions. Each model makes its own ranges of them."""


@dataclasses.dataclass(frozen=True)
class Episodes:
    """One after another. Each row is an observation, with the action, reward and termination that led to it.

    Attributes:
      outcomes: The targets of `world_model_loss`.
      n_left: For each row, how many of its episode there are from it on.
      has_terminal_observations: As a `Dataset`'s.
    """

    spaces: Spaces
    observations: Tree
    actions: npt.NDArray[Any]
    outcomes: npt.NDArray[np.float32]
    n_left: npt.NDArray[np.int64]
    has_terminal_observations: bool

    @classmethod
    def of(cls, spaces: Spaces, episodes: Sequence[Transitions], has_terminal_observations: bool) -> Self:
        transitions = jax.tree.map(lambda *parts: np.concatenate(parts), *episodes)
        seen, acted = as_spaces(*spaces)
        observations, actions = seen.cast(transitions.observation), acted.cast(transitions.action)
        n_left = np.concatenate([np.arange(episode.n_rows, 0, -1) for episode in episodes])
        columns = [transitions.reward, transitions.terminated]
        if not has_terminal_observations:
            ends, marks = np.flatnonzero(transitions.terminated), np.zeros(len(n_left), bool)
            marks[ends] = are_unchanged(take(observations, ends - 1), take(observations, ends))
            columns.append(marks)
        outcomes = np.stack(columns, axis=1, dtype=np.float32)
        return cls(spaces, observations, actions, outcomes, n_left, has_terminal_observations)

    def observed(self) -> Self:
        """Returns them with each episode ending before its stand-in, if it has one."""
        last_rows = np.arange(len(self.n_left)) + self.n_left - 1
        return dataclasses.replace(self, n_left=self.n_left - self.outcomes[last_rows, 2:].any(axis=1))

    def at(self, starts: Any, length: int) -> tuple[dict[str, Any], Any, Any]:
        """Returns the windows from these rows on, as inputs, targets, and a mask that ends with each one's episode."""
        observations, actions, outcomes = jax.tree.map(
            lambda rows: _windows(rows, length)[starts], (self.observations, self.actions, self.outcomes)
        )
        return (
            {"observations": observations, "actions": actions},
            outcomes,
            np.arange(length)[None] < self.n_left[starts, None],
        )


class Windows(Described):
    """One from every row of the `episodes`. Those leave out the stand-ins, since predictions are measured on them."""

    episodes: Episodes

    @classmethod
    def of(cls, episodes: Episodes, length: int) -> Self:
        made = cls(episodes.at(slice(None), length))
        made.episodes = episodes.observed()
        return made

    def completed(self, module: Any) -> Any:
        if not isinstance(module, WorldModel) and _is_for_own_loss(module, take(self[0], slice(1))):
            return module
        model = as_world_model(module).suited_to(self.episodes.spaces, self[2].shape[1])
        return model if self.episodes.has_terminal_observations else model.clone(has_terminal_observations=False)

    def fitted(self, module: Any, model_state: Tree) -> Tree:
        if not isinstance(module, WorldModel):
            return model_state
        episodes, steps = self.episodes, np.flatnonzero(self[2][:, 1]) + 1
        if not len(steps):
            raise UsageError("No episode has a step. Give longer ones.")
        _check_chosen_ranges(module, episodes.observations)
        before, after = take(episodes.observations, steps - 1), take(episodes.observations, steps)
        return module.fitted_state(model_state, before, episodes.actions[steps], episodes.outcomes[steps, 0], after)


def are_unchanged(before: Tree, after: Tree) -> Any:
    """Compares two batches row by row. In a terminal step, that tells a stand-in."""
    are_equal = jax.tree.map(lambda a, b: (a == b).all(axis=tuple(range(1, a.ndim))), before, after)
    return jax.tree.reduce(operator.and_, are_equal)


def _is_for_own_loss(module: Any, inputs: Tree) -> bool:
    """A network that takes the raw arrays, and predicts no 'change', is trained as it is."""
    if not isinstance(inputs["observations"], np.ndarray):
        return False
    try:
        outputs = OwnNetwork(module).output_shapes(inputs)
    except UsageError:
        return False
    return not isinstance(outputs, Mapping) or "change" not in outputs


def _check_chosen_ranges(module: WorldModel, observations: Tree) -> None:
    """The other ranges follow the data."""
    own = spaces_of(module).observation
    shares, lowest, highest = shares_outside(observations, own)
    is_fixed = np.array(fixed_entries(own))
    is_refused = (shares > np.where(is_fixed, 0, _MOST_CLIPPED)) & (has_given_range(module) | module.has_own_bounds)
    if is_refused.any():
        worst = (shares * is_refused).argmax()
        fix = (
            "Correct the space or the data" if is_fixed[worst] else "Widen observation_range, or a series' low and high"
        )
        raise UsageError(
            f"In element {worst}, {shares[worst]:.1%} of the observed values lie outside the model's range of "
            f"{own.low[worst]:.4g} to {own.high[worst]:.4g}: they reach from {lowest[worst]:.4g} to "
            f"{highest[worst]:.4g}. {fix}."
        )


def _windows(rows: npt.NDArray[Any], length: int) -> npt.NDArray[Any]:
    padded = np.pad(rows, [(0, length - 1), *[(0, 0)] * (rows.ndim - 1)], mode="edge")
    return np.moveaxis(np.lib.stride_tricks.sliding_window_view(padded, length, axis=0), -1, 1)
