"""Trax's learning-rate schedules. Each takes step 0 for step 1, so that a warm-up wastes no update."""

import math
from collections.abc import Callable

import jax.numpy as jnp

from traxel.settings import checks
from traxel.settings.documentation import documented
from traxel.trainer.schedules.scheduled import Scalar, Schedule

_check_value = checks.number(0)


def multifactor(
    factors: str = "constant * linear_warmup * rsqrt_decay",
    constant: float = 0.1,
    warmup_steps: int = 400,
    decay_factor: float = 0.5,
    steps_per_decay: int = 20_000,
    steps_per_cycle: int = 100_000,
    second_constant: float = 0.01,
    second_constant_step: int = 10_000,
    minimum: float = 0.0,
) -> Schedule:
    """Returns Trax's schedule that is a product of named factors.

    Args:
      factors: Names joined by `*`, from `constant`, `two_constants`, `linear_warmup`, `rsqrt_decay`,
        `rsqrt_normalized_decay`, `decay_every` and `cosine_decay`.
      constant: The value of the factor `constant`, and the first value of `two_constants`.
      warmup_steps: The length of `linear_warmup`, after which the square-root and cosine decays begin.
      decay_factor: What `decay_every` multiplies by each time.
      steps_per_decay: The period of `decay_every`.
      steps_per_cycle: The steps in which `cosine_decay` falls from 1 to 0, before it begins again.
      second_constant: The second value of `two_constants`.
      second_constant_step: The step from which `two_constants` has its second value.
      minimum: The floor for the product.
    """
    first, second = _check_value("constant", constant), _check_value("second_constant", second_constant)
    decay, minimum = _check_value("decay_factor", decay_factor), _check_value("minimum", minimum)
    n_warmup = max(checks.check_natural("warmup_steps", warmup_steps), 1)
    n_decay = checks.check_count("steps_per_decay", steps_per_decay)
    n_cycle = checks.check_count("steps_per_cycle", steps_per_cycle)
    switch = checks.check_natural("second_constant_step", second_constant_step)
    formulas: dict[str, Callable[[Scalar], Scalar | float]] = {
        "constant": lambda s: first,
        "two_constants": lambda s: jnp.where(s < switch, first, second),
        "linear_warmup": lambda s: jnp.minimum(s / n_warmup, 1),
        "rsqrt_decay": lambda s: jnp.maximum(s, n_warmup) ** -0.5,
        "rsqrt_normalized_decay": lambda s: jnp.sqrt(n_warmup / jnp.maximum(s, n_warmup)),
        "decay_every": lambda s: decay ** (s // n_decay),
        "cosine_decay": lambda s: jnp.cos(jnp.pi / 2 * (jnp.maximum(s - warmup_steps, 0) % n_cycle) / n_cycle) ** 2,
    }
    chosen = [formulas[checks.one_of(formulas)("Each of factors", name.strip())] for name in str(factors).split("*")]
    return lambda step: jnp.maximum(math.prod(formula(_from_one(step)) for formula in chosen), minimum)


def warmup(n_warmup_steps: int, max_value: float) -> Schedule:
    """Returns Trax's linear warm-up: `max_value * min(1, step / (n_warmup_steps + 1))`.

    Args:
      n_warmup_steps: The steps before the peak.
      max_value: The value at the peak.
    """
    peak_step, max_value = _check_warmup(n_warmup_steps, max_value)
    return lambda step: max_value * jnp.minimum(_from_one(step) / peak_step, 1)


@documented(warmup)
def warmup_and_rsqrt_decay(n_warmup_steps: int, max_value: float) -> Schedule:
    """Returns a linear warm-up that is followed by `max_value * sqrt((n_warmup_steps + 1) / step)`."""
    peak_step, max_value = _check_warmup(n_warmup_steps, max_value)
    return lambda step: max_value * jnp.minimum(_from_one(step) / peak_step, jnp.sqrt(peak_step / _from_one(step)))


def _check_warmup(n_warmup_steps: int, max_value: float) -> tuple[int, float]:
    return checks.check_natural("n_warmup_steps", n_warmup_steps) + 1, _check_value("max_value", max_value)


def _from_one(step: Scalar) -> Scalar:
    return jnp.maximum(step, 1.0)
