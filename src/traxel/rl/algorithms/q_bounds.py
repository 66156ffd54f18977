"""Notices Q values that no sum of discounted rewards could reach."""

from collections.abc import Callable

from traxel.rl.tracking.health import Evidence, HealthCheck
from traxel.trainer.tracking.history import History
from traxel.trainer.tracking.metrics import Metric

_MARGIN = 1.0  # A new network's values are not zero.


def q_check(
    q_mean: Metric, gamma: float, fix: str, most_bonus: Callable[[History], float] = lambda history: 0.0
) -> HealthCheck:
    """Q lies from min(r, 0) / (1 - gamma) to max(r, 0) / (1 - gamma). An algorithm may add a bonus to each reward."""

    def is_out_of_bounds(q: float, evidence: Evidence) -> bool:
        history, rewards = evidence

        def is_beyond() -> bool:
            assert rewards
            bonus = most_bonus(history)
            low, high = (rewards.low - bonus) / (1 - gamma), (rewards.high + bonus) / (1 - gamma)
            slack = max(high, -low) + _MARGIN  # Q-learning overestimates while it is healthy.
            return not low - slack <= q <= high + slack

        if rewards is None or gamma == 1 or not is_beyond():
            return False
        rewards.update()
        return is_beyond()

    finding = "The Q values are far beyond what the rewards allow, so they are diverging."
    return HealthCheck("q_mean", q_mean, is_out_of_bounds, finding, fix, needs_stall=False)
