"""Refuses a budget that outlasts a schedule, such as the learning rate's, at whose zero nothing is learned."""

import math
from collections.abc import Mapping

import jax
import numpy as np

from traxel.errors import UsageError
from traxel.trainer.schedules.scheduled import Clock, ScheduledValue, value_at

# A budget is often a little over a round decay, as 20,480 is over 20,000.
_TOLERATED_SHARE = 0.05
_ROUNDING = 5e-4  # In float32, a cosine reaches zero a little before its end.
_N_PROBES = 256
_N_NARROWINGS = 5


class DecayWatch:
    """Looks ahead along one schedule."""

    def __init__(self, name: str, schedule: ScheduledValue) -> None:
        self._name = name
        self._values_at = jax.jit(jax.vmap(lambda step: value_at(schedule, Clock(step))))

    def check(self, step: int, final_step: int, bindings: Mapping[str, str], is_begun: bool = False) -> None:
        """Raises if the schedule is spent at `step`, or well before `final_step`.

        Args:
          step: Where training starts.
          final_step: The budget, before it is rounded up to whole epochs.
          bindings: The front end's names and values, among which the schedule's length may be.
          is_begun: The run was stopped on its way to this budget, so it may finish the last few steps.
        """
        spent_at = self._spent_at(final_step)
        if spent_at is None or spent_at >= (1 - _ROUNDING) * final_step:
            return
        if (step < spent_at or is_begun) and spent_at > (1 - _TOLERATED_SHARE) * final_step:
            return
        lengths = {name: text for name, text in bindings.items() if name.endswith(("decay_steps", "transition_steps"))}
        own = [name for name, text in lengths.items() if _is_near(text, spent_at)]
        if own or len(lengths) == 1:
            longer = "add " + " ".join(f"--config={name}={final_step}" for name in own or lengths)
        else:
            longer = f"raise its {' or '.join(lengths) or 'decay_steps'} so that it ends at {final_step:,}"
        raise UsageError(
            f"{self._name} has decayed to zero by step {spent_at:,}, so the steps from {max(step, spent_at):,} to "
            f"{final_step:,} would train nothing. To stretch the decay, {longer}. "
            "Or set a new value, or lower the budget."
        )

    def _spent_at(self, final_step: int) -> int | None:
        """Returns the step from which it stays at zero. One that has yet to start, or starts again, is not spent."""
        if self._is_positive(np.geomspace(1, 100, _N_PROBES) * float(final_step)).any():
            return None
        low, high = 0.0, float(final_step)
        for _ in range(_N_NARROWINGS):
            steps = np.linspace(low, high, _N_PROBES).round()
            (positive,) = np.nonzero(self._is_positive(steps))
            if not positive.size:
                return None
            low, high = steps[positive[-1]], steps[positive[-1] + 1]
        return int(high)

    def _is_positive(self, steps: np.ndarray) -> np.ndarray:
        return np.asarray(self._values_at(steps.astype(np.float32))) > 0


def _is_near(text: str, step: int) -> bool:
    try:
        return math.isclose(float(text), step, rel_tol=0.01)
    except ValueError:
        return False
