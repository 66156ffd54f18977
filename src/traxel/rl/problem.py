"""What a trainer's subclass is asked, and what it answers."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from traxel.errors import UsageError
from traxel.rl.algorithms.contract import Algorithm, ReplayAlgorithm
from traxel.rl.experience.contract import Pace
from traxel.rl.networks.base import BodySettings, PolicyNetwork
from traxel.rl.replay.store import ReplayStore
from traxel.rl.spaces import Space
from traxel.trainer.optimizer import DEFAULT_LEARNING_RATE, Optimizer
from traxel.trainer.schedules import Moving


@dataclasses.dataclass(frozen=True)
class Problem:
    """What an algorithm must suit. `n_interactions_per_epoch` is None if the user left it to the trainer."""

    observation_space: Space
    action_space: Space
    body: BodySettings
    n_envs: int
    n_interactions_per_epoch: int | None

    def epoch_size(self, default: int, round_size: int | None = None) -> int:
        """Returns the user's choice, or else about `default`: whole rounds, or a step for every environment."""
        unit = (round_size, "the steps of a round") if round_size else (self.n_envs, "n_envs")
        return whole_multiple("n_interactions_per_epoch", self.n_interactions_per_epoch, default, *unit)


class Solution(NamedTuple):
    """An algorithm, and what a run needs to know of it.

    Attributes:
      settings: Its settings by name, with defaults filled in.
      vital_settings: Those at whose zero nothing is learned, to warn when one has decayed to it.
      replay: For a `ReplayAlgorithm`, the store whose ring it was built on.
    """

    algorithm: Algorithm | ReplayAlgorithm
    network: PolicyNetwork
    pace: Pace
    settings: Mapping[str, Any]
    vital_settings: Mapping[str, Moving | None] = {}
    replay: ReplayStore | None = None


def optimizer_for(
    network: PolicyNetwork,
    optimizer: Any,
    learning_rate: Moving | None,
    max_gradient_norm: float | None = None,
    *,
    default_rate: float = DEFAULT_LEARNING_RATE,
    tower: str | None = None,
) -> Optimizer:
    """Returns one that leaves frozen towers alone. With a `tower`, it is for that one's weights and no other's."""
    frozen = [name for name in network.frozen_towers if tower in (None, name)]
    return Optimizer(optimizer, learning_rate, default_rate, max_gradient_norm, is_looped=True, frozen_weights=frozen)


def whole_multiple(name: str, given: int | None, default: int, unit: int, unit_name: str) -> int:
    rounded = math.ceil((given or default) / unit) * unit
    if given not in (None, rounded):
        raise UsageError(
            f"{name} ({given}) does not divide among {unit_name} ({unit}). Use a multiple of {unit}, such as {rounded}."
        )
    return rounded
