"""Keeps a state that is not finite out of every checkpoint."""

from collections.abc import Callable, Mapping

import jax.numpy as jnp
import numpy as np

from traxel.errors import non_finite_error
from traxel.trainer.named_arrays import NamedArrays

_RATE = "Try a lower learning rate."
_SCALE = "Look for a huge observation, reward or input."
_WORDS = {
    "weights": ("the weight", _RATE),
    "model_state": ("the model's state", _SCALE),
    "extras": ("the statistic", _SCALE),
    "slots": ("the optimizer's state", f"{_RATE} {_SCALE}"),
}


def refuse_non_finite(
    arrays: Mapping[str, NamedArrays], step: int, first_arrays: Callable[[], Mapping[str, NamedArrays]]
) -> None:
    """An array may be infinite where a new run's is, as a mask or a best loss so far is.

    Args:
      arrays: Some sections of the learner.
      step: For the message.
      first_arrays: Returns a new run's. It is called only if something is not finite.
    """
    suspects = [
        (section, name)
        for section in _WORDS
        for name, array in arrays.get(section, {}).items()
        # A metric that waits to be logged, such as the norm of a skipped gradient, does not feed training.
        if jnp.issubdtype(array.dtype, jnp.inexact) and "/training/" not in name and not np.isfinite(array).all()
    ]
    first = first_arrays() if suspects else {}
    for section, name in suspects:
        array, at_first = arrays[section][name], first[section][name]
        if not (np.isfinite(array) | (array == at_first) | np.isnan(at_first)).all():
            what, fix = _WORDS[section]
            raise non_finite_error(f"{what} {name}", step, fix)
