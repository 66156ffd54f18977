"""Says once when a run's curves show that it is going wrong."""

import collections
import logging
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from traxel.rl.tracking.metrics import AVG_RETURN
from traxel.trainer.tracking.history import History
from traxel.trainer.tracking.metrics import Metric
from traxel.trainer.tracking.summaries import Summaries

logger = logging.getLogger(__name__)

N_EPOCHS = 10
"""For how many epochs in a row a curve must be out of bounds."""

_N_FIRST_RETURNS = 3
_SHARE_OF_BEST_GAIN = 0.25
_SHARE_OF_START = 0.1


class RewardRange:
    """The extremes of the rewards that a run has been seen to learn from, and 0. Reading them waits for the device."""

    def __init__(self, read: Callable[[], tuple[float, float]]) -> None:
        self.low = self.high = 0.0
        self._read = read

    def update(self) -> None:
        low, high = self._read()
        self.low, self.high = min(self.low, low), max(self.high, high)


class Evidence(NamedTuple):
    """What a check may look at beside its curve. `rewards` is None if they are not known."""

    history: History
    rewards: RewardRange | None


class HealthCheck(NamedTuple):
    """A bound that one curve of a healthy run keeps.

    Attributes:
      name: The warning's, in the Text tab.
      is_out_of_bounds: Takes one point's value.
      finding, fix: What the warning says.
      needs_stall: Whether it counts only while the return has not risen, since a run that learns may break it too.
    """

    name: str
    metric: Metric
    is_out_of_bounds: Callable[[float, Evidence], bool]
    finding: str
    fix: str
    needs_stall: bool = True

    @property
    def note(self) -> Metric:
        return Metric(f"Warnings/{self.name}", f"{self.finding} {self.fix}")


class Health:
    """Follows the points of one run. What its event files say already, it does not say again.

    Args:
      read_rewards: Returns the lowest and the highest reward in the replay buffer, if there is one.
      is_warm_start: Such a run may have nothing left to gain, so only a return that has fallen is a stall.
      label: Begins each message on the console, where several runs may speak.
    """

    def __init__(
        self,
        checks: Sequence[HealthCheck],
        summaries: Summaries,
        read_rewards: Callable[[], tuple[float, float]] | None,
        is_warm_start: bool,
        label: str = "",
    ) -> None:
        self._summaries, self._label, self._streaks = summaries, label, dict.fromkeys(checks, 0)
        self._evidence = Evidence(summaries.history, read_rewards and RewardRange(read_rewards))
        self._returns = _Returns(is_warm_start)
        for _, mean_return in summaries.history.get(*AVG_RETURN.curve):
            self._returns.add(mean_return)
        for check in checks:
            for _, value in summaries.history.get(*check.metric.curve)[-N_EPOCHS:]:
                self._count(check, value)

    def note_epoch(self, step: int, points: Mapping[str, Mapping[str, float]]) -> None:
        """Takes them by mode and tag."""
        if (mean_return := points.get(AVG_RETURN.mode, {}).get(AVG_RETURN.tag)) is not None:
            self._returns.add(mean_return)
        for check in list(self._streaks):
            value = points.get(check.metric.mode, {}).get(check.metric.tag)
            if value is None or self._count(check, value) < N_EPOCHS:
                continue
            if not check.needs_stall or self._returns.have_stalled:
                del self._streaks[check]
                if not self._summaries.has_logged(check.note):
                    self._warn(check, value, step)

    def _count(self, check: HealthCheck, value: float) -> int:
        self._streaks[check] = self._streaks[check] + 1 if check.is_out_of_bounds(value, self._evidence) else 0
        return self._streaks[check]

    def _warn(self, check: HealthCheck, value: float, step: int) -> None:
        stall = ", and the return is about as low as at the start" if check.needs_stall else ""
        seen = f"{check.metric.tag} is {value:.3g} at step {step:,}{stall}."
        logger.warning("%s%s %s %s", self._label, check.finding, seen, check.fix)
        self._summaries.write_text(check.note, f"{check.finding}\n{seen}\n{check.fix}", step)


class _Returns:
    """Tells whether the training return has never left its start, or has lost most of what it gained."""

    def __init__(self, is_warm_start: bool) -> None:
        self._is_warm_start = is_warm_start
        self._first: list[float] = []
        self._latest: collections.deque[float] = collections.deque(maxlen=N_EPOCHS)
        self._best = -float("inf")

    def add(self, mean_return: float) -> None:
        (self._first if len(self._first) < _N_FIRST_RETURNS else self._latest).append(mean_return)
        if len(self._latest) == N_EPOCHS:
            self._best = max(self._best, statistics.fmean(self._latest))

    @property
    def have_stalled(self) -> bool:
        if len(self._latest) < N_EPOCHS:
            return False
        start = statistics.fmean(self._first)
        gain, noise = statistics.fmean(self._latest) - start, _SHARE_OF_START * abs(start)
        return gain < -noise if self._is_warm_start else gain <= max(noise, _SHARE_OF_BEST_GAIN * (self._best - start))
