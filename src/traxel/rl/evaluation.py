"""How a policy is evaluated, and the tags under which its scores are logged."""

import dataclasses
from typing import Annotated

import numpy as np

from traxel.errors import UsageError
from traxel.rl.collectors.contract import Episodes
from traxel.settings import checks
from traxel.settings.checks import Count, Natural, OptionalCount, Settings

_SCORES = (
    "raw_reward_mean",
    "raw_reward_std",
    "processed_reward_mean",
    "processed_reward_std",
    "length_mean",
)


@dataclasses.dataclass(frozen=True)
class EvaluationSettings(Settings):
    """Evaluation plays environments of its own, and never changes training.

    Attributes:
      eval_every_n: The period in epochs. With None, a run evaluates only at its end.
      n_eval_episodes: Episodes at each temperature. 0 turns evaluation off.
      eval_temperatures: 0 is the greedy policy, and 1 the one that collects.
      max_timestep_eval: Cuts an evaluation episode at this length.
    """

    eval_every_n: OptionalCount = 25
    n_eval_episodes: Natural = 10
    eval_temperatures: Annotated[tuple[float, ...], checks.tuple_of(checks.number(0))] = (0.0,)
    max_timestep_eval: Count = 20_000

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.eval_temperatures:
            raise UsageError("eval_temperatures is empty. To turn evaluation off, set n_eval_episodes=0.")


def tags_at(temperature: float) -> list[str]:
    return [f"eval/{score}/temperature_{temperature}" for score in _SCORES]


def scores_at(temperature: float, episodes: Episodes) -> dict[str, float]:
    raw, processed, length = (np.asarray(values, np.float64) for values in episodes)
    scores = (raw.mean(), raw.std(), processed.mean(), processed.std(), length.mean())
    return dict(zip(tags_at(temperature), map(float, scores), strict=True))
