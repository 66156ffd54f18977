"""Settings that move with the step. A schedule has its own length and never follows the budget."""

import logging
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from traxel.errors import UsageError, summarize
from traxel.settings import checks

logger = logging.getLogger(__name__)

Scalar = Float[Array, ""]
Schedule = Callable[[Scalar], Any]
"""Maps the trainer's step, a traced float32, to a value. Every Optax schedule is one."""

_check_value = checks.number(0)


def linear_decay(initial_value: float, decay_steps: int, final_value: float = 0.0) -> Schedule:
    """Moves in a straight line to `final_value` over `decay_steps` of the trainer's steps, then stays."""
    initial_value, decay_steps, final_value = _check_decay(initial_value, decay_steps, final_value)
    return lambda step: final_value + (initial_value - final_value) * _share_left(step, decay_steps)


def cosine_decay(initial_value: float, decay_steps: int, final_value: float = 0.0) -> Schedule:
    """As `linear_decay`, along half a cosine wave."""
    initial_value, decay_steps, final_value = _check_decay(initial_value, decay_steps, final_value)

    def schedule(step: Scalar) -> Scalar:
        height = jnp.sin(jnp.pi / 2 * _share_left(step, decay_steps)) ** 2
        return final_value + (initial_value - final_value) * height

    return schedule


def value_at(setting: float | Schedule, step: Scalar) -> Scalar:
    return jnp.asarray(setting(step) if callable(setting) else setting, jnp.float32)


def check_schedulable(name: str, value: Any) -> float | Schedule:
    if not callable(value):
        return _check_value(name, value)
    try:
        shape = jax.eval_shape(lambda step: value_at(value, step), jax.ShapeDtypeStruct((), jnp.float32)).shape
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"{name} must be a number, or a function of the step that JAX can trace ({summarize(error)}). "
            "Use jnp.where in place of `if`; in gin, call the schedule's maker: @linear_decay()."
        ) from error
    if shape:
        raise UsageError(f"The schedule for {name} must give one number, but gives shape {shape}.")
    return value


Schedulable = Annotated[float | Schedule, check_schedulable]
OptionalSchedulable = Annotated[float | Schedule | None, checks.optional(check_schedulable)]


class DecayWatch:
    """Warns of a budget that outlasts a schedule, such as the learning rate's, at whose zero nothing is learned."""

    def __init__(self, name: str, schedule: Schedule) -> None:
        self._name = name
        self._values_at = jax.jit(jax.vmap(lambda step: value_at(schedule, step)))

    def warn_if_spent(self, step: int, final_step: int, bindings: Iterable[str]) -> None:
        steps = np.linspace(step, final_step, 20, endpoint=False, dtype=np.float32)
        values = np.asarray(self._values_at(steps))
        if values[-1] == 0:
            first_spent = np.flatnonzero(values).max(initial=-1) + 1
            lengths = [name for name in bindings if name.endswith(("decay_steps", "transition_steps"))]
            logger.warning(
                "%s has decayed to zero by step %d, so the steps from there to %d are wasted. "
                "A schedule does not follow the budget: raise %s, or set a new value.",
                *(self._name, steps[first_spent], final_step, " and ".join(lengths) or "its decay_steps"),
            )


def _check_decay(initial_value: float, decay_steps: int, final_value: float) -> tuple[float, int, float]:
    return (
        _check_value("initial_value", initial_value),
        checks.check_count("decay_steps", decay_steps),
        _check_value("final_value", final_value),
    )


def _share_left(step: Scalar, decay_steps: int) -> Scalar:
    return jnp.maximum(float(decay_steps) - step, 0) / float(decay_steps)
