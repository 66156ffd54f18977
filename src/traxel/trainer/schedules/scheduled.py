"""Settings that move with the step. A schedule has its own length, so no budget moves it."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from traxel.errors import UsageError, summarize
from traxel.settings import checks
from traxel.settings.documentation import documented
from traxel.trainer.tracking.history import History

Scalar = Float[Array, ""]
Schedule = Callable[[Scalar], Any]
"""Maps the trainer's step, a traced float32, to a value. Every Optax schedule is one."""

_check_value = checks.number(0)
_control_keys = itertools.count()


@dataclasses.dataclass(frozen=True, eq=False)
class Controlled:
    """A number or a schedule, times a factor that is computed from the run's history after each evaluation.

    It cannot be called, so it cannot end up inside another schedule, where its factor would be lost.

    Attributes:
      value (float | schedule): The number or schedule that the factor multiplies.
      control: A plain Python function from the `History` to the factor, which is 1 until the first evaluation.
    """

    value: float | Schedule
    control: Callable[[History], float]

    def __post_init__(self) -> None:
        object.__setattr__(self, "value", check_schedulable("The value to control", self.value))
        if isinstance(self.value, Controlled) or not callable(self.control):
            raise UsageError("Controlled takes a number or a plain schedule, and one function of the History.")
        object.__setattr__(self, "_key", next(_control_keys))

    @property
    def key(self) -> int:
        """Finds this setting's factor in a `Clock`."""
        return vars(self)["_key"]


ScheduledValue = float | Schedule | Controlled
"""A setting that may change as the run goes on."""


class Clock(NamedTuple):
    """All that a moving setting depends on. It is an argument of compiled code, so no change recompiles that.

    Attributes:
      step: The trainer's, as a float32.
      factors: One for each `Controlled` setting, by its key.
    """

    step: Any
    factors: Mapping[int, Any] = {}

    def after(self, n_steps: Any) -> Self:
        return self._replace(step=self.step + n_steps)


def linear_decay(initial_value: float, decay_steps: int, final_value: float = 0.0) -> Schedule:
    """Returns a schedule that moves in a straight line from one value to another, and then stays there.

    Args:
      initial_value: The value at step 0.
      decay_steps: How long the move takes: in updates for a `Loop`, and in environment steps in RL.
      final_value: The value from `decay_steps` on.
    """
    initial_value, decay_steps, final_value = _check_decay(initial_value, decay_steps, final_value)
    return lambda step: final_value + (initial_value - final_value) * _share_left(step, decay_steps)


@documented(linear_decay)
def cosine_decay(initial_value: float, decay_steps: int, final_value: float = 0.0, warmup_steps: int = 0) -> Schedule:
    """Returns a schedule that moves along half a cosine wave from one value to another, and then stays there.

    Args:
      initial_value: The value at which the decay begins: at step 0, or after the warm-up.
      warmup_steps: The first steps, in which the value rises in a straight line from 0 to `initial_value`. They count
        among `decay_steps`, and step 0 already has the first part of the rise.
    """
    initial_value, decay_steps, final_value = _check_decay(initial_value, decay_steps, final_value)
    if (warmup_steps := checks.check_natural("warmup_steps", warmup_steps)) >= decay_steps:
        raise UsageError(f"warmup_steps, {warmup_steps:,}, must be below decay_steps, {decay_steps:,}. Lower it.")

    # A run records what its schedule has captured, so one without a warm-up must not capture that.
    def schedule(step: Scalar) -> Scalar:
        return _cosine(initial_value, final_value, _share_left(step, decay_steps))

    def with_warmup(step: Scalar) -> Scalar:
        decayed = _cosine(initial_value, final_value, _share_left(step - warmup_steps, decay_steps - warmup_steps))
        return jnp.where(step < warmup_steps, initial_value * (step + 1) / warmup_steps, decayed)

    return with_warmup if warmup_steps else schedule


def value_at(setting: ScheduledValue, clock: Clock) -> Scalar:
    """Returns the present value of a setting that may be scheduled. It works inside compiled code.

    Args:
      setting: A number, a schedule or a `Controlled` one.
      clock: The clock that `learn` or `train_step` was given.
    """
    if isinstance(setting, Controlled):
        return value_at(setting.value, clock) * clock.factors.get(setting.key, 1.0)
    return jnp.asarray(setting(clock.step) if callable(setting) else setting, jnp.float32)


def is_constant(setting: ScheduledValue | None) -> bool:
    return not callable(setting) and not isinstance(setting, Controlled)


def check_schedulable(name: str, value: Any) -> ScheduledValue:
    if not callable(value):
        return value if isinstance(value, Controlled) else _check_value(name, value)
    try:
        shape = jax.eval_shape(lambda clock: value_at(value, clock), Clock(np.float32(0))).shape
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"{name} must be a number, or a function of the step that JAX can trace ({summarize(error)}). "
            "Use jnp.where in place of `if`; in gin, call the schedule's maker: @linear_decay()."
        ) from error
    if shape:
        raise UsageError(f"The schedule for {name} must give one number, but gives shape {shape}.")
    return value


Schedulable = Annotated[ScheduledValue, check_schedulable]
"""The type of a setting that takes a number or a schedule. Read it with `value_at`."""
OptionalSchedulable = Annotated[ScheduledValue | None, checks.optional(check_schedulable)]


def _check_decay(initial_value: float, decay_steps: int, final_value: float) -> tuple[float, int, float]:
    return (
        _check_value("initial_value", initial_value),
        checks.check_count("decay_steps", decay_steps),
        _check_value("final_value", final_value),
    )


def _share_left(step: Scalar, decay_steps: int) -> Scalar:
    return jnp.maximum(float(decay_steps) - step, 0) / float(decay_steps)


def _cosine(initial_value: float, final_value: float, share_left: Scalar) -> Scalar:
    return final_value + (initial_value - final_value) * jnp.sin(jnp.pi / 2 * share_left) ** 2
